//! A chunk's pages on a disk, as a source and a sink. `O_DIRECT` keeps them from pushing a model out of the page cache.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::{Buf, Bytes};
use futures_util::{StreamExt, stream};
use memmap2::MmapMut;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::file::CacheFile;
use super::format::PAGE;
use super::index::{Reservation, Run};
use crate::disk::Disk;
use crate::memory::{ByteStream, Sink, Source, Writer};
use crate::runtime::codes::FERRY_PRIORITY_BULK;
use crate::runtime::units::MIB;
use crate::runtime::{Permit, PrioritySemaphore, Result, Status};

/// The most that one call moves.
pub const SEGMENT: u64 = MIB;
/// How many segments of one read or write are under way at once.
pub const DEPTH: usize = 4;
/// What `O_DIRECT` needs offsets and lengths to be multiples of.
const BLOCK: u64 = 4096;
const MOST_IDLE_BUFFERS: usize = 32;

/// What all of a cache's reads and writes share.
pub struct DirectIo {
    pub disk: Disk,
    idle: Mutex<Vec<MmapMut>>,
}

/// Aligned memory for one segment, with room for the part of a block before it.
struct Bounce {
    memory: Option<MmapMut>,
    io: Arc<DirectIo>,
    _budget: Option<Permit>,
}

impl DirectIo {
    pub fn new(disk: Disk) -> Arc<Self> {
        Arc::new(Self { disk, idle: Mutex::default() })
    }

    fn bounce(self: &Arc<Self>, budget: Option<Permit>) -> io::Result<Bounce> {
        let idle = self.idle.lock().pop();
        let memory = idle.map_or_else(|| MmapMut::map_anon((SEGMENT + BLOCK) as usize), Ok)?;
        Ok(Bounce { memory: Some(memory), io: self.clone(), _budget: budget })
    }
}

impl AsRef<[u8]> for Bounce {
    fn as_ref(&self) -> &[u8] {
        self.memory.as_deref().unwrap_or_default()
    }
}

impl Bounce {
    fn as_mut(&mut self) -> &mut [u8] {
        self.memory.as_deref_mut().unwrap_or_default()
    }
}

impl Drop for Bounce {
    fn drop(&mut self) {
        let mut idle = self.io.idle.lock();
        let has_room = idle.len() < MOST_IDLE_BUFFERS;
        idle.extend(self.memory.take_if(|_| has_room));
    }
}

/// A run of a chunk's pages.
pub struct Extent {
    in_chunk: Range<u64>,
    in_file: u64,
}

impl Extent {
    pub fn all(file: &CacheFile, runs: &[Run]) -> Arc<[Self]> {
        let mut end = 0;
        let extent = |run: &Run| {
            let start = end;
            end += u64::from(run.len) * PAGE;
            Self { in_chunk: start..end, in_file: file.header.arena_start + u64::from(run.first) * PAGE }
        };
        runs.iter().map(extent).collect()
    }
}

#[derive(Clone)]
pub struct DiskChunk {
    pub io: Arc<DirectIo>,
    pub file: Arc<CacheFile>,
    pub extents: Arc<[Extent]>,
    pub size: u64,
    /// Each write keeps it, so that the pages cannot go to another chunk before the write has ended.
    pub _reservation: Option<Arc<Reservation>>,
    /// If set, a writer never waits for the disk. It queues segments against this budget, and fails when that is spent.
    pub backlog: Option<Arc<PrioritySemaphore>>,
}

impl DiskChunk {
    /// Where the segment from `start` ends. It stops where a run does, if that spares it a second call.
    fn segment_end(&self, start: u64) -> u64 {
        let whole = &self.extents[..self.extents.partition_point(|extent| extent.in_chunk.end <= start + SEGMENT)];
        whole
            .last()
            .map(|extent| extent.in_chunk.end)
            .filter(|end| *end >= start + SEGMENT / 4)
            .unwrap_or(start + SEGMENT)
    }

    /// Calls `transfer` with each offset in the file, and the part of a buffer for `range` that belongs there.
    fn for_each_run(
        &self,
        range: Range<u64>,
        mut transfer: impl FnMut(u64, Range<usize>) -> io::Result<()>,
    ) -> Result<()> {
        let from_first = &self.extents[self.extents.partition_point(|extent| extent.in_chunk.end <= range.start)..];
        for Extent { in_chunk, in_file } in from_first.iter().take_while(|extent| extent.in_chunk.start < range.end) {
            let (start, end) = (range.start.max(in_chunk.start), range.end.min(in_chunk.end));
            if start >= end {
                break;
            }
            transfer(in_file + start - in_chunk.start, (start - range.start) as usize..(end - range.start) as usize)?;
        }
        Ok(())
    }

