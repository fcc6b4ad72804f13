//! The C ABI of cluster.
