//! Reads an object, or a range of it, as parallel parts that all come from one version.
//!
//! Each part has one task and one writer, whatever happens to its connections. A retry or a hedge only changes where
//! the task's next frame comes from, so no two attempts can ever write the same bytes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use tokio::time::Instant;

use futures_util::future::{BoxFuture, Either};
use futures_util::{FutureExt, StreamExt};

use super::Object;
use super::pace::{BulkPause, Pacer};
use crate::memory::Crc;
use crate::memory::YieldBudget;
use crate::memory::{Sink, Writer, pieces};
use crate::runtime::{Attempts, Error, Permit, Result, Status, in_parallel};
use crate::store::{Body, Meta, Reply, clip};

/// An attempt that brought this much before it broke does not count against the limit.
const GOOD_PROGRESS: u64 = 256 << 10;
/// A pause inside a body must be this many times the usual wait for a reply before it is hedged.
const BODY_SLACK: u32 = 3;

#[derive(Clone, Default)]
pub struct Read {
    /// Clipped to the object. It may end at `u64::MAX`.
    pub range: Range<u64>,
    /// The version to read, if it is known: then all parts start at once, and any other version gives `Conflict`.
    pub pinned: Option<Meta>,
    /// Check the stored checksum, if there is one and the whole object is read.
    pub verify: bool,
}

pub struct Fetched {
    pub meta: Meta,
    pub bytes: u64,
    pub verified: bool,
    /// Of the bytes that were read, if they were summed.
    crc: Crc,
}

/// A reply that has begun, and its place under the connection limit.
struct Opened {
    reply: Reply,
    _connection: Permit,
    bulk_pause: Option<BulkPause>,
}

/// What the parts of one read share.
struct Plan {
    object: Object,
    pinned: Meta,
    sink: Arc<dyn Sink>,
    start: u64,
    is_summed: bool,
}

impl Object {
    /// `accept` sees the object before any byte of it is written, and gives the sink or refuses it.
    pub async fn read(&self, read: Read, accept: impl FnOnce(&Meta) -> Result<Arc<dyn Sink>>) -> Result<Fetched> {
        self.named("get", self.read_parts(read, false, None, accept).await)
    }

    /// Like `read` of no pinned version. `before` runs when the first request has its connection, and may stop it.
    pub async fn read_after(
        &self,
        read: Read,
        before: Option<BoxFuture<'_, Result<()>>>,
        accept: impl FnOnce(&Meta) -> Result<Arc<dyn Sink>>,
    ) -> Result<Fetched> {
        self.named("get", self.read_parts(read, false, before, accept).await)
    }

    /// Gives the checksum of what it read, for a caller that reads an object in pieces.
    pub async fn read_summed(&self, read: Read, sink: Arc<dyn Sink>) -> Result<Crc> {
        self.named("get", self.read_parts(read, true, None, |_| Ok(sink)).await).map(|fetched| fetched.crc)
    }

    async fn read_parts(
        &self,
        read: Read,
        is_summed: bool,
        before: Option<BoxFuture<'_, Result<()>>>,
        accept: impl FnOnce(&Meta) -> Result<Arc<dyn Sink>>,
    ) -> Result<Fetched> {
        let Read { range, pinned, verify } = read;
        let part_size = self.engine.part_size;
        let is_whole = |meta: &Meta| range.start == 0 && range.end >= meta.size;
        // Without a HEAD, only the first reply can tell the size, the version and the stored checksum.
        let (meta, mut first) = match pinned {
            Some(meta) if !(verify && is_whole(&meta) && meta.checksum.is_none()) => (meta, None),
            pinned => {
                let start = range.start.min(i64::MAX as u64);
                let first_part = start..range.end.clamp(start + 1, start + part_size);
                let opened = self.open(first_part, pinned.as_ref(), before, &mut self.engine.policy.begin()).await?;
                (opened.reply.meta.clone(), Some(opened))
            }
        };
        let sink = accept(&meta)?;
        let stored = meta.checksum.as_deref().filter(|_| verify && is_whole(&meta));
        let expected = stored.map(Crc::parse_stored).transpose()?.flatten();
        let range = clip(&range, meta.size);
        // A server that ignores ranges is sending all of it already, and would do so again for each part.
        let sends_all = first.as_ref().is_some_and(|first| first.reply.range.end >= range.end);
        let parts = pieces(range.clone(), if sends_all { u64::MAX } else { part_size });

        let plan = Arc::new(Plan {
            object: self.clone(),
            pinned: meta.clone(),
            sink,
            start: range.start,
            is_summed: is_summed || expected.is_some(),
        });
        let mut crcs = vec![Crc::default(); if plan.is_summed { parts.len() } else { 0 }];
        let work = parts.enumerate().map(|(index, part)| {
            let (plan, opened) = (plan.clone(), first.take());
            async move { Ok((index, plan.part(part, opened).await?)) }
        });
        in_parallel(self.engine.window(), work, |(index, crc)| {
            if let Some(slot) = crcs.get_mut(index) {
                *slot = crc;
            }
        })
        .await?;

        let crc = crcs.into_iter().fold(Crc::default(), Crc::then);
        expected.map_or(Ok(()), |expected| crc.check(expected))?;
        Ok(Fetched { meta, bytes: range.end.saturating_sub(range.start), verified: expected.is_some(), crc })
    }

