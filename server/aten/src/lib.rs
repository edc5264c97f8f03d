//! ATen operators as graph fragments.
