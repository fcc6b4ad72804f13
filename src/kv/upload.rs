//! Works off the backlog: uploads its chunks, and adopts those that other handles have left in the first tier.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::backlog::{Backlog, Turn};
use super::destinations::Allocated;
use super::meter::Access;
use super::stack::Stack;
use super::write::{Change, EVERY_LEVEL, Write};
use crate::chunks::{Batch, Cache, ChunkStore, Content, Destination, Item, PutMode, Record};
use crate::memory::LayerSums;
use crate::runtime::codes::FERRY_PRIORITY_PUT;
use crate::runtime::units::KIB;
use crate::runtime::{Error, Job, Result, Status};

const AT_ONCE: usize = 32;
/// A process that dies wakes nobody, so its chunks are looked for this often.
const ADOPTION_INTERVAL: Duration = Duration::from_secs(1);
const REFRESH_INTERVAL: Duration = Duration::from_millis(200);

pub struct Uploader {
    stack: Arc<Stack>,
    backlog: Arc<Backlog>,
    /// In KiB. Chunks that are staged take at most half of the runtime's memory budget, which leaves some for fills.
    memory_share: Semaphore,
}

/// Whether the upload is to be tried again.
pub fn may_pass(error: &Error) -> bool {
    matches!(error.status, Status::Unavailable | Status::Timeout | Status::Busy | Status::Closed)
}

fn memory_share(stack: &Stack) -> u64 {
    stack.scope.runtime().memory.capacity() / 2 / KIB
}

impl Uploader {
    pub fn start(stack: &Arc<Stack>) -> Result<()> {
        let Some(backlog) = stack.backlog.clone() else { return Ok(()) };
        let memory_share = Semaphore::new(memory_share(stack) as usize);
        let uploader = Arc::new(Self { stack: stack.clone(), backlog, memory_share });
        stack.scope.spawn(uploader.clone().upload_all())?;
        match stack.tiers[0].medium {
            medium if medium.is_cache() => stack.scope.spawn(uploader.keep_adopting()),
            medium if medium.evicts() => stack.scope.spawn(uploader.keep_young()),
            _ => Ok(()),
        }
    }

    async fn keep_adopting(self: Arc<Self>) {
        loop {
            let began = Instant::now();
            let _ = self.backlog.adopt().await;
            sleep(ADOPTION_INTERVAL.max(20 * began.elapsed().min(ADOPTION_INTERVAL))).await;
        }
    }

    /// A tier that cannot pin is shown uses of the waiting chunks, so that it evicts others first.
    async fn keep_young(self: Arc<Self>) {
        let (front, mut pause) = (&self.stack.tiers[0], REFRESH_INTERVAL);
        loop {
            self.backlog.until_not_empty().await;
            sleep(pause).await;
            let Ok(guard) = self.stack.scope.enter() else { return };
            let (began, job) = (Instant::now(), Job::background(guard, FERRY_PRIORITY_PUT));
            front.touch(self.backlog.names(), self.stack.next_request(), &job).await;
            pause = REFRESH_INTERVAL.max(20 * began.elapsed().min(REFRESH_INTERVAL));
        }
    }

    async fn upload_all(self: Arc<Self>) {
        let mut running = JoinSet::new();
        loop {
            tokio::select! {
                biased;
                Some(_) = running.join_next() => {}
                turn = self.backlog.next_turn(), if running.len() < AT_ONCE => drop(running.spawn(self.clone().take_turn(turn))),
            }
        }
    }

    async fn take_turn(self: Arc<Self>, turn: Turn) {
        let upload = async {
            let job = Job::background(self.stack.scope.enter()?, FERRY_PRIORITY_PUT);
            match self.stack.tiers[0].store.clone().as_cache() {
                Some(cache) => self.upload_pinned(cache, &turn, job).await,
                None => self.upload_staged(&turn, job).await,
            }
        };
        let limit = self.stack.scope.default_timeout().unwrap_or(Duration::MAX);
        let result =
            timeout(limit, upload).await.unwrap_or_else(|_| Err(Status::Timeout.error("its upload timed out")));
        result.as_ref().err().filter(|error| may_pass(error)).inspect(|error| self.stack.scope.note_trouble(error));
        self.backlog.end_turn(turn, result);
    }

    /// Straight from the cache's pages.
    async fn upload_pinned(&self, cache: Arc<Cache>, turn: &Turn, job: Job) -> Result<()> {
        let mut upload = cache.begin_upload(self.stack.tiers[0].name_of(&turn.item.key), turn.pins.clone()).await?;
        let result = match upload.chunk.take() {
            Some((record, source)) => {
                let result = self.put(turn, &record, source.clone(), job).await;
                // The encoder meets damage before a whole pass has shown it, and blames the caller.
                if result.as_ref().is_err_and(|error| error.status == Status::Invalid) {
                    let _ = LayerSums::of(&*source.original, None).await;
                }
                result
            }
            None => Ok(()),
        };
        let result = upload.loss().map_or(result, Err);
        match &result {
            Err(error) if may_pass(error) => {}
            // The handle that it was put on may have had other credentials.
            Err(error) if error.status == Status::Denied && turn.is_adopted => {
                self.backlog.stop_adopting(error);
                turn.pins.iter().for_each(|(pin, _)| pin.disown());
                return Ok(());
            }
            _ => upload.finish().await?,
        }
        result
    }

    /// By way of memory, verified.
    async fn upload_staged(&self, turn: &Turn, job: Job) -> Result<()> {
        let (Item { index, key, data: size }, front) = (&turn.item, &self.stack.tiers[0]);
        let _share = self.memory_share.acquire_many(size.div_ceil(KIB).min(memory_share(&self.stack)) as u32).await;
        let _memory = self.stack.scope.runtime().memory.acquire(FERRY_PRIORITY_PUT, *size).await;
        let staged = Allocated::passing(*size);
        let items = vec![Item { index: *index, key: front.name_of(key), data: staged.clone() as Arc<dyn Destination> }];
        let batch = Batch { items, request: turn.request, job: job.clone() };
        let (_, read) = front.call(Access::Get, batch, ChunkStore::get).next().await.expect("each item has an answer");
        let record = read.map_err(|error| error.context("the first tier no longer has it"))?;
        self.put(turn, &record, staged.take_content(), job).await
    }

    /// While the last store is down, the tiers between take the chunk at its first turn.
    async fn put(&self, turn: &Turn, record: &Record, source: Arc<Content>, job: Job) -> Result<()> {
        let put = Some(PutMode { layering: record.layering(), ..PutMode::default() });
        let (mut write, mut result) = (Write::new(turn.item.index, turn.item.key.clone(), Some(source)), Ok(0));
        write.levels = EVERY_LEVEL << 1;
        let change = Change { request: turn.request, job, put };
        self.stack.write_through(&change, vec![write], turn.is_first, |write| result = write.result).await;
        result.map(drop)
    }
}
