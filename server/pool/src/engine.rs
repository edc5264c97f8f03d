use std::sync::Arc;

use bytes::Bytes;
use pteron_graph::{Program, Result};
use pteron_runtime::Registry;

type Parse = fn(pte: Bytes, data: &[Bytes]) -> Result<Arc<dyn Program>>;

/// The file reader and the backends that a binary was built with.
#[derive(Clone)]
pub struct Engine {
    /// Reads a .pte with the .ptd files beside it, and copies what it keeps.
    pub parse: Parse,
    pub operators: Vec<String>,
    pub delegates: Vec<String>,
    pub registry: Registry,
    /// Hands freed heap back to the operating system.
    pub release_freed_memory: fn(),
}
