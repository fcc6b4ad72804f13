//! Locks on single bytes of a file, which the kernel releases when their process dies.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::runtime::Result;
use crate::runtime::fork::CloseInChild;

/// A file that a forked child closes. Its copy of the descriptor would keep the file's locks, and a removed file's space.
pub struct Uninherited {
    _close: CloseInChild,
    file: File,
}

impl Uninherited {
    pub fn new(file: File) -> Result<Self> {
        Ok(Self { _close: CloseInChild::new(file.as_raw_fd())?, file })
    }
}

impl Deref for Uninherited {
    type Target = File;

    fn deref(&self) -> &File {
        &self.file
    }
}

/// The locks belong to the open file, not to the process, so two of these in one process exclude each other.
pub struct ByteLocks(Uninherited);

impl Deref for ByteLocks {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl ByteLocks {
    /// A mapping or a duplicate of `file` keeps its locks too.
    pub fn new(file: File) -> Result<Self> {
        Uninherited::new(file).map(Self)
    }

    /// False if another has it.
    pub fn try_lock(&self, byte: u64) -> io::Result<bool> {
        self.set(libc::F_WRLCK, byte)
    }

    pub fn try_lock_shared(&self, byte: u64) -> io::Result<bool> {
        self.set(libc::F_RDLCK, byte)
    }

    /// For a lock that is held for microseconds: it lets other threads run between its attempts.
    pub fn lock_briefly(&self, byte: u64, attempts: usize) -> bool {
        (0..attempts).any(|attempt| {
            if attempt > 0 {
                std::thread::yield_now();
            }
            self.try_lock(byte).unwrap_or(false)
        })
    }

    pub fn unlock(&self, byte: u64) {
        let _ = self.set(libc::F_UNLCK, byte);
    }

    pub fn is_locked_by_another(&self, byte: u64) -> bool {
        self.taken_as(byte, 1).is_some()
    }

    pub fn is_shared_by_another(&self, byte: u64) -> bool {
        self.taken_as(byte, 1) == Some(libc::F_RDLCK)
    }

    pub fn is_any_locked_by_another(&self) -> bool {
        self.taken_as(0, TO_THE_END).is_some()
    }

    fn set(&self, kind: i32, byte: u64) -> io::Result<bool> {
        match fcntl(&**self, FcntlArg::F_OFD_SETLK(&request(kind, byte, 1))) {
            Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
            result => Ok(result.map(|_| true)?),
        }
    }

    fn taken_as(&self, start: u64, len: i64) -> Option<i32> {
        let mut lock = request(libc::F_WRLCK, start, len);
        fcntl(&**self, FcntlArg::F_OFD_GETLK(&mut lock)).ok()?;
        Some(lock.l_type.into()).filter(|kind| *kind != libc::F_UNLCK)
    }
}

/// As the length of a lock.
const TO_THE_END: i64 = 0;

fn request(kind: i32, start: u64, len: i64) -> libc::flock {
    libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start: start as i64, l_len: len, l_pid: 0 }
}
