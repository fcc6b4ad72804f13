//! Entries that are being written. One that is in the table meanwhile is a claim: others wait for it and do not fetch.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Entry, Event, KeyHash, LAST_USED, PENDING, SEAL};
use crate::chunks::cache::file::CacheFile;
use crate::chunks::cache::format::{HAS_ABANDONED, Region};

/// In the low bits of a verdict.
const NOT_SHARED: u64 = 2;

/// An entry and its pages, which nobody takes while this lives. Dropping it abandons them unless they were published.
pub struct Reservation {
    pub file: Arc<CacheFile>,
    /// As it is while it is pending. No seal covers it in the file then, so its fields come from here.
    pub(super) entry: Mutex<Entry>,
    pub(super) is_claim: bool,
}

impl Reservation {
    pub(super) fn entry(&self) -> Entry {
        *self.entry.lock()
    }

    /// Tells it from every other. Those who wait see it as their entry's `created`.
    pub fn number(&self) -> u64 {
        self.entry().record.created
    }

    /// Tells those who wait for this claim to fetch for themselves.
    pub fn stop_sharing(&self) {
        let own = self.entry();
        self.file.soon(move |file| {
            file.words(Region::Verdicts).set(file.verdict_place(&own), own.record.created << 2 | NOT_SHARED);
            file.announce(Event::ClaimEnded);
        });
    }

    /// Lets another claim the key, unless this has been published, and wakes those who wait. Its pages stay its own.
    pub fn withdraw(&self) {
        let own = self.entry();
        self.file.soon(move |file| {
            if file.is_reserved(&own) {
                file.unlink(&own);
            }
            file.announce(Event::ClaimEnded);
        });
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let own = self.entry();
        if self.is_claim {
            self.file.claims.lock().remove(&own.record.created);
        }
        self.file.soon(move |file| {
            if let (true, Ok(words)) = (file.is_reserved(&own), file.entry_words(own.id)) {
                file.unlink(&own);
                words.replace(SEAL, own.seal, PENDING);
                file.words(Region::Header).update(HAS_ABANDONED, |_| Some(1));
                file.announce(Event::Changed);
            }
        });
    }
}

/// What has become of another's claim.
pub enum Holder {
    /// It stands. The number changes while its process runs.
    Working {
        heartbeat: u64,
    },
    Done,
    /// Those who wait are to fetch for themselves.
    NotSharing,
}

impl CacheFile {
    /// False if a reservation's entry has been published, or a repair has taken it away.
    pub(super) fn is_reserved(&self, own: &Entry) -> bool {
        let now = self.entry(own.id).filter(|now| now.seal == own.seal && now.record.created == own.record.created);
        // A put or a delete cannot find a claim whose hash is damaged, so one may have overtaken it.
        if now.is_some_and(|now| now.record.hash != own.record.hash) {
            self.unlink(own);
        }
        now.is_some()
    }

    /// A later claim may overwrite it. A waiter who comes too late just looks again.
    fn verdict_place(&self, claim: &Entry) -> usize {
        claim.id as usize % self.words(Region::Verdicts).len()
    }

    pub fn find_claim(&self, hash: KeyHash) -> Option<Entry> {
        self.slots_of(hash).map(|(_, entry)| entry).find(|entry| entry.is_pending() && entry.seal != PENDING)
    }

    /// On a disk, a claim that this handle has dropped keeps its slot for a moment. A get would wait for itself.
    pub fn has_given_up(&self, claim: &Entry) -> bool {
        claim.seal == PENDING | self.owner && !self.claims.lock().contains_key(&claim.record.created)
    }

    pub fn holder(&self, claim: &Entry) -> Holder {
        let stands = self.find_claim(claim.record.hash).is_some_and(|now| now.record.created == claim.record.created);
        let verdict = self.words(Region::Verdicts).get(self.verdict_place(claim)) ^ claim.record.created << 2;
        match self.entry_words(claim.id) {
            _ if verdict == NOT_SHARED => Holder::NotSharing,
            Ok(words) if stands => Holder::Working { heartbeat: words.get(LAST_USED) },
            _ => Holder::Done,
        }
    }

    pub fn is_holder_alive(&self, claim: &Entry) -> bool {
        self.is_alive(claim.seal & !PENDING)
    }

    /// Shows that this process is not frozen.
    pub fn beat(&self) {
        let claims: Vec<_> = self.claims.lock().values().copied().collect();
        for words in claims.into_iter().flat_map(|id| self.entry_words(id)) {
            if words.get(SEAL) == PENDING | self.owner {
                words.add(LAST_USED, 1);
            }
        }
    }
}
