//! Checks each layer of a chunk as its bytes go by, in whatever order and pieces a store sends them.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use super::restore::Restore;
use crate::chunks::{Destination, IsIntact, Record};
use crate::memory::{Buffer, Counted, Crc, Frame, Landing, Layering, PartSums, Shift, Sink, Writer, pieces};
use crate::runtime::{Result, past_cutoff};

pub struct LayeredChunk {
    restore: Arc<Restore>,
    index: usize,
    /// Each attempt has a clone. Between two slices it holds no writer, but may yet make one.
    attempts: Counted<()>,
}

impl LayeredChunk {
    pub fn new(restore: Arc<Restore>, index: usize) -> Self {
        Self { restore, index, attempts: Counted::default() }
    }
}

#[async_trait]
impl Destination for LayeredChunk {
    fn room(&self) -> u64 {
        self.restore.prompt.chunk_bytes()
    }

    fn layering(&self) -> Option<Layering> {
        Some(self.restore.layering)
    }

    fn is_on_device(&self) -> bool {
        self.restore.prompt.is_on_device()
    }

    fn accept(&self, record: &Record, is_intact: Option<IsIntact>) -> Result<Arc<dyn Sink>> {
        let (restore, Layering { planes, layers, .. }) = (self.restore.clone(), self.restore.layering);
        restore.prompt.check_fit(record)?;
        let sums = record.layers.as_ref().filter(|sums| (sums.layering.planes, sums.crcs.len()) == (planes, layers));
        Ok(Arc::new(AttemptSink(Arc::new(Attempt {
            index: self.index,
            stored: sums.map(|sums| sums.crcs.clone()),
            is_intact,
            writes_all: !restore.has_verified_any(self.index) && restore.prompt.unwanted(self.index) == 0,
            layers: Mutex::new(vec![(0, 0); layers]),
            _counted: self.attempts.clone(),
            restore,
        }))))
    }

    async fn settled(&self) {
        self.attempts.alone().await;
        self.restore.settled(self.index).await;
    }
}

/// One store's attempt at one chunk.
struct Attempt {
    restore: Arc<Restore>,
    index: usize,
    /// The checksums of the layers.
    stored: Option<Vec<u32>>,
    is_intact: Option<IsIntact>,
    /// No earlier attempt has a layer in place, and the caller wants every block.
    writes_all: bool,
    /// For each layer, how many bytes are in place, and what they add to its checksum.
    layers: Mutex<Vec<(u64, u32)>>,
    _counted: Counted<()>,
}

impl Attempt {
    fn shift(&self, crc: u32, bytes: u64) -> u32 {
        match bytes {
            0 => crc,
            _ if bytes == self.restore.slice_len => self.restore.shift.apply(crc),
            _ => Shift::by(bytes).apply(crc),
        }
    }

    fn layer_at(&self, offset: u64) -> usize {
        (offset / self.restore.slice_len) as usize % self.restore.layering.layers
    }

    /// These pieces, each within a slice and with its checksum, are in place.
    fn add(&self, pieces: impl IntoIterator<Item = (Range<u64>, u32)>) -> Result<()> {
        let (Restore { layering, slice_len, .. }, mut layers) = (&*self.restore, self.layers.lock());
        let add = |(piece, crc): (Range<u64>, u32)| {
            let layer = self.layer_at(piece.start);
            let later_planes = layering.planes - 1 - (piece.start / slice_len) as usize / layering.layers;
            let after = piece.end.next_multiple_of(*slice_len) - piece.end + later_planes as u64 * slice_len;
            let (len, sum) = &mut layers[layer];
            (*len, *sum) = (*len + (piece.end - piece.start), *sum ^ self.shift(crc, after));
            (*len >= layering.planes as u64 * slice_len).then_some((layer, *sum))
        };
        let whole: Vec<_> = pieces.into_iter().filter_map(add).collect();
        drop(layers);
        if whole.is_empty() {
            return Ok(());
        }
        let stored = self.stored.as_ref().filter(|_| self.is_intact.as_ref().is_none_or(|check| check()));
        let judge = |(layer, crc): (usize, u32)| (layer, crc, stored.is_some_and(|stored| stored[layer] == crc));
        self.restore.verify(self.index, whole.into_iter().map(judge))
    }
}

