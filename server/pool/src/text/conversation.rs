use std::ops::Deref;
use std::sync::{Arc, Mutex};

use pteron_text::Context;

use crate::{Result, Session, lock};

/// What a conversation's last turn to finish left. Its cache follows this, and may lag or run ahead.
pub(super) type Transcript = Arc<Mutex<Arc<Context>>>;

/// A session with a text model, whose context carries over from turn to turn.
pub struct Conversation {
    session: Session,
    pub(super) transcript: Transcript,
}

impl Conversation {
    pub(crate) fn new(session: Session) -> Self {
        let transcript = Transcript::default();
        Self {
            session,
            transcript,
        }
    }

    /// Empties the context, and frees its cache.
    pub async fn reset(&self) -> Result<()> {
        let (_, mut turn) = self.session.live.clone().turn().await?;
        if let Some(cache) = turn.cache_mut() {
            cache.turn_to(Vec::new(), false);
        }
        *lock(&self.transcript) = Arc::default();
        Ok(())
    }
}

impl Deref for Conversation {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}
