//! What is stored: the bare chunk under its key, and a record of its checksum under a sibling key in the same slot.
//!
//! Both get the same expiry, however distant. Another program's `SET` clears or changes the chunk's and leaves the
//! record's, which tells a chunk that was overwritten from one that was damaged. The expiry is also all that is left
//! to tell who wrote a chunk whose record was evicted, so Ferry's is either distant or on a millisecond of its own.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::slots::{SLOTS, slot_of};
use crate::runtime::fork::PerProcess;

/// In the name of every record, and of no chunk.
pub const RECORD_MARK: &str = "#ferry-crc";
/// The expiry of a chunk that has no `ttl`: a hundred years.
pub const LONGEST_TTL: Duration = Duration::from_secs(100 * 365 * 86400);
/// What a delete in a tier leaves in the record's place, so that a fill which read the chunk earlier does not undo it.
pub const TOMBSTONE: &[u8] = b"deleted";
pub const TOMBSTONE_TTL: Duration = Duration::from_secs(120);
/// The millisecond of each second on which Ferry's chunks expire.
const EXPIRY_MARK: u64 = 357;
/// A shorter `ttl` would suffer from being rounded to the mark.
const LEAST_MARKED_TTL: Duration = Duration::from_secs(10);
/// Resharding moves the two keys one by one, which lets their expiries drift a little.
const EXPIRY_DRIFT_MS: u64 = 1000;

/// For each slot, the least number whose digits hash to it.
static TAGS: PerProcess<Vec<u32>> = PerProcess::new(|| {
    let (mut tags, mut missing, mut number) = (vec![u32::MAX; SLOTS], SLOTS, 0u32);
    while missing > 0 {
        let tag = &mut tags[slot_of(&number.to_string())];
        if *tag == u32::MAX {
            (*tag, missing) = (number, missing - 1);
        }
        number += 1;
    }
    tags
});

pub struct KeyNames {
    pub chunk: String,
    pub record: String,
    pub slot: usize,
}

impl KeyNames {
    pub fn new(chunk: String) -> Self {
        let slot = slot_of(&chunk);
        // It starts with the chunk's name, so that an ACL's pattern covers both, unless a stray `{` there hides the tag.
        let mut record = [&chunk, RECORD_MARK, "{", itoa::Buffer::new().format(TAGS[slot]), "}"].concat();
        if chunk.contains('{') && slot_of(&record) != slot {
            record = format!("{{{}}}{RECORD_MARK}{chunk}", TAGS[slot]);
        }
        Self { chunk, record, slot }
    }
}

/// The checksum's text, the milliseconds since 1970, and then any text of the layers.
pub fn new_record(checksum: &str, layers: Option<String>) -> String {
    let layers = layers.map(|layers| format!(" {layers}"));
    format!("{checksum} {}{}", now_ms(), layers.unwrap_or_default())
}

pub fn now_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

pub fn needs_mark(ttl: Duration) -> bool {
    (LEAST_MARKED_TTL..=LONGEST_TTL / 2).contains(&ttl)
}

/// The last two words of a `SET`. With the server's time, the expiry is rounded down to the mark.
pub fn expiry_words(ttl: Duration, server_ms: Option<u64>) -> (&'static [u8], String) {
    let ttl = ttl.as_millis() as u64;
    match server_ms {
        Some(now) => (b"PXAT", ((now + ttl - EXPIRY_MARK) / 1000 * 1000 + EXPIRY_MARK).to_string()),
        None => (b"PX", ttl.to_string()),
    }
}

/// Whether Ferry could have set an expiry that has this long left, and ends at this time if the server tells that.
pub fn may_be_ours(left: Duration, at_ms: Option<u64>) -> bool {
    !needs_mark(left) || at_ms.is_none_or(|at| at % 1000 == EXPIRY_MARK)
}

/// The stored checksum, when it was written or else 0, and the text of the layers.
pub fn split_record(record: &str) -> (&str, i64, &str) {
    let mut fields = record.split(' ');
    let mut next = || fields.next().unwrap_or_default();
    (next(), next().parse().unwrap_or(0), next())
}

/// Whether the record was written with the chunk, by the replies to `PTTL` for each.
pub fn expire_together(chunk_ttl: i64, record_ttl: i64) -> bool {
    chunk_ttl >= 0 && record_ttl >= 0 && chunk_ttl.abs_diff(record_ttl) <= EXPIRY_DRIFT_MS
}
