//! The only way to the caller's bytes. All that can reach them holds the job, so the request outlasts every access.

use std::ops::Range;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use super::cuda::{DeviceBuffer, DeviceMapping, HostCopy, Regions};
use super::span_copier::{SHORT_SPAN, SpanCopier};
use super::{
    ByteStream, Counted, Crc, DataPath, FRAME, Frame, Landing, Memory, PartSums, Sink, Source, Span, Spans, Writer,
    copy, pieces,
};
use crate::runtime::{Job, Result, Scope, Status, Submit};

/// How many bytes of short spans make one frame.
const GATHERED: u64 = 16 << 10;

/// A request's claim on the caller's memory. It is made inside submit, on the caller's thread.
pub struct PendingBuffers(Option<DeviceMapping>, DataPath);

impl PendingBuffers {
    /// `all` must be every span that the request will touch.
    pub fn new<'a>(scope: &Arc<Scope>, submit: &Submit, all: impl IntoIterator<Item = &'a Spans>) -> Result<Self> {
        let on_device: Vec<_> = all.into_iter().filter(|spans| spans.has_device()).collect();
        let path = DataPath::of(scope.runtime());
        if on_device.is_empty() && submit.cuda_stream.is_none() {
            return Ok(Self(None, path));
        }
        Ok(Self(Some(DeviceMapping::new(scope, submit.cuda_stream, &on_device)?), path))
    }

    pub fn is_host_only(&self) -> bool {
        self.0.is_none()
    }

    /// Waits until the memory may be touched.
    pub async fn ready(self, job: &Job) -> Result<ReadyBuffers> {
        Ok(ReadyBuffers { regions: self.0.unwrap_or_default().ready(job).await?, job: job.clone(), path: self.1 })
    }

    /// If the request has a CUDA stream, gets its device ready for copies, and pins the RAM `caches` for it.
    pub async fn prepare_device(self, job: &Job, caches: Vec<Buffer>) -> Result<()> {
        let Some(mapping) = self.0 else { return Ok(()) };
        let lease = LeasedSpans::new(Spans::default(), Owner::Caller(job.clone()), self.1);
        mapping.prepare(job, &lease, &caches.into_iter().map(|cache| cache.leased).collect::<Vec<_>>()).await
    }
}

#[derive(Clone)]
pub struct ReadyBuffers {
    regions: Option<Arc<Regions>>,
    job: Job,
    path: DataPath,
}

impl ReadyBuffers {
    pub fn buffer(&self, spans: Spans) -> Buffer {
        let regions =
            spans.has_device().then(|| self.regions.clone().expect("every span is given to PendingBuffers::new"));
        Buffer { leased: LeasedSpans::new(spans, Owner::Caller(self.job.clone()), self.path), regions }
    }

    /// Fills the first so many bytes of each target in turn from the `ranges` of `source`, and gives their checksums if
    /// `is_summed`. All must be host memory. It is for copies that are too short to be worth a `Buffer` each.
    pub fn copy_now<'a>(
        &self,
        source: &Buffer,
        ranges: &[Range<u64>],
        targets: impl ExactSizeIterator<Item = (&'a Spans, u64)> + Clone,
        is_summed: bool,
    ) -> Vec<Crc> {
        assert!(source.regions.is_none() && !targets.clone().any(|(spans, _)| spans.has_device()));
        let mean = targets.clone().map(|(_, len)| len).sum::<u64>() / targets.len().max(1) as u64;
        let from = ranges.iter().flat_map(|range| source.leased.spans.within(range.clone()));
        let to = targets.clone().flat_map(|(spans, len)| spans.within(0..len));
        let mut copier = SpanCopier::new(from, to, self.path.for_size(mean).streams);
        // SAFETY: the source is valid under its lease, and the targets while the job is held.
        targets.map(|(_, len)| unsafe { copier.copy_part(len, is_summed) }).collect()
    }
}

/// Spans under lease.
#[derive(Clone)]
pub struct Buffer {
    leased: Lease,
    /// `None` if every span is host memory.
    regions: Option<Arc<Regions>>,
}

