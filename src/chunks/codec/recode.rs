//! Turns frames of one form into frames of the other. A frame is still in the processor's cache when it is copied and
//! summed, so the bytes cross the memory bus once.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use ferry_segment::{Codec, SLACK};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::table::{Offsets, Table, malformed};
use crate::memory::{ByteStream, FRAME, Source};
use crate::runtime::{Error, Result, Status};

/// The part of a segment that earlier frames had.
#[derive(Default)]
pub struct Gathered(Vec<u8>);

impl Gathered {
    /// Takes from `frame` what a segment of `len` bytes lacks, and has it used if it is then whole.
    pub fn complete<T>(&mut self, frame: &mut Bytes, len: usize, using: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let taken = frame.len().min(len - self.0.len());
        if taken < len {
            self.0.reserve_exact(len - self.0.len());
            self.0.extend_from_slice(&frame[..taken]);
        }
        let used = [&frame[..taken], &self.0].into_iter().find(|segment| segment.len() == len).map(using);
        frame.advance(taken);
        used.inspect(|_| self.0.clear())
    }
}

/// Memory for a frame, which goes back to its thread, so that the next frame need not be cleared.
pub struct Room(Vec<u8>);

thread_local!(static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });

impl Room {
    const LINE: usize = 64;

    pub fn new(len: usize) -> Self {
        let spare = SPARE.take();
        Self(if spare.len() >= len + Self::LINE { spare } else { vec![0; len + Self::LINE] })
    }

    fn start(&self) -> usize {
        self.0.as_ptr().addr().wrapping_neg() % Self::LINE
    }

    pub fn as_mut(&mut self) -> &mut [u8] {
        let start = self.start();
        &mut self.0[start..]
    }
}

impl AsRef<[u8]> for Room {
    fn as_ref(&self) -> &[u8] {
        &self.0[self.start()..]
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        let _ = SPARE.try_with(|spare| spare.set(std::mem::take(&mut self.0)));
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Encode,
    Decode,
}

impl Direction {
    /// The input's offsets, and the output's.
    fn sides(self, Table { original, stored, .. }: &Table) -> (&Offsets, &Offsets) {
        if self == Self::Encode { (original, stored) } else { (stored, original) }
    }
}

pub struct Recoder {
    table: Arc<Table>,
    direction: Direction,
    left: Range<usize>,
    gathered: Gathered,
}

impl Recoder {
    pub fn new(table: Arc<Table>, direction: Direction, segments: Range<usize>) -> Self {
        Self { table, direction, left: segments, gathered: Gathered::default() }
    }

    pub fn is_done(&self) -> bool {
        self.left.is_empty()
    }

    /// Takes from the front of `input`, and gives the segments that this completes, which may be none.
    pub fn next_frame(&mut self, input: &mut Bytes) -> Result<Bytes> {
        let ((from, to), direction, codec) = (self.direction.sides(&self.table), self.direction, Codec::fastest());
        let original = self.table.original.bytes(&self.left);
        let (most, mut room, mut filled) = (FRAME.min(original.end - original.start) as usize, None, 0);
        while let Some(segment) =
            self.left.clone().next().filter(|next| filled + self.table.original.len(*next) <= most)
        {
            let recode = |bytes: &[u8]| {
                let (room, len) =
                    (&mut room.get_or_insert_with(|| Room::new(most + SLACK)).as_mut()[filled..], to.len(segment));
                match direction {
                    Direction::Encode if codec.encode(bytes, room) == len => Ok(len),
                    Direction::Encode => Err(Error::invalid("its memory changed while it was being stored")),
                    Direction::Decode => codec.decode(bytes, &mut room[..len]).map(|()| len).map_err(|_| malformed()),
                }
            };
            let Some(len) = self.gathered.complete(input, from.len(segment), recode) else { break };
            (filled, self.left.start) = (filled + len?, segment + 1);
        }
        Ok(room.map(|room| Bytes::from_owner(room).slice(..filled)).unwrap_or_default())
    }
}

/// The bytes that the segments have in `range` of the output.
pub fn read(table: Arc<Table>, direction: Direction, input: &dyn Source, range: Range<u64>) -> ByteStream {
    let (from, to) = direction.sides(&table);
    let segments = to.touching(&range);
    if range.is_empty() || segments.is_empty() {
        return stream::empty().boxed();
    }
    let (frames, offset) = (input.read(from.bytes(&segments)), to.bytes(&segments).start);
    let start = (Recoder::new(table, direction, segments), frames, Bytes::new(), offset);
    let next = move |(mut recoder, mut frames, mut frame, offset): (Recoder, ByteStream, Bytes, u64)| {
        let [first, end] = [range.start, range.end].map(|at| at.saturating_sub(offset) as usize);
        async move {
            while !recoder.is_done() {
                if frame.is_empty() {
                    // It may be pinned memory, which the next one needs.
                    drop(frame);
                    frame = frames.try_next().await?.ok_or_else(|| Status::Internal.error("its source ended early"))?;
                }
                let output = recoder.next_frame(&mut frame)?;
                if !output.is_empty() {
                    let state = (recoder, frames, frame, offset + output.len() as u64);
                    return Ok(Some((output.slice(first..end.min(output.len())), state)));
                }
            }
            Ok(None)
        }
    };
    stream::try_unfold(start, next).boxed()
}

/// A copy of a short range.
pub async fn read_all(source: &dyn Source, range: Range<u64>) -> Result<Vec<u8>> {
    source.read(range).map_ok(Vec::from).try_concat().await
}
