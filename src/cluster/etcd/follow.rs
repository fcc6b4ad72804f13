//! Watching etcd: list at a revision, then stream what follows it.

use std::convert::Infallible;

use super::proto::{Range, Watch, WatchCreate, WatchReply};
use super::rpc::Route;
use super::{Etcd, bounds};
use crate::cluster::backend::Position;
use crate::cluster::feed::Feed;
use crate::runtime::{Error, Result, Status};

impl Etcd {
    /// Returns `Ok` when events cannot bring the feed up to date, so that it needs a new listing.
    pub(super) async fn follow_until_gap(
        &self,
        prefix: &str,
        feed: &Feed,
        position: &mut Option<Position>,
    ) -> Result<()> {
        let start = self.resume_point(prefix, feed, *position).await?;
        let at = position.insert(start);
        let (key, range_end) = bounds(prefix);
        let start_revision = at.revision as i64 + 1;
        let create = WatchCreate { key: key.clone(), range_end, start_revision, progress_notify: true };
        let (mut reply, mut replies, route) = self.rpc.stream(Watch { create: Some(create) }).await?;
        loop {
            if reply.compact_revision != 0 {
                return Ok(());
            }
            if reply.canceled {
                // This is how a watch hears that its token has run out.
                self.rpc.forget_token().await;
                return Err(Error::transient(format!("etcd cancelled the watch: {}", reply.cancel_reason)));
            }
            feed.connected();
            advance(at, reply, feed);
            let next = tokio::select! {
                biased;
                next = replies.message() => next.map_err(|status| self.rpc.explain(status)),
                Err(error) = self.check_while_quiet(&route, &key) => Err(error),
            };
            reply = match next {
                Ok(Some(reply)) => reply,
                Ok(None) => return Err(self.rpc.blame(&route, Error::transient("the watch's stream ended"))),
                // More history than fits in one reply; the keys themselves may.
                Err(error) if error.status == Status::Busy => {
                    *position = None;
                    return Err(Error::transient(error.message));
                }
                Err(error) => return Err(self.rpc.blame(&route, error)),
            };
        }
    }

    /// Events may follow on from `held` only if this is still the history that led there. A cluster that was restored
    /// or rebuilt can keep its ID and reuse revisions, so what it held at that revision is compared with what we hold.
    async fn resume_point(&self, prefix: &str, feed: &Feed, held: Option<Position>) -> Result<Position> {
        if let Some(held) = held {
            match self.list_at(prefix, false, held.revision as i64).await {
                Ok((listing, at)) if at == held && feed.matches(&listing) => return Ok(held),
                Err(error) if error.status != Status::Conflict => return Err(error),
                _ => log::info!("etcd no longer has the history that the watch of '{prefix:.200}' had; listing again"),
            }
        }
        let (listing, at) = self.list_latest(prefix, false).await?;
        feed.replace(listing);
        Ok(at)
    }

    /// A frozen member looks just like a quiet prefix. A read tells them apart sooner than etcd allows HTTP/2 pings to.
    async fn check_while_quiet(&self, route: &Route, key: &[u8]) -> Result<Infallible> {
        loop {
            tokio::time::sleep(self.rpc.remote.attempt_timeout).await;
            self.rpc.probe(route, Range { key: key.to_vec(), keys_only: true, ..Range::default() }).await?;
        }
    }
}

/// While a watch catches up, and when it is created, the header's revision is ahead of the events that were sent.
fn advance(at: &mut Position, reply: WatchReply, feed: &Feed) {
    let reached = match reply.events.last() {
        Some(last) => last.kv.as_ref().map_or(0, |kv| kv.mod_revision),
        None if reply.created => 0,
        None => reply.header.unwrap_or_default().revision,
    };
    at.revision = at.revision.max(reached as u64);
    feed.apply(reply.events.into_iter().filter_map(|event| {
        let kv = event.kv?;
        Some((kv.key.into(), (!event.is_delete).then(|| kv.value.into())))
    }));
}