impl Buffer {
    /// Host memory of our own, which stays valid while `keeper` lives. Others may write it only if it `may_change`.
    pub fn kept_by(keeper: Arc<dyn Send + Sync>, spans: Spans, path: DataPath, may_change: bool) -> Self {
        Self { leased: LeasedSpans::new(spans, Owner::Ferry { _keeper: keeper, may_change }, path), regions: None }
    }

    /// Waits until nothing else can touch the spans: no clone, no writer of a failed attempt and no GPU copy.
    pub async fn unshared(&self) {
        self.leased.alone().await;
    }

    /// `None` if it has device spans.
    pub(super) fn frames(&self, mut range: Range<u64>) -> Option<impl Iterator<Item = Frame> + use<>> {
        let leased = self.regions.is_none().then(|| self.leased.clone())?;
        Some(std::iter::from_fn(move || {
            let next = |most: u64| range.start..range.end.min(range.start + most);
            let span = leased.spans.within(next(FRAME)).next()?;
            let frame = match span.len < SHORT_SPAN as u64 && span.len < range.end - range.start && !leased.may_change()
            {
                true => leased.gather(next(GATHERED)).into(),
                false => Frame::of(span, &leased),
            };
            range.start += frame.len() as u64;
            Some(frame)
        }))
    }

    /// Spreads `bytes` in runs of `run`, the first at `offset` and the others `stride` apart. False, with nothing written,
    /// unless they all lie in one span of host memory.
    pub fn write_strided(&self, offset: u64, run: usize, stride: usize, bytes: &[u8]) -> bool {
        let extent = (bytes.len().div_ceil(run).saturating_sub(1) * stride + run) as u64;
        let span = self.leased.spans.within(offset..offset + extent).next();
        let Some(span) = span.filter(|span| span.len == extent && span.memory == Memory::Host) else { return false };
        for (index, piece) in bytes.chunks(run).enumerate() {
            // SAFETY: the piece ends within the span, which is valid while the job is held.
            unsafe {
                (span.address as *mut u8).add(index * stride).copy_from_nonoverlapping(piece.as_ptr(), piece.len())
            };
        }
        true
    }

    /// Has a device copy as much of the front of `range` as it can straight to `sink`. Returns the offset it reached.
    pub(super) async fn read_direct(&self, sink: &Self, range: Range<u64>, crc: Option<&mut Crc>) -> Result<u64> {
        match self.device().filter(|_| sink.regions.is_none()) {
            Some(device) => device.read_direct(&sink.leased, range, crc).await,
            None => Ok(range.start),
        }
    }

    pub(super) fn device(&self) -> Option<DeviceBuffer> {
        self.regions.clone().map(|regions| DeviceBuffer { leased: self.leased.clone(), regions })
    }
}

pub(super) type Lease = Counted<LeasedSpans>;

pub(super) struct LeasedSpans {
    pub spans: Spans,
    pub host_copy: Mutex<Weak<HostCopy>>,
    pub path: DataPath,
    owner: Owner,
}

enum Owner {
    Caller(Job),
    Ferry { _keeper: Arc<dyn Send + Sync>, may_change: bool },
}

impl LeasedSpans {
    fn new(spans: Spans, owner: Owner, path: DataPath) -> Lease {
        Counted::new(Self { path: path.for_size(spans.size()), spans, host_copy: Mutex::default(), owner })
    }

    pub fn job(&self) -> Option<&Job> {
        match &self.owner {
            Owner::Caller(job) => Some(job),
            Owner::Ferry { .. } => None,
        }
    }

    pub fn may_change(&self) -> bool {
        matches!(self.owner, Owner::Ferry { may_change: true, .. })
    }

