//! A get into the caller's spans. Small hits in the nearest tier's RAM are copied directly, since the way through `Read`
//! costs more than their bytes. Meanwhile `Read` has all the other items, and then any of those that went wrong.

use std::sync::Arc;

use futures_util::future::join;
use tokio::time::Instant;

use super::destinations::CallerSpans;
use super::meter::Access;
use super::read::Read;
use super::stack::Stack;
use super::{Items, KeyList};
use crate::chunks::{Reader, SmallHit};
use crate::memory::{FRAME, ReadyBuffers, Spans, pieces};
use crate::runtime::codes::FERRY_FLAG_ALLOW_SHORT;
use crate::runtime::units::{KIB, MIB};
use crate::runtime::{Job, Result, in_parallel};

struct Get {
    stack: Arc<Stack>,
    request: u64,
    keys: Arc<KeyList>,
    buffers: ReadyBuffers,
    job: Job,
}

/// By rising index.
type Hits = Vec<(SmallHit, Spans)>;

pub async fn into_spans(stack: Arc<Stack>, job: Job, items: Items, buffers: ReadyBuffers) -> Result<()> {
    let get = Get { request: stack.next_request(), stack, keys: items.keys, buffers, job };
    let all = items.spans.into_iter().enumerate();
    let Some(reader) = get.stack.tiers[0].ram_reader(get.request, &get.job) else { return get.read(all).await };
    let (hits, others) = get.find(&reader, all.collect());
    let shared = Arc::new((get, reader, hits));
    let ((get, _, hits), mut failed) = (&*shared, Vec::new());
    // A task moves about a megabyte, and an item costs as much as a kilobyte.
    let weight = hits.iter().map(|(hit, _)| hit.size() + KIB).sum::<u64>().max(1);
    let copies = pieces(0..hits.len() as u64, (MIB * hits.len() as u64).div_ceil(weight).max(1)).map(|places| {
        let (shared, began) = (shared.clone(), Instant::now());
        async move { Ok(shared.0.copy(&shared.1, &shared.2[places.start as usize..places.end as usize], began)) }
    });
    let copied = async {
        in_parallel(shared.1.tasks(), copies, |own| failed.extend(own)).await?;
        get.read(failed.into_iter()).await
    };
    let (read, copied) = join(get.read(others.into_iter()), copied).await;
    read.and(copied)
}

impl Get {
    /// Gives the small hits, and the other items.
    fn find(&self, reader: &Reader, mut items: Vec<(usize, Spans)>) -> (Hits, Vec<(usize, Spans)>) {
        let (tier, allow_short) = (&self.stack.tiers[0], self.job.has_flag(FERRY_FLAG_ALLOW_SHORT));
        let is_small = |(index, spans): &&(usize, Spans)| {
            spans.size() <= FRAME && !spans.has_device() && !tier.stale.contains(&self.keys[*index])
        };
        let small: Vec<_> = items.iter().filter(is_small).map(|(index, _)| *index).collect();
        let fits = |index: usize, size| CallerSpans::fits(size, items[index].1.size(), allow_short);
        let found = reader.find_small(&tier.namespace, small.len(), &|at| (small[at], &self.keys[small[at]]), fits);
        self.stack.hits.add(found.iter().map(|hit| (hit.index, 0, &self.keys[hit.index])));
        let hits: Hits = found.into_iter().map(|hit| (hit, std::mem::take(&mut items[hit.index].1))).collect();
        let mut taken = hits.iter().map(|(hit, _)| hit.index).peekable();
        items.retain(|(index, _)| taken.next_if_eq(index).is_none());
        (hits, items)
    }

    /// Gives the items that it could not copy.
    fn copy(&self, reader: &Reader, hits: &[(SmallHit, Spans)], began: Instant) -> Vec<(usize, Spans)> {
        let hits = &hits[..hits.partition_point(|(hit, _)| !self.job.is_past_cutoff(hit.index))];
        let (are_whole, mut failed) = (reader.copy_small(hits, &self.buffers), Vec::new());
        let mut tally = self.stack.tiers[0].meter.as_ref().map(|meter| (meter.tally(Access::Get), began.elapsed()));
        for ((hit, spans), is_whole) in hits.iter().zip(are_whole) {
            if is_whole {
                tally.iter_mut().for_each(|(tally, took)| _ = tally.record(*took, Ok(hit.size())));
                self.job.finish(hit.index, Ok(hit.size()));
            } else {
                failed.push((hit.index, spans.clone()));
            }
        }
        failed
    }

    async fn read(&self, items: impl ExactSizeIterator<Item = (usize, Spans)>) -> Result<()> {
        if items.len() > 0 {
            let allow_short = self.job.has_flag(FERRY_FLAG_ALLOW_SHORT);
            let destination = |spans| Arc::new(CallerSpans { buffer: self.buffers.buffer(spans), allow_short }) as _;
            let destinations = items.map(|(index, spans)| (index, destination(spans)));
            let read = Read::get(self.stack.clone(), self.job.clone(), self.keys.clone(), destinations);
            let finish = |index, result: Result<u64>| _ = self.job.finish(index, result);
            Box::pin(read.part_of(self.request).run(|index, result| finish(index, result.map(|it| it.size)))).await;
        }
        Ok(())
    }
}
