//! Stores each chunk of a prompt where it is lacking, and once, however many offload it together.

use std::time::Duration;

use futures_util::future::{BoxFuture, Shared, join_all};
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use super::Prompt;
use crate::chunks::{Batch, Claim, Content, Item, Lookup, PutMode};
use crate::kv::KeyList;
use crate::kv::claim::MOST_WAITS;
use crate::kv::meter::Access;
use crate::kv::stack::Stack;
use crate::kv::write::{Change, EVERY_LEVEL, Write};
use crate::memory::{PendingBuffers, ReadyBuffers};
use crate::runtime::{Job, Result, Status, TtlCache};

/// How many keys are claimed at once. A cache has spare entries for two such batches.
const MOST_AT_ONCE: usize = 512;
/// Claims only save work, so a cache whose lock is stuck is not waited for.
const CLAIM_PATIENCE: Duration = Duration::from_millis(250);
/// For a request that has no deadline.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);

/// Keys that an offload must not skip: a restore has found them damaged, or their last offload has failed.
pub type ToRewrite = Mutex<TtlCache<()>>;

struct Offload<'a> {
    stack: &'a Stack,
    keys: &'a KeyList,
    prompt: &'a Prompt,
    to_rewrite: &'a ToRewrite,
    change: Change,
    buffers: Shared<BoxFuture<'a, Result<ReadyBuffers>>>,
    /// Half way to the deadline. From then on it waits for no other offload, and for no slow store before a tier.
    impatient_at: Instant,
}

pub async fn offload(
    stack: &Stack,
    job: &Job,
    keys: &KeyList,
    prompt: &Prompt,
    pending: PendingBuffers,
    to_rewrite: &ToRewrite,
) -> Result<()> {
    let put = Some(PutMode { layering: Some(prompt.layering()), ..PutMode::default() });
    let offload = Offload {
        change: Change { request: stack.next_request(), job: job.clone(), put },
        buffers: pending.ready(job).boxed().shared(),
        impatient_at: Instant::now() + job.timeout().map_or(DEFAULT_PATIENCE, |timeout| timeout / 2),
        stack,
        keys,
        prompt,
        to_rewrite,
    };
    for first in (prompt.first_chunk()..keys.len()).step_by(MOST_AT_ONCE) {
        offload.take_turns((first..keys.len().min(first + MOST_AT_ONCE)).collect()).await?;
    }
    offload.buffers.await.map(drop)
}

