use crate::ByteCount;

/// What leased memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemoryKind {
    Weights,
    /// A lane's activations.
    Arena,
    /// A session's mutable buffers, or a conversation's keys and values.
    State,
    Cache,
    /// Held only while a model is read and compiled.
    Loading,
    /// Results on their way to the caller.
    Outputs,
}

impl MemoryKind {
    pub const ALL: [Self; 6] = [
        Self::Weights,
        Self::Arena,
        Self::State,
        Self::Cache,
        Self::Loading,
        Self::Outputs,
    ];

    /// The `kind` label of the metrics.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Weights => "weights",
            Self::Arena => "arena",
            Self::State => "state",
            Self::Cache => "cache",
            Self::Loading => "loading",
            Self::Outputs => "outputs",
        }
    }
}

/// Leased memory, by kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage([ByteCount; MemoryKind::ALL.len()]);

impl Usage {
    pub fn of(&self, kind: MemoryKind) -> ByteCount {
        self.0[kind as usize]
    }

    pub fn total(&self) -> ByteCount {
        self.0.into_iter().sum()
    }

    pub(crate) fn add(&mut self, kind: MemoryKind, bytes: ByteCount) {
        self.0[kind as usize] += bytes;
    }

    pub(crate) fn subtract(&mut self, kind: MemoryKind, bytes: ByteCount) {
        self.0[kind as usize] = self.of(kind).saturating_sub(bytes);
    }
}
