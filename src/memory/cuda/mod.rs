//! Device spans. Threads of their own copy them: directly with a RAM cache, and otherwise through pinned memory.

mod arena;
mod buffer;
mod context;
mod copy_queue;
mod driver;
mod host_copy;
mod kernel;
mod order;
mod pinned;
mod pointer;
mod pool;
mod regions;
mod stream;
mod witness;

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;

pub use self::arena::Arena;
pub use self::buffer::DeviceBuffer;
use self::context::{Context, RelaxedCaptureMode};
use self::copy_queue::{CopyQueue, Settings};
use self::driver::Driver;
pub use self::host_copy::HostCopy;
use self::host_copy::HostCopyBudget;
use self::order::{StreamEvent, StreamWait};
use self::pointer::{AllocationFinder, KnownMappings, not_on_device};
pub use self::regions::Regions;
use super::buffer::Lease;
use super::{Memory, Spans};
use crate::runtime::metrics::Metrics;
use crate::runtime::units::{KIB, MIB, TIB, parse_count};
use crate::runtime::{Job, Options, Result, Scope, Shared, threads};

pub fn set_up(runtime: &Shared, options: &mut Options) -> Result<()> {
    let settings = Settings {
        pool_size: options.size("pinned_pool", 64 * MIB, 256 * KIB..=TIB)?,
        // Some drivers crash on tens of thousands.
        max_batch: options.typed("cuda_batch", None, &"auto", "auto, or a number up to 32768", |text| match text {
            "auto" => Some(None),
            _ => parse_count(text).filter(|count| *count <= 32768).map(|count| Some(count as usize)),
        })?,
        // A faulty kernel would poison the host's context, and this one has yet to run on hardware.
        has_kernel: options.flag("cuda_kernel", false)?,
    };
    let host_copy_size = options.size("host_copy_budget", 512 * MIB, 0..=TIB)?;
    runtime.attachment(|| Cuda {
        settings,
        host_copy_size,
        metrics: runtime.metrics.clone(),
        mappings: KnownMappings::default(),
        resources: Mutex::default(),
    });
    Ok(())
}

/// What a request needs of CUDA.
#[derive(Default)]
pub struct DeviceMapping {
    regions: Option<Arc<Regions>>,
    stream: Option<(StreamEvent, mpsc::Sender<StreamWait>)>,
}

impl DeviceMapping {
    /// Checks the device spans, and marks the caller's place in `stream`. It runs on the caller's thread.
    pub fn new(scope: &Arc<Scope>, stream: Option<usize>, on_device: &[&Spans]) -> Result<Self> {
        // Keeps a release from stopping our threads, or from missing one that starts here.
        let _open = scope.enter()?;
        let (driver, runtime) = (Driver::get()?, scope.runtime());
        let (cuda, _relaxed) = (runtime.attached::<Cuda>()?, RelaxedCaptureMode::enter(driver)?);
        let mut mapping = Self::default();
        if !on_device.is_empty() {
            mapping.regions = Some(Arc::new(cuda.locate(driver, on_device)?));
        }
        if let Some(stream) = stream {
            let watcher = cuda.resources.lock().watcher()?;
            // SAFETY: the header asks the caller for a live stream.
            mapping.stream = Some((unsafe { StreamEvent::record(driver, stream as CUstream) }?, watcher));
        }
        Ok(mapping)
    }

    /// Waits for the caller's stream.
    pub async fn ready(self, job: &Job) -> Result<Option<Arc<Regions>>> {
        if let Some((event, watcher)) = self.stream {
            event.reached(watcher, job).await?;
        }
        Ok(self.regions)
    }

    /// Waits for the caller's stream, and then does in its context all that the first copies with `caches` would need.
    pub(super) async fn prepare(self, job: &Job, lease: &Lease, caches: &[Lease]) -> Result<()> {
        let Some(context) = self.stream.as_ref().map(|(event, _)| event.context()) else { return Ok(()) };
        self.ready(job).await?;
        let cuda = job.guard().scope().runtime().attached::<Cuda>()?;
        let queue = cuda.resources.lock().copy_queue(&cuda.metrics, context, cuda.settings)?;
        queue.prepare(lease).await?;
        for cache in caches {
            arena::pin_all(cache, &queue, lease).await?;
        }
        Ok(())
    }
}

/// A runtime's share of CUDA.
struct Cuda {
    settings: Settings,
    host_copy_size: u64,
    mappings: KnownMappings,
    /// Never held across a driver call. One that blocks would stop every GPU's submits, and so deadlock a collective.
    resources: Mutex<Resources>,
    /// Without a handle's label, since all handles share the resources.
    metrics: Arc<Metrics>,
}

impl Cuda {
    fn locate(&self, driver: &'static Driver, all: &[&Spans]) -> Result<Regions> {
        let new_budget = || Arc::new(HostCopyBudget::new(self.host_copy_size, &self.metrics));
        let mut regions = Regions::new(self.resources.lock().host_copies.get_or_insert_with(new_budget).clone());
        let mut finder = AllocationFinder::new(driver, &self.mappings);
        let spans = all.iter().flat_map(|spans| spans.within(0..spans.size()));
        for span in spans.filter(|span| span.memory == Memory::Cuda) {
            let span = span.address..span.address + span.len;
            regions.cover(&span, |rest| {
                let found = finder.find(&rest)?.ok_or_else(|| not_on_device(&span, rest.start))?;
                let copy_queue = self.resources.lock().copy_queue(&self.metrics, found.context, self.settings)?;
                copy_queue.check().map(|()| (found.range, copy_queue))
            })?;
        }
        Ok(regions)
    }
}

/// Each part is made when it is first needed.
#[derive(Default)]
struct Resources {
    host_copies: Option<Arc<HostCopyBudget>>,
    /// By context id.
    copy_queues: HashMap<u64, Arc<CopyQueue>>,
    watcher: Option<mpsc::Sender<StreamWait>>,
    threads: Vec<JoinHandle<()>>,
}

impl Resources {
    fn copy_queue(&mut self, metrics: &Metrics, context: Context, settings: Settings) -> Result<Arc<CopyQueue>> {
        if let Some(copy_queue) = self.copy_queues.get(&context.id) {
            return Ok(copy_queue.clone());
        }
        let copy_queue = Arc::new(CopyQueue::new(context, settings, metrics));
        for thread in 0..copy_queue::THREADS {
            let own = copy_queue.clone();
            self.threads
                .push(threads::spawn("ferry-cuda", move || own.run(thread)).inspect_err(|_| copy_queue.close())?);
        }
        self.copy_queues.insert(context.id, copy_queue.clone());
        Ok(copy_queue)
    }

    fn watcher(&mut self) -> Result<mpsc::Sender<StreamWait>> {
        if let Some(watcher) = &self.watcher {
            return Ok(watcher.clone());
        }
        let (sender, arrivals) = mpsc::channel();
        self.threads.push(threads::spawn("ferry-cuda-wait", move || order::watch(&arrivals))?);
        Ok(self.watcher.insert(sender).clone())
    }
}

/// Runs when the runtime is released, by which time every request has completed.
impl Drop for Resources {
    fn drop(&mut self) {
        self.watcher = None;
        self.copy_queues.values().for_each(|copy_queue| copy_queue.close());
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
