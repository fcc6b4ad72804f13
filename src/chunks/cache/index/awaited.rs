//! What a handle can sleep until, whichever process brings it about.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use crate::chunks::cache::file::CacheFile;
use crate::chunks::cache::format::{AWAITED, Region};

/// Each has its bit set in the shared word while somebody waits for it.
#[derive(Clone, Copy, PartialEq)]
pub enum Event {
    Unlocked = 1,
    /// A writer has changed or repaired the index, or a put has abandoned its pages.
    Changed = 2,
    ClaimEnded = 4,
    UploadEnded = 8,
}

const ALL_EVENTS: u64 = 15;

impl CacheFile {
    /// Gives what the shared word holds until the event.
    pub fn expect(&self, event: Event) -> u64 {
        let old = self.words(Region::Header).update(AWAITED, |word| Some(word | event as u64));
        fence(SeqCst);
        old | event as u64
    }

    /// It costs one read unless somebody waits. All who do are woken, and say again what they expect.
    pub fn announce(&self, event: Event) {
        fence(SeqCst);
        let header = self.words(Region::Header);
        if header.get(AWAITED) & event as u64 != 0 {
            header.update(AWAITED, |word| Some((word | ALL_EVENTS).wrapping_add(1)));
            self.index.wake_sleepers(AWAITED);
        }
    }
}
