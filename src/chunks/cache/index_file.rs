//! The file that holds a cache's index, as an array of words.
//!
//! In RAM it is mapped. On a disk each access is a `pread` or a `pwrite`, because a mapping gives SIGBUS where they give
//! an error, and a fault on a frozen file system holds locks that the whole process needs. It is a file of its own
//! because a buffered write waits for all the direct I/O on its file.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::Duration;

use memmap2::{Advice, MmapOptions, MmapRaw};
use parking_lot::Mutex;

use super::format::PAGE;
use super::index_blocks::{BLOCK_WORDS, BLOCKS, Blocks};
use crate::disk::ByteLocks;
use crate::runtime::{Error, Result, Status};

/// How often an update on a disk tries for the lock, before it takes the holder for frozen and goes on without.
const LOCK_ATTEMPTS: usize = 64;

pub struct IndexFile {
    /// On a disk, only the first page and only for the futex, which gives an error and no signal.
    map: MmapRaw,
    /// On a disk, a word's first byte is locked while it is updated.
    pub file: ByteLocks,
    is_mapped: bool,
    /// Keeps this handle's updates apart.
    updating: Mutex<()>,
    /// From the first error on, it reads as zeros and takes no writes, as if this process had died.
    failure: OnceLock<Error>,
}

impl IndexFile {
    pub fn new(file: File, bytes: u64, is_mapped: bool) -> Result<Self> {
        let map = match is_mapped {
            true => MmapOptions::new().len(bytes as usize).map_raw(&file),
            false => MmapOptions::new().len(PAGE as usize).map_raw_read_only(&file),
        };
        let map = map.map_err(|error| Error::from(error).context("mapping its index"))?;
        map.advise(Advice::DontFork)?;
        Ok(Self { map, file: ByteLocks::new(file)?, is_mapped, updating: Mutex::default(), failure: OnceLock::new() })
    }

    /// What was read is void, and what was written may be lost, unless this succeeds afterwards.
    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    #[inline]
    fn mapped(&self) -> Option<&[AtomicU64]> {
        // SAFETY: it is mapped in full, on a page boundary, and every process uses it only through atomics.
        self.is_mapped.then(|| unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.map.len() / 8) })
    }

    fn attempt(&self, call: impl FnOnce(&File) -> std::io::Result<()>) -> bool {
        let fail = |error| _ = self.failure.set(Status::Io.error(format!("its index has failed: {error}")));
        self.failure.get().is_none() && call(&self.file).map_err(fail).is_ok()
    }

    pub(super) fn pread(&self, at: usize, words: &mut [[u8; 8]]) {
        if !self.attempt(|file| file.read_exact_at(words.as_flattened_mut(), at as u64 * 8)) {
            words.fill([0; 8]);
        }
    }

    pub(super) fn pwrite(&self, at: usize, words: &[[u8; 8]]) {
        self.attempt(|file| file.write_all_at(words.as_flattened(), at as u64 * 8));
    }

    /// Gives `None` unless this thread is a writer of an index on a disk.
    fn with_blocks<T>(&self, act: impl FnOnce(&mut Blocks) -> T) -> Option<T> {
        if self.is_mapped { None } else { BLOCKS.with_borrow_mut(|blocks| blocks.as_mut().map(act)) }
    }

    /// Until `end_writing`, this thread keeps what it reads from a disk, and what it writes to `private`.
    pub fn begin_writing(&self, private: Range<usize>) {
        if !self.is_mapped {
            BLOCKS.set(Some(Blocks::new(private)));
        }
    }

    pub fn flush(&self) {
        self.with_blocks(|blocks| blocks.flush(self));
    }

    pub fn end_writing(&self) {
        if self.with_blocks(|blocks| blocks.flush(self)).is_some() {
            BLOCKS.set(None);
        }
    }

    #[inline]
    pub fn read<const N: usize>(&self, at: usize) -> [u64; N] {
        match self.mapped() {
            Some(words) => std::array::from_fn(|word| words[at..at + N][word].load(Acquire)),
            None => self.read_disk(at),
        }
    }

    #[inline(never)]
    fn read_disk<const N: usize>(&self, at: usize) -> [u64; N] {
        let kept = |blocks: &mut Blocks| std::array::from_fn(|word| blocks.get(self, at + word));
        (at >= BLOCK_WORDS).then(|| self.with_blocks(kept)).flatten().unwrap_or_else(|| {
            let mut words = [[0; 8]; N];
            self.pread(at, &mut words);
            words.map(u64::from_le_bytes)
        })
    }

    #[inline]
    pub fn write<const N: usize>(&self, at: usize, values: [u64; N]) {
        match self.mapped() {
            Some(words) => words[at..at + N].iter().zip(values).for_each(|(word, value)| word.store(value, Release)),
            None => self.write_disk(at, &values.map(u64::to_le_bytes)),
        }
    }

    fn write_disk(&self, at: usize, words: &[[u8; 8]]) {
        if self.with_blocks(|blocks| blocks.set(self, at, words)) != Some(true) {
            self.pwrite(at, words);
        }
    }

    /// Changes a word that anybody may, in one step, unless `change` gives `None`. Gives what it held.
    pub fn update(&self, at: usize, change: impl Fn(u64) -> Option<u64>) -> u64 {
        if let Some(words) = self.mapped() {
            return words[at].fetch_update(AcqRel, Acquire, change).unwrap_or_else(|old| old);
        }
        // A writer that takes a flag must see what was written before it.
        if at < BLOCK_WORDS {
            self.with_blocks(|blocks| blocks.forget(self));
        }
        let (_alone, mut old) = (self.updating.lock(), [[0; 8]]);
        self.file.lock_briefly(at as u64 * 8, LOCK_ATTEMPTS);
        self.pread(at, &mut old);
        let old = u64::from_le_bytes(old[0]);
        change(old).inspect(|new| self.write(at, [*new]));
        self.file.unlock(at as u64 * 8);
        old
    }

    /// Blocks while a word of the header holds `seen`, for at most `limit`.
    pub fn sleep_while(&self, at: usize, seen: u64, limit: Duration) {
        let limit = libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
        let word = self.map.as_ptr().wrapping_add(at * 8);
        // SAFETY: the call only reads the word and `limit`, and fails if it cannot.
        unsafe { libc::syscall(libc::SYS_futex, word, libc::FUTEX_WAIT, seen as u32, &raw const limit) };
    }

    /// Wakes those in any process who sleep on a word of the header.
    pub fn wake_sleepers(&self, at: usize) {
        // SAFETY: the call touches no memory.
        unsafe { libc::syscall(libc::SYS_futex, self.map.as_ptr().wrapping_add(at * 8), libc::FUTEX_WAKE, i32::MAX) };
    }
}
