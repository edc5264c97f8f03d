//! Refuses a message that is too large as RESOURCE_EXHAUSTED, and names the setting.

use prost::Message;
use pteron_devices::ByteCount;
use pteron_pool::{Error, Reason, Result};
use tonic::body::Body;
use tonic::codegen::http::Response;
use tonic::{Code, Status};

use crate::status::to_status;

#[derive(Clone, Copy)]
pub(crate) struct MessageLimit(pub(crate) ByteCount);

impl MessageLimit {
    pub(crate) fn bytes(self) -> usize {
        self.0.get() as usize
    }

    pub(crate) fn check_reply(self, reply: &impl Message) -> Result<()> {
        match ByteCount::from(reply.encoded_len()) {
            size if size > self.0 => Err(self.refuse(&format!("the reply of {size}"))),
            _ => Ok(()),
        }
    }

    /// tonic refuses a long request before any handler sees it, as OUT_OF_RANGE. Nothing else here
    /// gives that code.
    pub(crate) fn reword(self, response: Response<Body>) -> Response<Body> {
        let code = response.headers().get(Status::GRPC_STATUS);
        match code.map(|code| Code::from_bytes(code.as_bytes())) {
            Some(Code::OutOfRange) => to_status(self.refuse_request()).into_http(),
            _ => response,
        }
    }

    pub(crate) fn refuse_request(self) -> Error {
        self.refuse("the request")
    }

    fn refuse(self, what: &str) -> Error {
        let limit = self.0;
        let message = format!("{what} is past the limit of {limit}; raise --max-message-size");
        Error::new(Reason::MessageTooLarge, message)
    }
}
