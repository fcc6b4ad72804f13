//! From tokens to keys.
