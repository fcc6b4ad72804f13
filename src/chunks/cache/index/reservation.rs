//! Entries that are being written. One that is in the table meanwhile is a claim: others wait for it and do not fetch.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::{Entry, KeyHash, LAST_USED, PENDING, SEAL};
use crate::chunks::Verdict;
use crate::chunks::cache::file::{CacheFile, Word};
use crate::chunks::cache::format::{HAS_ABANDONED, Region};

/// In the low bits of a verdict.
const NOT_SHARED: u64 = 2;

/// An entry and its pages, which nobody takes while this lives. Dropping it abandons them unless they were published.
pub struct Reservation {
    pub file: Arc<CacheFile>,
    pub(super) entry: Entry,
    /// Its size and its first page, once it has pages.
    pub(super) extent: Mutex<(u64, u32)>,
    pub(super) is_claim: bool,
}

impl Reservation {
    /// The entry, unless it has been published, or a repair has taken it away. No seal covers a pending entry in the
    /// file, so its fields come from here.
    pub(super) fn current(&self) -> Option<Entry> {
        let is_same = |now: &Entry| now.seal == self.entry.seal && now.record.created == self.entry.record.created;
        let mut own = self.entry;
        (own.record.size, own.record.first_page) = *self.extent.lock();
        let now = self.file.entry(own.id).filter(is_same)?;
        // A put or a delete cannot find a claim whose hash is damaged, so one may have overtaken it.
        if now.record.hash != own.record.hash {
            self.file.unlink(&own);
        }
        Some(own)
    }

    /// Tells it from every other. Those who wait see it as their entry's `created`.
    pub fn number(&self) -> u64 {
        self.entry.record.created
    }

    /// Tells those who wait for this claim to fetch for themselves.
    pub fn stop_sharing(&self) {
        self.file.verdict_word(&self.entry).set(self.entry.record.created << 2 | NOT_SHARED);
    }

    /// Lets another claim the key, unless this has been published. Its pages stay its own.
    pub fn withdraw(&self) {
        self.current().inspect(|entry| self.file.unlink(entry));
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.is_claim {
            self.file.claims.lock().remove(&self.entry.id);
        }
        if let Some((entry, words)) = self.current().zip(self.file.entry_words(self.entry.id)) {
            self.file.unlink(&entry);
            words[SEAL].replace(entry.seal, PENDING);
            self.file.words(Region::Header)[HAS_ABANDONED].set(1);
        }
    }
}

/// What has become of another's claim.
pub enum Holder {
    /// It stands. The number changes while its process runs.
    Working {
        heartbeat: u64,
    },
    Done(Verdict),
}

impl CacheFile {
    /// A later claim may overwrite it. A waiter who comes too late just looks again.
    fn verdict_word(&self, claim: &Entry) -> &Word {
        let words = self.words(Region::Verdicts);
        &words[claim.id as usize % words.len()]
    }

    pub fn find_claim(&self, hash: KeyHash) -> Option<Entry> {
        self.slots_of(hash).map(|(_, entry)| entry).find(|entry| entry.is_pending() && entry.seal != PENDING)
    }

    pub fn holder(&self, claim: &Entry) -> Holder {
        let stands = self.find_claim(claim.record.hash).is_some_and(|now| now.record.created == claim.record.created);
        let verdict = self.verdict_word(claim).get() ^ claim.record.created << 2;
        match self.entry_words(claim.id) {
            _ if (1..=NOT_SHARED).contains(&verdict) => Holder::Done(Verdict::NotShared),
            Some(words) if stands => Holder::Working { heartbeat: words[LAST_USED].get() },
            _ => Holder::Done(Verdict::LookAgain),
        }
    }

    pub fn is_holder_alive(&self, claim: &Entry) -> bool {
        self.is_alive(claim.seal & !PENDING)
    }

    /// Shows that this process is not frozen.
    pub fn beat(&self) {
        for words in self.claims.lock().iter().filter_map(|id| self.entry_words(*id)) {
            if words[SEAL].get() == PENDING | self.owner {
                words[LAST_USED].0.fetch_add(1, Relaxed);
            }
        }
    }
}
