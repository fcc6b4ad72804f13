//! The two ends of a transfer. Offsets count from the first byte that the transfer moves.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};

use crate::runtime::Result;

/// The most that one frame should hold: little enough to stay in cache, and for other work to get its turn.
pub const FRAME: u64 = 256 << 10;

pub type ByteStream = BoxStream<'static, Result<Bytes>>;

/// Bytes that can be read in any order, and more than once.
pub trait Source: Send + Sync {
    fn size(&self) -> u64;

    /// Exactly the bytes of `range`, or an error.
    fn read(&self, range: Range<u64>) -> ByteStream;
}

/// A place for bytes. Writers of ranges that do not overlap may run at once.
pub trait Sink: Send + Sync {
    fn writer(&self, range: Range<u64>) -> Box<dyn Writer>;
}

/// Takes each byte of its range once, in order. It should not keep a frame, whose memory the connection reuses.
#[async_trait]
pub trait Writer: Send {
    async fn write(&mut self, frame: Bytes) -> Result<()>;

    /// Returns once all that was written is in its place.
    async fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl Source for Bytes {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read(&self, range: Range<u64>) -> ByteStream {
        let all = self.clone();
        stream::iter(pieces(range, FRAME).map(move |piece| Ok(all.slice(piece.start as usize..piece.end as usize))))
            .boxed()
    }
}

/// Cuts a range into pieces of `size`, and a shorter last one.
pub fn pieces(range: Range<u64>, size: u64) -> impl ExactSizeIterator<Item = Range<u64>> + Send + use<> {
    let count = range.end.saturating_sub(range.start).div_ceil(size) as usize;
    (0..count).map(move |index| {
        let start = range.start + index as u64 * size;
        start..range.end.min(start.saturating_add(size))
    })
}