struct AttemptSink(Arc<Attempt>);

impl Sink for AttemptSink {
    fn writer(&self, range: Range<u64>) -> Box<dyn Writer> {
        Box::new(LayerWriter { attempt: self.0.clone(), left: range, piece: None, own_crc: Crc::default() })
    }

    fn copy_now(&self, source: &Buffer, range: Range<u64>, part_size: u64, _: bool) -> Option<Result<PartSums>> {
        let Attempt { restore, index, writes_all, .. } = &*self.0;
        let are_slices = part_size == restore.slice_len && range.start.is_multiple_of(part_size);
        let buffer = (*writes_all && are_slices).then(|| restore.buffer(*index))??;
        let copied = buffer.copy_now(source, range.clone(), part_size, true)?;
        Some(
            copied.and_then(|crcs| {
                self.0.add(pieces(range, part_size).zip(crcs.iter().map(|crc| crc.value))).map(|()| crcs)
            }),
        )
    }
}

struct LayerWriter {
    attempt: Arc<Attempt>,
    left: Range<u64>,
    piece: Option<Piece>,
    /// For a store that keeps none.
    own_crc: Crc,
}

/// What one writer has of one slice.
struct Piece {
    range: Range<u64>,
    /// `None` if an earlier attempt has verified this layer, or the caller does not want these blocks.
    writer: Option<Box<dyn Writer>>,
    /// The running checksum before it. Its own follows from that and the one after it, so no byte is summed twice.
    before: u32,
}

#[async_trait]
impl Writer for LayerWriter {
    async fn write(&mut self, frame: Bytes) -> Result<()> {
        self.write_frame(frame.into(), None).await
    }

    async fn write_frame(&mut self, mut frame: Frame, crc: Option<&mut Crc>) -> Result<()> {
        let crc = crc.unwrap_or(&mut self.own_crc);
        let Attempt { restore, index, .. } = &*self.attempt;
        assert!(frame.len() as u64 <= self.left.end - self.left.start);
        while !frame.is_empty() {
            let mut piece = match self.piece.take() {
                Some(piece) => piece,
                None => {
                    let slice = self.left.start / restore.slice_len * restore.slice_len;
                    let wanted = slice + restore.prompt.unwanted(*index)..slice + restore.slice_len;
                    let is_wanted = self.left.start >= wanted.start;
                    let range = self.left.start..self.left.end.min(if is_wanted { wanted.end } else { wanted.start });
                    let is_needed = is_wanted && restore.verified(*index, self.attempt.layer_at(range.start)).is_none();
                    let buffer = is_needed.then(|| restore.buffer(*index).ok_or_else(past_cutoff)).transpose()?;
                    Piece { writer: buffer.map(|buffer| buffer.writer(range.clone())), range, before: crc.value }
                }
            };
            let bytes = frame.split_to(frame.len().min((piece.range.end - self.left.start) as usize));
            self.left.start += bytes.len() as u64;
            match &mut piece.writer {
                Some(writer) => writer.write_frame(bytes, Some(crc)).await?,
                None => bytes.add_to(crc),
            }
            if self.left.start < piece.range.end {
                self.piece = Some(piece);
                continue;
            }
            if let Some(writer) = piece.writer {
                writer.finish().await?;
            }
            let before = if piece.before == 0 {
                0
            } else {
                self.attempt.shift(piece.before, piece.range.end - piece.range.start)
            };
            self.attempt.add([(piece.range, crc.value ^ before)])?;
        }
        Ok(())
    }

    fn landing(&self) -> Option<Landing> {
        let Attempt { restore, index, writes_all, .. } = &*self.attempt;
        writes_all.then(|| restore.buffer(*index)?.writer(self.left.clone()).landing())?
    }
}
