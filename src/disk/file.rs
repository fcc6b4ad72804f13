//! A local file as a source or sink. Calls that may wait for the disk run off the I/O threads.

use std::fs::{File, Metadata};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use rustix::buffer::spare_capacity;
use rustix::fs::{AtFlags, StatxFlags, fcntl_get_seals, statx};
use rustix::io::{ReadWriteFlags, retry_on_intr};

use super::write_queue::{Write, WriteQueue};
use super::{Disk, threads};
use crate::memory::{ByteStream, FRAME, Sink, Source, Writer};
use crate::runtime::{Error, Permit, Result, Status};

/// The most buffers that one `pwritev` takes.
const MAX_FRAMES: usize = 1024;

#[derive(Clone)]
pub struct LocalFile {
    disk: Disk,
    file: Arc<File>,
    writes: Arc<WriteQueue>,
    size: u64,
    /// Its time of modification, if a change is an error, and its place in the descriptor budget.
    opened: Option<Arc<((i64, u32), Permit)>>,
}

impl LocalFile {
    /// A file of our own. Writers that run at once should come from clones of one.
    pub fn new(disk: &Disk, file: impl Into<Arc<File>>) -> Self {
        Self { disk: disk.clone(), file: file.into(), writes: Arc::default(), size: 0, opened: None }
    }

    /// A file that others may write to. A read withholds its last frame unless the file is still as it was `found`.
    pub fn unchanging(disk: &Disk, file: File, found: &Metadata, descriptor: Permit) -> Self {
        let opened = ((found.mtime(), found.mtime_nsec() as u32), descriptor);
        Self { size: found.len(), opened: Some(opened.into()), ..Self::new(disk, file) }
    }

    fn check_unchanged(&self, flags: AtFlags) -> Result<()> {
        let Some((modified, _)) = self.opened.as_deref() else { return Ok(()) };
        let now = match statx(&*self.file, "", flags | AtFlags::EMPTY_PATH, StatxFlags::MTIME | StatxFlags::SIZE) {
            Ok(now) => ((now.stx_mtime.tv_sec, now.stx_mtime.tv_nsec), now.stx_size),
            // Some sandboxes forbid the call.
            Err(_) => self.file.metadata().map(|now| ((now.mtime(), now.mtime_nsec() as u32), now.len()))?,
        };
        if now == (*modified, self.size) { Ok(()) } else { Err(changed()) }
    }

    /// The front of `range`, if the page cache has it. Copying that is quicker than a trip to another thread.
    fn read_cached(&self, range: &Range<u64>, buffer: &mut BytesMut, flags: ReadWriteFlags) -> Option<Bytes> {
        let len = (range.end - range.start).min(FRAME) as usize;
        // Once the last frame has been dropped this takes its memory back, which is still in the processor's cache.
        buffer.reserve(len);
        let target = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: len };
        // SAFETY: the buffer is empty and has room for `len` bytes, of which the call fills as many as it returns.
        unsafe {
            let count = libc::preadv2(self.file.as_raw_fd(), &target, 1, range.start as i64, flags.bits() as i32);
            buffer.set_len(usize::try_from(count).ok().filter(|count| *count > 0)?);
        }
        Some(buffer.split().freeze())
    }

    /// The front of `left`.
    async fn read_from_disk(&self, left: Range<u64>) -> Result<Bytes> {
        let (file, len) = (self.clone(), (left.end - left.start).min(2 * FRAME) as usize);
        let read = move || {
            let mut data = Vec::with_capacity(len);
            let count = retry_on_intr(|| rustix::io::pread(&*file.file, spare_capacity(&mut data), left.start));
            if count.map_err(std::io::Error::from)? == 0 {
                return Err(changed());
            }
            data.truncate(len);
            if left.start + data.len() as u64 == left.end {
                file.check_unchanged(AtFlags::empty())?;
            }
            Ok(Bytes::from(data))
        };
        self.disk.run(read).await
    }
}

fn changed() -> Error {
    Status::Conflict.error("the file changed while it was being read")
}

impl Source for LocalFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read(&self, range: Range<u64>) -> ByteStream {
        // Only a file on tmpfs has seals. No read of one waits for a disk, and it may refuse the flag.
        let flags =
            || if fcntl_get_seals(&*self.file).is_ok() { ReadWriteFlags::empty() } else { ReadWriteFlags::NOWAIT };
        let flags = (!threads::is_file_thread()).then(flags);
        let next = move |(file, mut left, mut buffer): (Self, Range<u64>, BytesMut)| async move {
            if left.is_empty() {
                return Ok(None);
            }
            let frame = match flags.and_then(|flags| file.read_cached(&left, &mut buffer, flags)) {
                Some(frame) if left.start + frame.size() < left.end => frame,
                Some(last) => file.check_unchanged(AtFlags::STATX_DONT_SYNC).map(|()| last)?,
                None => file.read_from_disk(left.clone()).await?,
            };
            left.start += frame.len() as u64;
            Ok(Some((frame, (file, left, buffer))))
        };
        stream::try_unfold((self.clone(), range, BytesMut::new()), next).boxed()
    }
}

impl Sink for LocalFile {
    fn writer(&self, range: Range<u64>) -> Box<dyn Writer> {
        Box::new(FileWriter { target: self.clone(), offset: range.start, frames: Vec::new(), held: 0 })
    }
}

/// Collects small frames, so that each trip to another thread carries enough to be worth it.
struct FileWriter {
    target: LocalFile,
    offset: u64,
    frames: Vec<Bytes>,
    held: u64,
}

impl FileWriter {
    async fn flush(&mut self) -> Result<()> {
        let write = Write { offset: self.offset, frames: std::mem::take(&mut self.frames) };
        self.offset += std::mem::take(&mut self.held);
        self.target.writes.write(&self.target.disk, &self.target.file, write).await
    }
}

#[async_trait]
impl Writer for FileWriter {
    async fn write(&mut self, frame: Bytes) -> Result<()> {
        self.held += frame.len() as u64;
        self.frames.extend(Some(frame).filter(|frame| !frame.is_empty()));
        if self.held >= FRAME / 2 || self.frames.len() == MAX_FRAMES { self.flush().await } else { Ok(()) }
    }

    async fn finish(mut self: Box<Self>) -> Result<()> {
        if self.frames.is_empty() { Ok(()) } else { self.flush().await }
    }
}
