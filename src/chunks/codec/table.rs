//! The front of a compressed chunk, which says where each of its segments is.

use std::ops::Range;

use ferry_segment::SEGMENT;

use crate::runtime::{Error, Result, Status};

pub const MAGIC: [u8; 8] = *b"FERRYKZ1";
const HEADER: usize = 24;
/// Segments start anew with each slice that is this long, so that a layer is decoded without its neighbours.
pub const LEAST_SLICE: u64 = 1024;

/// A compressed chunk's size is odd, so no program can take it for a whole number of tokens.
pub fn may_be_encoded(stored_size: u64) -> bool {
    stored_size % 2 == 1 && stored_size > HEADER as u64
}

pub fn malformed() -> Error {
    Status::Corrupt.error("its compressed bytes are damaged")
}

/// Where each segment starts, and then where the last one ends.
pub struct Offsets(Vec<u64>);

impl Offsets {
    /// `slice` divides `size`.
    pub fn of_original(size: u64, slice: u64) -> Self {
        let starts = (0..size).step_by(slice as usize).flat_map(|start| (start..start + slice).step_by(SEGMENT));
        Self(starts.chain([size]).collect())
    }

    pub fn count(&self) -> usize {
        self.0.len() - 1
    }

    pub fn len(&self, segment: usize) -> usize {
        (self.0[segment + 1] - self.0[segment]) as usize
    }

    pub fn bytes(&self, segments: &Range<usize>) -> Range<u64> {
        self.0[segments.start]..self.0[segments.end]
    }

    /// The segments that have any byte of `range`.
    pub fn touching(&self, range: &Range<u64>) -> Range<usize> {
        let first = self.0[1..].partition_point(|end| *end <= range.start);
        first..first.max(self.0[..self.count()].partition_point(|start| *start < range.end))
    }

    /// The segments that have no byte outside it.
    pub fn within(&self, range: &Range<u64>) -> Range<usize> {
        self.0.partition_point(|start| *start < range.start)..self.0[1..].partition_point(|end| *end <= range.end)
    }
}

pub struct Table {
    slice: u64,
    pub original: Offsets,
    pub stored: Offsets,
}

pub enum Parsed {
    Whole(Table),
    /// It takes at least so many bytes.
    Short(usize),
}

impl Table {
    pub fn new(slice: u64, original: Offsets, lengths: &[u32]) -> Self {
        let all: u64 = lengths.iter().copied().map(u64::from).sum();
        let mut stored = vec![(HEADER + 4 * lengths.len()) as u64 + u64::from(all.is_multiple_of(2))];
        lengths.iter().for_each(|len| stored.push(stored[stored.len() - 1] + u64::from(*len)));
        Self { slice, original, stored: Offsets(stored) }
    }

    pub fn stored_size(&self) -> u64 {
        self.stored.0[self.stored.count()]
    }

    /// All that comes before the first segment.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes =
            [MAGIC, self.original.0[self.original.count()].to_le_bytes(), self.slice.to_le_bytes()].concat();
        bytes.extend((0..self.stored.count()).flat_map(|segment| (self.stored.len(segment) as u32).to_le_bytes()));
        bytes.resize(self.stored.0[0] as usize, 0);
        bytes
    }

    /// From the first bytes of a chunk whose record has these sizes. They must be a copy that nothing can change.
    pub fn parse(bytes: &[u8], size: u64, stored_size: u64) -> Result<Parsed> {
        let Some(([magic, own_size, slice], _)) = bytes.as_chunks().0.split_first_chunk() else {
            return Ok(Parsed::Short(HEADER));
        };
        let slice = u64::from_le_bytes(*slice);
        let divides = (LEAST_SLICE..=size).contains(&slice) && size.is_multiple_of(slice);
        if *magic != MAGIC || u64::from_le_bytes(*own_size) != size || !divides {
            return Err(malformed());
        }
        let end = HEADER + 4 * (size / slice * slice.div_ceil(SEGMENT as u64)) as usize;
        let Some(lengths) = bytes.get(HEADER..end) else { return Ok(Parsed::Short(end)) };
        let lengths: Vec<_> = lengths.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        let table = Self::new(slice, Offsets::of_original(size, slice), &lengths);
        let fits = |segment| (1..=table.original.len(segment)).contains(&table.stored.len(segment));
        let is_sound = table.stored_size() == stored_size && (0..lengths.len()).all(fits);
        if is_sound { Ok(Parsed::Whole(table)) } else { Err(malformed()) }
    }
}
