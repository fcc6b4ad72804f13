//! A forked child has our locks but none of our threads, so it must not touch either.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

static IN_CHILD: AtomicBool = AtomicBool::new(false);

/// Marks this process as the one whose threads are about to start.
pub fn claim() {
    extern "C" fn mark_child() {
        IN_CHILD.store(true, Ordering::Relaxed);
    }
    // A flag, because every export checks it and comparing process ids would cost each a system call.
    static WATCH: Once = Once::new();
    // SAFETY: the handler only sets a flag, and the library is never unloaded.
    WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(mark_child)) });
}

pub fn in_child() -> bool {
    IN_CHILD.load(Ordering::Relaxed)
}
