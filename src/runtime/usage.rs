//! The metrics that every request of every service leaves behind.

use std::time::Duration;

use prometheus::{HistogramVec, IntCounterVec};

use super::metrics::{Gauge, Metrics};
use super::{Request, Status};

pub(super) struct Usage {
    pub in_flight: Gauge,
    requests: IntCounterVec,
    items: IntCounterVec,
    bytes: IntCounterVec,
    seconds: HistogramVec,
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
        }
    }

    pub fn record(&self, service: &str, operation: &str, request: &Request, status: Status, took: Duration) {
        self.requests.with_label_values(&[service, operation, status.name()]).inc();
        self.seconds.with_label_values(&[service, operation]).observe(took.as_secs_f64());
        let mut bytes = 0u64;
        for item in &request.items {
            let (status, size) = item.get().map_or((status, 0), |outcome| (outcome.status, outcome.bytes));
            self.items.with_label_values(&[service, operation, status.name()]).inc();
            bytes = bytes.saturating_add(if status == Status::Ok { size } else { 0 });
        }
        self.bytes.with_label_values(&[service, operation]).inc_by(bytes);
    }
}
