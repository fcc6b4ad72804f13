//! Credentials from the host.
