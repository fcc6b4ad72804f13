//! The writes to one file. A local disk's file system takes one at a time, and threads that wait for theirs spin in the
//! kernel. So there the thread that is writing takes the others' writes too. Lustre, for one, takes them side by side.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice};
use std::pin::pin;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures_util::future::{Either, select};
use parking_lot::Mutex;
use rustix::io::retry_on_intr;
use tokio::sync::oneshot;

use super::Disk;
use crate::runtime::{Result, Status};

/// On tmpfs, ext4, XFS, btrfs or overlayfs. It blocks.
pub fn is_on_local_disk(file: &File) -> bool {
    let kinds = [0x0102_1994, 0xef53, 0x5846_5342, 0x9123_683e, 0x794c_7630];
    rustix::fs::fstatfs(file).is_ok_and(|found| kinds.contains(&(found.f_type as u32)))
}

pub struct Write {
    pub offset: u64,
    pub frames: Vec<Bytes>,
}

enum Outcome {
    Done(io::Result<()>),
    /// The thread is needed for other files.
    HandedBack(Write),
}

type Waiting = (Write, oneshot::Sender<Outcome>);

#[derive(Default)]
pub struct WriteQueue {
    /// `Some` while a thread is working them off.
    waiting: Mutex<Option<VecDeque<Waiting>>>,
    is_serial: OnceLock<bool>,
}

impl WriteQueue {
    pub async fn write(self: &Arc<Self>, disk: &Disk, file: &Arc<File>, mut write: Write) -> Result<()> {
        loop {
            let (sender, mut outcome) = oneshot::channel();
            let unqueued = Self::join(&mut self.waiting.lock(), (write, sender));
            let mut early = None;
            if let Some(own) = unqueued {
                let (queue, own_disk, file) = (self.clone(), disk.clone(), file.clone());
                // The thread may go on long after this write.
                match select(&mut outcome, pin!(disk.run(move || queue.work(&own_disk, &file, own)))).await {
                    Either::Left((outcome, _)) => early = Some(outcome),
                    Either::Right((worked, _)) => worked?,
                }
            }
            match if let Some(early) = early { early } else { outcome.await } {
                Ok(Outcome::Done(result)) => return Ok(result?),
                Ok(Outcome::HandedBack(own)) => write = own,
                Err(_) => return Err(Status::Internal.error("internal fault in a file call")),
            }
        }
    }

    /// Gives it back unless a thread is at work.
    fn join(waiting: &mut Option<VecDeque<Waiting>>, own: Waiting) -> Option<Waiting> {
        let Some(waiting) = waiting else { return Some(own) };
        waiting.push_back(own);
        None
    }

    fn work(&self, disk: &Disk, file: &File, own: Waiting) -> Result<()> {
        let (is_serial, mut waiting) = (*self.is_serial.get_or_init(|| is_on_local_disk(file)), self.waiting.lock());
        let mut next = Self::join(&mut waiting, own);
        if next.is_some() && is_serial {
            *waiting = Some(VecDeque::new());
        }
        drop(waiting);
        while let Some((write, sender)) = next {
            if !sender.is_closed() {
                let _ = sender.send(Outcome::Done(write.into_file(file)));
            }
            let mut waiting = self.waiting.lock();
            next = waiting.as_mut().filter(|_| disk.has_free_turn()).and_then(VecDeque::pop_front);
            for (write, sender) in waiting.take_if(|_| next.is_none()).into_iter().flatten() {
                let _ = sender.send(Outcome::HandedBack(write));
            }
        }
        Ok(())
    }
}

impl Write {
    fn into_file(self, file: &File) -> io::Result<()> {
        let (mut slices, mut offset): (Vec<_>, _) =
            (self.frames.iter().map(|it| IoSlice::new(it)).collect(), self.offset);
        let mut left = &mut slices[..];
        while !left.is_empty() {
            match retry_on_intr(|| rustix::io::pwritev(file, left, offset))? {
                0 => return Err(ErrorKind::WriteZero.into()),
                written => _ = (IoSlice::advance_slices(&mut left, written), offset += written as u64),
            }
        }
        Ok(())
    }
}