    /// The spans must be host memory that does not change.
    fn gather(&self, range: Range<u64>) -> Bytes {
        let mut bytes = Vec::with_capacity((range.end - range.start) as usize);
        for span in self.spans.within(range) {
            // SAFETY: the span is valid while the lease is held.
            bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(span.address as _, span.len as usize) });
        }
        bytes.into()
    }

    /// Writes those of the frame's bytes at `offset` that belong in host spans, and adds those to `crc`.
    pub fn scatter(&self, offset: u64, frame: &Frame, mut crc: Option<&mut Crc>) {
        let (mut from, spans) = (frame.as_ptr(), self.spans.within(offset..offset + frame.len() as u64));
        let (mut spans, whole) = (spans.peekable(), frame.len() as u64);
        if !self.spans.has_device() && spans.peek().is_some_and(|first| first.len < whole) {
            let from = std::iter::once(Span { address: from as u64, len: whole, memory: Memory::Host });
            // SAFETY: the frame keeps its memory valid, and the lease the spans. A frame that has landed lies in one span.
            return unsafe { SpanCopier::new(from, spans, self.path.streams).copy(frame.len(), crc) };
        }
        for span in spans {
            let (to, len) = (span.address as *mut u8, span.len as usize);
            // SAFETY: the frame has `len` more bytes, and a host span is valid while the lease is held. One that the
            // frame lies in has been written by a `Landing`, which has moved on.
            unsafe {
                match span.memory {
                    Memory::Host if to.cast_const() == from => {
                        crc.iter_mut().for_each(|crc| crc.update(std::slice::from_raw_parts(from, len)))
                    }
                    Memory::Host => copy::to_cold(from, to, len, crc.as_deref_mut(), self.path.streams),
                    Memory::Cuda => {}
                }
                from = from.add(len);
            }
        }
        // Here rather than at a writer's end, because its task may resume on another thread.
        copy::fence();
    }
}

impl Source for Buffer {
    fn size(&self) -> u64 {
        self.leased.spans.size()
    }

    fn read(&self, range: Range<u64>) -> ByteStream {
        match self.device() {
            Some(device) => device.read(range),
            None => stream::iter(self.frames(range).into_iter().flatten().map(|frame| Ok(frame.into_bytes()))).boxed(),
        }
    }

    fn as_buffer(&self) -> Option<&Buffer> {
        Some(self)
    }
}

impl Sink for Buffer {
    fn writer(&self, range: Range<u64>) -> Box<dyn Writer> {
        let left = range.start..range.end.min(self.size());
        match self.device() {
            Some(device) => device.writer(left),
            None => Box::new(Scatter { leased: self.leased.clone(), left }),
        }
    }

    fn copy_now(
        &self,
        source: &Buffer,
        range: Range<u64>,
        part_size: u64,
        is_summed: bool,
    ) -> Option<Result<PartSums>> {
        if self.regions.is_some() || source.regions.is_some() {
            return None;
        }
        let [from, to] = [source, self].map(|buffer| buffer.leased.spans.within(range.clone()));
        let mut copier = SpanCopier::new(from, to, self.leased.path.streams);
        // SAFETY: all are host spans, which are valid under the two leases.
        Some(Ok(pieces(range, part_size)
            .map(|part| unsafe { copier.copy_part(part.end - part.start, is_summed) })
            .collect()))
    }

    fn as_buffer(&self) -> Option<&Buffer> {
        Some(self)
    }
}

struct Scatter {
    leased: Lease,
    left: Range<u64>,
}

#[async_trait]
impl Writer for Scatter {
    async fn write(&mut self, frame: Bytes) -> Result<()> {
        self.leased.scatter(advance(&mut self.left, frame.len())?, &frame.into(), None);
        Ok(())
    }

    async fn write_frame(&mut self, frame: Frame, crc: Option<&mut Crc>) -> Result<()> {
        self.leased.scatter(advance(&mut self.left, frame.len())?, &frame, crc);
        Ok(())
    }

    fn landing(&self) -> Option<Landing> {
        self.leased.path.is_direct.then(|| Landing::new(&self.leased, self.left.clone()))?
    }
}

/// Takes `len` bytes from the front of what is left of a writer's range, and returns their offset.
pub(super) fn advance(left: &mut Range<u64>, len: usize) -> Result<u64> {
    let end = left.start + len as u64;
    if end > left.end {
        return Err(Status::Internal.error("a write past the end of its spans was refused"));
    }
    Ok(std::mem::replace(&mut left.start, end))
}
