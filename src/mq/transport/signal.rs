//! Wakes the thread that waits on a socket. It costs a system call only while that thread is asleep.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::AcqRel};
use std::task::Wake;
use std::time::Duration;

use super::sys;
use crate::runtime::{EventFd, Guard, Result};

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const RAISED: u8 = 2;

pub struct Signal {
    state: AtomicU8,
    event: EventFd,
}

impl Signal {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { state: AtomicU8::new(AWAKE), event: EventFd::new()? }))
    }

    pub fn raise_on_close(self: &Arc<Self>, guard: &Guard) {
        let (signal, scope) = (self.clone(), guard.scope().clone());
        guard.clone().spawn(async move {
            scope.closing().await;
            signal.raise();
        });
    }

    pub fn raise(&self) {
        if self.state.swap(RAISED, AcqRel) == ASLEEP {
            self.event.raise();
        }
    }

    /// Forgets earlier raises. The caller must look for work afterwards.
    pub fn lower(&self) {
        self.state.swap(AWAKE, AcqRel);
    }

    /// Waits for a raise or for one of the descriptors, and tells whether the second is readable.
    pub fn wait(&self, [first, second]: [Option<RawFd>; 2], timeout: Option<Duration>) -> bool {
        let raised = self.state.swap(ASLEEP, AcqRel) == RAISED;
        let fds = [self.event.fd(), first.unwrap_or(-1), second.unwrap_or(-1)];
        let [event, _, second] = sys::poll(fds, if raised { Some(Duration::ZERO) } else { timeout });
        self.lower();
        if event {
            self.event.clear();
        }
        second
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.raise();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.raise();
    }
}
