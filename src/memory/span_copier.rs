//! Copies from one list of host spans to another, as when a chunk goes to or from an engine's pages.

use std::mem::MaybeUninit;

use smallvec::SmallVec;

use super::copy::{self, BLOCK, LINES, Room, Run};
use super::{Crc, Span};

/// A span that is shorter than this is not worth a checksum of its own.
pub const SHORT_SPAN: usize = 2048;
/// How far ahead the source is prefetched, from span to span. No processor can guess where the next page is.
const LOOKAHEAD: usize = 4096;
const RUNS_AT_ONCE: usize = 32;

/// A place in a list of spans. Past the last, it goes straight on.
struct Cursor<I> {
    spans: I,
    address: u64,
    left: usize,
}

impl<I: Iterator<Item = Span>> Cursor<I> {
    fn new(spans: I) -> Self {
        Self { spans, address: 0, left: 0 }
    }

    /// How many bytes lie together here.
    fn run(&mut self) -> usize {
        if self.left == 0
            && let Some(span) = self.spans.next()
        {
            (self.address, self.left) = (span.address, span.len as usize);
        }
        self.left
    }

    /// Gives this place, and moves on.
    fn take(&mut self, mut len: usize) -> *mut u8 {
        self.run();
        let place = self.address;
        while self.left != 0 && self.left < len {
            len -= std::mem::take(&mut self.left);
            self.run();
        }
        (self.address, self.left) = (self.address.wrapping_add(len as u64), self.left.saturating_sub(len));
        place as _
    }

    /// Gives `visit` each run of the next `len` bytes: its offset among them, its address and its length.
    fn for_each(&mut self, len: usize, mut visit: impl FnMut(usize, *mut u8, usize)) {
        let mut at = 0;
        while at < len {
            let run = self.run().min(len - at);
            assert!(run > 0, "the spans hold all that is copied");
            visit(at, self.take(run), run);
            at += run;
        }
    }
}

/// Other threads see what it has copied once it is dropped.
pub struct SpanCopier<F, T> {
    from: Cursor<F>,
    ahead: Cursor<F>,
    to: Cursor<T>,
    streams: bool,
}

impl<F: Iterator<Item = Span> + Clone, T: Iterator<Item = Span>> SpanCopier<F, T> {
    pub fn new(from: F, to: T, streams: bool) -> Self {
        let mut ahead = Cursor::new(from.clone());
        ahead.take(LOOKAHEAD);
        Self { from: Cursor::new(from), ahead, to: Cursor::new(to), streams }
    }

    /// Like `copy`, for bytes that have a checksum of their own.
    pub unsafe fn copy_part(&mut self, len: u64, is_summed: bool) -> Crc {
        let mut crc = Crc::default();
        // SAFETY: the caller's promise.
        unsafe { self.copy(len as usize, is_summed.then_some(&mut crc)) };
        crc
    }

    /// Copies the next `left` bytes, and adds them to `crc`.
    ///
    /// # Safety
    /// The spans must be valid host memory, and those of one side must not overlap the other's.
    pub unsafe fn copy(&mut self, mut left: usize, mut crc: Option<&mut Crc>) {
        let Self { from, ahead, to, streams } = self;
        let (summing_loop, mut room) = (copy::summing_loop(*streams), Room(MaybeUninit::uninit()));
        let block = room.0.as_mut_ptr().cast::<u8>();
        while left > 0 {
            let mut runs = SmallVec::<[Run; RUNS_AT_ONCE]>::new();
            let mut len = left.min(from.run()).min(to.run());
            while summing_loop.is_some() && len >= LINES && to.address.is_multiple_of(64) && runs.len() < RUNS_AT_ONCE {
                len = len.min(LOOKAHEAD) / LINES * LINES;
                runs.push(Run { from: from.take(len), to: to.take(len), len, ahead: ahead.take(len) });
                left -= len;
                len = left.min(from.run()).min(to.run());
            }
            // SAFETY: the caller's promise. What is read of the block has just been written.
            unsafe {
                if let Some(store_summed) = summing_loop.filter(|_| !runs.is_empty()) {
                    store_summed(&runs, crc.as_deref_mut().unwrap_or(&mut Crc::default()));
                    continue;
                }
                if len >= LOOKAHEAD {
                    // Its loop prefetches only within the run.
                    ahead.take(len - LOOKAHEAD);
                    copy::prefetch_start(ahead.take(LOOKAHEAD));
                    copy::to_cold(from.take(len), to.take(len), len, crc.as_deref_mut(), *streams);
                    left -= len;
                    continue;
                }
                if len >= SHORT_SPAN || len == left {
                    copy::to_cold(from.take(len), to.take(len), len, crc.as_deref_mut(), *streams);
                } else {
                    len = left.min(BLOCK);
                    from.for_each(len, |at, from, len| copy::opaque(from, block.add(at), len));
                    crc.iter_mut().for_each(|crc| crc.update(std::slice::from_raw_parts(block, len)));
                    to.for_each(len, |at, to, len| copy::to_cold(block.add(at), to, len, None, *streams));
                }
            }
            ahead.take(len);
            left -= len;
        }
    }
}

impl<F, T> Drop for SpanCopier<F, T> {
    fn drop(&mut self) {
        copy::fence();
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::memory::Memory;

    #[test]
    fn any_spans_are_copied_and_summed_exactly() {
        let mut random = fastrand::Rng::with_seed(7);
        let source: Vec<u8> = (0..1 << 17).map(|_| random.u8(1..)).collect();
        for _ in 0..300 {
            let (len, mut target, streams) = (random.usize(..40_000), vec![0; 1 << 17], random.bool());
            let mut cut = |memory: &[u8]| {
                let (unit, most) = ([1, 128][random.usize(..2)], [3, 40, 5000][random.usize(..3)]);
                let (mut places, mut at, mut left) = (Vec::new(), memory.as_ptr().align_offset(64), len);
                while left > 0 {
                    let run = (unit * random.usize(1..most)).min(left);
                    places.push(at..at + run);
                    (at, left) = (at + run + unit * random.usize(..2), left - run);
                }
                places
            };
            let (from, to, mut crc) = (cut(&source), cut(&target), Crc::default());
            let spans = |base: *const u8, places: &[Range<usize>]| {
                let span = move |place: Range<usize>| Span {
                    address: base as u64 + place.start as u64,
                    len: place.len() as u64,
                    memory: Memory::Host,
                };
                places.iter().cloned().map(span).collect::<Vec<_>>().into_iter()
            };
            let mut copier = SpanCopier::new(spans(source.as_ptr(), &from), spans(target.as_mut_ptr(), &to), streams);
            // SAFETY: the places lie within the two vectors.
            [len / 256 * 128, len - len / 256 * 128]
                .into_iter()
                .for_each(|part| unsafe { copier.copy(part, Some(&mut crc)) });
            drop(copier);
            let (bytes, mut expected): (Vec<_>, _) =
                (from.into_iter().flatten().map(|at| source[at]).collect(), vec![0; 1 << 17]);
            to.into_iter().flatten().zip(&bytes).for_each(|(at, byte)| expected[at] = *byte);
            assert!(target == expected && crc == Crc::of_bytes(&bytes));
        }
    }
}
