//! Device descriptors and the memory ledger.
