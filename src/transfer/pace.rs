//! Holds a runtime's bulk transfers to one rate while an urgent read is under way, on any of its handles.
//!
//! Priorities order the connections of one handle, but all handles share the network and the processors. Frames are
//! paced, not parts, so that transfers which are already running give way at once.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::bulk_rate::{BulkRate, UsualTime};
use crate::memory::FRAME;
use crate::runtime::metrics::Counter;
use crate::runtime::units::{MIB, TIB, parse_size};
use crate::runtime::{Options, Result, Shared};

/// A frame this near its turn goes at once, since a timer would overshoot.
const SLACK: Duration = Duration::from_millis(2);
/// The rate gives way before a connection is left silent for longer, so that neither end takes it for a stall.
const LONGEST_WAIT: Duration = Duration::from_millis(250);

pub struct Pacer {
    urgent: AtomicUsize,
    none_urgent: Notify,
    /// And the time of the next turn.
    rate: Mutex<(BulkRate, Instant)>,
    waits: Counter,
}

/// Bulk work gives way until it is dropped.
pub struct BulkPause {
    pacer: Arc<Pacer>,
    began: Instant,
}

/// Paces one body. Small frames share a turn, or each would wait as long as a large one.
pub struct PacedBody {
    pacer: Arc<Pacer>,
    /// Bytes that have moved since its last turn. `None` before the first.
    unpaid: Option<usize>,
}

pub fn set_up(runtime: &Shared, options: &mut Options) -> Result<()> {
    let parse =
        |text: &str| parse_size(text.trim_end_matches("/s")).filter(|rate| (MIB..=TIB).contains(rate)).map(Some);
    let fixed = options.typed("bulk_rate", None, &"none", "a size from 1MiB to 1TiB", parse)?;
    runtime.attachment(|| Pacer {
        urgent: AtomicUsize::new(0),
        none_urgent: Notify::new(),
        rate: Mutex::new((BulkRate::new(fixed), Instant::now())),
        waits: runtime.metrics.counter(
            "ferry_store_bulk_pauses_total",
            "Times that a bulk transfer paused for KV gets.",
            &[],
        ),
    });
    Ok(())
}

impl Pacer {
    pub fn claim(self: &Arc<Self>) -> BulkPause {
        self.urgent.fetch_add(1, SeqCst);
        BulkPause { pacer: self.clone(), began: Instant::now() }
    }

    pub fn body(self: &Arc<Self>) -> PacedBody {
        PacedBody { pacer: self.clone(), unpaid: None }
    }

    /// When bulk work may move that many bytes, if it has to wait.
    fn book(&self, bytes: usize) -> Option<Instant> {
        let (now, is_paced, (rate, next_turn)) = (Instant::now(), self.urgent.load(SeqCst) > 0, &mut *self.rate.lock());
        let turn = (*next_turn).clamp(now, now + LONGEST_WAIT);
        let has_to_wait = is_paced && turn > now + SLACK;
        rate.note_bulk(now, is_paced, has_to_wait);
        if is_paced {
            *next_turn = turn + Duration::from_secs_f64(bytes as f64 / rate.bytes_per_second());
        }
        has_to_wait.then_some(turn)
    }
}

impl PacedBody {
    pub async fn pass(&mut self, bytes: usize) {
        let unpaid = self.unpaid.replace(0).map(|unpaid| unpaid + bytes);
        if unpaid.is_some_and(|unpaid| unpaid < FRAME as usize) {
            self.unpaid = unpaid;
            return;
        }
        // Made before the look at the count, so that the end of the last urgent read cannot be missed.
        let none_urgent = self.pacer.none_urgent.notified();
        if let Some(turn) = self.pacer.book(unpaid.unwrap_or(bytes)) {
            self.pacer.waits.inc();
            if timeout_at(turn, none_urgent).await.is_ok() {
                self.pacer.rate.lock().1 = Instant::now();
            }
        }
    }
}

impl Drop for PacedBody {
    fn drop(&mut self) {
        self.unpaid.map(|unpaid| self.pacer.book(unpaid));
    }
}

impl BulkPause {
    /// Its read has brought all its bytes.
    pub fn finish(self, usual: &mut UsualTime) {
        self.pacer.rate.lock().0.note_read(usual, self.began, Instant::now());
    }
}

impl Drop for BulkPause {
    fn drop(&mut self) {
        if self.pacer.urgent.fetch_sub(1, SeqCst) == 1 {
            self.pacer.none_urgent.notify_waiters();
        }
    }
}
