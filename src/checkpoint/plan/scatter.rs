//! One ranged request of a plan: checks its blocks, and hands each frame's bytes to every item that wants them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use super::layout::Row;
use super::{Blocks, Piece};
use crate::memory::Crc;
use crate::memory::{Sink, Writer};
use crate::runtime::Result;

const MAX_UNFINISHED: usize = 64;
/// From this length on, a streaming copy is the faster one.
const SHORT_RUN: u64 = 4096;

/// The share of a piece that one request brings.
pub struct Segment {
    pub piece: Arc<Piece>,
    pub indexes: Range<u64>,
    /// Of those that have come, if the piece is summed.
    pub crc: Mutex<Crc>,
    /// Where those bytes start and end in the file.
    extent: Range<u64>,
}

pub struct Fetch {
    pub file: usize,
    pub range: Range<u64>,
    pub segments: Vec<Segment>,
    pub damaged: Mutex<Vec<Range<u64>>>,
    blocks: Option<Arc<Blocks>>,
}

impl Fetch {
    /// With `blocks`, `range` starts and ends where a block does.
    pub fn new(file: usize, range: Range<u64>, pieces: Vec<Arc<Piece>>, blocks: Option<Arc<Blocks>>) -> Self {
        let segment = |piece: Arc<Piece>| {
            let indexes = Some(piece.from.indexes(&range)).filter(|indexes| !indexes.is_empty())?;
            Some(Segment { extent: piece.from.extent(indexes.clone()), indexes, piece, crc: Mutex::default() })
        };
        let mut segments: Vec<_> = pieces.into_iter().filter_map(segment).collect();
        segments.sort_by_key(|segment| segment.extent.start);
        Self { file, range, segments, damaged: Mutex::default(), blocks }
    }
}

/// A fetch is no longer than a part, so the engine asks for one writer.
impl Sink for Arc<Fetch> {
    fn writer(&self, range: Range<u64>) -> Box<dyn Writer> {
        let (position, (crc, begun, active, full)) = (self.range.start + range.start, Default::default());
        Box::new(Scatter { fetch: self.clone(), position, crc, begun, active, full })
    }
}

struct Scatter {
    fetch: Arc<Fetch>,
    position: u64,
    /// Of the current block, up to `position`.
    crc: Crc,
    /// How many segments start before `position`.
    begun: usize,
    active: Vec<Active>,
    full: Full,
}

/// A segment that has begun and not ended.
struct Active {
    segment: usize,
    /// A writer into the caller's memory, and the bytes that it still expects.
    open: Option<(Box<dyn Writer>, u64)>,
}

/// Writers that have all their bytes. They are finished late, so that copies to a device overlap.
type Full = VecDeque<Box<dyn Writer>>;

#[async_trait]
impl Writer for Scatter {
    async fn write(&mut self, frame: Bytes) -> Result<()> {
        let (fetch, here) = (self.fetch.clone(), self.position..self.position + frame.len() as u64);
        if let Some(blocks) = &fetch.blocks {
            self.verify(blocks, &frame);
        }
        while fetch.segments.get(self.begun).is_some_and(|segment| segment.extent.start < here.end) {
            self.active.push(Active { segment: self.begun, open: None });
            self.begun += 1;
        }
        for active in &mut self.active {
            let segment = &fetch.segments[active.segment];
            let indexes = segment.piece.from.indexes(&here);
            if !indexes.is_empty() {
                let (first, data) = (indexes.start, gather(&frame, here.start, &segment.piece, indexes));
                if segment.piece.is_summed {
                    segment.crc.lock().update(&data);
                }
                active.deliver(segment, first, data, &mut self.full).await?;
            }
        }
        self.active.retain(|active| fetch.segments[active.segment].extent.end > here.end);
        self.position = here.end;
        Ok(())
    }

    async fn finish(mut self: Box<Self>) -> Result<()> {
        finish_all_but(0, &mut self.full).await
    }
}

impl Scatter {
    fn verify(&mut self, blocks: &Blocks, mut bytes: &[u8]) {
        let mut position = self.position;
        while !bytes.is_empty() {
            let block = blocks.around(position..position + 1);
            let (inside, after) = bytes.split_at(bytes.len().min((block.end - position) as usize));
            self.crc.update(inside);
            (position, bytes) = (position + inside.len() as u64, after);
            if position == block.end
                && std::mem::take(&mut self.crc).value != blocks.crcs[(block.start / blocks.size) as usize]
            {
                self.fetch.damaged.lock().push(block);
            }
        }
    }
}

impl Active {
    /// `data` is the piece's bytes from number `index` on.
    async fn deliver(&mut self, segment: &Segment, mut index: u64, mut data: Bytes, full: &mut Full) -> Result<()> {
        while !data.is_empty() {
            tokio::task::consume_budget().await;
            // A writer for each of many short runs would cost far more than their bytes.
            let Row { start, run, stride, count } = segment.piece.to.first_row(index..index + data.len() as u64);
            let row = &data[..(run * count) as usize];
            if self.open.is_none()
                && count > 1
                && run < SHORT_RUN
                && segment.piece.buffer.write_strided(start, run as usize, stride as usize, row)
            {
                index += data.split_to(row.len()).len() as u64;
                continue;
            }
            let (mut writer, expected) = self.open.take().unwrap_or_else(|| {
                let run = segment.piece.to.runs(index..segment.indexes.end).next().unwrap_or_default();
                (segment.piece.buffer.writer(run.clone()), run.end - run.start)
            });
            let len = expected.min(data.len() as u64);
            writer.write(data.split_to(len as usize)).await?;
            index += len;
            if len < expected {
                self.open = Some((writer, expected - len));
            } else {
                full.push_back(writer);
                finish_all_but(MAX_UNFINISHED, full).await?;
            }
        }
        Ok(())
    }
}

async fn finish_all_but(count: usize, full: &mut Full) -> Result<()> {
    while full.len() > count
        && let Some(oldest) = full.pop_front()
    {
        oldest.finish().await?;
    }
    Ok(())
}

/// The piece's bytes in a frame that starts at `start`, side by side. The frame is in cache, so the copy is cheap.
fn gather(frame: &Bytes, start: u64, piece: &Piece, mut indexes: Range<u64>) -> Bytes {
    let in_frame = |run: Range<u64>| (run.start - start) as usize..(run.end - start) as usize;
    let (extent, len) = (in_frame(piece.from.extent(indexes.clone())), (indexes.end - indexes.start) as usize);
    if extent.len() == len {
        return frame.slice(extent);
    }
    let mut gathered = Vec::with_capacity(len);
    while !indexes.is_empty() {
        let Row { start: first, run, stride, count } = piece.from.first_row(indexes.clone());
        let runs = frame[(first - start) as usize..].chunks(stride as usize).take(count as usize);
        runs.for_each(|bytes| gathered.extend_from_slice(&bytes[..run as usize]));
        indexes.start += run * count;
    }
    gathered.into()
}
