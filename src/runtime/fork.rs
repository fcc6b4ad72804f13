//! A forked child has our locks but none of our threads. So it leaves alone all that it inherits, and starts afresh.

use std::ops::Deref;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::sync::{Once, OnceLock};

use super::{Result, Status};

/// A handle carries its generation in the three low bits of its address.
pub const GENERATIONS: usize = 8;

static GENERATION: AtomicUsize = AtomicUsize::new(0);
static HAS_MADE_RUNTIME: AtomicBool = AtomicBool::new(false);
/// Descriptors, or -1. A fixed array, because the handler may take no lock.
static TO_CLOSE: [AtomicI32; 4096] = [const { AtomicI32::new(-1) }; 4096];

/// Marks this process as one whose threads are about to start.
pub fn claim() {
    extern "C" fn in_child() {
        GENERATION.fetch_add(HAS_MADE_RUNTIME.swap(false, Relaxed).into(), Relaxed);
        fastrand::seed(fastrand::u64(..) ^ u64::from(std::process::id()));
        for fd in TO_CLOSE.iter().map(|slot| slot.swap(-1, Relaxed)).filter(|fd| *fd >= 0) {
            // SAFETY: its owner is never used or dropped in a child.
            unsafe { libc::close(fd) };
        }
    }
    static WATCH: Once = Once::new();
    // SAFETY: the handler takes no lock, and the library is never unloaded.
    WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    HAS_MADE_RUNTIME.store(true, Relaxed);
}

/// How many of this process's ancestors had made a runtime when they forked.
pub fn generation() -> usize {
    GENERATION.load(Relaxed)
}

/// A static that a forked child does not inherit.
pub struct PerProcess<T>([OnceLock<T>; GENERATIONS], fn() -> T);

impl<T> PerProcess<T> {
    pub const fn new(make: fn() -> T) -> Self {
        Self([const { OnceLock::new() }; GENERATIONS], make)
    }
}

impl<T> Deref for PerProcess<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0[generation()].get_or_init(self.1)
    }
}

/// While it lives, a forked child closes its copy of a descriptor. Drop it before the descriptor is closed.
pub struct CloseInChild(&'static AtomicI32);

impl CloseInChild {
    pub fn new(fd: RawFd) -> Result<Self> {
        let slot = TO_CLOSE.iter().find(|slot| slot.compare_exchange(-1, fd, SeqCst, Relaxed).is_ok());
        slot.map(Self)
            .ok_or_else(|| Status::Busy.error(format!("{} files of caches are open in this process", TO_CLOSE.len())))
    }
}

impl Drop for CloseInChild {
    fn drop(&mut self) {
        self.0.store(-1, SeqCst);
    }
}
