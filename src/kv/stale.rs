//! The keys whose copy in a tier is damaged, or could not be replaced or deleted. They are not read from there until a
//! later change has succeeded.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use lru::LruCache;
use parking_lot::Mutex;

const MOST_KEYS: usize = 65536;
/// Of the Bloom filter. After a million keys, it takes one sound copy in twenty for stale.
const FILTER_BITS: usize = 1 << 23;

#[derive(Default)]
pub struct StaleKeys {
    /// Counts the marks, and so tells whether a change began after one.
    clock: AtomicU64,
    /// Made with the first mark, so that a healthy tier takes no lock.
    table: OnceLock<Mutex<Table>>,
}

struct Table {
    /// When each key was marked. `None` overrules the filter, for a key that has been changed since.
    recent: LruCache<String, Option<u64>>,
    /// A Bloom filter of the marked keys that no longer fit there, and the latest of their marks.
    overflow: Vec<u64>,
    overflowed_at: u64,
}

fn filter_bits(key: &str) -> [(usize, u64); 2] {
    let hash = blake3::hash(key.as_bytes());
    let bits = [0, 1].map(|word| u32::from_le_bytes(hash.as_bytes().as_chunks().0[word]) as usize % FILTER_BITS);
    bits.map(|bit| (bit / 64, 1 << (bit % 64)))
}

impl Table {
    fn marked_at(&self, key: &str) -> Option<u64> {
        let has_overflowed = || filter_bits(key).iter().all(|(word, bit)| self.overflow[*word] & bit != 0);
        let overflow = || (!self.overflow.is_empty() && has_overflowed()).then_some(self.overflowed_at);
        self.recent.peek(key).copied().unwrap_or_else(overflow)
    }

    fn set(&mut self, key: &str, marked_at: Option<u64>) {
        self.recent.put(key.to_owned(), marked_at);
        if self.recent.len() > MOST_KEYS
            && let Some((oldest, Some(marked_at))) = self.recent.pop_lru()
        {
            self.overflow.resize(FILTER_BITS / 64, 0);
            filter_bits(&oldest).iter().for_each(|(word, bit)| self.overflow[*word] |= bit);
            self.overflowed_at = self.overflowed_at.max(marked_at);
        }
    }
}

impl StaleKeys {
    /// True if no key has ever been marked.
    pub fn is_empty(&self) -> bool {
        self.table.get().is_none()
    }

    pub fn contains(&self, key: &str) -> bool {
        self.table.get().is_some_and(|table| table.lock().marked_at(key).is_some())
    }

    pub fn mark(&self, key: &str) {
        let new = || Mutex::new(Table { recent: LruCache::unbounded(), overflow: Vec::new(), overflowed_at: 0 });
        self.table.get_or_init(new).lock().set(key, Some(self.clock.fetch_add(1, SeqCst) + 1));
    }

    pub fn now(&self) -> u64 {
        self.clock.load(SeqCst)
    }

    /// A put or a delete that `began` then has succeeded.
    pub fn clear(&self, key: &str, began: u64) {
        if let Some(mut table) = self.table.get().map(Mutex::lock)
            && table.marked_at(key).is_some_and(|marked_at| marked_at <= began)
        {
            table.set(key, None);
        }
    }
}
