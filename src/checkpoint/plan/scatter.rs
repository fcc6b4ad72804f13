//! One ranged request of a plan: checks its blocks, and hands each frame's bytes to every item that wants them.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use super::{Blocks, Piece};
use crate::memory::{Sink, Writer};
use crate::runtime::Result;
use crate::transfer::Crc;

/// The share of a piece that one request brings.
pub struct Segment {
    pub piece: Arc<Piece>,
    pub indexes: Range<u64>,
    /// Where those bytes start and end in the file.
    extent: Range<u64>,
    /// No other segment's bytes lie between its own.
    is_alone: bool,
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
            Some(Segment { extent: piece.from.extent(indexes.clone()), indexes, piece, is_alone: false })
        };
        let mut segments: Vec<_> = pieces.into_iter().filter_map(segment).collect();
        segments.sort_by_key(|segment| segment.extent.start);
        let mut reached = 0;
        for index in 0..segments.len() {
            let Range { start, end } = segments[index].extent;
            segments[index].is_alone =
                reached <= start && segments.get(index + 1).is_none_or(|next| end <= next.extent.start);
            reached = reached.max(end);
        }
        Self { file, range, segments, damaged: Mutex::default(), blocks }
    }
}

/// A fetch is no longer than a part, so the engine asks for one writer.
impl Sink for Arc<Fetch> {
    fn writer(&self, range: Range<u64>) -> Box<dyn Writer> {
        let position = self.range.start + range.start;
        Box::new(Scatter {
            fetch: self.clone(),
            position,
            crc: Crc::default(),
            begun: 0,
            active: Vec::new(),
            open: None,
        })
    }
}

struct Scatter {
    fetch: Arc<Fetch>,
    position: u64,
    /// Of the current block, up to `position`.
    crc: Crc,
    begun: usize,
    active: Vec<usize>,
    /// A writer into the caller's memory, and the bytes that it still expects. There is never more than one, because a
    /// writer can hold a staging buffer, and a task that waited for a second could wait for ever.
    open: Option<(Box<dyn Writer>, u64)>,
}

#[async_trait]
impl Writer for Scatter {
    async fn write(&mut self, frame: Bytes) -> Result<()> {
        let (fetch, here) = (self.fetch.clone(), self.position..self.position + frame.len() as u64);
        if let Some(blocks) = &fetch.blocks {
            self.verify(blocks, &frame);
        }
        while fetch.segments.get(self.begun).is_some_and(|segment| segment.extent.start < here.end) {
            self.active.push(self.begun);
            self.begun += 1;
        }
        for slot in 0..self.active.len() {
            let segment = &fetch.segments[self.active[slot]];
            let indexes = segment.piece.from.indexes(&here);
            if !indexes.is_empty() {
                self.deliver(segment, indexes.start, gather(&frame, here.start, &segment.piece, indexes)).await?;
            }
        }
        self.active.retain(|index| fetch.segments[*index].extent.end > here.end);
        self.position = here.end;
        Ok(())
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

    /// `data` is the piece's bytes from number `index` on.
    async fn deliver(&mut self, segment: &Segment, mut index: u64, mut data: Bytes) -> Result<()> {
        let end = if segment.is_alone { segment.indexes.end } else { index + data.len() as u64 };
        while !data.is_empty() {
            let (mut writer, expected) = self.open.take().unwrap_or_else(|| {
                let run = segment.piece.to.runs(index..end).next().unwrap_or_default();
                (segment.piece.buffer.writer(run.clone()), run.end - run.start)
            });
            let len = expected.min(data.len() as u64);
            writer.write(data.split_to(len as usize)).await?;
            index += len;
            if len == expected {
                writer.finish().await?;
            } else {
                self.open = Some((writer, expected - len));
            }
        }
        Ok(())
    }
}

/// The piece's bytes in a frame that starts at `start`, side by side. The frame is in cache, so the copy is cheap.
fn gather(frame: &Bytes, start: u64, piece: &Piece, indexes: Range<u64>) -> Bytes {
    let in_frame = |run: Range<u64>| (run.start - start) as usize..(run.end - start) as usize;
    let (extent, len) = (in_frame(piece.from.extent(indexes.clone())), (indexes.end - indexes.start) as usize);
    if extent.len() == len {
        return frame.slice(extent);
    }
    let mut gathered = Vec::with_capacity(len);
    piece.from.runs(indexes).for_each(|run| gathered.extend_from_slice(&frame[in_frame(run)]));
    gathered.into()
}
