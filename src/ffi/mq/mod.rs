//! The C ABI of mq.
