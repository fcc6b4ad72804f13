//! Holds a request back until the caller's stream has done what was queued on it before submit.
//!
//! The wait is on the host. A wait on the device would hold up the other requests on our streams, and could not be
//! cancelled. Events are polled, because the driver cannot wait for the first of several.

use std::collections::HashMap;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{CUresult, CUstream, CUstreamCaptureStatus};
use tokio::sync::oneshot;

use super::context::{Context, Event};
use super::driver::{Driver, call};
use crate::runtime::{Error, Job, Result, Status};

/// The pause between polls is this fraction of the shortest wait so far, within the bounds below.
const PAUSE_DIVISOR: u32 = 16;
const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// `CU_STREAM_PER_THREAD`, which names a different stream on each thread.
const PER_THREAD: usize = 2;

/// A context's id, a handle, and the thread if that matters.
type StreamName = (u64, usize, Option<ThreadId>);

/// A point in the caller's stream.
pub struct StreamEvent {
    stream: StreamName,
    event: Event,
    /// When it was recorded. Two threads may record at once, and then the order of their events is unknown.
    recorded: Range<Instant>,
}

/// The fields are dropped in order, so the event has gone before its request can complete and its context be destroyed.
pub struct StreamWait {
    mark: StreamEvent,
    reached: oneshot::Sender<Result<()>>,
    _lease: Job,
}

impl StreamEvent {
    /// Must run on the caller's thread, where the default streams have their meaning.
    ///
    /// # Safety
    /// `stream` must be a live stream, or a default one.
    pub unsafe fn record(driver: &'static Driver, stream: CUstream) -> Result<Self> {
        let (mut capture, mut owner, began) = (0, null_mut(), Instant::now());
        // SAFETY: the caller's promise, and the outputs are writable.
        let code = unsafe { (driver.cuStreamIsCapturing)(stream, &mut capture) };
        if code.is(CUresult::CUDA_ERROR_INVALID_CONTEXT) {
            return Err(Error::invalid("cuda_stream is a default stream, but this thread has no current CUDA context"));
        }
        if code.is(CUresult::CUDA_ERROR_INVALID_HANDLE) {
            return Err(Error::invalid("cuda_stream is not a CUDA stream"));
        }
        if code.is(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
            || (code.is_ok() && capture != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32)
        {
            return Err(Error::invalid("cuda_stream is being captured, and a request cannot be part of a graph"));
        }
        driver.check("cuStreamIsCapturing", code)?;
        // SAFETY: as above, and the event is made in the stream's own context.
        let (context, event) = unsafe {
            call!(driver, cuStreamGetCtx(stream, &mut owner))?;
            let entered = Context::new(driver, owner)?.enter()?;
            let event = Event::new(&entered)?;
            event.record(stream)?;
            (entered.context, event)
        };
        let stream =
            (context.id, stream as usize, (stream as usize == PER_THREAD).then(|| std::thread::current().id()));
        Ok(Self { stream, event, recorded: began..Instant::now() })
    }

    pub fn context(&self) -> Context {
        self.event.context
    }

    pub async fn reached(self, watcher: Sender<StreamWait>, job: &Job) -> Result<()> {
        let (reached, outcome) = oneshot::channel();
        let _ = watcher.send(StreamWait { mark: self, reached, _lease: job.clone() });
        outcome.await.map_err(|_| Status::Internal.error("the thread that watches streams has ended"))?
    }
}

impl StreamWait {
    /// Gives it back if it is still awaited. `behind` has, for each stream, when a mark that is yet to fire was made.
    fn poll(self, behind: &mut HashMap<StreamName, Instant>) -> Option<Self> {
        let StreamEvent { stream, event, recorded } = &self.mark;
        if self.reached.is_closed() {
            return None;
        }
        if behind.get(stream).is_some_and(|unfired| *unfired < recorded.start) {
            return Some(self);
        }
        match event.has_fired() {
            Ok(false) => {
                behind.entry(*stream).or_insert(recorded.end);
                Some(self)
            }
            outcome => {
                let _ = self.reached.send(outcome.map(drop).map_err(|error| error.context("waiting for cuda_stream")));
                None
            }
        }
    }
}

/// The life of the thread that watches marks. It ends when the last sender is dropped.
pub fn watch(arrivals: &Receiver<StreamWait>) {
    let mut waits: Vec<StreamWait> = Vec::new();
    loop {
        let arrival = match waits.last().map(|newest| newest.mark.recorded.end.elapsed()) {
            None => arrivals.recv().map_err(RecvTimeoutError::from),
            Some(waited) => arrivals.recv_timeout((waited / PAUSE_DIVISOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)),
        };
        if matches!(arrival, Err(RecvTimeoutError::Disconnected)) {
            return;
        }
        waits.extend(arrival.into_iter().chain(arrivals.try_iter()));
        waits.sort_by_key(|wait| wait.mark.recorded.end);
        let mut behind = HashMap::new();
        waits = waits.into_iter().filter_map(|wait| wait.poll(&mut behind)).collect();
    }
}
