//! Graph passes and the memory plan.
