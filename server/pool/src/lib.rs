//! The model repository and its device-routed pool.
