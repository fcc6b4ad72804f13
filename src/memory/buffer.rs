//! The only way to the caller's bytes. All that can reach them holds the job, so the request outlasts every access.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::{ByteStream, FRAME, Memory, Sink, Source, Span, Spans, Writer, copy};
use crate::runtime::{Job, Result, Scope, Status, Submit};

/// A request's claim on the caller's memory. It is made inside submit, on the caller's thread.
pub struct Borrow(());

impl Borrow {
    /// `all` must be every span that the request will touch.
    pub fn new<'a>(_scope: &Arc<Scope>, submit: &Submit, all: impl IntoIterator<Item = &'a Spans>) -> Result<Self> {
        let on_device = |spans: &Spans| spans.within(0..spans.size()).any(|span| span.memory == Memory::Cuda);
        if submit.cuda_stream.is_some() || all.into_iter().any(on_device) {
            return Err(Status::Unsupported.error("this build cannot use CUDA memory"));
        }
        Ok(Self(()))
    }

    /// Waits until the memory may be touched.
    pub async fn ready(self, job: &Job) -> Result<Loan> {
        Ok(Loan { job: job.clone() })
    }
}

#[derive(Clone)]
pub struct Loan {
    job: Job,
}

impl Loan {
    pub fn buffer(&self, spans: Spans) -> Buffer {
        Buffer(Arc::new(Leased { spans, _job: self.job.clone() }))
    }
}

/// Spans under lease.
#[derive(Clone)]
pub struct Buffer(Arc<Leased>);

struct Leased {
    spans: Spans,
    _job: Job,
}

impl Source for Buffer {
    fn size(&self) -> u64 {
        self.0.spans.size()
    }

    fn read(&self, mut range: Range<u64>) -> ByteStream {
        let buffer = self.clone();
        stream::iter(std::iter::from_fn(move || {
            let span = buffer.0.spans.within(range.start..range.end.min(range.start + FRAME)).next()?;
            range.start += span.len;
            Some(Ok(Bytes::from_owner(HostFrame { span, _buffer: buffer.clone() })))
        }))
        .boxed()
    }
}

/// Lends the caller's bytes to a socket without a copy.
struct HostFrame {
    span: Span,
    _buffer: Buffer,
}

impl AsRef<[u8]> for HostFrame {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the span is host memory, which is valid while the buffer holds the job.
        unsafe { std::slice::from_raw_parts(self.span.address as *const u8, self.span.len as usize) }
    }
}

impl Sink for Buffer {
    fn writer(&self, range: Range<u64>) -> Box<dyn Writer> {
        let end = range.end.min(self.size());
        Box::new(Scatter { buffer: self.clone(), left: range.start..end })
    }
}

struct Scatter {
    buffer: Buffer,
    left: Range<u64>,
}

#[async_trait]
impl Writer for Scatter {
    async fn write(&mut self, frame: Bytes) -> Result<()> {
        let (mut rest, end) = (&frame[..], self.left.start + frame.len() as u64);
        if end > self.left.end {
            return Err(Status::Internal.error("a write past the end of its spans was refused"));
        }
        for span in self.buffer.0.spans.within(self.left.start..end) {
            let (piece, after) = rest.split_at(span.len as usize);
            // SAFETY: the span is the caller's host memory, as long as `piece`, and valid while the job is held.
            unsafe { copy::stream(piece, span.address as *mut u8) };
            rest = after;
        }
        // Here rather than at the end, because the task may resume on another thread.
        copy::fence();
        self.left.start = end;
        Ok(())
    }
}
