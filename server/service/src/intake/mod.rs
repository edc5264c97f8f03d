//! Takes in the bodies of requests, within the limits on size, memory and pace.

mod gather;
pub(crate) mod grpc;
pub(crate) mod http;
mod inflate;
mod scale;
mod schema;
mod sender;

use bytes::Bytes;
use pteron_pool::{Error, Reason, Result};

pub(crate) use schema::{DESCRIPTORS, Rpc, Schema};
pub(crate) use sender::{MIN_PROGRESS, Sender};

use crate::access::{Caller, Need};
use crate::message_limit::MessageLimit;
use gather::Gather;
use inflate::Encoding;

/// What any request is taken to cost, which covers a small body too. It bounds their number.
pub(crate) const BASE_COST: usize = 16 << 10;

/// How much one request may bring in, and how much it has.
pub(crate) struct Allowance {
    caller: Caller,
    limit: MessageLimit,
    size_limit: usize,
    /// It never falls, since a stream's buffer keeps the size of its largest message.
    held: usize,
}

impl Allowance {
    pub(crate) fn new(caller: Caller, need: Need, limit: MessageLimit) -> Result<Self> {
        caller.hold_to_the_end(BASE_COST)?;
        Ok(Self {
            caller,
            limit,
            size_limit: limit.bytes().min(need.size_limit()),
            held: BASE_COST,
        })
    }

    fn check_size(&self, what: &str, size: usize) -> Result<()> {
        if size <= self.size_limit {
            Ok(())
        } else if self.size_limit == self.limit.bytes() {
            Err(self.limit.refuse(what))
        } else {
            let limit = self.size_limit >> 10;
            let message = format!("{what} is past the limit of {limit} KiB for this kind of call");
            Err(Error::new(Reason::MessageTooLarge, message))
        }
    }

    /// Makes sure that `total` bytes are counted as in flight.
    fn cover(&mut self, total: usize) -> Result<()> {
        if total > self.held {
            self.caller.hold_to_the_end(total - self.held)?;
            self.held = total;
        }
        Ok(())
    }

    /// Reads `length` bytes, or with None all that there are. Those from `tensor` on are aligned.
    async fn gather(
        &mut self,
        sender: &mut Sender,
        length: Option<usize>,
        tensor: Option<usize>,
    ) -> Result<Bytes> {
        let mut bytes = Gather::new(length.unwrap_or_default());
        while length != Some(bytes.len()) {
            let left = length.map_or(usize::MAX, |length| length - bytes.len());
            let Some(piece) = sender.take(left).await? else {
                return length.map_or(Ok(bytes.finish()), |_| Err(cut_short()));
            };
            self.check_size("the request", bytes.len() + piece.len())?;
            self.cover(bytes.len() + piece.len())?;
            bytes.add(&piece, tensor);
        }
        Ok(bytes.finish())
    }
}

fn cut_short() -> Error {
    Error::invalid("the request ends partway through a message")
}
