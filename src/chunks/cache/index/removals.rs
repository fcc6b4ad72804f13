//! A ring of the latest evictions and deletes, from which a process learns of those that any process made.
//!
//! It holds only hints: a reader looks the key up before it believes one.

use super::KeyHash;
use crate::chunks::cache::file::CacheFile;
use crate::chunks::cache::format::{REMOVAL_WORDS, Region};

/// The ring follows it. In the header, each change of it would make a disk's writer drop the blocks that it keeps.
const COUNT: usize = 0;

/// The checksum tells it from damage, and from what another lap has left in its place.
fn word(number: u64, fingerprint: u32) -> u64 {
    let check = crc_fast::crc32_iscsi([number, fingerprint.into()].map(u64::to_le_bytes).as_flattened());
    u64::from(fingerprint) << 32 | u64::from(check)
}

fn place(number: u64) -> usize {
    1 + (number % REMOVAL_WORDS as u64) as usize
}

impl KeyHash {
    pub fn fingerprint(self) -> u32 {
        self.0[0] as u32
    }
}

impl CacheFile {
    /// After the key's slot has been cleared.
    pub(super) fn note_removal(&self, hash: KeyHash) {
        let number = self.words(Region::Removals).add(COUNT, 1);
        self.words(Region::Removals).set(place(number), word(number, hash.fingerprint()));
    }

    pub fn removal_count(&self) -> u64 {
        self.words(Region::Removals).get(COUNT)
    }

    /// The fingerprint of the key that removal `number` took. `None` if that has yet to be written, or is lost.
    pub fn removal(&self, number: u64) -> Option<u32> {
        let found = self.words(Region::Removals).get(place(number));
        Some((found >> 32) as u32).filter(|fingerprint| word(number, *fingerprint) == found)
    }
}
