//! A bounded cache of what exists and how large it is. It answers `exists` only: a get always asks the store.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

use crate::runtime::metrics::{Counter, Metrics};
use crate::runtime::{Options, Result, Status};

#[derive(Clone, Copy, PartialEq)]
enum Fact {
    Size(u64),
    Missing,
    Unknown,
}

pub struct Sizes {
    /// Each fact with the time at which it held.
    facts: Option<Mutex<LruCache<String, (Instant, Fact)>>>,
    hit_lifetime: Duration,
    miss_lifetime: Duration,
    answered: Counter,
    unanswered: Counter,
}

impl Sizes {
    pub fn new(options: &mut Options, metrics: &Metrics) -> Result<Self> {
        let capacity = NonZeroUsize::new(options.count("size_cache_entries", 65536, 0..=1 << 28)?);
        let lookups =
            |result| metrics.counter("ferry_kv_size_cache_total", "Lookups in the size cache.", &[("result", result)]);
        let empty = |capacity| {
            // This way it allocates as it fills, not up front.
            let mut facts = LruCache::unbounded();
            facts.resize(capacity);
            Mutex::new(facts)
        };
        Ok(Self {
            facts: capacity.map(empty),
            hit_lifetime: options.duration("hit_ttl", Duration::from_secs(30))?,
            miss_lifetime: options.duration("miss_ttl", Duration::from_secs(1))?,
            answered: lookups("hit"),
            unanswered: lookups("miss"),
        })
    }

    /// `Some(None)` if the key is known to be missing.
    pub fn get(&self, key: &str) -> Option<Option<u64>> {
        let answer = match self.facts.as_ref()?.lock().get(key) {
            Some((held, Fact::Size(size))) if held.elapsed() < self.hit_lifetime => Some(Some(*size)),
            Some((held, Fact::Missing)) if held.elapsed() < self.miss_lifetime => Some(None),
            _ => None,
        };
        if answer.is_some() { &self.answered } else { &self.unanswered }.inc();
        answer
    }

    /// Takes note of a read that began at `asked`. An error that says nothing of the object is never kept as a miss.
    pub fn learn(&self, key: String, asked: Instant, result: &Result<u64>) {
        let fact = match result {
            Ok(size) => Fact::Size(*size),
            Err(error) if error.status == Status::SizeMismatch => Fact::Size(error.size),
            Err(error) if error.status == Status::NotFound => Fact::Missing,
            Err(_) => Fact::Unknown,
        };
        self.record(key, asked, fact);
    }

    /// Call before a put or a delete. Unless it is told of success, the key becomes unknown: a write that failed or
    /// was cancelled may still have taken effect.
    pub fn changing<'a>(&'a self, key: &'a str) -> Change<'a> {
        Change { sizes: self, key, began: Instant::now(), outcome: Fact::Unknown }
    }

    fn record(&self, key: String, held: Instant, fact: Fact) {
        let Some(mut facts) = self.facts.as_ref().map(Mutex::lock) else { return };
        // If something was learnt while this read was under way and they disagree, either may be the stale one.
        let record = match facts.peek(&key) {
            Some(&(newest, known)) if newest > held => (newest, if known == fact { fact } else { Fact::Unknown }),
            _ => (held, fact),
        };
        facts.put(key, record);
    }
}

pub struct Change<'a> {
    sizes: &'a Sizes,
    key: &'a str,
    began: Instant,
    outcome: Fact,
}

impl Change<'_> {
    pub fn succeeded(mut self, size: Option<u64>) {
        self.outcome = size.map_or(Fact::Missing, Fact::Size);
    }
}

impl Drop for Change<'_> {
    fn drop(&mut self) {
        let Some(mut facts) = self.sizes.facts.as_ref().map(Mutex::lock) else { return };
        // If something else touched the key meanwhile, only the store knows which came last.
        let overlapped = facts.peek(self.key).is_some_and(|(newest, _)| *newest > self.began);
        facts.put(self.key.to_owned(), (Instant::now(), if overlapped { Fact::Unknown } else { self.outcome }));
    }
}
