//! A multipart upload that is aborted unless it completes, however its owner ends.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::join;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout, timeout_at};

use super::Object;
use super::pending_parts::{PendingParts, Unsent};
use crate::memory::Source;
use crate::runtime::codes::FERRY_PRIORITY_LOOKUP;
use crate::runtime::{Guard, Job, Result, Status};
use crate::store::{self, Meta, Put};

/// How long clean-up may go on after its request has ended, and so how long it can delay a close.
const CLEAN_UP_LIMIT: Duration = Duration::from_secs(2);
/// How much of that may go on waiting for the replies to cancelled parts.
const PENDING_PARTS_LIMIT: Duration = Duration::from_secs(1);
/// How long a failed request waits for its abort, so that a healthy store is clean by the time it completes.
const COMPLETION_GRACE: Duration = Duration::from_millis(250);

pub struct Upload {
    object: Object,
    put: Put,
    upload: Arc<dyn store::Upload>,
    /// The size and tag of each part, by index.
    parts: Mutex<BTreeMap<usize, (u64, String)>>,
    pending: PendingParts,
    completed: AtomicBool,
    guard: Guard,
    job: Option<Job>,
}

impl Object {
    /// The handle's close waits for the upload to be dropped.
    pub async fn begin_upload(&self, put: Put, guard: &Guard) -> Result<Upload> {
        // In a task of its own: were it cancelled in mid-call, the store would hold an upload that nobody can name.
        let (object, own_guard, (mut sender, begun)) = (self.clone(), guard.clone(), oneshot::channel());
        guard.clone().spawn(async move {
            let abandoned = async {
                sender.closed().await;
                tokio::time::sleep(CLEAN_UP_LIMIT).await;
            };
            let result = tokio::select! {
                biased;
                result = object.retrying(|| object.store().begin_upload(&object.path, &put)) => result,
                () = abandoned => return,
            };
            let (parts, pending, completed) = Default::default();
            let _ = sender.send(result.map(|upload| Upload {
                object,
                put,
                upload,
                parts,
                pending,
                completed,
                guard: own_guard,
                job: None,
            }));
        });
        self.named("put", begun.await.unwrap_or_else(|_| Err(Status::Internal.error("the upload's task ended"))))
    }
}

impl Upload {
    /// Makes `job` wait a moment for the abort, should there be one.
    pub fn delaying(mut self, job: &Job) -> Self {
        self.job = Some(job.clone());
        self
    }

    pub async fn is_on_local_disk(&self) -> bool {
        self.upload.is_on_local_disk().await
    }

    /// Sends `range` of `source` as the part that starts at `offset` in the object. Indexes count from 0.
    pub async fn put_part(&self, index: usize, offset: u64, source: &dyn Source, range: Range<u64>) -> Result<()> {
        let attempt = || async {
            let (unsent, payload) = Unsent::track(self.object.payload(source, range.clone()).await?);
            let upload = self.upload.clone();
            self.pending.run(unsent, async move { upload.put_part(index, offset, payload).await }).await
        };
        let tag = self.object.retrying(attempt).await;
        self.parts.lock().insert(index, (range.end - range.start, self.object.named("put", tag)?));
        Ok(())
    }

    /// Takes `range` of another object in the same store as a part.
    pub(super) async fn copy_part(&self, index: usize, from: &Object, meta: &Meta, range: Range<u64>) -> Result<()> {
        let attempt = || {
            let (upload, path, meta, range) = (self.upload.clone(), from.path.clone(), meta.clone(), range.clone());
            self.pending.run(Unsent::default(), async move { upload.copy_part(index, &path, &meta, range).await })
        };
        let tag = self.object.retrying(attempt).await;
        self.parts.lock().insert(index, (range.end - range.start, from.named("copy", tag)?));
        Ok(())
    }

    /// Publishes the parts, and returns the object's version.
    pub async fn complete(&self) -> Result<String> {
        let (sizes, tags): (Vec<u64>, Vec<_>) = self.parts.lock().values().cloned().unzip();
        let version = self.object.publish(sizes.iter().sum(), &self.put, || self.upload.complete(&tags)).await?;
        self.completed.store(true, Ordering::Relaxed);
        Ok(version)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if *self.completed.get_mut() {
            return;
        }
        let object = Object { priority: FERRY_PRIORITY_LOOKUP, ..self.object.clone() };
        let (upload, job, pending) = (self.upload.clone(), self.job.take(), std::mem::take(&mut self.pending));
        self.guard.clone().spawn(async move {
            let (finished, on_finish) = oneshot::channel::<()>();
            let abort = async move {
                let deadline = Instant::now() + CLEAN_UP_LIMIT;
                let _ = timeout(PENDING_PARTS_LIMIT, pending.await_replies()).await;
                let result = timeout_at(deadline, object.retrying(|| upload.abort())).await;
                match result.unwrap_or_else(|_| Err(Status::Timeout.error("the store did not answer in time"))) {
                    Err(error) if error.status != Status::Conflict => {
                        log::warn!("an unfinished upload of {} may remain: {error}", object.url());
                    }
                    _ => {}
                }
                drop((upload, finished));
            };
            let delay_completion = async move {
                let _ = timeout(COMPLETION_GRACE, on_finish).await;
                drop(job);
            };
            join(abort, delay_completion).await;
        });
    }
}
