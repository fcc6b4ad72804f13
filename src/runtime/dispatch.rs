//! The threads that run the host's callbacks.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::{Result, threads};

/// How long calls wait behind a slow one before another thread is woken for them.
const BACKLOG_PATIENCE: Duration = Duration::from_millis(1);

type Call = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct State {
    calls: VecDeque<Call>,
    threads: Vec<JoinHandle<()>>,
    stopping: bool,
    wake_is_due: bool,
    /// A task is seeing to it that the backlog does not wait behind a slow call.
    is_watched: bool,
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
    pub fn run(self: &Arc<Self>, call: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        state.calls.push_back(Box::new(call));
        if !threads::is_io_thread() {
            drop(state);
            self.wake.notify_one();
        } else if !std::mem::replace(&mut state.wake_is_due, true) {
            drop(state);
            tokio::spawn(self.clone().wake_soon());
        }
    }

    /// Runs after the tasks that are ready now, so that one wake-up serves all the requests that they complete.
    async fn wake_soon(self: Arc<Self>) {
        tokio::task::yield_now().await;
        let must_watch = {
            let mut state = self.state.lock();
            state.wake_is_due = false;
            state.calls.len() > 1 && !std::mem::replace(&mut state.is_watched, true)
        };
        self.wake.notify_one();
        while must_watch && self.is_behind_after(BACKLOG_PATIENCE).await {
            self.wake.notify_one();
        }
    }

    async fn is_behind_after(&self, pause: Duration) -> bool {
        tokio::time::sleep(pause).await;
        let mut state = self.state.lock();
        state.is_watched = !state.calls.is_empty();
        state.is_watched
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