    async fn open(
        &self,
        range: Range<u64>,
        pinned: Option<&Meta>,
        mut before: Option<BoxFuture<'_, Result<()>>>,
        attempts: &mut Attempts<'_>,
    ) -> Result<Opened> {
        loop {
            let connection = self.engine.connections.acquire(self.priority).await;
            if let Some(before) = before.take() {
                before.await?;
            }
            let (started, first) = (Instant::now(), self.request(range.clone(), pinned, connection));
            match self.engine.hedger.race(first, 1, || self.rival(range.clone(), pinned)).await {
                Either::Left(Ok(opened)) | Either::Right(opened) => {
                    self.engine.hedger.observe(started.elapsed());
                    return Ok(opened);
                }
                Either::Left(Err(error)) => attempts.after(error).await?,
            }
        }
    }

    /// A hedge never waits for a connection: if none is free, the store is not what is slow.
    fn rival(&self, range: Range<u64>, pinned: Option<&Meta>) -> Option<impl Future<Output = Result<Opened>>> {
        Some(self.request(range, pinned, self.engine.connections.try_acquire(self.priority)?))
    }

    async fn request(&self, range: Range<u64>, pinned: Option<&Meta>, connection: Permit) -> Result<Opened> {
        // Not while it waits for a connection, which the bulk work that it would slow may hold.
        let bulk_pause = self.engine.pacer.as_ref().filter(|_| self.pauses_bulk).map(Pacer::claim);
        let version = pinned.map(|meta| &*meta.version);
        let reply = self.engine.connections.observe(self.store().get(&self.path, range.clone(), version).await)?;
        if pinned.is_some_and(|pinned| pinned.size != reply.meta.size || !pinned.is_version(&reply.meta.version)) {
            return Err(Status::Conflict.error("it changed while it was being read"));
        }
        if range.start < reply.meta.size && !reply.range.contains(&range.start) {
            return Err(Error::transient(format!("the server sent bytes {:?} when asked for {range:?}", reply.range)));
        }
        Ok(Opened { reply, _connection: connection, bulk_pause })
    }
}

/// How far one part has come.
struct Part {
    left: Range<u64>,
    writer: Box<dyn Writer>,
    crc: Crc,
}

impl Plan {
    async fn part(&self, range: Range<u64>, mut opened: Option<Opened>) -> Result<Crc> {
        let writer = self.sink.writer(range.start - self.start..range.end - self.start);
        let mut part = Part { left: range, writer, crc: Crc::default() };
        let mut attempts = self.object.engine.policy.begin();
        while !part.left.is_empty() {
            let opened = match opened.take() {
                Some(opened) => opened,
                None => self.object.open(part.left.clone(), Some(&self.pinned), None, &mut attempts).boxed().await?,
            };
            let before = part.left.start;
            if let Err(error) = self.drain(opened, &mut part).await {
                if part.left.start - before >= GOOD_PROGRESS {
                    attempts = self.object.engine.policy.begin();
                }
                attempts.after(error).await?;
            }
        }
        part.writer.finish().await?;
        Ok(part.crc)
    }

    /// Moves the wanted bytes of a reply to the writer, and no others.
    async fn drain(&self, mut opened: Opened, part: &mut Part) -> Result<()> {
        let (object, mut turn) = (&self.object, YieldBudget::default());
        let (mut paced, size) = (object.paced_body(), part.left.end - part.left.start);
        if let Body::Http(download) = &mut opened.reply.body
            && opened.reply.range == part.left
            && let Some(landing) = part.writer.landing()
        {
            download.receive_into(landing);
        }
        while !part.left.is_empty() {
            let left = part.left.clone();
            let rival = || object.rival(left.clone(), Some(&self.pinned)).map(Box::pin);
            let frame = match object.engine.hedger.race(opened.reply.body.next(), BODY_SLACK, rival).await {
                Either::Left(frame) => frame.unwrap_or_else(|| Err(Error::transient("the reply ended early")))?,
                Either::Right(rival) => {
                    opened = rival;
                    continue;
                }
            };
            let (claimed, len) = (&mut opened.reply.range, frame.len());
            if len as u64 > claimed.end - claimed.start {
                return Err(Status::Corrupt.error("the server sent more bytes than it announced"));
            }
            let wanted = clip(&(left.start - claimed.start.min(left.start)..left.end - claimed.start), len as u64);
            claimed.start += len as u64;
            object.engine.received.fetch_add(len as u64, Relaxed);
            if !wanted.is_empty() {
                let frame = if wanted == (0..len as u64) {
                    frame
                } else {
                    frame.slice(wanted.start as usize..wanted.end as usize)
                };
                if self.is_summed {
                    part.writer.write_frame(frame.into(), Some(&mut part.crc)).await?
                } else {
                    part.writer.write(frame).await?
                }
                part.left.start += wanted.end - wanted.start;
            }
            if let Some(paced) = &mut paced {
                paced.pass(len).await;
            }
            turn.spend(len).await;
        }
        if let Some(bulk_pause) = opened.bulk_pause {
            bulk_pause.finish(&mut object.engine.usual_times.lock()[size.max(1).ilog2() as usize]);
        }
        Ok(())
    }
}
