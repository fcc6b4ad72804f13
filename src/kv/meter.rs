//! What each tier, and the store behind them, has been asked and how it answered.

use std::sync::Arc;
use std::time::Duration;

use prometheus::local::LocalHistogram;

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
pub struct Meter([Arc<Series>; 5]);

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
        Self(["get", "exists", "put", "delete", "fill"].map(series).map(Arc::new))
    }

    pub fn tally(&self, access: Access) -> Tally {
        let series = self.0[access as usize].clone();
        Tally { seconds: series.seconds.local(), series, results: [0; 3], bytes: 0 }
    }
}

/// Adds up results, since the series' cache lines are shared. It passes them on when it is flushed or dropped.
pub struct Tally {
    series: Arc<Series>,
    results: [u64; 3],
    bytes: u64,
    seconds: LocalHistogram,
}

impl Tally {
    /// Gives the error, if it is a fault of the store's.
    pub fn record<'a>(&mut self, took: Duration, result: Result<u64, &'a Error>) -> Option<&'a Error> {
        let (kind, fault) = match result.map_err(|error| error.status) {
            Ok(_) => (0, None),
            Err(Status::Cancelled) => return None,
            Err(Status::NotFound | Status::Conflict | Status::SizeMismatch) => (1, None),
            Err(_) => (2, result.err()),
        };
        self.results[kind] += 1;
        self.bytes += result.unwrap_or(0);
        self.seconds.observe(took.as_secs_f64());
        fault
    }

    pub fn flush(&mut self) {
        self.seconds.flush();
        let counts = std::mem::take(&mut self.results).into_iter().zip(&self.series.results);
        let all = [(std::mem::take(&mut self.bytes), &self.series.bytes)].into_iter().chain(counts);
        all.filter(|(count, _)| *count > 0).for_each(|(count, counter)| counter.inc_by(count));
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.flush();
    }
}
