//! Finds the deepest boundary in a prompt at which every group of a model's layers can be restored.
//!
//! Full attention needs every chunk before a boundary, so those groups are asked first. Windows and states are stored
//! at few boundaries, most often at the last one, so they are then asked from the deepest, in ever wider rounds.

use std::ops::Range;
use std::pin::pin;
use std::sync::{Arc, OnceLock};

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::layout::first_needed;
use crate::kv::read::Read;
use crate::kv::stack::Stack;
use crate::kv::{EXISTS, KeyList};
use crate::runtime::codes::{FERRY_FLAG_LOCAL, FERRY_FLAG_PREFETCH, FERRY_FLAG_PREFIX};
use crate::runtime::units::format_duration;
use crate::runtime::{Error, Job, Result, Status};

/// As in `ferry_paged_group`.
pub struct Group {
    pub keys: Arc<KeyList>,
    chunk_tokens: u64,
    window_tokens: u64,
    /// By chunk, once it has been asked for.
    is_there: Vec<OnceLock<bool>>,
}

impl Group {
    pub fn new(keys: Arc<KeyList>, chunk_tokens: u32, window_tokens: u32) -> Result<Self> {
        if chunk_tokens == 0 {
            return Err(Error::invalid("chunk_tokens is 0"));
        }
        let (is_there, chunk_tokens) = (vec![OnceLock::new(); keys.len()], chunk_tokens.into());
        Ok(Self { keys, chunk_tokens, window_tokens: window_tokens.into(), is_there })
    }

    fn needs(&self, boundary: u64) -> Range<usize> {
        let end = (boundary / self.chunk_tokens) as usize;
        first_needed(end, self.chunk_tokens, self.window_tokens)..end
    }

    fn has(&self, chunk: usize) -> bool {
        self.is_there[chunk].get() == Some(&true)
    }

    fn leading_tokens(&self) -> u64 {
        (0..self.keys.len()).take_while(|chunk| self.has(*chunk)).count() as u64 * self.chunk_tokens
    }
}

struct Search<'a> {
    stack: &'a Arc<Stack>,
    job: &'a Job,
    /// From then on only this machine's caches are asked, so that a hung store does not hide their hits.
    impatient_at: Option<Instant>,
    failure: OnceLock<Error>,
}

/// Item 0 is the boundary, and item 1 is how far the full-attention groups reach.
pub async fn find(stack: &Arc<Stack>, job: &Job, groups: &[Group]) {
    let impatient_at = job.timeout().map(|timeout| Instant::now() + timeout * 3 / 4);
    let search = Search { stack, job, impatient_at, failure: OnceLock::new() };
    let (full, windows): (Vec<_>, Vec<_>) = groups.iter().partition(|group| group.window_tokens == 0);
    let step = groups.iter().fold(1, |step, group| least_common_multiple(step, group.chunk_tokens));
    let end = groups.iter().map(|group| group.keys.len() as u64 * group.chunk_tokens).min().unwrap_or(0) / step * step;

    let leading = full.iter().map(|group| search.ask(group, group.needs(end).collect(), FERRY_FLAG_PREFIX));
    join_all(leading.collect::<Vec<_>>()).await;
    let reach = full.iter().map(|group| group.leading_tokens()).fold(end, u64::min) / step;

    let (mut deepest, mut width, mut found) = (reach, 1, None);
    while deepest > 0 && found.is_none() {
        let below = deepest.saturating_sub(width);
        let boundaries: Vec<_> = (below + 1..=deepest).rev().map(|count| count * step).collect();
        let asked = windows.iter().map(|group| {
            let mut chunks: Vec<_> = boundaries.iter().flat_map(|boundary| group.needs(*boundary)).collect();
            chunks.retain(|chunk| group.is_there[*chunk].get().is_none());
            chunks.sort_unstable();
            chunks.dedup();
            search.ask(group, chunks, 0)
        });
        join_all(asked.collect::<Vec<_>>()).await;
        let is_whole = |at: &u64| windows.iter().all(|group| group.needs(*at).all(|chunk| group.has(chunk)));
        (found, deepest, width) = (boundaries.into_iter().find(is_whole), below, width * 4);
    }
    for (item, size) in [found.unwrap_or(0), reach * step].into_iter().enumerate() {
        job.finish(item, search.failure.get().map_or(Ok(size), |error| Err(Error { size, ..error.clone() })));
    }
}

impl Search<'_> {
    async fn ask(&self, group: &Group, chunks: Vec<usize>, mut flags: u32) {
        if chunks.is_empty() {
            return;
        }
        let deadline = self.impatient_at.filter(|at| Instant::now() < *at);
        if self.job.has_flag(FERRY_FLAG_LOCAL) || deadline != self.impatient_at {
            flags |= FERRY_FLAG_LOCAL;
        }
        if self.job.has_flag(FERRY_FLAG_PREFETCH) {
            flags |= FERRY_FLAG_PREFETCH;
        }
        let keys = Arc::new(chunks.iter().map(|chunk| &group.keys[*chunk]).collect());
        let part = self.job.part(EXISTS.name, flags, chunks.len());
        let mut read = pin!(Read::lookup(self.stack.clone(), part.clone(), keys).run(|index, result| {
            let _ = group.is_there[chunks[index]].set(result.is_ok());
            if let Err(error) = &result
                && !matches!(error.status, Status::NotFound | Status::Cancelled)
            {
                let _ = self.failure.set(error.clone());
            }
            part.finish(index, result.map(|record| record.size));
        }));
        let Some((deadline, timeout)) = deadline.zip(self.job.timeout()) else { return read.await };
        if timeout_at(deadline, &mut read).await.is_err() {
            let (store, patience) = (self.stack.scope.name(), format_duration(timeout * 3 / 4));
            let late = Status::Timeout.error(format!("match on {store}: no answer within {patience}"));
            part.stop(late.clone());
            let _ = self.failure.set(late);
        }
    }
}

/// One that is too large to count is beyond every prompt.
fn least_common_multiple(a: u64, b: u64) -> u64 {
    let (mut divisor, mut rest) = (a, b);
    while rest != 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (a / divisor).saturating_mul(b)
}
