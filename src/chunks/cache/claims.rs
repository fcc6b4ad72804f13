//! One fetch for all the processes that miss a key together: the first claims it, and the others wait.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::Cache;
use super::attachment::HEARTBEAT;
use super::file::CacheFile;
use super::index::{Entry, Event, Fault, Holder, IndexWriter, KeyHash, Publication, Reservation, Stamp, Step};
use super::waiter::LONGEST_SLEEP;
use crate::chunks::{Batch, Claim, Fill, Item, Record, Verdict};
use crate::memory::Sink;
use crate::runtime::{Leader, Result, SingleFlight, Status};

/// A holder that misses this many heartbeats is frozen, and loses its claim.
const MISSED_HEARTBEATS: u32 = 5;

/// The claims that a runtime holds, by their random numbers. Those who wait for one of them are woken only by its end.
pub type OwnClaims = SingleFlight<u64, ()>;

enum Found {
    Chunk,
    Claimed(Entry),
    Mine(Reservation),
    NoRoom,
}

impl Cache {
    pub(super) async fn claim_all(self: Arc<Self>, batch: &Batch<()>) -> Result<Vec<Claim>> {
        let (file, ttl) = (self.attachment.file().await?, self.ttl);
        let keys: Vec<_> =
            batch.items.iter().map(|item| (item.key.clone(), KeyHash::of(item.key.as_bytes()))).collect();
        let own = file.clone();
        let claim = move |writer: &mut IndexWriter, (key, hash): &(String, KeyHash)| match own.find_claim(*hash) {
            _ if own.find(*hash, ttl).is_some() => Ok(Found::Chunk),
            Some(claim) if !own.has_given_up(&claim) => Ok(Found::Claimed(claim)),
            _ => match writer.claim(key, *hash) {
                Err(Fault::Full) => Ok(Found::NoRoom),
                claimed => claimed.map(Found::Mine),
            },
        };
        let claim_all =
            move |writer: &mut IndexWriter| keys.iter().map(|key| claim(writer, key)).collect::<Step<Vec<_>>>();
        let (found, stamps) = (
            self.attachment.change_index(&file, claim_all).await?,
            self.stamps(&file, batch.request, &batch.job).await?,
        );
        let outcome = |(found, item): (Found, &Item<()>)| match found {
            Found::Chunk => Claim::Theirs(async { Verdict::LookAgain }.boxed()),
            Found::NoRoom => Claim::Theirs(async { Verdict::NotShared }.boxed()),
            Found::Claimed(claim) => Claim::Theirs(self.clone().wait_for(file.clone(), claim).boxed()),
            Found::Mine(claim) => {
                let (cache, leader) = (self.clone(), self.own_claims.join(claim.number()).1.into());
                Claim::Mine(Box::new(CacheFill { cache, claim: claim.into(), stamp: stamps.of(item.index), leader }))
            }
        };
        Ok(found.into_iter().zip(&batch.items).map(outcome).collect())
    }

    async fn wait_for(self: Arc<Self>, file: Arc<CacheFile>, claim: Entry) -> Verdict {
        let (mut waiter, mut last_beat, mut next_check) = (self.waiter(), None, Instant::now());
        loop {
            let (now, is_due) = (Instant::now(), Instant::now() >= next_check);
            let look = move |file: &Arc<CacheFile>| {
                let has_gone = is_due && !(file.is_holder_alive(&claim) && file.is_usable());
                (file.holder(&claim), has_gone)
            };
            let (heartbeat, has_gone) = match file.read_index(look).await {
                Ok((Holder::Working { heartbeat }, has_gone)) => (heartbeat, has_gone),
                Ok((Holder::Done, _)) => return Verdict::LookAgain,
                Ok((Holder::NotSharing, _)) | Err(_) => return Verdict::NotShared,
            };
            if is_due {
                next_check = now + LONGEST_SLEEP / 2;
                last_beat.take_if(|(seen, _)| *seen != heartbeat);
                let silence = now - last_beat.get_or_insert((heartbeat, now)).1;
                if silence >= HEARTBEAT * MISSED_HEARTBEATS || has_gone {
                    let _ = file.read_index(move |file| file.unlink(&claim)).await;
                    return Verdict::LookAgain;
                }
            }
            match self.own_claims.follow(&claim.record.created) {
                Some(ended) => _ = timeout(HEARTBEAT, ended).await,
                None if waiter.until(Event::ClaimEnded).await.is_err() => return Verdict::NotShared,
                None => {}
            }
        }
    }
}

struct CacheFill {
    cache: Arc<Cache>,
    claim: Arc<Reservation>,
    stamp: Stamp,
    /// Dropping it wakes the waiters in this runtime.
    leader: Mutex<Option<Leader<u64, ()>>>,
}

impl Drop for CacheFill {
    fn drop(&mut self) {
        self.claim.withdraw();
    }
}

#[async_trait]
impl Fill for CacheFill {
    async fn sink(&self, size: u64, may_wait: bool) -> Result<Arc<dyn Sink>> {
        let (cache, file, claim) = (&self.cache, &self.claim.file, self.claim.clone());
        Cache::check_size(file, size)?;
        // The caller is waiting for these very bytes, so there is no waiting for room.
        let add_pages = move |writer: &mut IndexWriter| match writer.add_pages(&claim, size) {
            Err(Fault::Full) => Ok(Vec::new()),
            pages => pages,
        };
        let pages = cache.attachment.change_index(file, add_pages).await?;
        if pages.is_empty() {
            return Err(Status::Busy.error("puts that are under way or await upload hold all of its room"));
        }
        Ok(cache.sink(&self.claim, &pages, size, !may_wait))
    }

    async fn commit(&self, record: &Record) -> Result<u64> {
        let how = Publication { stamp: self.stamp, ..Publication::of(record) };
        self.cache
            .publish(&self.claim.file, vec![(self.claim.clone(), how)])
            .await
            .remove(0)
            .map(|_| record.stored_size())
    }

    fn stop_sharing(&self) {
        self.claim.stop_sharing();
        self.leader.lock().take();
    }
}
