//! Reads and writes of a buffer that has device spans, a piece at a time: directly with an arena, or through a slot.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio_util::task::AbortOnDropHandle;

use super::arena::ArenaAddress;
use super::copy_queue::{CopyQueue, HostSide, PendingCopy};
use super::pool::{SLOT, Slot};
use super::regions::{Piece, Regions};
use super::stream::{Direction, Segment};
use crate::memory::buffer::{Lease, advance};
use crate::memory::{ByteStream, Crc, Frame, Memory, Writer, YieldBudget, copy};
use crate::runtime::units::MIB;
use crate::runtime::{Job, Result};

/// How many pieces a reader fetches at once, so that the device works while the network does.
const READ_AHEAD: usize = 4;
/// Frames are gathered up to this size, since a copy costs the driver about the same however short it is.
const WORTH_A_COPY: usize = 64 << 10;
/// A piece that goes straight to an arena is summed while the next ones are copied.
const DIRECT_PIECE: u64 = MIB;

#[derive(Clone)]
pub struct DeviceBuffer {
    pub(in crate::memory) leased: Lease,
    pub regions: Arc<Regions>,
}

impl DeviceBuffer {
    pub fn read(self, range: Range<u64>) -> ByteStream {
        let host_copy = self.leased.host_copy.lock().upgrade();
        match host_copy {
            Some(host_copy) => host_copy.read(range),
            None => self.read_staged(range),
        }
    }

    pub fn writer(self, left: Range<u64>) -> Box<dyn Writer> {
        Box::new(Uploader { next: left.start, left, device: self, gathered: Vec::new(), copies: VecDeque::new() })
    }

    /// Copies the front of `range` to the same offsets of `sink`, for as long as that is in an arena which can be
    /// pinned, and adds those bytes to `crc`. Returns the offset that it reached.
    pub(in crate::memory) async fn read_direct(
        &self,
        sink: &Lease,
        range: Range<u64>,
        mut crc: Option<&mut Crc>,
    ) -> Result<u64> {
        if self.leased.host_copy.lock().upgrade().is_some_and(|host_copy| !host_copy.had_no_room()) {
            return Ok(range.start);
        }
        let (mut next, end) = (range.start, range.end.min(self.leased.spans.size()));
        let (mut copies, mut turn) = (Vec::new(), YieldBudget::default());
        loop {
            let Some(span) = sink.spans.within(next..end.min(next + DIRECT_PIECE)).next() else { break };
            let Some(place) = ArenaAddress::find(span.address) else { break };
            let Piece { range, device } = self.piece(next, span.len.min(place.room()));
            let mut copy = None;
            if let Some((queue, segments)) = device {
                // SAFETY: the sink keeps its spans mapped.
                let Some((address, block)) = unsafe { place.pin(&queue, &self.leased, sink) }.await? else { break };
                let host = HostSide::Arena { address, _held: Box::new((block, sink.clone())) };
                // SAFETY: the piece fits the sink's span and the block, and its bytes are ours to write.
                copy = Some(unsafe { queue.send(Direction::ToHost, segments, host, self.leased.clone()) });
            }
            // SAFETY: as above, and the device writes other parts of the span.
            turn.spend(unsafe { self.gather_host_spans(&range, span.address) }).await;
            copies.push((copy, span.address, (range.end - range.start) as usize));
            next = range.end;
        }
        for (copy, address, len) in copies {
            if let Some(copy) = copy {
                copy.outcome().await?;
            }
            if let Some(crc) = &mut crc {
                // SAFETY: the bytes are in the sink's spans, and their copy has ended.
                crc.update(unsafe { std::slice::from_raw_parts(address as *const u8, len) });
                turn.spend(len).await;
            }
        }
        Ok(next)
    }

    pub(super) fn read_staged(self, range: Range<u64>) -> ByteStream {
        let mut left = range.start..range.end.min(self.leased.spans.size());
        // Each piece is a task, because a reader whose socket is full stops polling, and would sit on its slots.
        let fetches = std::iter::from_fn(move || {
            let piece = (!left.is_empty()).then(|| self.piece(left.start, SLOT.min(left.end - left.start)))?;
            left.start = piece.range.end;
            Some(AbortOnDropHandle::new(tokio::spawn(self.clone().fetch(piece))))
        });
        stream::iter(fetches).buffered(READ_AHEAD).map(|joined| joined?).boxed()
    }

    pub(super) fn job(&self) -> &Job {
        self.leased.job().expect("device spans are always a caller's")
    }

    fn piece(&self, start: u64, most: u64) -> Piece {
        self.regions.piece(&self.leased.spans, start..start + most)
    }

