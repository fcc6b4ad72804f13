//! A forked child has our locks but none of our threads, so it must not touch either.

use std::sync::atomic::{AtomicU32, Ordering};

static OWNER: AtomicU32 = AtomicU32::new(0);

/// Marks this process as the one whose threads are about to start.
pub fn claim() {
    OWNER.store(std::process::id(), Ordering::Relaxed);
}

pub fn in_child() -> bool {
    let owner = OWNER.load(Ordering::Relaxed);
    owner != 0 && owner != std::process::id()
}
