//! Planned reads: pieces of files, in any order, become few and parallel requests that fill the caller's memory.

mod layout;
mod merge;
mod ranges;
mod scatter;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub use self::layout::Layout;
pub use self::ranges::{WantedRange, read_ranges};
use self::scatter::{Fetch, Segment};
use super::corrupt;
use crate::memory::{Buffer, Crc};
use crate::runtime::metrics::Counter;
use crate::runtime::units::MIB;
use crate::runtime::{Error, Job, Result, in_parallel};
use crate::store::Meta;
use crate::transfer::{Engine, Object, Read};

/// About what a connection to S3 carries in the time that a new request takes to start.
pub const WORTHWHILE_GAP: u64 = MIB;

/// The CRC-32C of each `size` bytes of a file. `size` is no more than the smallest part.
pub struct Blocks {
    pub size: u64,
    pub file_size: u64,
    pub crcs: Vec<u32>,
}

impl Blocks {
    fn around(&self, range: Range<u64>) -> Range<u64> {
        range.start - range.start % self.size..range.end.next_multiple_of(self.size).min(self.file_size)
    }
}

/// Byte `i` of `from`, in the file, goes to byte `i` of `to`, in the buffer.
pub struct Piece {
    pub item: usize,
    pub from: Layout,
    pub to: Layout,
    pub buffer: Buffer,
    /// Its checksum is wanted. It is then its item's only piece.
    pub is_summed: bool,
}

/// An item whose bytes are all in its buffer.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub size: u64,
    /// Of its piece, if that is summed.
    pub crc: Crc,
}

pub struct File {
    object: Object,
    /// The version that all its bytes come from. Unless it is known, the first reply decides it.
    pinned: tokio::sync::Mutex<Option<Result<Meta>>>,
    blocks: Option<Arc<Blocks>>,
    pieces: Vec<Arc<Piece>>,
}

impl File {
    /// `blocks` needs `pinned`, with the same size.
    pub fn new(object: Object, pinned: Option<Meta>, blocks: Option<Arc<Blocks>>) -> Self {
        Self { object, pinned: pinned.map(Ok).into(), blocks, pieces: Vec::new() }
    }

    pub fn add(&mut self, piece: Piece) {
        self.pieces.push(Arc::new(piece));
    }

    /// The item, the offset and the size of each summed piece.
    pub fn summed(&self) -> impl Iterator<Item = (usize, u64, u64)> {
        let summed = self.pieces.iter().filter(|piece| piece.is_summed);
        summed.map(|piece| (piece.item, piece.from.extent(0..1).start, piece.from.size()))
    }

    fn fetches(&self, index: usize, max_gap: u64, part_size: u64) -> impl Iterator<Item = Fetch> {
        let mut wanted = Vec::new();
        for piece in &self.pieces {
            let bridged = piece.from.bridged(max_gap.max(WORTHWHILE_GAP));
            let rounded = |run: Range<u64>| self.blocks.as_ref().map_or(run.clone(), |blocks| blocks.around(run));
            wanted.extend(bridged.runs(0..bridged.size()).map(rounded));
        }
        let ranges =
            merge::merge(wanted, max_gap, part_size - self.blocks.as_ref().map_or(0, |blocks| part_size % blocks.size));
        let mut shares = vec![Vec::new(); ranges.len()];
        for piece in &self.pieces {
            let extent = piece.from.extent(0..piece.from.size());
            let first = ranges.partition_point(|range| range.end <= extent.start);
            let last = ranges.partition_point(|range| range.start < extent.end);
            shares[first..last].iter_mut().for_each(|share| share.push(piece.clone()));
        }
        ranges.into_iter().zip(shares).map(move |(range, share)| Fetch::new(index, range, share, self.blocks.clone()))
    }

    /// Returns the file's size, and how many bytes came.
    async fn read(&self, fetch: &Arc<Fetch>) -> Result<(u64, u64)> {
        let slot = self.pinned.lock().await;
        let pinned = slot.clone().transpose()?;
        // The first fetch keeps the lock until its reply begins, so the others wait for that and no longer.
        let mut slot = pinned.is_none().then_some(slot);
        let accept = |meta: &Meta| {
            if let Some(mut slot) = slot.take() {
                *slot = Some(Ok(meta.clone()));
            }
            Ok(Arc::new(fetch.clone()) as _)
        };
        let fetched = self.object.read(Read { range: fetch.range.clone(), pinned, verify: false }, accept).await;
        if let (Some(mut slot), Err(error)) = (slot, &fetched) {
            *slot = Some(Err(error.clone()));
        }
        fetched.map(|fetched| (fetched.meta.size, fetched.bytes))
    }
}

