//! The threads that make file calls. They are not Tokio's, so that a disk that hangs leaves it its helpers.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use crate::runtime::{Condvar, Result, threads};

const IDLE_LIMIT: Duration = Duration::from_secs(10);
/// How long a release waits for a thread that is stuck on a disk. None holds anything of the caller's by then.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);

/// Returns the step that hands its result over. The thread counts as idle by then, so the next call starts no other.
type Work = Box<dyn FnOnce() -> Box<dyn FnOnce()> + Send>;

thread_local!(static IS_FILE_THREAD: Cell<bool> = const { Cell::new(false) });

pub fn is_file_thread() -> bool {
    IS_FILE_THREAD.get()
}

#[derive(Default)]
struct State {
    work: VecDeque<Work>,
    handles: Vec<threads::JoinHandle<()>>,
    running: usize,
    idle: usize,
    /// Set when the process could start no more, so that the pool gives half of its threads back to the host.
    ceiling: Option<usize>,
    is_stopped: bool,
}

/// Its threads start on demand, and end when they have been idle for a while.
pub struct ThreadPool {
    max_threads: usize,
    state: Mutex<State>,
    has_work: Condvar,
    has_ended: Condvar,
}

impl ThreadPool {
    pub fn new(max_threads: usize) -> Arc<Self> {
        Arc::new(Self { max_threads, state: Mutex::default(), has_work: Condvar::new(), has_ended: Condvar::new() })
    }

    /// Fails only if it has no thread and can start none.
    pub fn run(self: &Arc<Self>, work: Work) -> Result<()> {
        let mut state = self.state.lock();
        if state.work.len() >= state.idle && state.running < state.ceiling.unwrap_or(self.max_threads) {
            let pool = self.clone();
            match threads::spawn("ferry-disk", move || pool.serve()) {
                Ok(handle) => {
                    state.handles.retain(|handle| !handle.is_finished());
                    state.handles.push(handle);
                    state.running += 1;
                }
                Err(error) if state.running == 0 => return Err(error),
                Err(_) => state.ceiling = Some(state.running.div_ceil(2)),
            }
        }
        state.work.push_back(work);
        drop(state);
        self.has_work.notify_one();
        Ok(())
    }

    pub fn stop(&self) {
        let mut state = self.state.lock();
        state.is_stopped = true;
        self.has_work.notify_all();
        let grace = if threads::must_not_block() { Duration::ZERO } else { SHUTDOWN_GRACE };
        self.has_ended.wait_while_for(&mut state, |state| state.running > 0, grace);
        if state.running == 0 {
            state.handles.drain(..).for_each(|handle| _ = handle.join());
        }
    }

    fn serve(&self) {
        threads::on_pool_thread_start();
        IS_FILE_THREAD.set(true);
        let mut state = self.state.lock();
        state.idle += 1;
        loop {
            self.has_work.wait_while_for(&mut state, |state| state.work.is_empty() && !state.is_stopped, IDLE_LIMIT);
            state.idle -= 1;
            let Some(work) = state.work.pop_front() else { break };
            // The panic hook has logged it.
            let hand_over = MutexGuard::unlocked(&mut state, || catch_unwind(AssertUnwindSafe(work)));
            state.idle += 1;
            MutexGuard::unlocked(&mut state, || _ = hand_over.map(|step| catch_unwind(AssertUnwindSafe(step))));
            if state.ceiling.is_some_and(|ceiling| state.running > ceiling) {
                state.idle -= 1;
                break;
            }
        }
        state.running -= 1;
        state.ceiling = state.ceiling.filter(|_| state.running > 0);
        self.has_ended.notify_all();
    }
}
