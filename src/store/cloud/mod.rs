//! GCS and Azure.
