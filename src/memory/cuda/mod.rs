//! Device spans. Their bytes are staged through a pool of pinned memory, and copied by threads of their own.

mod context;
mod driver;
mod lane;
mod order;
mod pointer;
mod pool;
mod regions;
mod staged;
mod stream;

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use self::context::{Context, Relaxed};
use self::driver::Driver;
use self::lane::Lane;
use self::order::Mark;
use self::pointer::{Allocation, not_on_device};
use self::pool::Pool;
pub use self::regions::Regions;
pub use self::staged::Staged;
use super::{Memory, Spans};
use crate::runtime::{Result, Scope, Shared, Status, threads};

/// What a request needs of CUDA.
#[derive(Default)]
pub struct Claim {
    regions: Option<Arc<Regions>>,
    stream_reached: Option<oneshot::Receiver<Result<()>>>,
}

impl Claim {
    /// Checks the device spans, and marks the caller's place in `stream`. It runs on the caller's thread.
    pub fn new(scope: &Arc<Scope>, stream: Option<usize>, on_device: &[&Spans]) -> Result<Self> {
        // Keeps a release from stopping our threads, or from missing one that starts here.
        let _open = scope.enter()?;
        let (driver, runtime) = (Driver::get()?, scope.runtime());
        let (cuda, _relaxed) = (runtime.attachment(Cuda::default), Relaxed::enter(driver)?);
        let mut claim = Self::default();
        if !on_device.is_empty() {
            claim.regions = Some(Arc::new(cuda.locate(driver, runtime, on_device)?));
        }
        if let Some(stream) = stream {
            // Under the lock, so that the marks of one stream reach the watcher in their order.
            let mut parts = cuda.0.lock();
            // SAFETY: the header asks the caller for a live stream.
            let (mark, reached) = unsafe { Mark::record(driver, stream as CUstream) }?;
            parts.watch(mark)?;
            claim.stream_reached = Some(reached);
        }
        Ok(claim)
    }

    /// Waits for the caller's stream.
    pub async fn ready(self) -> Result<Option<Arc<Regions>>> {
        if let Some(reached) = self.stream_reached {
            reached.await.map_err(|_| Status::Internal.error("the thread that watches streams has ended"))??;
        }
        Ok(self.regions)
    }
}

/// A runtime's share of CUDA. Each part is made when it is first needed.
#[derive(Default)]
struct Cuda(Mutex<Parts>);

impl Cuda {
    fn locate(&self, driver: &'static Driver, runtime: &Shared, all: &[&Spans]) -> Result<Regions> {
        let mut regions = Regions::new(self.0.lock().pool(runtime)?);
        let spans = all.iter().flat_map(|spans| spans.within(0..spans.size()));
        for span in spans.filter(|span| span.memory == Memory::Cuda) {
            let span = span.address..span.address + span.len;
            regions.cover(&span, |rest| {
                let found = Allocation::find(driver, &rest)?.ok_or_else(|| not_on_device(&span, rest.start))?;
                let lane = self.0.lock().lane(runtime, found.context)?;
                lane.check().map(|()| (found.range, lane))
            })?;
        }
        Ok(regions)
    }
}

#[derive(Default)]
struct Parts {
    pool: Option<Arc<Pool>>,
    /// By context id.
    lanes: HashMap<u64, Arc<Lane>>,
    watcher: Option<mpsc::Sender<Mark>>,
    threads: Vec<JoinHandle<()>>,
}

impl Parts {
    fn pool(&mut self, runtime: &Shared) -> Result<Arc<Pool>> {
        Ok(match &self.pool {
            Some(pool) => pool.clone(),
            None => self.pool.insert(Pool::new(runtime)?).clone(),
        })
    }

    fn lane(&mut self, runtime: &Shared, context: Context) -> Result<Arc<Lane>> {
        if let Some(lane) = self.lanes.get(&context.id) {
            return Ok(lane.clone());
        }
        let lane = Arc::new(Lane::new(context, self.pool(runtime)?, &runtime.metrics));
        for _ in 0..lane::THREADS {
            let own = lane.clone();
            self.threads.push(threads::spawn("ferry-cuda", move || own.run()).inspect_err(|_| lane.close())?);
        }
        self.lanes.insert(context.id, lane.clone());
        Ok(lane)
    }

    fn watch(&mut self, mark: Mark) -> Result<()> {
        let watcher = match &self.watcher {
            Some(watcher) => watcher,
            None => {
                let (sender, arrivals) = mpsc::channel();
                self.threads.push(threads::spawn("ferry-cuda-wait", move || order::watch(&arrivals))?);
                self.watcher.insert(sender)
            }
        };
        // Were the thread gone, the dropped mark would fail its request.
        let _ = watcher.send(mark);
        Ok(())
    }
}

/// Runs when the runtime is released, by which time every request has completed.
impl Drop for Parts {
    fn drop(&mut self) {
        self.watcher = None;
        self.lanes.values().for_each(|lane| lane.close());
        self.threads.drain(..).for_each(|thread| _ = thread.join());
        if let Some(pool) = &self.pool {
            pool.unpin();
        }
    }
}
