//! The checksum of a plain safetensors file. It covers the whole file, so it is put together from the sums of the header
//! and of the tensors, in whatever loads and order they arrive.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;

use crate::checkpoint::plan::Arrival;
use crate::memory::Crc;
use crate::runtime::Result;
use crate::store::Meta;

pub struct FileChecksum {
    url: String,
    stored: Result<u32>,
    size: u64,
    sums: Mutex<Sums>,
}

struct Sums {
    /// The header's, and each tensor's as it was last loaded.
    by_offset: BTreeMap<u64, Crc>,
    bytes: u64,
}

impl FileChecksum {
    /// `None` if the file has no checksum.
    pub fn of(url: String, meta: &Meta, header: Crc) -> Option<Self> {
        let stored = Crc::parse_stored(meta.checksum.as_deref()?).transpose()?;
        let sums = Sums { by_offset: BTreeMap::from([(0, header)]), bytes: header.len };
        Some(Self { url, stored, size: meta.size, sums: sums.into() })
    }

    /// It is `Ok` too while some tensor has never been loaded.
    fn add(&self, tensors: impl Iterator<Item = (u64, Crc)>) -> Result<()> {
        let Sums { by_offset, bytes } = &mut *self.sums.lock();
        for (offset, crc) in tensors {
            *bytes += if by_offset.insert(offset, crc).is_none() { crc.len } else { 0 };
        }
        if *bytes < self.size {
            return Ok(());
        }
        let whole = by_offset.values().copied().fold(Crc::default(), Crc::then);
        self.stored.clone().and_then(|stored| whole.check(stored)).map_err(|error| error.context(&self.url))
    }
}

/// The whole tensors that one load takes from a file with a checksum.
pub struct FileCheck<'a> {
    checksum: &'a FileChecksum,
    /// Of each item that has not ended.
    offsets: BTreeMap<usize, u64>,
    /// The load brings all that the checksum lacks, so no item succeeds before the last has arrived.
    completes: bool,
    held: Vec<(usize, u64, Arrival)>,
}

impl<'a> FileCheck<'a> {
    /// Each tensor is its item, its offset and its size.
    pub fn new(checksum: &'a FileChecksum, tensors: &[(usize, u64, u64)]) -> Self {
        let sums = checksum.sums.lock();
        let new = tensors.iter().filter(|(_, offset, _)| !sums.by_offset.contains_key(offset));
        let new: BTreeSet<_> = new.map(|(_, offset, size)| (offset, size)).collect();
        let completes = sums.bytes + new.into_iter().map(|(_, size)| size).sum::<u64>() == checksum.size;
        let offsets = tensors.iter().map(|&(item, offset, _)| (item, offset)).collect();
        Self { checksum, offsets, completes, held: Vec::new() }
    }

    /// Takes the end of one of its items, and gives the results that are known now.
    pub fn end(&mut self, item: usize, arrival: Option<Arrival>) -> Vec<(usize, Result<u64>)> {
        self.held.extend(self.offsets.remove(&item).zip(arrival).map(|(offset, arrival)| (item, offset, arrival)));
        if self.completes && !self.offsets.is_empty() {
            return Vec::new();
        }
        let verdict = self.checksum.add(self.held.iter().map(|(_, offset, arrival)| (*offset, arrival.crc)));
        self.held.sort_unstable_by_key(|(item, ..)| *item);
        self.held.drain(..).map(|(item, _, arrival)| (item, verdict.clone().map(|()| arrival.size))).collect()
    }
}