impl Offload<'_> {
    fn batch(&self, indexes: &[usize], name: impl Fn(&str) -> String) -> Batch<()> {
        let items = indexes.iter().map(|&index| Item { index, key: name(&self.keys[index]), data: () }).collect();
        Batch { items, request: self.change.request, job: self.change.job.clone() }
    }

    /// Stores the chunks that no other offload is at, and then looks again at the rest.
    async fn take_turns(&self, mut indexes: Vec<usize>) -> Result<()> {
        let (front, mut waits) = (&self.stack.tiers[0], 0);
        while !indexes.is_empty() {
            // Under a name of their own, so that no get waits for an upload.
            let claims = front.claim(self.batch(&indexes, |key| front.name_of(key) + "\0offload"));
            let mut claims = timeout(CLAIM_PATIENCE, claims).await.unwrap_or_default().into_iter();
            let may_wait = waits < MOST_WAITS && Instant::now() < self.impatient_at;
            let (mut mine, mut theirs) = (Vec::new(), Vec::new());
            indexes.retain(|&index| {
                let mut write = Write::new(index, self.keys[index].to_owned(), None);
                match claims.next() {
                    Some(Claim::Theirs(ended)) if may_wait => {
                        theirs.push(ended);
                        return true;
                    }
                    Some(Claim::Mine(claim)) => write.claim = Some(claim),
                    _ => {}
                }
                mine.push(write);
                false
            });
            self.store(mine).await?;
            let _ = timeout_at(self.impatient_at, join_all(theirs)).await;
            waits += 1;
        }
        Ok(())
    }

    /// For each chunk, whether the store at `level` has it as it is here. `None` if it cannot say.
    async fn look_up(&self, level: usize, indexes: &[usize]) -> Vec<Option<bool>> {
        let (tier, mut found) = (&self.stack.tiers[level], vec![None; indexes.len()]);
        if indexes.is_empty() {
            return found;
        }
        let batch = self.batch(indexes, |key| tier.name_of(key));
        let mut results = tier.call(Access::Exists, batch, |store, batch| store.exists(batch, Lookup::Layering));
        while let Some((index, result)) = results.next().await {
            found[indexes.partition_point(|other| *other < index)] = match result {
                Ok(record) => Some(self.prompt.check_fit(&record).is_ok() && !tier.stale.contains(&self.keys[index])),
                Err(error) => (error.status == Status::NotFound).then_some(false),
            };
        }
        found
    }

    async fn store(&self, mut writes: Vec<Write>) -> Result<()> {
        let (last, indexes) = (self.stack.last_level(), writes.iter().map(|write| write.index).collect::<Vec<_>>());
        let in_tiers = join_all((0..last).map(|level| self.look_up(level, &indexes)).collect::<Vec<_>>()).await;
        // The last store is asked only for the chunks that no tier has.
        let mut unseen = Vec::new();
        for (place, write) in writes.iter_mut().enumerate() {
            if self.to_rewrite.lock().peek(&write.key).is_none() {
                write.levels = (0..last).map(|level| u32::from(in_tiers[level][place] == Some(false)) << level).sum();
                unseen.extend(in_tiers.iter().all(|found| found[place] != Some(true)).then_some(write.index));
            }
        }
        let seen = writes.iter().filter(|write| unseen.binary_search(&write.index).is_err());
        self.stack.hits.add(seen.map(|write| (write.index, last.saturating_sub(1), &*write.key)));
        let mut lookup = self.look_up(last, &unseen).boxed();
        let in_last = match timeout_at(self.impatient_at, &mut lookup).await {
            Ok(found) => found,
            // Otherwise the tiers would stay cold for as long as the last store is too slow.
            Err(_) => {
                unseen
                    .iter()
                    .for_each(|index| self.to_rewrite.lock().insert(self.keys[*index].to_owned(), (), 0, None));
                let mut to_tiers = Vec::new();
                for write in writes.iter_mut().filter(|write| ![0, EVERY_LEVEL].contains(&write.levels)) {
                    let mut early = Write::new(write.index, write.key.clone(), None);
                    early.levels = std::mem::take(&mut write.levels);
                    to_tiers.push(early);
                }
                self.write(to_tiers, &drop).await?;
                lookup.await
            }
        };
        for (index, _) in unseen.iter().zip(in_last).filter(|(_, found)| *found != Some(true)) {
            writes[indexes.partition_point(|other| other < index)].levels = EVERY_LEVEL;
        }
        let done = |write: Write| {
            let Write { index, result, .. } = write;
            match result {
                Ok(_) => self.to_rewrite.lock().remove(&self.keys[index]),
                // A tier may have taken it, and would hide from the next lookup that the last store has not.
                Err(_) => self.to_rewrite.lock().insert(self.keys[index].to_owned(), (), 0, None),
            }
            self.change.job.finish(index, result);
        };
        writes.extract_if(.., |write| write.levels == 0).for_each(done);
        self.write(writes, &done).await
    }

    async fn write(&self, mut writes: Vec<Write>, done: &(impl Fn(Write) + Sync)) -> Result<()> {
        if !writes.is_empty() {
            let buffers = self.buffers.clone().await?;
            writes
                .iter_mut()
                .for_each(|write| write.source = Some(Content::new(buffers.buffer(self.prompt.spans(write.index)))));
            self.stack.write(&self.change, writes, done).await;
        }
        Ok(())
    }
}
