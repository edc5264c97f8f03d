//! ExecuTorch programs as graphs.
