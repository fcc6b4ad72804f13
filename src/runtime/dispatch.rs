//! The threads that run the host's callbacks.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::{Condvar, Mutex};

use super::{Result, threads};

type Call = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct State {
    calls: VecDeque<Call>,
    threads: Vec<JoinHandle<()>>,
    stopping: bool,
}

/// Its backlog is bounded by its users: a request keeps its in-flight slot until its callback starts.
#[derive(Default)]
pub struct Dispatcher {
    state: Mutex<State>,
    wake: Condvar,
}

impl Dispatcher {
    pub(super) fn start(count: usize) -> Result<Arc<Self>> {
        let dispatcher = Arc::new(Self::default());
        for _ in 0..count {
            let shared = dispatcher.clone();
            let thread = threads::spawn("ferry-callback", move || threads::non_blocking(|| shared.serve()));
            let thread = thread.inspect_err(|_| dispatcher.stop())?;
            dispatcher.state.lock().threads.push(thread);
        }
        Ok(dispatcher)
    }

    /// `call` must own a `Guard` or a `Job`, which keeps the threads running until it has.
    pub fn run(&self, call: impl FnOnce() + Send + 'static) {
        self.state.lock().calls.push_back(Box::new(call));
        self.wake.notify_one();
    }

    pub(super) fn stop(&self) {
        let threads = {
            let mut state = self.state.lock();
            state.stopping = true;
            std::mem::take(&mut state.threads)
        };
        self.wake.notify_all();
        for thread in threads {
            let _ = thread.join();
        }
    }

    fn serve(&self) {
        while let Some(call) = self.next() {
            // The panic hook has logged it, and the other callbacks must still run.
            let _ = catch_unwind(AssertUnwindSafe(call));
        }
    }

    fn next(&self) -> Option<Call> {
        let mut state = self.state.lock();
        self.wake.wait_while(&mut state, |state| state.calls.is_empty() && !state.stopping);
        state.calls.pop_front()
    }
}
