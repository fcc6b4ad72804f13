//! The mq layer.
