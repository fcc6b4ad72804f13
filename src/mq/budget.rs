//! Limits on queues. Nothing waits for room: a full queue is refused at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Settings;
use crate::runtime::metrics::Gauge;
use crate::runtime::units::format_size;
use crate::runtime::{Result, Status};

pub struct Budget {
    used: AtomicUsize,
    limit: usize,
    gauge: Gauge,
}

impl Budget {
    pub fn new(limit: usize, gauge: &Gauge) -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), limit, gauge: gauge.clone() })
    }

    /// An empty budget admits any amount, so that a message which is allowed at all can get through.
    pub fn charge(self: &Arc<Self>, amount: usize) -> Option<Charge> {
        let add = |used: usize| Some(used + amount).filter(|total| used == 0 || amount == 0 || *total <= self.limit);
        self.used.fetch_update(Relaxed, Relaxed, add).ok()?;
        self.gauge.add(amount as i64);
        Some(Charge { budget: self.clone(), amount })
    }
}

/// Gives its amount back when dropped.
pub struct Charge {
    budget: Arc<Budget>,
    amount: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.amount, Relaxed);
        self.budget.gauge.sub(self.amount as i64);
    }
}

/// The gauges that one side's queues add to.
#[derive(Clone)]
pub struct Gauges {
    pub calls: Gauge,
    pub bytes: Gauge,
}

impl Gauges {
    pub fn new(metrics: &crate::runtime::metrics::Metrics, side: &str) -> Self {
        let labels = [("side", side)];
        Self {
            calls: metrics.gauge("ferry_mq_queued_calls", "Calls that are waiting or being handled.", &labels),
            bytes: metrics.gauge("ferry_mq_queued_bytes", "Bytes of payloads and replies that are held.", &labels),
        }
    }
}

/// The room in one queue of calls.
pub struct Quota {
    calls: Arc<Budget>,
    bytes: Arc<Budget>,
}

impl Quota {
    pub fn new(settings: &Settings, gauges: &Gauges) -> Self {
        Self {
            calls: Budget::new(settings.queue_size, &gauges.calls),
            bytes: Budget::new(settings.queue_bytes, &gauges.bytes),
        }
    }

    pub fn calls(&self) -> usize {
        self.calls.used.load(Relaxed)
    }

    /// The charges for one call and for its bytes.
    pub fn admit(&self, bytes: usize) -> Result<(Charge, Charge)> {
        let full =
            |limit: String, option| Status::Busy.error(format!("the queue is full at {limit} (option {option})"));
        let call = self.calls.charge(1).ok_or_else(|| full(format!("{} calls", self.calls.limit), "queue_size"))?;
        let bytes =
            self.bytes.charge(bytes).ok_or_else(|| full(format_size(self.bytes.limit as u64), "queue_bytes"))?;
        Ok((call, bytes))
    }
}
