//! Keeps a handle attached to whichever file is in its folder, and makes changes to that file's index.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::file::CacheFile;
use super::folder::Folder;
use super::format::{CLOCK, Region};
use super::index::{Event, Fault, IndexWriter, Step};
use super::waiter::Waiter;
use crate::disk::Disk;
use crate::runtime::metrics::Counter;
use crate::runtime::units::format_size;
use crate::runtime::{Error, Result, Scope, SingleFlight, Status, threads};

/// How often a handle shows that its claims are alive, and looks whether its file is still there.
pub const HEARTBEAT: Duration = Duration::from_millis(200);
/// How long a tier waits for a lock or for room before it lets itself be passed over.
const TIER_PATIENCE: Duration = Duration::from_millis(250);

pub struct Attachment {
    pub scope: Arc<Scope>,
    pub url: String,
    folder: Folder,
    file: Mutex<Option<Arc<CacheFile>>>,
    reopening: SingleFlight<(), Result<Arc<CacheFile>>>,
    disk: Disk,
    /// For the heartbeat and for the sleeper, which must not queue behind the disk's reads and writes.
    pub side_threads: Disk,
    pub sleeper: SingleFlight<(), ()>,
    pub is_tier: bool,
    /// The last wait ran out of patience, so until one succeeds nobody else waits.
    is_stuck: AtomicBool,
    evictions: Counter,
    evicted_bytes: Counter,
    repairs: Counter,
}

impl Attachment {
    pub fn open(scope: &Arc<Scope>, url: String, mut folder: Folder, tier: Option<&str>) -> Result<Arc<Self>> {
        // On a thread of ours, where a signal can neither interrupt the allocation nor, as SIGXFSZ, end the host.
        let own = folder.clone();
        let opened = threads::spawn("ferry-open", move || {
            threads::on_pool_thread_start();
            own.open()
        });
        let file = opened?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let file = Arc::new(file.map_err(|error| error.context(&url))?);
        if folder.pages.is_some_and(|pages| pages != file.layout.pages) {
            let size = format_size(file.layout.arena_bytes());
            log::warn!("{url} was made with max_bytes={size}, which stays in force; the option resize changes it");
        }
        (folder.pages, folder.resize) = (folder.pages.or(Some(file.layout.pages)), false);
        let labels = [("tier", tier.unwrap_or(crate::chunks::LAST_STORE))];
        let counter = |name, help| scope.runtime().metrics.counter(name, help, &labels);
        let attachment = Arc::new(Self {
            scope: scope.clone(),
            url,
            disk: folder.lane.disk.clone(),
            side_threads: Disk::of(scope.runtime(), folder.path.join("claims"))?,
            folder,
            file: Mutex::default(),
            reopening: SingleFlight::default(),
            sleeper: SingleFlight::default(),
            is_tier: tier.is_some(),
            is_stuck: AtomicBool::new(false),
            evictions: counter("ferry_cache_evictions_total", "Chunks that this process evicted from a cache."),
            evicted_bytes: counter("ferry_cache_evicted_bytes_total", "Bytes that this process evicted from a cache."),
            repairs: counter("ferry_cache_repairs_total", "Times that this process rebuilt a cache's index."),
        });
        attachment.attach(&file);
        scope.spawn(Watch(attachment.clone()).run())?;
        Ok(attachment)
    }

    fn attach(&self, file: &Arc<CacheFile>) {
        *self.file.lock() = Some(file.clone());
        let Some(steps) = file.mapping.as_ref().map(|mapping| mapping.steps()) else { return };
        let (disk, file) = (self.disk.clone(), Arc::downgrade(file));
        let _ = self.scope.spawn(async move {
            let mut last_clock = None;
            for step in steps {
                let (file, began) = (file.clone(), Instant::now());
                let prepare = move || {
                    let Some(file) = file.upgrade() else { return Ok(None) };
                    file.mapping.iter().for_each(|mapping| mapping.prepare(step.clone()));
                    Ok(Some(file.words(Region::Header).get(CLOCK)))
                };
                let Ok(Some(clock)) = disk.run(prepare).await else { return };
                // It copies every page, so it takes only a little of the machine while the cache is in use.
                if last_clock.replace(clock).is_some_and(|last| last != clock) {
                    sleep(began.elapsed() * 15).await;
                }
            }
        });
    }

    /// The file that it last had, which may have gone since.
    pub fn current(&self) -> Option<Arc<CacheFile>> {
        self.file.lock().clone()
    }

    fn detach(&self, file: Arc<CacheFile>) {
        self.file.lock().take_if(|current| Arc::ptr_eq(current, &file));
        // The last to let go of a large file waits while the kernel frees it.
        let disk = self.disk.clone();
        let free = move || {
            drop(file);
            Ok(())
        };
        let _ = self.scope.spawn(async move { _ = disk.run(free).await });
    }

