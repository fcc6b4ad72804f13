//! A bounded cache of what exists and how large it is. It answers `exists` only: a get always asks the store.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::memory::Layering;
use crate::runtime::metrics::{Counter, Metrics};
use crate::runtime::{Options, Result, Status, TtlCache};

/// A chunk's size and layering.
pub type Summary = (u64, Option<Layering>);

#[derive(Clone, Copy, PartialEq)]
enum Knowledge {
    Present(Summary),
    Missing,
    Unknown,
}

struct Facts {
    /// Each with the time at which it held.
    by_key: TtlCache<(Instant, Knowledge)>,
    /// The latest time of any that was evicted. A key that has none may have changed as late as that.
    forgotten: Option<Instant>,
}

impl Facts {
    fn newest(&self, key: &str) -> Option<(Instant, Knowledge)> {
        self.by_key.peek(key).copied().or(self.forgotten.map(|when| (when, Knowledge::Unknown)))
    }

    fn insert(&mut self, key: String, held: Instant, fact: Knowledge, lifetime: Duration) {
        self.forgotten = self.forgotten.max(self.by_key.victim_of(&key).map(|(when, _)| *when));
        self.by_key.insert(key, (held, fact), 0, Some(held + lifetime));
    }
}

pub struct SizeCache {
    facts: Option<Mutex<Facts>>,
    hit_lifetime: Duration,
    miss_lifetime: Duration,
    answered: Counter,
    unanswered: Counter,
}

impl SizeCache {
    pub fn new(options: &mut Options, metrics: &Metrics) -> Result<Self> {
        let capacity = options.count("size_cache_entries", 65536, 0..=1 << 28)?;
        let lookups =
            |result| metrics.counter("ferry_kv_size_cache_total", "Lookups in the size cache.", &[("result", result)]);
        Ok(Self {
            facts: (capacity > 0).then(|| Mutex::new(Facts { by_key: TtlCache::new(capacity, 0), forgotten: None })),
            hit_lifetime: options.duration("hit_ttl", Duration::from_secs(30))?,
            miss_lifetime: options.duration("miss_ttl", Duration::from_secs(1))?,
            answered: lookups("hit"),
            unanswered: lookups("miss"),
        })
    }

    /// `Some(None)` if the key is known to be missing.
    pub fn get(&self, key: &str) -> Option<Option<Summary>> {
        let answer = match self.facts.as_ref()?.lock().by_key.get(key) {
            Some((_, Knowledge::Present(summary))) => Some(Some(*summary)),
            Some((_, Knowledge::Missing)) => Some(None),
            _ => None,
        };
        if answer.is_some() { &self.answered } else { &self.unanswered }.inc();
        answer
    }

    /// True if the key was there lately. It is only a hint, and is not counted.
    pub fn has(&self, key: &str) -> bool {
        self.facts
            .as_ref()
            .is_some_and(|facts| matches!(facts.lock().by_key.get(key), Some((_, Knowledge::Present(_)))))
    }

    /// Takes note of a read that began at `asked`. An error that says nothing of the object is never kept as a miss.
    pub fn learn(&self, key: String, asked: Instant, result: Result<Summary, Status>) {
        let fact = match result {
            Ok(summary) => Knowledge::Present(summary),
            Err(Status::NotFound) => Knowledge::Missing,
            Err(_) => Knowledge::Unknown,
        };
        self.record(key, asked, fact);
    }

    /// Call before a put or a delete. Unless it is told of success, the key becomes unknown: a write that failed or
    /// was cancelled may still have taken effect.
    pub fn changing<'a>(&'a self, key: &'a str) -> Change<'a> {
        Change { sizes: self, key, began: Instant::now(), outcome: Knowledge::Unknown }
    }

    fn record(&self, key: String, held: Instant, fact: Knowledge) {
        let Some(mut facts) = self.facts.as_ref().map(Mutex::lock) else { return };
        // If something was learnt while this read was under way and they disagree, either may be the stale one.
        let (held, fact) = match facts.newest(&key) {
            Some((newest, known)) if newest >= held => (newest, if known == fact { fact } else { Knowledge::Unknown }),
            _ => (held, fact),
        };
        facts.insert(key, held, fact, self.lifetime(fact));
    }

    fn lifetime(&self, fact: Knowledge) -> Duration {
        if fact == Knowledge::Missing { self.miss_lifetime } else { self.hit_lifetime }
    }
}

pub struct Change<'a> {
    sizes: &'a SizeCache,
    key: &'a str,
    began: Instant,
    outcome: Knowledge,
}

impl Change<'_> {
    pub fn succeeded(mut self, summary: Option<Summary>) {
        self.outcome = summary.map_or(Knowledge::Missing, Knowledge::Present);
    }
}

impl Drop for Change<'_> {
    fn drop(&mut self) {
        let Some(mut facts) = self.sizes.facts.as_ref().map(Mutex::lock) else { return };
        // If something else touched the key meanwhile, only the store knows which came last.
        let overlapped = facts.newest(self.key).is_some_and(|(newest, _)| newest >= self.began);
        let (now, fact) = (Instant::now(), if overlapped { Knowledge::Unknown } else { self.outcome });
        facts.insert(self.key.to_owned(), now, fact, self.sizes.lifetime(fact));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_read_does_not_bring_back_a_size_whose_change_was_evicted() {
        let mut options = Options::parse("test", ["size_cache_entries=1"]).unwrap();
        let (sizes, asked) = (SizeCache::new(&mut options, &Metrics::default()).unwrap(), Instant::now());
        for key in ["replaced", "other"] {
            tokio::time::advance(Duration::from_millis(1)).await;
            sizes.changing(key).succeeded(Some((2, None)));
        }
        assert_eq!(sizes.get("other"), Some(Some((2, None))));
        sizes.learn("replaced".into(), asked, Ok((1, None)));
        assert_eq!(sizes.get("replaced"), None);
    }
}
