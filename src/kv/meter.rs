//! What each tier, and the store behind them, has been asked and how it answered.

use std::time::Duration;

use crate::runtime::metrics::{Counter, Histogram};
use crate::runtime::{Error, Scope, Status};

#[derive(Clone, Copy)]
pub enum Access {
    Get,
    Exists,
    Put,
    Delete,
    /// A tier takes a copy of what a get has fetched from behind it.
    Fill,
}

struct Series {
    /// `ok`, `miss` and `error`.
    results: [Counter; 3],
    bytes: Counter,
    seconds: Histogram,
}

/// By `Access`.
pub struct Meter([Series; 5]);

impl Meter {
    pub fn new(scope: &Scope, tier: &str) -> Self {
        let metrics = &scope.runtime().metrics;
        let series = |operation| {
            let labels = [("tier", tier), ("operation", operation)];
            let items = |result| {
                metrics.counter(
                    "ferry_kv_tier_items_total",
                    "Items that a tier was asked for.",
                    &[labels[0], labels[1], ("result", result)],
                )
            };
            let seconds = metrics.seconds(
                "ferry_kv_tier_seconds",
                "Time until a tier's result for an item.",
                &labels.map(|label| label.0),
            );
            Series {
                results: ["ok", "miss", "error"].map(items),
                bytes: metrics.counter(
                    "ferry_kv_tier_bytes_total",
                    "Sizes of the items that succeeded in a tier.",
                    &labels,
                ),
                seconds: seconds.with_label_values(&[tier, operation]),
            }
        };
        Self(["get", "exists", "put", "delete", "fill"].map(series))
    }

    /// Gives the error, if it is a fault of the store's.
    pub fn record<'a>(&self, access: Access, took: Duration, result: Result<u64, &'a Error>) -> Option<&'a Error> {
        let Series { results: [ok, miss, failed], bytes, seconds } = &self.0[access as usize];
        let (counter, fault) = match result.map_err(|error| error.status) {
            Ok(_) => (ok, None),
            Err(Status::Cancelled) => return None,
            Err(Status::NotFound | Status::Conflict | Status::SizeMismatch) => (miss, None),
            Err(_) => (failed, result.err()),
        };
        counter.inc();
        seconds.observe(took.as_secs_f64());
        bytes.inc_by(result.unwrap_or(0));
        fault
    }
}
