//! How many chunks to fetch at once, so that the leading ones get the bandwidth first.
//!
//! Where each connection has a cap of its own, as on S3, all should run together. Where they share a link, running all
//! together makes them all finish late, and none by a deadline. As in BBR, the best delivery rate times the time that
//! one chunk takes alone says how many it takes to fill the link.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::transfer::Engine;

/// The margin over what fills the link, by which a link that has become faster is noticed.
const GAIN: f64 = 1.5;
/// A batch of fewer says nothing about sharing.
const LEAST_CROWD: usize = 4;
/// Running a chunk alone costs up to that chunk's time. It is done only in a batch that would take this long, or half
/// of its deadline.
const WORTH_MEASURING: Duration = Duration::from_millis(500);
const ALONE_VALID_FOR: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
struct Crowded {
    bytes_per_second: f64,
    /// How many chunks at once got no more than that.
    chunks: usize,
}

#[derive(Clone, Copy)]
struct Alone {
    size: u64,
    took: Duration,
    at: Instant,
}

#[derive(Default)]
pub struct Link(Mutex<(Option<Crowded>, Option<Alone>)>);

impl Link {
    /// Whether the first chunk of such a batch is to run alone, and be timed.
    pub fn is_worth_measuring(&self, size: u64, count: usize, timeout: Option<Duration>) -> bool {
        let (crowded, alone) = *self.0.lock();
        let long = WORTH_MEASURING.min(timeout.map_or(Duration::MAX, |timeout| timeout / 2));
        let is_long = |crowded: Crowded| size as f64 * count as f64 > crowded.bytes_per_second * long.as_secs_f64();
        count >= LEAST_CROWD && !alone.is_some_and(|alone| alone.is_valid_for(size)) && crowded.is_some_and(is_long)
    }

    /// How many chunks of this size fill it, if it is known to be shared.
    fn enough(&self, size: u64, best_now: f64) -> Option<usize> {
        let (crowded, alone) = *self.0.lock();
        let (crowded, alone) = (crowded?, alone.filter(|alone| alone.is_valid_for(size))?);
        let chunks = GAIN * crowded.bytes_per_second.max(best_now) * alone.took.as_secs_f64() / alone.size as f64;
        Some((chunks.ceil() as usize).max(2)).filter(|chunks| *chunks < crowded.chunks)
    }
}

impl Alone {
    fn is_valid_for(&self, size: u64) -> bool {
        (self.size / 2..=self.size * 2).contains(&size) && self.at.elapsed() < ALONE_VALID_FOR
    }
}

/// One batch's use of the link. Dropping it records what the batch has shown.
pub struct Run {
    link: Arc<Link>,
    size: u64,
    /// The most that it runs at once where the link is not shared.
    most: usize,
    is_ordered: bool,
    pub answered: AtomicUsize,
    best_rate: Mutex<f64>,
}

impl Run {
    pub fn new(link: Arc<Link>, size: u64, most: usize, is_ordered: bool) -> Self {
        Self { link, size, most, is_ordered, answered: AtomicUsize::new(0), best_rate: Mutex::new(0.0) }
    }

    pub fn window(&self) -> usize {
        self.limit().unwrap_or(self.most)
    }

    fn limit(&self) -> Option<usize> {
        self.is_ordered
            .then(|| self.link.enough(self.size, *self.best_rate.lock()))
            .flatten()
            .filter(|enough| *enough < self.most)
    }

    pub fn ran_alone(&self, took: Duration) {
        self.link.0.lock().1 = Some(Alone { size: self.size.max(1), took, at: Instant::now() });
    }

    /// Takes note of how fast all of the engine's reads went while this lived.
    pub fn sample<'a>(&'a self, engine: &'a Engine) -> impl Drop + 'a {
        struct Sample<'a>(&'a Mutex<f64>, &'a Engine, u64, u64, Instant);
        impl Drop for Sample<'_> {
            fn drop(&mut self) {
                let Self(best, engine, size, before, began) = *self;
                let (bytes, took) = (engine.received() - before, began.elapsed());
                // Less than a chunk may be a burst out of some buffer.
                if bytes >= size && !took.is_zero() {
                    let mut best = best.lock();
                    *best = best.max(bytes as f64 / took.as_secs_f64());
                }
            }
        }
        Sample(&self.best_rate, engine, self.size, engine.received(), Instant::now())
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let (limit, rate, answered) = (self.limit(), *self.best_rate.lock(), self.answered.load(Relaxed));
        let (chunks, enough) = (answered.min(self.window()), self.link.enough(self.size, 0.0));
        if answered < LEAST_CROWD || rate == 0.0 {
            return;
        }
        let (crowded, alone) = &mut *self.link.0.lock();
        let old = crowded.unwrap_or(Crowded { bytes_per_second: 0.0, chunks });
        // A lower rate counts only if there were enough chunks to have reached the old one.
        if rate > old.bytes_per_second || chunks >= enough.unwrap_or(old.chunks) {
            // If the server has slowed, and not the link, fewer at once would only make it worse.
            alone.take_if(|_| rate < old.bytes_per_second / GAIN);
            *crowded = Some(Crowded { bytes_per_second: rate, chunks: limit.map_or(chunks, |_| old.chunks) });
        }
    }
}