    fn read_segment(&self, range: Range<u64>) -> Result<Bytes> {
        let (mut buffer, file) = (self.io.bounce(None)?, self.file.direct.as_ref().unwrap_or(&self.file.arena));
        let blocks = range.start - range.start % BLOCK..range.end.next_multiple_of(BLOCK);
        self.for_each_run(blocks.clone(), |offset, part| file.read_exact_at(&mut buffer.as_mut()[part], offset))?;
        Ok(Bytes::from_owner(buffer).slice((range.start - blocks.start) as usize..(range.end - blocks.start) as usize))
    }

    /// `range` starts at a block, or lies within one. A block that two writers share goes through the page cache.
    fn write_segment(&self, range: Range<u64>, buffer: &[u8]) -> Result<()> {
        let end = if range.end == self.size { range.end.next_multiple_of(BLOCK) } else { range.end };
        let whole_end = if range.start.is_multiple_of(BLOCK) { end - end % BLOCK } else { range.start };
        let (whole, rest) = buffer.split_at((whole_end - range.start) as usize);
        let direct = self.file.direct.as_ref().unwrap_or(&self.file.arena);
        self.for_each_run(range.start..whole_end, |offset, part| direct.write_all_at(&whole[part], offset))?;
        self.for_each_run(whole_end..range.end, |offset, part| self.file.arena.write_all_at(&rest[part], offset))
    }
}

impl Source for DiskChunk {
    fn size(&self) -> u64 {
        self.size
    }

    fn read(&self, mut range: Range<u64>) -> ByteStream {
        let chunk = self.clone();
        let read = move |segment| {
            let (disk, chunk) = (chunk.io.disk.clone(), chunk.clone());
            async move { disk.run(move || chunk.read_segment(segment)).await }
        };
        let own = self.clone();
        let segments = std::iter::from_fn(move || {
            let end = range.end.min(own.segment_end(range.start));
            (!range.is_empty()).then(|| std::mem::replace(&mut range.start, end)..end)
        });
        stream::iter(segments).map(read).buffered(DEPTH).boxed()
    }
}

impl Sink for DiskChunk {
    fn writer(&self, range: Range<u64>) -> Box<dyn Writer> {
        Box::new(DiskWriter {
            chunk: self.clone(),
            held: range.start..range.start,
            end: range.end,
            buffer: None,
            writes: VecDeque::new(),
        })
    }
}

struct DiskWriter {
    chunk: DiskChunk,
    /// What `buffer` holds.
    held: Range<u64>,
    end: u64,
    buffer: Option<Bounce>,
    writes: VecDeque<JoinHandle<Result<()>>>,
}

impl DiskWriter {
    async fn new_buffer(&mut self) -> Result<Bounce> {
        let Some(backlog) = &self.chunk.backlog else {
            if self.writes.len() >= DEPTH
                && let Some(oldest) = self.writes.pop_front()
            {
                oldest.await??;
            }
            return Ok(self.chunk.io.bounce(None)?);
        };
        let behind = || Status::Busy.error("the disk is too far behind (runtime option memory_budget)");
        Ok(self.chunk.io.bounce(Some(backlog.try_acquire(FERRY_PRIORITY_BULK, SEGMENT).ok_or_else(behind)?))?)
    }
}

#[async_trait]
impl Writer for DiskWriter {
    async fn write(&mut self, mut frame: Bytes) -> Result<()> {
        assert!(self.held.end + frame.len() as u64 <= self.end);
        while !frame.is_empty() {
            let mut buffer = match self.buffer.take() {
                Some(buffer) => buffer,
                None => self.new_buffer().await?,
            };
            let start = self.held.start;
            let limit = self.end.min(if start.is_multiple_of(BLOCK) {
                self.chunk.segment_end(start)
            } else {
                start.next_multiple_of(BLOCK)
            });
            let len = frame.len().min((limit - self.held.end) as usize);
            frame.copy_to_slice(&mut buffer.as_mut()[(self.held.end - start) as usize..][..len]);
            self.held.end += len as u64;
            if self.held.end < limit {
                self.buffer = Some(buffer);
                continue;
            }
            let (segment, chunk, disk) =
                (std::mem::replace(&mut self.held, limit..limit), self.chunk.clone(), self.chunk.io.disk.clone());
            let write = async move { disk.run(move || chunk.write_segment(segment, buffer.as_ref())).await };
            self.writes.push_back(tokio::spawn(write));
        }
        Ok(())
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        for write in self.writes {
            write.await??;
        }
        Ok(())
    }
}