    /// The piece must fit a slot.
    async fn fetch(self, Piece { range, device }: Piece) -> Result<Bytes> {
        let len = (range.end - range.start) as usize;
        let Some((queue, segments)) = device else {
            let mut bytes = vec![0; len];
            // SAFETY: the vector is as long as the piece.
            unsafe { self.gather_host_spans(&range, bytes.as_mut_ptr() as u64) };
            return Ok(bytes.into());
        };
        let slot = self.slot(&queue).await?;
        // SAFETY: the piece fits the slot, which is ours alone, and each of its bytes has one writer.
        unsafe {
            let copy = queue.send(Direction::ToHost, segments, HostSide::Slot(slot.clone()), self.leased.clone());
            self.gather_host_spans(&range, slot.address);
            copy.outcome().await?;
            Ok(slot.into_bytes(len))
        }
    }

    /// Copies the host spans of `range` to their places in its image at `to`, and counts their bytes.
    ///
    /// # Safety
    /// Those places must be writable.
    unsafe fn gather_host_spans(&self, range: &Range<u64>, mut to: u64) -> usize {
        let mut copied = 0;
        for span in self.leased.spans.within(range.clone()) {
            if span.memory == Memory::Host {
                // SAFETY: the span is valid while the job is held, and the rest is the caller's promise.
                unsafe { (to as *mut u8).copy_from_nonoverlapping(span.address as *const u8, span.len as usize) };
                copied += span.len as usize;
            }
            to += span.len;
        }
        copied
    }

    /// Starts to write `bytes`, which fit a slot, and `place` if they are in an arena.
    async fn upload(
        &self,
        bytes: &Frame,
        place: Option<ArenaAddress>,
        (queue, segments): (Arc<CopyQueue>, Vec<Segment>),
    ) -> Result<PendingCopy> {
        let pinned = match place {
            // SAFETY: a frame keeps its memory mapped.
            Some(place) => unsafe { place.pin(&queue, &self.leased, bytes) }.await?,
            None => None,
        };
        let host = match pinned {
            Some((address, block)) => HostSide::Arena { address, _held: Box::new((block, bytes.clone())) },
            None => {
                let slot = self.slot(&queue).await?;
                // SAFETY: the slot is ours alone, and long enough.
                unsafe {
                    copy::to_cold(bytes.as_ptr(), slot.address as *mut u8, bytes.len(), None, self.leased.path.streams)
                };
                copy::fence();
                HostSide::Slot(slot)
            }
        };
        // SAFETY: the host side holds the bytes of the piece that the segments are from.
        Ok(unsafe { queue.send(Direction::ToDevice, segments, host, self.leased.clone()) })
    }

    async fn slot(&self, queue: &Arc<CopyQueue>) -> Result<Arc<Slot>> {
        Ok(queue.pool(&self.leased).await?.take(self.job().priority()).await)
    }
}

/// Holds no slot between calls, when its owner may be waiting for a connection or a slow server.
struct Uploader {
    device: DeviceBuffer,
    left: Range<u64>,
    /// The offset of the first byte that is not on its way yet, which is the first of `gathered`.
    next: u64,
    gathered: Vec<u8>,
    copies: VecDeque<PendingCopy>,
}

impl Uploader {
    async fn store(&mut self, mut bytes: Frame) -> Result<()> {
        while !bytes.is_empty() {
            let place = ArenaAddress::find(bytes.as_ptr() as u64);
            let most = place.as_ref().map_or(SLOT, ArenaAddress::room).min(SLOT).min(bytes.len() as u64);
            let Piece { range, device } = self.device.piece(self.next, most);
            let front = bytes.split_to((range.end - range.start) as usize);
            self.device.leased.scatter(self.next, &front, None);
            if let Some(device) = device {
                self.copies.push_back(self.device.upload(&front, place, device).await?);
            }
            self.next = range.end;
            while let Some(copy) = self.copies.pop_front_if(|copy| copy.is_ready()) {
                copy.outcome().await?;
            }
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        let gathered = std::mem::take(&mut self.gathered);
        self.store(Bytes::from(gathered).into()).await
    }
}

#[async_trait]
impl Writer for Uploader {
    async fn write(&mut self, frame: Bytes) -> Result<()> {
        self.write_frame(frame.into(), None).await
    }

    async fn write_frame(&mut self, frame: Frame, crc: Option<&mut Crc>) -> Result<()> {
        advance(&mut self.left, frame.len())?;
        crc.into_iter().for_each(|crc| frame.add_to(crc));
        if frame.len() >= WORTH_A_COPY
            || (self.left.is_empty() && self.gathered.is_empty())
            || ArenaAddress::find(frame.as_ptr() as u64).is_some()
        {
            self.flush().await?;
            return self.store(frame).await;
        }
        self.gathered.extend_from_slice(&frame.into_bytes());
        if self.gathered.len() >= WORTH_A_COPY || self.left.is_empty() { self.flush().await } else { Ok(()) }
    }

    async fn finish(mut self: Box<Self>) -> Result<()> {
        self.flush().await?;
        for copy in self.copies {
            copy.outcome().await?;
        }
        Ok(())
    }
}
