//! The C ABI of checkpoint.
