//! The metrics that every request of every service leaves behind.

use std::time::Duration;

use parking_lot::RwLock;
use prometheus::{Histogram, HistogramVec, IntCounterVec};

use super::metrics::{Counter, Gauge, Metrics};
use super::request::Outcome;
use super::{Request, Status};

/// A service, an operation and a status.
type Kind = (&'static str, &'static str, Status);

/// Where requests of one kind are counted.
struct Series {
    requests: Counter,
    bytes: Counter,
    seconds: Histogram,
    /// For the items that share the request's status, which `Partial` ones never do.
    items: Option<Counter>,
}

pub(super) struct Usage {
    pub in_flight: Gauge,
    requests: IntCounterVec,
    items: IntCounterVec,
    bytes: IntCounterVec,
    seconds: HistogramVec,
    /// The few kinds that have occurred. Finding a series by its labels hashes them each time.
    known: RwLock<Vec<(Kind, Series)>>,
}

impl Usage {
    pub fn new(metrics: &Metrics) -> Self {
        let labels = ["service", "operation", "status"];
        Self {
            in_flight: metrics.gauge("ferry_requests_in_flight", "Requests submitted and not yet delivered.", &[]),
            requests: metrics.counters("ferry_requests_total", "Completed requests.", &labels),
            items: metrics.counters("ferry_items_total", "Items of completed requests.", &labels),
            bytes: metrics.counters(
                "ferry_item_bytes_total",
                "Sum of the sizes of the items that succeeded.",
                &labels[..2],
            ),
            seconds: metrics.seconds("ferry_request_seconds", "Time from submit to completion.", &labels[..2]),
            known: RwLock::default(),
        }
    }

    pub fn record(&self, kind: Kind, request: &Request, took: Duration) {
        let (known, (service, operation, status)) = (self.known.read(), kind);
        let Some((_, series)) = known.iter().find(|(other, _)| *other == kind) else {
            drop(known);
            self.learn(kind);
            return self.record(kind, request, took);
        };
        series.requests.inc();
        series.seconds.observe(took.as_secs_f64());
        let (mut bytes, mut outcomes) = (0u64, (0..request.items.len()).map(|index| request.outcome(index)).peekable());
        let status_of = |outcome: &Option<Outcome>| outcome.map_or(status, |outcome| outcome.status);
        while let Some(own) = outcomes.peek().map(status_of) {
            let mut count = 0;
            while let Some(outcome) = outcomes.next_if(|outcome| status_of(outcome) == own) {
                bytes = bytes.saturating_add(outcome.filter(|_| own == Status::Ok).map_or(0, |outcome| outcome.bytes));
                count += 1;
            }
            match &series.items {
                Some(items) if own == status => items.inc_by(count),
                _ => self.items.with_label_values(&[service, operation, own.name()]).inc_by(count),
            }
        }
        series.bytes.inc_by(bytes);
    }

    /// Two threads may both add a kind. The copies name the same series.
    fn learn(&self, kind @ (service, operation, status): Kind) {
        let labels = [service, operation, status.name()];
        let series = Series {
            requests: self.requests.with_label_values(&labels),
            bytes: self.bytes.with_label_values(&labels[..2]),
            seconds: self.seconds.with_label_values(&labels[..2]),
            items: (status != Status::Partial).then(|| self.items.with_label_values(&labels)),
        };
        self.known.write().push((kind, series));
    }
}
