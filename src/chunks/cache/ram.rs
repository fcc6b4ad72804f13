//! The arena of a cache in RAM: its mapping, its huge pages, and the limit on the memory that it may take.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::format::PAGE;
use crate::memory::{Arena, pieces};
use crate::runtime::units::MIB;
use crate::runtime::{Error, Result};

const HUGE_PAGE: u64 = 2 * MIB;
const PREPARATION_STEP: u64 = 16 * HUGE_PAGE;
/// Since Linux 6.1. It works on tmpfs whatever `shmem_enabled` says, short of `deny`.
const MADV_COLLAPSE: libc::c_int = 25;

pub struct Mapping {
    /// Lets a GPU copy straight to and from the mapping, and so is dropped before it.
    _arena: Arena,
    /// The file is mapped over a part of this, which starts at a huge page.
    _room: MmapRaw,
    /// Of the file's first byte.
    pub address: u64,
    /// The bytes of the file that are to be kept in memory. A converted cache has a hole before them, which must stay one.
    used: Range<u64>,
}

impl Mapping {
    pub fn new(file: &File, arena: Range<u64>) -> Result<Self> {
        let (start, len) = (arena.start - PAGE, arena.end);
        let map = || {
            let room: MmapRaw = MmapOptions::new().len((len + HUGE_PAGE) as usize).no_reserve_swap().map_anon()?.into();
            let address = (room.as_ptr() as u64).next_multiple_of(HUGE_PAGE);
            let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
            // SAFETY: it replaces only a part of `room`, which nothing uses.
            if unsafe { libc::mmap(address as _, len as usize, access, kind, file.as_raw_fd(), 0) } == libc::MAP_FAILED
            {
                return Err(io::Error::last_os_error());
            }
            // A forked child would keep a removed cache's space for as long as it lives.
            room.advise(Advice::DontFork)?;
            // SAFETY: this is all that is used of a shared, writable mapping, which is dropped after it.
            let _arena = unsafe { Arena::new(address + start, len - start) };
            Ok(Self { _arena, _room: room, address, used: start..len })
        };
        map().map_err(|error| Error::from(error).context("mapping it"))
    }

    /// The ranges to give to `prepare`.
    pub fn steps(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        pieces(self.used.start.next_multiple_of(HUGE_PAGE)..self.used.end, PREPARATION_STEP)
    }

    /// Sees to it that copies do not stop for a fault at every page of `range`.
    /// Huge pages need so few faults that they are left out of the page tables, and so of an idle process's RSS.
    pub fn prepare(&self, range: Range<u64>) {
        // SAFETY: the range is mapped, and no advice given here changes what a shared mapping holds.
        let advise = |advice| unsafe {
            libc::madvise((self.address + range.start) as _, (range.end - range.start) as _, advice)
        };
        advise(if advise(MADV_COLLAPSE) == 0 { libc::MADV_DONTNEED } else { libc::MADV_POPULATE_READ });
    }
}

/// The lowest limit of this process's memory cgroup and those above it. Pages of tmpfs count against their maker's.
pub fn memory_limit() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let limits = groups.lines().filter_map(|line| {
        let (mount, name, group) = match line.split_once(':')?.1.split_once(':')? {
            ("", group) => ("/sys/fs/cgroup", "memory.max", group),
            ("memory", group) => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => return None,
        };
        let limit =
            |group: &Path| fs::read_to_string(format!("{mount}{}/{name}", group.display())).ok()?.trim().parse().ok();
        Path::new(group).ancestors().filter_map(limit).min()
    });
    limits.min()
}
