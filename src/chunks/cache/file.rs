//! A cache's file, mapped, and this handle's identity among those that share it.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use memmap2::{Advice, MmapOptions, MmapRaw};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::format::{BOOT_ID, Layout, Region, STATE};
use crate::disk::ByteLocks;
use crate::memory::Arena;
use crate::runtime::{Error, Result};

/// A word that other processes change, and that may be damaged: no value read from one is trusted.
#[repr(transparent)]
pub struct Word(pub AtomicU64);

impl Word {
    pub fn get(&self) -> u64 {
        self.0.load(Acquire)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Release);
    }

    /// False if it does not hold `expected`.
    pub fn replace(&self, expected: u64, value: u64) -> bool {
        self.0.compare_exchange(expected, value, Release, Acquire).is_ok()
    }

    /// Blocks while it holds `seen`, for at most `limit`.
    pub fn sleep_while(&self, seen: u64, limit: Duration) {
        let limit = libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
        // SAFETY: the word is mapped and aligned, and the call only reads it and `limit`.
        unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), libc::FUTEX_WAIT, seen as u32, &raw const limit) };
    }

    /// Changes it, and wakes those in any process who sleep on it.
    pub fn wake_sleepers(&self) {
        self.0.fetch_add(1, Release);
        // SAFETY: the word is mapped and aligned.
        unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
    }
}

pub struct CacheFile {
    pub file: File,
    /// The same with `O_DIRECT`, on a disk that takes it.
    pub direct: Option<File>,
    pub layout: Layout,
    pub is_ram: bool,
    /// Lets a GPU copy straight to and from `map`, and so is dropped before it.
    _arena: Option<Arena>,
    /// The index, and in RAM the arena too.
    map: MmapRaw,
    /// Byte 0 is the writers' lock. Each handle also locks the byte at its `owner` for as long as it lives, so that
    /// the kernel can say who has died. Process ids mean nothing across containers.
    pub locks: ByteLocks,
    pub owner: u64,
    /// Keeps this handle's threads apart, which share `locks`. It holds when dead writers were last looked for.
    pub writer: Mutex<Option<Instant>>,
    /// The entries that this handle has claimed.
    pub claims: Mutex<BTreeSet<u32>>,
}

impl CacheFile {
    pub fn new(file: File, direct: Option<File>, for_locks: File, layout: Layout, is_ram: bool) -> Result<Self> {
        let mapped = if is_ram { layout.file_bytes() } else { layout.index_bytes() };
        let map = MmapOptions::new().len(mapped as usize).map_raw(&file);
        let map = map.map_err(|error| Error::from(error).context("mapping it"))?;
        // A forked child would keep a removed cache's space for as long as it lives.
        map.advise(Advice::DontFork)?;
        if !is_ram {
            map.advise(Advice::Random)?;
        }
        let (locks, owner) = (ByteLocks::new(for_locks)?, fastrand::u64(1..1 << 62));
        locks.try_lock(owner)?;
        let (writer, claims) = Default::default();
        // SAFETY: the mapping is shared and writable, and is dropped after it.
        let _arena = is_ram.then(|| unsafe { Arena::new(map.as_ptr() as u64, mapped) });
        let opened = Self { file, direct, layout, is_ram, _arena, map, locks, owner, writer, claims };
        opened.notice_reboot();
        Ok(opened)
    }

    /// After a power cut the index may hold any mix of old and new pages, so it is marked for repair.
    fn notice_reboot(&self) {
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").map(|id| blake3::hash(&id));
        let boot = boot.map_or(self.owner, |hash| u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]));
        let header = self.words(Region::Header);
        if header[BOOT_ID].get() != boot {
            header[STATE].set(0);
            header[BOOT_ID].set(boot);
        }
    }

    pub fn words(&self, region: Region) -> &[Word] {
        // SAFETY: the index is mapped in full, on a page boundary, and every process uses it only through atomics.
        let all =
            unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.layout.index_bytes() as usize / 8) };
        &all[self.layout.words(region)]
    }

    /// `kind` is `GETS` or `LOOKUPS`.
    pub fn count_reads(&self, kind: usize, hits: usize, all: usize) {
        for (word, count) in self.words(Region::Header)[kind..].iter().zip([hits, all - hits]) {
            word.0.fetch_add(count as u64, Relaxed);
        }
    }

    /// In RAM, the address of the file's first byte.
    pub fn address(&self) -> u64 {
        self.map.as_mut_ptr() as u64
    }

    /// False once it has been removed, replaced or cut short.
    pub fn is_in_place(&self) -> bool {
        self.file.metadata().is_ok_and(|found| found.nlink() > 0 && found.len() == self.layout.file_bytes())
    }

    pub fn is_alive(&self, owner: u64) -> bool {
        owner == self.owner || (owner != 0 && self.locks.is_locked_by_another(owner))
    }

    /// Fills the page tables for a part of the file, so that copies do not stop for a fault at every page.
    pub fn prefault(&self, start: u64, len: u64) {
        let _ = self.map.advise_range(Advice::PopulateRead, start as usize, len as usize);
    }
}
