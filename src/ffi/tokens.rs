//! The C ABI of token hashing.
