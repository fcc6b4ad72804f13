//! The items of one call on a store, the ways to run them, and the stream of their results.

use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt, TryFutureExt};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::Record;
use crate::memory::{FRAME, YieldBudget};
use crate::runtime::codes::FERRY_FLAG_PREFIX;
use crate::runtime::units::MIB;
use crate::runtime::{Error, Job, Result, in_parallel, past_cutoff};

/// What a smaller hit counts as, so that only so many fills wait for the reader to commit them.
const LEAST_WEIGHT: u64 = MIB / 64;

/// Cuts `items` into groups of at most `most` bytes, or of one item.
pub fn in_groups<T>(items: Vec<T>, most: u64, size: impl Fn(&T) -> u64) -> Vec<Vec<T>> {
    let (mut groups, mut room) = (Vec::<Vec<T>>::new(), 0);
    for item in items {
        let weight = size(&item).max(LEAST_WEIGHT);
        match groups.last_mut() {
            Some(group) if weight <= room => _ = (group.push(item), room -= weight),
            _ => _ = (groups.push(vec![item]), room = most.saturating_sub(weight)),
        }
    }
    groups
}

#[derive(Clone)]
pub struct Item<T> {
    /// Its place in the caller's request, which its result comes under.
    pub index: usize,
    pub key: String,
    pub data: T,
}

pub struct Batch<T> {
    /// By rising index, so a prompt's head comes before its tail.
    pub items: Vec<Item<T>>,
    /// The same in all the batches that come of one request, and in no others.
    pub request: u64,
    pub job: Job,
}

/// An item's index, and its result.
pub type Answer = (usize, Result<Record>);

/// Gives one answer for each item of a batch, as soon as it is known. Dropping it cancels the rest.
pub struct Results {
    /// Its own error is for all that it has not answered. It may leave out the items past the job's cutoff.
    source: Option<BoxStream<'static, Result<Answer>>>,
    /// Each index, and whether it is still to be answered.
    due: VecDeque<(usize, bool)>,
    failure: Option<Error>,
}

impl Results {
    /// Cancels the work, and gives `error` for the items that are left.
    pub fn fail(&mut self, error: Error) {
        (self.source, self.failure) = (None, Some(error));
    }
}

impl Stream for Results {
    type Item = Answer;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Answer>> {
        while let Some(source) = &mut self.source {
            match ready!(source.poll_next_unpin(cx)) {
                Some(Ok(answer)) => {
                    if self.due.pop_front_if(|next| *next == (answer.0, true)).is_some() {
                        return Poll::Ready(Some(answer));
                    }
                    let place = self.due.binary_search_by_key(&answer.0, |(index, _)| *index);
                    if place.is_ok_and(|place| std::mem::take(&mut self.due[place].1)) {
                        return Poll::Ready(Some(answer));
                    }
                }
                Some(Err(error)) => self.fail(error),
                None => self.source = None,
            }
        }
        let left = std::iter::from_fn(|| self.due.pop_front()).find(|(_, is_due)| *is_due);
        Poll::Ready(left.map(|(index, _)| (index, Err(self.failure.clone().unwrap_or_else(past_cutoff)))))
    }
}

/// Takes answers from any task to their `Results`. The reader is woken for a failure, for each megabyte, and whenever
/// one of the work's tasks ends, so a small hit costs no wake-up of its own.
#[derive(Clone, Default)]
pub struct Reporter(Arc<Mutex<Unread>>);

#[derive(Default)]
struct Unread {
    answers: VecDeque<Answer>,
    bytes: u64,
    reader: Option<Waker>,
}

impl Reporter {
    /// The reader sees all of them or none.
    pub fn report(&self, new: impl IntoIterator<Item = Answer>) {
        let reader = {
            let Unread { answers, bytes, reader } = &mut *self.0.lock();
            let weigh =
                |(_, result): &Answer| *bytes += result.as_ref().map_or(MIB, |record| record.size.max(LEAST_WEIGHT));
            answers.extend(new.into_iter().inspect(weigh));
            reader.take_if(|_| *bytes >= MIB)
        };
        reader.into_iter().for_each(Waker::wake);
    }

    fn take(&self, empty: &mut VecDeque<Answer>, reader: Option<&Waker>) {
        let unread = &mut *self.0.lock();
        std::mem::swap(&mut unread.answers, empty);
        (unread.bytes, unread.reader) = (0, reader.filter(|_| empty.is_empty()).cloned());
    }

