//! The C ABI of kv.
