//! Local files: the threads that wait for the disk, locks, and files that appear only when they are whole.

mod access;
mod byte_locks;
mod commit;
mod file;
mod lock;
mod path;
mod rename;
mod sync_batch;
mod temp_file;
mod threads;
pub mod tree;
mod unsupported;
mod write_queue;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

pub use self::access::{Access, group_option, share};
pub use self::byte_locks::{ByteLocks, Uninherited};
pub use self::commit::Commit;
pub use self::file::LocalFile;
pub use self::lock::{DOWNLOAD_LOCK, Lock, Unlock};
pub use self::path::{
    at, check_new_folder, check_relative, is_reserved, make_parent, open_regular, read_regular, resolve, sidecar_of,
    unless_missing,
};
pub use self::rename::remove_if;
pub use self::sync_batch::SyncBatch;
pub use self::temp_file::{Replace, TEMP_PREFIX, TempFile, into_folder_of, sync_folder_of, write_error};
use self::threads::ThreadPool;
pub use self::unsupported::{failed_call, synced};
pub use self::write_queue::is_on_local_disk;
use crate::runtime::{Options, Result, Shared, Status};

/// The runtime has threads for this many folders, so one less can be stuck and the others still be served.
const BUSY_FOLDERS: usize = 16;

/// Runs the file calls of one folder on threads of their own, so that a slow disk delays neither the network nor others.
#[derive(Clone)]
pub struct Disk {
    pool: Option<Arc<ThreadPool>>,
    turns: Arc<Semaphore>,
}

/// The default has no threads, and runs each call where it is made.
#[derive(Default)]
pub struct Disks {
    pool: Option<Arc<ThreadPool>>,
    threads_per_folder: usize,
    turns: Mutex<HashMap<PathBuf, Weak<Semaphore>>>,
}

pub fn set_up(runtime: &Shared, options: &mut Options) -> Result<()> {
    let threads_per_folder = options.count("file_threads", 16, 1..=1024)?;
    let pool = Some(ThreadPool::new(threads_per_folder * BUSY_FOLDERS));
    runtime.attachment(|| Disks { pool, threads_per_folder, turns: Mutex::default() });
    Ok(())
}

impl Disk {
    pub fn of(runtime: &Shared, folder: impl AsRef<Path>) -> Result<Self> {
        let disks = runtime.attached::<Disks>()?;
        let mut all = disks.turns.lock();
        if all.len() == all.capacity() {
            all.retain(|_, turns| turns.strong_count() > 0);
        }
        let known = all.entry(folder.as_ref().to_owned()).or_default();
        let turns = known.upgrade().unwrap_or_else(|| Semaphore::new(disks.threads_per_folder).into());
        *known = Arc::downgrade(&turns);
        Ok(Self { pool: disks.pool.clone(), turns })
    }

    #[cfg(test)]
    pub fn has_threads(&self) -> bool {
        self.pool.is_some()
    }

    fn has_free_turn(&self) -> bool {
        self.turns.available_permits() > 0
    }

    /// Runs `work` on a file thread until it first waits, so that the file calls in it need no trips of their own.
    /// Nothing can stop it meanwhile, so it must hold no request, and change nothing.
    pub async fn begin_here<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (mut work, tokio) = (Box::pin(work), tokio::runtime::Handle::current());
        let begin = move || {
            let _context = tokio.enter();
            Ok((&mut work).now_or_never().ok_or(work))
        };
        match self.run(begin).await? {
            Ok(result) => result,
            Err(rest) => rest.await,
        }
    }

    /// Once it has had its turn, `work` runs to its end even if this future is dropped.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let Some(pool) = self.pool.as_ref().filter(|_| !threads::is_file_thread()) else { return work() };
        let (turn, (sender, result)) = (self.turns.clone().acquire_owned().await, oneshot::channel());
        pool.run(Box::new(move || {
            let result = work();
            Box::new(move || {
                drop(turn);
                drop(sender.send(result));
            })
        }))?;
        result.await.unwrap_or_else(|_| Err(Status::Internal.error("internal fault in a file call")))
    }
}

impl Drop for Disks {
    fn drop(&mut self) {
        self.pool.iter().for_each(|pool| pool.stop());
    }
}
