//! The body of a gRPC request, which is checked on its way to being decoded.
//!
//! A plain message passes through without a copy. Each piece is weighed before it is passed on, so
//! a decoder never has the whole of one that is refused.

use axum::body::Body;
use axum::http::HeaderMap;
use bytes::Bytes;
use futures_util::stream::try_unfold;
use pteron_pool::{Error, Result};
use tokio::time::timeout;
use tonic::Status;

use super::scale::Scale;
use super::{Allowance, Encoding, Gather, Rpc, Sender, cut_short};
use crate::status::to_status;

/// A flag for compression, and the length in 4 bytes.
const PREFIX: usize = 5;

pub(crate) struct Messages {
    allowance: Allowance,
    encoding: Option<Encoding>,
    rpc: Rpc,
    has_begun: bool,
    scale: Scale,
    /// What the present message costs before it is decoded.
    undecoded: usize,
    /// How much of it is still to come from the client.
    left: usize,
    inflated: Option<Bytes>,
}

impl Messages {
    pub(crate) fn new(headers: &mut HeaderMap, rpc: Rpc, allowance: Allowance) -> Result<Self> {
        Ok(Self {
            allowance,
            encoding: Encoding::read(headers.remove("grpc-encoding"))?,
            rpc,
            has_begun: false,
            scale: Scale::new(rpc.request, 0),
            undecoded: 0,
            left: 0,
            inflated: None,
        })
    }

    pub(crate) fn into_body(self, sender: Sender) -> Body {
        let step = |mut state: (Self, Sender)| async move {
            let (messages, sender) = &mut state;
            match messages.next(sender).await {
                Ok(piece) => Ok(piece.map(|piece| (piece, state))),
                Err(error) => Err(messages.refuse(sender, error)),
            }
        };
        Body::from_stream(try_unfold((self, sender), step))
    }

    /// A unary call's message, without its prefix.
    pub(crate) async fn only_message(&mut self, sender: &mut Sender) -> Result<Bytes, Status> {
        let gather = async {
            self.next(sender).await?;
            let mut message = Gather::new(self.undecoded);
            while let Some(piece) = self.next(sender).await? {
                message.add(&piece, self.scale.tensor());
            }
            Ok(message.finish())
        };
        gather.await.map_err(|error| self.refuse(sender, error))
    }

    fn refuse(&self, sender: &Sender, error: Error) -> Status {
        if sender.is_broken() {
            return Status::cancelled("the client has gone");
        }
        let port = &self.allowance.caller.connection().port;
        port.shared.traffic.count_refusal(error.reason);
        to_status(error)
    }

    async fn next(&mut self, sender: &mut Sender) -> Result<Option<Bytes>> {
        if let Some(message) = self.inflated.take() {
            return Ok(Some(message));
        }
        if self.left > 0 {
            let piece = sender.take(self.left).await?.ok_or_else(cut_short)?;
            self.left -= piece.len();
            self.weigh(&piece)?;
            return Ok(Some(piece));
        }

        let Some(prefix) = self.prefix(sender).await? else {
            return Ok(None);
        };
        let length = u32::from_be_bytes([prefix[1], prefix[2], prefix[3], prefix[4]]) as usize;
        self.allowance.check_size("the request", length)?;
        self.allowance.cover(length)?;
        match (prefix[0], self.encoding) {
            (0, _) => {
                self.scale = Scale::new(self.rpc.request, length);
                (self.undecoded, self.left) = (length, length);
                self.allowance.caller.note_message_size(length);
                Ok(Some(prefix))
            }
            // Boxed, so that every other request's body is the smaller.
            (1, Some(encoding)) => Box::pin(self.inflate(sender, encoding, length)).await,
            _ => Err(Error::invalid(
                "a message is marked as compressed, but there is no grpc-encoding",
            )),
        }
    }

    /// Waits for a stream's next message, for as long as its credential is good.
    async fn until_more(&mut self, sender: &mut Sender) -> Result<bool> {
        let caller = &self.allowance.caller;
        let period = caller.connection().port.config.client_timeout;
        loop {
            let has_more = timeout(period, sender.until_more()).await;
            caller.check_credential()?;
            if let Ok(has_more) = has_more {
                return has_more;
            }
        }
    }

    /// The start of the next message, if there is one.
    async fn prefix(&mut self, sender: &mut Sender) -> Result<Option<Bytes>> {
        let is_stream = self.rpc.is_stream;
        if is_stream && !Box::pin(self.until_more(sender)).await? {
            return Ok(None);
        }
        let first = sender.take(PREFIX).await?;
        if !is_stream && first.is_some() == std::mem::replace(&mut self.has_begun, true) {
            return Err(Error::invalid("this call takes exactly one message"));
        }

        let Some(mut prefix) = first else {
            return Ok(None);
        };
        while prefix.len() < PREFIX {
            let more = sender.take(PREFIX - prefix.len()).await?;
            prefix = [prefix, more.ok_or_else(cut_short)?].concat().into();
        }
        Ok(Some(prefix))
    }

    /// Reads a compressed message, and gives the prefix of its plain form.
    async fn inflate(
        &mut self,
        sender: &mut Sender,
        encoding: Encoding,
        length: usize,
    ) -> Result<Option<Bytes>> {
        let packed = self.allowance.gather(sender, Some(length), None).await?;
        let plain = encoding.inflate(&packed, &mut self.allowance).await?;
        (self.scale, self.undecoded) = (Scale::new(self.rpc.request, plain.len()), plain.len());
        self.weigh(&plain)?;

        let prefix = [&[0][..], &(plain.len() as u32).to_be_bytes()].concat();
        self.inflated = Some(plain.into());
        Ok(Some(prefix.into()))
    }

    fn weigh(&mut self, piece: &[u8]) -> Result<()> {
        self.scale.add(piece)?;
        (self.allowance).check_size("the request, once decoded,", self.scale.numbers())?;
        let size = self.undecoded + self.scale.weight();
        self.allowance.caller.note_message_size(size);
        self.allowance.cover(size)
    }
}
