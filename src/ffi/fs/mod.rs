//! The C ABI of fs.
