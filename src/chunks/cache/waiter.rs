//! The one way to wait for another handle or process: for the writers' lock, for room, for a claim or for an upload.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::attachment::Attachment;
use super::file::CacheFile;
use super::format::{AWAITED, Region};
use super::index::Event;
use crate::runtime::Result;

/// A process that dies or freezes wakes nobody, so no sleep is longer.
pub const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// Goes between a caller's attempts.
pub struct Waiter {
    attachment: Arc<Attachment>,
    /// What was expected before the last attempt, and the shared word then.
    expected: Option<(Event, u64)>,
}

fn awaited(file: &CacheFile) -> u64 {
    file.words(Region::Header).get(AWAITED)
}

impl Waiter {
    pub fn new(attachment: &Arc<Attachment>) -> Self {
        Self { attachment: attachment.clone(), expected: None }
    }

    /// After an attempt that only `event` can help. The first call returns at once, as it may have come just now.
    pub async fn until(&mut self, event: Event) -> Result<()> {
        let Some(file) = self.attachment.current() else {
            // Nothing announces that a file which has gone is back.
            tokio::time::sleep(LONGEST_SLEEP / 10).await;
            return Ok(());
        };
        if let Some((_, seen)) = self.expected.filter(|(expected, _)| *expected == event) {
            self.sleep(&file, seen).await?;
        }
        self.expected = Some((event, file.read_index(move |file| file.expect(event)).await?));
        Ok(())
    }

    /// One thread sleeps on the word's futex for all the waiters of a handle.
    async fn sleep(&self, file: &Arc<CacheFile>, seen: u64) -> Result<()> {
        let Attachment { scope, sleeper, side_threads, .. } = &*self.attachment;
        #[cfg(test)]
        if !side_threads.has_threads() {
            tokio::time::sleep(Duration::from_millis(1)).await;
            return Ok(());
        }
        let (woken, leader) = sleeper.join(());
        if let Some(leader) = leader {
            let (thread, file, due) = (side_threads.clone(), file.clone(), Instant::now() + LONGEST_SLEEP);
            let sleep = move || {
                file.index.sleep_while(AWAITED, seen, LONGEST_SLEEP);
                Ok(awaited(&file) != seen)
            };
            scope.spawn(async move {
                // With no thread or no futex, the timer alone sets the pace.
                if !thread.run(sleep).await.unwrap_or(false) {
                    sleep_until(due).await;
                }
                drop(leader);
            })?;
        }
        if file.read_index(|file| awaited(file)).await? == seen {
            let _ = woken.await;
        }
        Ok(())
    }
}
