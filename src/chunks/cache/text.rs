//! A chunk's record, as an entry of the index and its text keep it.
//!
//! No seal covers the text, and compressed bytes are useless without it. So their entry has the checksum of the text,
//! which has theirs.

use std::time::Duration;

use super::file::CacheFile;
use super::index::{Entry, Publication};
use super::read::ATTEMPTS;
use crate::chunks::Record;
use crate::memory::Crc;
use crate::runtime::{Result, Status};

impl Publication {
    pub(super) fn of(record: &Record) -> Self {
        let layers = record.layers_text().unwrap_or_default();
        match record.encoding_text().map(|checksum| format!("{checksum} {layers}")) {
            Some(text) => {
                Self { crc: Crc::of_bytes(text.as_bytes()).value, layers: text, is_compressed: true, ..Self::default() }
            }
            None => Self { crc: record.crc.expect("it has been summed"), layers, ..Self::default() },
        }
    }
}

impl CacheFile {
    /// With its checksum, and with its layers at least if they are wanted. An error if it is damaged, or has changed.
    pub(super) fn record_of(&self, entry: &Entry, wants_layers: bool) -> Result<Record> {
        let (size, crc, is_compressed) = (entry.record.size, entry.record.crc, entry.record.is_compressed);
        let text = (wants_layers || is_compressed).then(|| self.layers_of(entry)).flatten();
        if !is_compressed {
            return Record::from_stored(size, Some(crc), None, text.as_deref());
        }
        let sound = text.as_deref().filter(|text| Crc::of_bytes(text.as_bytes()).value == crc);
        let damaged = || Status::Corrupt.error("its entry in the index is damaged");
        let (checksum, layers) = sound.and_then(|text| text.split_once(' ')).ok_or_else(damaged)?;
        Record::from_stored(size, Some(crc), Some(checksum), Some(layers).filter(|_| wants_layers))
    }

    /// For a lookup, which does not miss a key whose chunk is replaced meanwhile.
    #[inline]
    pub(super) fn read_record(&self, found: &Entry, ttl: Option<Duration>, wants_layers: bool) -> Option<Record> {
        if !wants_layers && !found.record.is_compressed {
            return Some(Record { crc: Some(found.record.crc), ..Record::of_size(found.record.size) });
        }
        let again = |entry: &Entry| (!self.is_unchanged(entry)).then(|| self.find(entry.record.hash, ttl))?;
        let mut attempts = std::iter::successors(Some(*found), again).take(ATTEMPTS);
        attempts.find_map(|entry| self.record_of(&entry, wants_layers).ok())
    }

    /// Of the original bytes, if that can be told.
    pub(super) fn size_of(&self, entry: &Entry) -> u64 {
        self.record_of(entry, false).map_or(entry.record.size, |record| record.size)
    }
}