/// What the tasks of one plan share.
struct Run {
    files: Vec<File>,
    failed: Vec<AtomicBool>,
    job: Job,
    fetched_bytes: Counter,
    damaged_blocks: Counter,
}

/// Fetches the pieces of `items`, which are sizes, earlier items first. It finishes those that fail. `on_end` is called
/// once for each item, with `None` for those, and finishes the others.
pub async fn run(
    engine: &Engine,
    files: Vec<File>,
    items: Vec<Result<u64>>,
    max_gap: u64,
    job: &Job,
    mut on_end: impl FnMut(usize, Option<Arrival>),
) -> Result<()> {
    let mut fetches = Vec::new();
    for (index, file) in files.iter().enumerate() {
        for fetch in file.fetches(index, max_gap, engine.part_size()) {
            fetches.push(Arc::new(fetch));
            tokio::task::consume_budget().await;
        }
    }
    fetches.sort_by_cached_key(|fetch| fetch.segments.iter().map(|segment| segment.piece.item).min());
    let mut outstanding = vec![0usize; items.len()];
    fetches.iter().flat_map(|fetch| &fetch.segments).for_each(|segment| outstanding[segment.piece.item] += 1);

    let metrics = &job.guard().scope().runtime().metrics;
    let run = Arc::new(Run {
        files,
        failed: items.iter().map(|_| AtomicBool::default()).collect(),
        job: job.clone(),
        fetched_bytes: metrics.counter(
            "ferry_plan_fetched_bytes_total",
            "Bytes that planned reads and tensor loads fetched, with gaps.",
            &[],
        ),
        damaged_blocks: metrics.counter(
            "ferry_checkpoint_damaged_blocks_total",
            "Blocks that failed their checksum.",
            &[],
        ),
    });
    job.progress().bytes_total.store(items.iter().flatten().sum(), Relaxed);
    let mut conclude = |item: usize, crc: Crc| {
        let size = items[item].as_ref().inspect_err(|error| _ = job.finish(item, Err((*error).clone())));
        on_end(item, size.ok().filter(|_| !run.failed[item].load(Relaxed)).map(|&size| Arrival { size, crc }));
    };
    (0..items.len()).filter(|item| outstanding[*item] == 0).for_each(|item| conclude(item, Crc::default()));
    let mut sums = vec![BTreeMap::new(); items.len()];
    let work = fetches.into_iter().map(|fetch| run.clone().perform(fetch));
    in_parallel(engine.window(), work, |fetch| {
        for segment in &fetch.segments {
            let item = segment.piece.item;
            if segment.piece.is_summed {
                sums[item].insert(segment.indexes.start, *segment.crc.lock());
            }
            outstanding[item] -= 1;
            if outstanding[item] == 0 {
                conclude(item, std::mem::take(&mut sums[item]).into_values().fold(Crc::default(), Crc::then));
            }
        }
    })
    .await
}

impl Run {
    /// A failure goes to the items that it touches, and the others go on.
    async fn perform(self: Arc<Self>, fetch: Arc<Fetch>) -> Result<Arc<Fetch>> {
        if fetch.segments.iter().all(|segment| self.failed[segment.piece.item].load(Relaxed)) {
            return Ok(fetch);
        }
        let file = &self.files[fetch.file];
        let size =
            file.read(&fetch).await.inspect(|(_, bytes)| self.fetched_bytes.inc_by(*bytes)).map(|(size, _)| size);
        let damaged = std::mem::take(&mut *fetch.damaged.lock());
        self.damaged_blocks.inc_by(damaged.len() as u64);
        for segment in &fetch.segments {
            let check = |size| check(segment, size, &damaged).map_err(|error| error.context(file.object.url()));
            match size.clone().and_then(check) {
                Ok(()) => {
                    _ = self.job.progress().bytes_done.fetch_add(segment.indexes.end - segment.indexes.start, Relaxed)
                }
                Err(error) => {
                    self.job.finish(segment.piece.item, Err(error));
                    self.failed[segment.piece.item].store(true, Relaxed);
                }
            }
        }
        Ok(fetch)
    }
}

fn check(segment: &Segment, file_size: u64, damaged: &[Range<u64>]) -> Result<()> {
    let from = &segment.piece.from;
    let available = from.indexes(&(0..file_size)).end;
    if available < from.size() {
        return Err(Error::size_mismatch(available, from.size()).context("the range runs past the end"));
    }
    match damaged.iter().find(|block| !from.indexes(block).is_empty()) {
        Some(block) => Err(corrupt(format!("bytes {} to {} fail their checksum", block.start, block.end))),
        None => Ok(()),
    }
}
