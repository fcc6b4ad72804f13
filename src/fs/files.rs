//! Calls on one file.

use std::ops::Range;
use std::sync::Arc;

use super::Fs;
use super::tree::Transfer;
use crate::memory::{PendingBuffers, Spans};
use crate::runtime::codes::*;
use crate::runtime::{Error, Launch, Operation, Output, Result, Status, Submit};
use crate::store::{Condition, Meta, Page, clip};
use crate::transfer::{Object, Read, Write};

const STAT: Operation = Operation { name: "stat", flags: 0, priority: FERRY_PRIORITY_LOOKUP };
const READ: Operation =
    Operation { name: "read", flags: FERRY_FLAG_CUDA_STREAM | FERRY_FLAG_ALLOW_SHORT, priority: FERRY_PRIORITY_GET };
const FETCH: Operation = Operation { name: "fetch", flags: FERRY_FLAG_TEXT, priority: FERRY_PRIORITY_GET };
const WRITE: Operation = Operation {
    name: "write",
    flags: FERRY_FLAG_CUDA_STREAM | FERRY_FLAG_SINGLE_PUT | FERRY_FLAG_CREATE_ONLY,
    priority: FERRY_PRIORITY_PUT,
};
const COPY: Operation = Operation { name: "copy", flags: 0, priority: FERRY_PRIORITY_BULK };
const REMOVE: Operation = Operation { name: "remove", flags: 0, priority: FERRY_PRIORITY_PUT };

/// What to read: up to `room` bytes from `offset`, or with no offset the whole file, which must fit in `room`.
#[derive(Clone, Copy)]
pub struct Extent {
    pub offset: Option<u64>,
    pub room: u64,
}

impl Extent {
    pub fn whole(room: u64) -> Self {
        Self { offset: None, room }
    }

    fn range(self) -> Range<u64> {
        let start = self.offset.unwrap_or(0);
        start..start.saturating_add(self.room)
    }

    /// How many bytes a file of `size` has to give.
    fn available(self, size: u64) -> u64 {
        let range = clip(&self.range(), size);
        if self.offset.is_some() { range.end - range.start } else { size }
    }
}

impl Fs {
    pub fn stat(self: Arc<Self>, path: &str, submit: Submit) -> Result<Launch> {
        let path = path.to_owned();
        self.scope.clone().submit_one(STAT, submit, |job| async move {
            let meta = self.engine.object(&path, job.priority())?.stat().await?;
            let size = meta.size;
            job.set_output(Page { entries: vec![(path, Some(meta))], next: None }.into_output());
            Ok(size)
        })
    }

    pub fn read(self: Arc<Self>, path: &str, offset: Option<u64>, spans: Spans, submit: Submit) -> Result<Launch> {
        let (path, extent) = (path.to_owned(), Extent { offset, room: spans.size() });
        let pending = PendingBuffers::new(&self.scope, &submit, [&spans])?;
        self.scope.clone().submit_one(READ, submit, move |job| async move {
            let object = self.engine.object(&path, job.priority())?;
            let buffer = pending.ready(&job).await?.buffer(spans);
            let accept = |meta: &Meta| match extent.available(meta.size) {
                len if len == extent.room || (len < extent.room && job.has_flag(FERRY_FLAG_ALLOW_SHORT)) => {
                    Ok(Arc::new(buffer) as _)
                }
                len => Err(Error::size_mismatch(len, extent.room)),
            };
            Ok(object.read(Read { range: extent.range(), pinned: None, verify: self.verify }, accept).await?.bytes)
        })
    }

    pub fn fetch(self: Arc<Self>, path: &str, extent: Extent, submit: Submit) -> Result<Launch> {
        let path = path.to_owned();
        self.scope.clone().submit_one(FETCH, submit, move |job| async move {
            let object = self.engine.object(&path, job.priority())?;
            let data = self.bytes_of(&object, extent).await?;
            if job.has_flag(FERRY_FLAG_TEXT) {
                check_text(&data).map_err(|error| error.context(object.url()))?;
            }
            let len = data.len() as u64;
            job.set_output(Output::default().with_data(data));
            Ok(len)
        })
    }

    pub fn write(self: Arc<Self>, path: &str, spans: Spans, submit: Submit) -> Result<Launch> {
        let (path, size) = (path.to_owned(), spans.size());
        let pending = PendingBuffers::new(&self.scope, &submit, [&spans])?;
        self.scope.clone().submit_one(WRITE, submit, move |job| async move {
            let object = self.engine.object(&path, job.priority())?;
            let buffer = pending.ready(&job).await?.buffer(spans);
            let write = Write {
                single: job.has_flag(FERRY_FLAG_SINGLE_PUT),
                condition: if job.has_flag(FERRY_FLAG_CREATE_ONLY) { Condition::Absent } else { Condition::Always },
                ..self.plain_write()
            };
            job.set_output(Output::default().with_data(object.write(Arc::new(buffer), write, &job).await?));
            Ok(size)
        })
    }

    pub fn copy(self: Arc<Self>, path: &str, to: Arc<Self>, new_path: &str, submit: Submit) -> Result<Launch> {
        let (path, new_path, open) = (path.to_owned(), new_path.to_owned(), to.scope.enter()?);
        self.scope.clone().submit_one(COPY, submit, |job| async move {
            let (_open, priority) = (open, job.priority());
            let (source, target) = (self.engine.object(&path, priority)?, to.engine.object(&new_path, priority)?);
            let copy = async {
                // Between local files, with no checksum to verify, no part needs to be held in memory.
                if let [Some(root), Some(_)] = [&self, &to].map(|fs| fs.engine.capabilities().local_root.as_ref())
                    && let Meta { checksum: None, size, access, .. } = source.stat().await?
                {
                    let path = root.join(&path);
                    let transfer = Transfer::new(to.clone(), "", &path, true, job.clone())?;
                    transfer.expect([size].into_iter());
                    return transfer.upload_file(path, size, access, target).await.map(|()| size);
                }
                source.relay_to(&target, to.plain_write(), self.verify, &job).await
            };
            to.scope.unless_closed(copy).await
        })
    }

    pub fn remove(self: Arc<Self>, path: &str, submit: Submit) -> Result<Launch> {
        let path = path.to_owned();
        self.scope.clone().submit_one(REMOVE, submit, |job| async move {
            self.engine.object(&path, job.priority())?.delete().await.map(|()| 0)
        })
    }

    pub async fn bytes_of(&self, object: &Object, extent: Extent) -> Result<Vec<u8>> {
        let size_of = |meta: &Meta| match extent.available(meta.size) {
            len if len > extent.room => Err(Error::size_mismatch(len, extent.room)),
            len if len > self.max_fetch_bytes => {
                Err(Error::size_mismatch(len, self.max_fetch_bytes).context("option max_fetch_bytes"))
            }
            len => Ok(len),
        };
        Ok(object.read_to_memory(Read { range: extent.range(), pinned: None, verify: self.verify }, size_of).await?.0)
    }
}

pub(super) fn check_text(data: &[u8]) -> Result<&str> {
    str::from_utf8(data)
        .map_err(|error| Status::Corrupt.error(format!("it is not UTF-8 at byte {}", error.valid_up_to())))
}
