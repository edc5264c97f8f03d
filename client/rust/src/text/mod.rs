//! Text from language models.

mod completion;
mod conversation;
mod generation;
mod request;

pub use completion::{Completion, FinishReason, TextChunk};
pub use conversation::{Conversation, Turn};
pub use generation::Generation;
pub use request::{ChatMessage, GenerateOptions, Prompt};
