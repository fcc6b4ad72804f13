//! Lets a socket write straight into the caller's spans.
//!
//! What it receives still goes to the spans' writer as frames, so checksums, limits and retries work as ever. The writer
//! sees that such a frame is in its place already, and does not copy it.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::task::{Poll, ready};

use bytes::Bytes;
use tokio::io::ReadBuf;

use super::buffer::Lease;
use super::{FRAME, Frame, Span};
use crate::runtime::units::MIB;

/// Each read costs an acknowledgement too, but what it gives must still be in the processor's cache when it is summed.
const LONGEST_READ: u64 = MIB;

/// The part of a writer's range that has not arrived. Nothing else may write there while it lives.
pub struct Landing {
    leased: Lease,
    left: Range<u64>,
}

impl Landing {
    /// `leased` must be all host memory. `None` if the spans are so short that the system calls would cost more than a copy.
    pub(super) fn new(leased: &Lease, left: Range<u64>) -> Option<Self> {
        let most_spans = (left.end.saturating_sub(left.start) / (FRAME / 2)) as usize;
        let is_worth_it = most_spans > 1 && leased.spans.within(left.clone()).nth(most_spans).is_none();
        is_worth_it.then(|| Self { leased: leased.clone(), left })
    }

    pub fn remaining(&self) -> u64 {
        self.left.end - self.left.start
    }

    /// Passes over bytes that reach the writer another way.
    pub fn skip(&mut self, count: usize) {
        self.left.start = self.left.end.min(self.left.start + count as u64);
    }

    /// Gives what `read` put in the next span.
    pub fn receive<E>(&mut self, read: impl FnOnce(&mut ReadBuf<'_>) -> Poll<Result<(), E>>) -> Poll<Result<Bytes, E>> {
        let next = self.left.start..self.left.end.min(self.left.start + LONGEST_READ);
        let Some(span) = self.leased.spans.within(next).next() else { return Poll::Ready(Ok(Bytes::new())) };
        // SAFETY: the span is host memory, which is valid while the lease is held, and which no frame refers to yet.
        let room = unsafe { std::slice::from_raw_parts_mut(span.address as *mut MaybeUninit<u8>, span.len as usize) };
        let mut room = ReadBuf::uninit(room);
        ready!(read(&mut room))?;
        self.skip(room.filled().len());
        let span = Span { len: room.filled().len() as u64, ..span };
        Poll::Ready(Ok(Frame::of(span, &self.leased).into_bytes()))
    }
}