    /// The folder's file, which is opened or made anew if the last one has gone or failed.
    pub async fn file(self: &Arc<Self>) -> Result<Arc<CacheFile>> {
        if let Some(file) = self.current() {
            if file.read_index(|file| file.is_usable()).await.unwrap_or(false) {
                return Ok(file);
            }
            self.detach(file);
        }
        let (reopened, leader) = self.reopening.join(());
        if let Some(leader) = leader {
            let this = self.clone();
            self.scope.spawn(async move {
                let folder = this.folder.clone();
                let opened = this.disk.run(move || folder.open().map(Arc::new)).await;
                leader.finish(opened.inspect(|file| this.attach(file)));
            })?;
        }
        let patience = self.patience().unwrap_or(Duration::MAX);
        let file = timeout(patience, reopened).await.map_err(|_| self.give_up("it is being made anew"))?;
        self.is_stuck.store(false, Relaxed);
        file.unwrap_or_else(|_| Err(Status::Cancelled.error("cancelled")))
    }

    /// Makes `change` under the writers' lock, as soon as it can be made.
    pub async fn change_index<T: Send + 'static>(
        self: &Arc<Self>,
        file: &Arc<CacheFile>,
        change: impl Fn(&mut IndexWriter) -> Step<T> + Send + Sync + 'static,
    ) -> Result<T> {
        Ok(self.change_some(file, vec![()], move |writer, ()| change(writer)).await?.remove(0))
    }

    /// The same for the first of `inputs`, and for as many of the next as can share its turn at the lock.
    pub async fn change_some<I: Send + Sync + 'static, T: Send + 'static>(
        self: &Arc<Self>,
        file: &Arc<CacheFile>,
        inputs: Vec<I>,
        change: impl Fn(&mut IndexWriter, &I) -> Step<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let (work, mut waiter, mut since) = (Arc::new((self.clone(), inputs, change)), Waiter::new(self), None);
        loop {
            let work = work.clone();
            let fault = match file.read_index(move |file| work.0.try_change(file, &work.1, &work.2)).await? {
                Ok(values) => return Ok(values),
                Err(fault) => fault,
            };
            let (event, cause) = match fault {
                Fault::Locked => (Event::Unlocked, "another process holds its lock, and may be frozen"),
                Fault::Full => (Event::Changed, "puts that are under way or await upload hold all of its room"),
                Fault::Damaged => (Event::Changed, "its index is being repaired"),
            };
            if fault == Fault::Damaged {
                self.scope.spawn(self.clone().repair(file.clone()))?;
            }
            let waited = since.get_or_insert_with(Instant::now).elapsed();
            let left = self.patience().unwrap_or(Duration::MAX).saturating_sub(waited);
            if left.is_zero() {
                return Err(self.give_up(cause));
            }
            self.scope.note_trouble(&Status::Busy.error(cause));
            timeout(left, waiter.until(event)).await.unwrap_or(Ok(()))?;
            if !file.read_index(|file| file.is_usable()).await? {
                return Err(Status::Conflict.error("it was removed or replaced meanwhile"));
            }
        }
    }

    /// Gives the results up to the first fault, or that fault if there are none.
    pub fn try_change<I, T>(
        &self,
        file: &Arc<CacheFile>,
        inputs: &[I],
        change: impl Fn(&mut IndexWriter, &I) -> Step<T>,
    ) -> Step<Vec<T>> {
        let (mut writer, mut fault) = (IndexWriter::lock(file)?, None);
        let apply = |input| writer.apply(|writer| change(writer, input)).map_err(|own| fault = Some(own)).ok();
        let values: Vec<_> = inputs.iter().map_while(apply).collect();
        self.evictions.inc_by(writer.evicted.len() as u64);
        self.evicted_bytes.inc_by(writer.evicted.iter().sum());
        drop(writer);
        fault.filter(|_| values.is_empty()).map_or(Ok(()), Err)?;
        self.is_stuck.store(false, Relaxed);
        file.announce(Event::Changed);
        Ok(values)
    }

    async fn repair(self: Arc<Self>, file: Arc<CacheFile>) {
        let repair = move || {
            let repaired = IndexWriter::lock(&file).and_then(|mut writer| writer.repair());
            Ok(repaired.inspect(|_| file.announce(Event::Changed)))
        };
        if let Ok(Ok(true)) = self.disk.run(repair).await {
            self.repairs.inc();
            log::info!("the index of {} has been rebuilt, after a crash, a reboot or damage", self.url);
        }
    }

    /// `None` is until the request's deadline.
    fn patience(&self) -> Option<Duration> {
        self.is_tier.then(|| if self.is_stuck.load(Relaxed) { Duration::ZERO } else { TIER_PATIENCE })
    }

    fn give_up(&self, cause: &str) -> Error {
        self.is_stuck.store(true, Relaxed);
        Status::Busy.error(cause)
    }
}

/// Beats for a handle's claims, and lets go of its file when that leaves its path or the handle closes. Otherwise an
/// idle or closed handle would keep the file's space, and its pins would never be adopted.
struct Watch(Arc<Attachment>);

impl Watch {
    async fn run(self) {
        loop {
            sleep(HEARTBEAT).await;
            let Some(file) = self.0.current() else { continue };
            let check = move || {
                if !file.is_in_place() {
                    return Ok(Some(file));
                }
                file.beat();
                Ok(None)
            };
            if let Ok(Some(gone)) = self.0.side_threads.run(check).await {
                self.0.detach(gone);
            }
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.file.lock().take();
    }
}