    /// Has `tasks` tasks take the steps in order. It suits work that is too quick to be worth a task for each step.
    /// A step should move about a frame, since the tasks share cache lines between steps.
    pub async fn share_out<S: Send, F: Future<Output = Vec<Answer>> + Send>(
        self,
        tasks: usize,
        steps: impl ExactSizeIterator<Item = S> + Send + 'static,
        work: impl Fn(S) -> F + Send + Sync + 'static,
    ) -> Result<()> {
        let (tasks, shared) = (tasks.min(steps.len()), Arc::new((Mutex::new(steps), work, self)));
        let task = |_| {
            let shared = shared.clone();
            async move {
                let ((steps, work, reporter), mut turn) = (&*shared, YieldBudget::default());
                let next = || steps.lock().next();
                while let Some(step) = next() {
                    reporter.report(work(step).await);
                    turn.spend(FRAME as usize).await;
                }
                Ok(())
            }
        };
        in_parallel(tasks, (0..tasks).map(task), |()| {}).await
    }
}

impl Batch<()> {
    pub fn of(keys: Vec<String>, request: u64, job: Job) -> Self {
        Self {
            items: keys.into_iter().enumerate().map(|(index, key)| Item { index, key, data: () }).collect(),
            request,
            job,
        }
    }
}

impl<T: Send + 'static> Batch<T> {
    fn results<S: Stream<Item = Result<Answer>> + Send + 'static>(self, source: impl FnOnce(Self) -> S) -> Results {
        let due = self.items.iter().map(|item| (item.index, true)).collect();
        Results { source: Some(source(self).boxed()), due, failure: None }
    }

    pub fn refuse(self, error: Error) -> Results {
        self.results(|_| stream::iter([Err(error)]))
    }

    /// The results that `work` gives all at once.
    pub fn answering<A, F>(self, work: impl FnOnce(Self) -> F) -> Results
    where
        A: Iterator<Item = Answer> + Send + 'static,
        F: Future<Output = Result<A>> + Send + 'static,
    {
        self.results(|batch| work(batch).map_ok(|answers| stream::iter(answers.map(Ok))).try_flatten_stream())
    }

    /// The results that `work` reports. Its own error is for the items that it has not.
    pub fn reporting<F>(self, work: impl FnOnce(Self, Reporter) -> F) -> Results
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        self.results(|batch| {
            let (reporter, mut answers, mut failure) = (Reporter::default(), VecDeque::new(), None);
            let mut work = Some(Box::pin(work(batch, reporter.clone())));
            stream::poll_fn(move |cx| {
                if answers.is_empty() {
                    reporter.take(&mut answers, None);
                }
                if let Some(running) = work.as_mut().filter(|_| answers.is_empty()) {
                    if let Poll::Ready(result) = running.poll_unpin(cx) {
                        (work, failure) = (None, result.err());
                    }
                    reporter.take(&mut answers, work.as_ref().map(|_| cx.waker()));
                }
                match answers.pop_front() {
                    None if work.is_some() => Poll::Pending,
                    answer => Poll::Ready(answer.map(Ok).or_else(|| failure.take().map(Err))),
                }
            })
        })
    }

    /// Runs a task for each item, in order, and stops those past the job's cutoff. `window` is told how many have
    /// finished, and says how many may run.
    pub fn for_each<F>(
        self,
        window: impl Fn(usize) -> usize + Send + 'static,
        work: impl Fn(Item<T>, Job) -> F + Send + 'static,
    ) -> Results
    where
        F: Future<Output = Result<Record>> + Send + 'static,
    {
        // An async block would keep two copies of the work, which can be kilobytes.
        let answer = move |item: Item<T>, job| {
            let index = item.index;
            work(item, job).map(move |result| (index, result))
        };
        if self.items.len() == 1 {
            return self.results(|mut batch| stream::once(answer(batch.items.remove(0), batch.job).map(Ok)));
        }
        self.results(|Self { items, job, .. }| {
            let (mut waiting, mut tasks, mut finished) = (items.into_iter(), JoinSet::new(), 0);
            let mut stoppable = BTreeMap::new();
            stream::poll_fn(move |cx| {
                let wanted = waiting.by_ref().take_while(|item| !job.is_past_cutoff(item.index));
                for item in wanted.take(window(finished).saturating_sub(tasks.len())) {
                    let (index, task) = (item.index, tasks.spawn(answer(item, job.clone())));
                    stoppable.extend(job.has_flag(FERRY_FLAG_PREFIX).then_some((index, task)));
                }
                while let Some(last) = stoppable.last_entry().filter(|last| job.is_past_cutoff(*last.key())) {
                    last.remove().abort();
                }
                loop {
                    match ready!(tasks.poll_join_next(cx)) {
                        Some(Err(error)) if error.is_cancelled() => {}
                        Some(Ok(answer)) => {
                            finished += 1;
                            stoppable.remove(&answer.0);
                            return Poll::Ready(Some(Ok(answer)));
                        }
                        ended => return Poll::Ready(ended.map(|panicked| Ok(panicked?))),
                    }
                }
            })
        })
    }
}
