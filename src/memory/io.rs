//! The two ends of a transfer. Offsets count from the first byte that the transfer moves.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use smallvec::SmallVec;

use super::{Buffer, Crc, Frame, Landing};
use crate::runtime::Result;
use crate::runtime::units::MIB;

/// The most that one frame should hold: little enough to stay in cache, and for other work to get its turn.
pub const FRAME: u64 = 256 << 10;

pub type ByteStream = BoxStream<'static, Result<Bytes>>;
/// The checksum of each part of a range.
pub type PartSums = SmallVec<[Crc; 1]>;

/// Bytes that keep `guard`, such as a budget's permit, for as long as anything has them.
pub fn guarded_bytes(bytes: impl AsRef<[u8]> + Send + 'static, guard: impl Send + 'static) -> Bytes {
    struct Guarded<T, G>(T, G);
    impl<T: AsRef<[u8]>, G> AsRef<[u8]> for Guarded<T, G> {
        fn as_ref(&self) -> &[u8] {
            self.0.as_ref()
        }
    }
    Bytes::from_owner(Guarded(bytes, guard))
}

/// Bytes that can be read in any order, and more than once.
pub trait Source: Send + Sync {
    fn size(&self) -> u64;

    /// Exactly the bytes of `range`, or an error.
    fn read(&self, range: Range<u64>) -> ByteStream;

    /// The spans that hold its bytes, at the same offsets, so that a device can copy them without frames.
    fn as_buffer(&self) -> Option<&Buffer> {
        None
    }
}

/// A place for bytes. Writers of ranges that do not overlap may run at once.
pub trait Sink: Send + Sync {
    fn writer(&self, range: Range<u64>) -> Box<dyn Writer>;

    /// `pipe_parts`, if it takes nothing but a copy in host memory. A writer costs as much as copying some kilobytes.
    fn copy_now(&self, _: &Buffer, _range: Range<u64>, _part_size: u64, _is_summed: bool) -> Option<Result<PartSums>> {
        None
    }

    /// The spans that its writers fill, at the same offsets, if they do nothing else.
    fn as_buffer(&self) -> Option<&Buffer> {
        None
    }
}

/// Takes each byte of its range once, in order. It should not keep a frame, whose memory the connection reuses.
#[async_trait]
pub trait Writer: Send {
    async fn write(&mut self, frame: Bytes) -> Result<()>;

    /// Also adds the frame to `crc`. A writer that copies can do both in one pass.
    async fn write_frame(&mut self, frame: Frame, crc: Option<&mut Crc>) -> Result<()> {
        let frame = frame.into_bytes();
        crc.into_iter().for_each(|crc| crc.update(&frame));
        self.write(frame).await
    }

    /// Where the rest of its range will be, if that may be written directly.
    fn landing(&self) -> Option<Landing> {
        None
    }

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

/// Moves `range` from `source` to `sink`, and gives its checksum if `is_summed`.
pub async fn pipe(source: &dyn Source, sink: &dyn Sink, mut range: Range<u64>, is_summed: bool) -> Result<Crc> {
    let mut crc = Crc::default();
    if let Some((from, to)) = source.as_buffer().zip(sink.as_buffer()) {
        range.start = from.read_direct(to, range.clone(), is_summed.then_some(&mut crc)).await?;
    }
    let sum = is_summed.then_some(&mut crc);
    match source.as_buffer().and_then(|buffer| buffer.frames(range.clone())) {
        Some(frames) => pump(stream::iter(frames.map(Ok)), sink, range, sum).await?,
        None => pump(source.read(range.clone()), sink, range, sum).await?,
    }
    Ok(crc)
}

/// `pipe` for each part of `range`.
pub async fn pipe_parts(
    source: &dyn Source,
    sink: &dyn Sink,
    range: Range<u64>,
    part_size: u64,
    is_summed: bool,
) -> Result<PartSums> {
    let short = source.as_buffer().filter(|_| range.end - range.start <= FRAME);
    if let Some(copied) = short.and_then(|source| sink.copy_now(source, range.clone(), part_size, is_summed)) {
        return copied;
    }
    let mut crcs = PartSums::new();
    for part in pieces(range, part_size) {
        crcs.push(Box::pin(pipe(source, sink, part, is_summed)).await?);
    }
    Ok(crcs)
}

/// Writes the frames to `range` of `sink`.
pub(super) async fn pump(
    mut frames: impl Stream<Item = Result<impl Into<Frame>>> + Unpin,
    sink: &dyn Sink,
    range: Range<u64>,
    mut crc: Option<&mut Crc>,
) -> Result<()> {
    let (mut writer, mut turn) = (sink.writer(range), YieldBudget::default());
    while let Some(frame) = frames.try_next().await? {
        let frame = frame.into();
        let len = frame.len();
        writer.write_frame(frame, crc.as_deref_mut()).await?;
        turn.spend(len).await;
    }
    writer.finish().await
}

/// Lets other tasks run after each megabyte, so that a fast transfer does not delay an urgent one.
#[derive(Default)]
pub struct YieldBudget(u64);

impl YieldBudget {
    pub async fn spend(&mut self, bytes: usize) {
        self.0 += bytes as u64;
        if self.0 >= MIB {
            self.0 = 0;
            tokio::task::yield_now().await;
        }
    }
}
