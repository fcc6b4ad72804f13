//! What is said to a server for each item, and what its replies mean.
//!
//! Only a put is a transaction. A server that is full may refuse to queue anything in one, and must still be read.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use tokio::time::Instant;

use super::Valkey;
use super::connection::Connection;
use super::errors::{code, malformed, unexpected};
use super::format::{KeyNames, TOMBSTONE, TOMBSTONE_TTL, expire_together, new_record, split_record};
use super::node::Node;
use super::resp::{Header, Value};
use crate::chunks::{Destination, Lookup, PutMode, Record};
use crate::memory::{Crc, Layering, SliceSums, Source};
use crate::runtime::{Error, Result, Status};

/// Far above what a server can be set to take in practice. It bounds what is skipped of a value that does not fit.
const MAX_VALUE: u64 = 1 << 36;
/// `PTTL` of a missing key.
const MISSING: i64 = -2;

pub enum Operation {
    Get(Arc<dyn Destination>),
    Put(Arc<dyn Source>, PutMode),
    Exists(Lookup),
    Delete,
}

pub struct Command {
    pub index: usize,
    pub names: KeyNames,
    pub operation: Operation,
    /// Where `ASK` has sent its next attempt.
    pub asked: Option<Arc<Node>>,
    pub is_repeat: bool,
    pub asks_expiry: bool,
}

/// How one command ended, on a connection that is still in step.
pub enum Outcome {
    Done(Result<Record>),
    /// The server's error, which may be a redirection.
    Refused(String),
    /// The key changed meanwhile.
    Again,
    /// The bytes do not fit this record. `repair` finds out why.
    Mismatch(Vec<u8>, Error),
}

impl Operation {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Get(_) => "get",
            Self::Put(..) => "put",
            Self::Exists(_) => "stat",
            Self::Delete => "delete",
        }
    }

    /// The bytes that it is expected to move.
    pub fn size(&self) -> u64 {
        match self {
            Self::Get(destination) => destination.likely_size(),
            Self::Put(source, _) => source.size(),
            Self::Exists(_) | Self::Delete => 0,
        }
    }
}

impl Command {
    fn keys(&self) -> (&[u8], &[u8]) {
        (self.names.chunk.as_bytes(), self.names.record.as_bytes())
    }

    /// `ASKING` holds for one command, or one transaction.
    fn queue(&self, connection: &mut Connection, words: &[&[u8]]) {
        if self.asked.is_some() {
            connection.queue(&[b"ASKING"]);
        }
        connection.queue(words);
    }

    async fn skip_asking(&self, connection: &mut Connection) -> Result<()> {
        if self.asked.is_some() {
            connection.value().await?;
        }
        Ok(())
    }

    async fn reply(&self, connection: &mut Connection) -> Result<Value> {
        self.skip_asking(connection).await?;
        connection.value().await
    }
}

impl Valkey {
    /// Queues a command. If it gives an outcome, the command has ended early and nothing more may be sent.
    pub(super) async fn send(&self, connection: &mut Connection, command: &Command) -> Result<Option<Outcome>> {
        let (chunk, record) = command.keys();
        match &command.operation {
            Operation::Get(_) => {
                if command.asks_expiry {
                    command.queue(connection, &[b"PTTL", chunk]);
                }
                command.queue(connection, &[b"MGET", record, chunk]);
            }
            Operation::Put(source, mode) => {
                if mode.create_only
                    && let Some(ended) = self.watch_missing(connection, command, mode.read_at).await?
                {
                    return Ok(Some(ended));
                }
                return self.send_put(connection, command, &**source, mode.layering).await;
            }
            Operation::Exists(lookup) => {
                // Unlike EXISTS, STRLEN counts as a use. The record must stay as young as its chunk.
                command.queue(connection, &[b"STRLEN", chunk]);
                command.queue(connection, &[b"PTTL", chunk]);
                command.queue(connection, &[if *lookup == Lookup::Layering { b"MGET" } else { b"TOUCH" }, record]);
                if self.checks.is_required {
                    command.queue(connection, &[b"PTTL", record]);
                }
            }
            Operation::Delete if self.is_tier => {
                let ttl = TOMBSTONE_TTL.as_millis().to_string();
                command.queue(connection, &[b"SET", record, TOMBSTONE, b"PX", ttl.as_bytes()]);
                command.queue(connection, &[b"DEL", chunk]);
            }
            Operation::Delete => command.queue(connection, &[b"DEL", chunk, record]),
        }
        Ok(None)
    }

    /// The record follows the chunk, so the source is read only once.
    async fn send_put(
        &self,
        connection: &mut Connection,
        command: &Command,
        source: &dyn Source,
        layering: Option<Layering>,
    ) -> Result<Option<Outcome>> {
        let ((chunk, record), ttl, size) = (command.keys(), self.ttl_ms.as_bytes(), source.size());
        command.queue(connection, &[b"MULTI"]);
        connection.queue_value_start(&[b"SET", chunk], size, 2);
        let (mut frames, mut sums, mut sent) = (source.read(0..size), SliceSums::new(size, layering), 0);
        while sent < size {
            let frame = match frames.next().now_or_never() {
                Some(frame) => frame,
                // The frames that are queued may hold the pinned memory that the next one needs.
                None => {
                    connection.send().await?;
                    frames.next().await
                }
            };
            match frame.unwrap_or_else(|| Err(Status::Internal.error("its source ended early"))) {
                Ok(frame) => {
                    sums.update(&frame);
                    sent += frame.len() as u64;
                    connection.queue_frame(frame).await?;
                }
                Err(error) => {
                    connection.abandon();
                    return Ok(Some(Outcome::Done(Err(error))));
                }
            }
        }
        connection.queue_value_end(&[b"PX", ttl]);
        connection.queue(&[b"SET", record, new_record(sums.finish()).as_bytes(), b"PX", ttl]);
        connection.queue(&[b"EXEC"]);
        Ok(None)
    }

    pub(super) async fn receive(&self, connection: &mut Connection, command: &Command) -> Result<Outcome> {
        match &command.operation {
            Operation::Get(destination) => self.receive_get(connection, command, &**destination).await,
            Operation::Put(source, _) => receive_put(connection, command, source.size()).await,
            Operation::Exists(_) => self.receive_exists(connection, command).await,
            Operation::Delete => {
                // A server that is too full for the tombstone refuses the fill too.
                if self.is_tier {
                    command.reply(connection).await?;
                }
                match command.reply(connection).await? {
                    Value::Integer(_) => Ok(Outcome::Done(Ok(Record::default()))),
                    other => refused(other),
                }
            }
        }
    }

    async fn receive_get(
        &self,
        connection: &mut Connection,
        command: &Command,
        destination: &dyn Destination,
    ) -> Result<Outcome> {
        let ttl = if command.asks_expiry { Some(command.reply(connection).await?) } else { None };
        command.skip_asking(connection).await?;
        match connection.header().await? {
            Header::Array(2) => {}
            Header::Error(reply) => return Ok(Outcome::Refused(reply)),
            _ => return Err(unexpected()),
        }
        let record = match connection.value().await? {
            Value::Bulk(record) if record != TOMBSTONE => record,
            Value::Bulk(_) | Value::Nil => Vec::new(),
            _ => return Err(unexpected()),
        };
        let size = match connection.header().await? {
            Header::Bulk(size @ ..=MAX_VALUE) => size,
            Header::Bulk(_) => return Err(malformed("a value is too long")),
            Header::Nil => return Ok(Outcome::Done(Err(missing()))),
            _ => return Err(unexpected()),
        };
        if record.is_empty() && self.checks.verify {
            match ttl {
                Some(Value::Integer(ttl)) if !self.has_lost_record(ttl) => {}
                None if !self.is_tier => {
                    self.has_seen_bare.store(true, Relaxed);
                    return Ok(Outcome::Again);
                }
                Some(Value::Error(reply)) => return Ok(Outcome::Refused(reply)),
                _ => return Ok(Outcome::Done(Err(lost_record()))),
            }
        }
        let text = String::from_utf8_lossy(&record);
        let (checksum, _, layers) = split_record(&text);
        let expected = match Crc::parse_stored(checksum) {
            _ if !self.checks.verify => None,
            Ok(expected) => expected,
            Err(error) => return Ok(Outcome::Mismatch(record, error)),
        };
        let found = Record::from_stored(size, expected, Some(layers));
        let mut writer = match destination.accept(&found, None) {
            Ok(sink) => sink.writer(0..size),
            Err(error) => return Ok(Outcome::Done(Err(error))),
        };
        let mut crc = Crc::default();
        while let Some(frame) = connection.frame().await? {
            let written = if expected.is_some() { writer.write_summed(frame, &mut crc) } else { writer.write(frame) };
            if let Err(error) = written.await {
                return Ok(Outcome::Done(Err(error)));
            }
        }
        Ok(match (writer.finish().await, expected.map_or(Ok(()), |expected| crc.check(expected))) {
            (Err(error), _) => Outcome::Done(Err(error)),
            (_, Err(error)) => Outcome::Mismatch(record, error),
            _ => Outcome::Done(self.checks.count(expected.is_some()).map(|()| found)),
        })
    }

    async fn receive_exists(&self, connection: &mut Connection, command: &Command) -> Result<Outcome> {
        let (size, ttl) = (command.reply(connection).await?, command.reply(connection).await?);
        let (has_record, layers) = match command.reply(connection).await? {
            Value::Array(record) => match &record[..] {
                [Value::Bulk(record)] => (true, Some(split_record(&String::from_utf8_lossy(record)).2.to_owned())),
                _ => (false, None),
            },
            touched => (touched != Value::Integer(0), None),
        };
        let record_ttl = if self.checks.is_required { Some(command.reply(connection).await?) } else { None };
        let (size, ttl) = match (size, ttl) {
            (Value::Integer(size @ 0..), Value::Integer(ttl)) => (size as u64, ttl),
            (Value::Integer(0..), other) | (other, _) => return refused(other),
        };
        let found = Outcome::Done(Ok(Record::from_stored(size, None, layers.as_deref())));
        Ok(match record_ttl {
            _ if ttl == MISSING => Outcome::Done(Err(missing())),
            // STRLEN also gives 0 for a missing key, and a put may have come between the two commands.
            _ if size == 0 && !command.is_repeat => Outcome::Again,
            _ if !has_record && self.is_orphan(command, ttl) => Outcome::Done(Err(lost_record())),
            None => found,
            Some(Value::Integer(record_ttl)) if expire_together(ttl, record_ttl) => found,
            // A hit would fail every get, and never be stored again.
            Some(_) => Outcome::Done(Err(Status::NotFound.error("it has no checksum, and require_checksum is set"))),
        })
    }

    /// For a chunk whose record this server lacks. After `ASK`, the record may just not have been moved here yet.
    fn is_orphan(&self, command: &Command, ttl_ms: i64) -> bool {
        command.asked.is_none() && self.has_lost_record(ttl_ms)
    }

    /// Has the server refuse the next transaction if the key changes. Gives an outcome unless it is missing now, and
    /// has not been deleted since `read_at`.
    async fn watch_missing(
        &self,
        connection: &mut Connection,
        command: &Command,
        read_at: Option<Instant>,
    ) -> Result<Option<Outcome>> {
        let (chunk, record) = command.keys();
        let words = [("WATCH", chunk), ("WATCH", record), ("PTTL", chunk), ("MGET", record), ("PTTL", record)];
        words.iter().for_each(|(name, key)| command.queue(connection, &[name.as_bytes(), key]));
        connection.send().await?;
        let mut replies = Vec::new();
        for _ in words {
            replies.push(command.reply(connection).await?);
        }
        let conflict = |cause| Outcome::Done(Err(Status::Conflict.error(cause)));
        let is_bare = matches!(&replies[3], Value::Array(record) if record[..] == [Value::Nil]);
        let outcome = match &replies[..] {
            [_, _, Value::Integer(ttl), ..] if *ttl != MISSING && !(is_bare && self.is_orphan(command, *ttl)) => {
                conflict("it exists already")
            }
            [Value::Status, Value::Status, Value::Integer(_), Value::Array(record), Value::Integer(record_ttl)] => {
                let is_tombstone = matches!(&record[..], [Value::Bulk(text)] if text == TOMBSTONE);
                // An older tombstone would have expired. One more millisecond makes up for the server's rounding.
                let left = Duration::from_millis(if is_tombstone { record_ttl.unsigned_abs() + 1 } else { 0 });
                if read_at.is_none_or(|read_at| read_at.elapsed() + left < TOMBSTONE_TTL) {
                    return Ok(None);
                }
                conflict("it was deleted meanwhile")
            }
            _ => refused(replies.into_iter().find(|reply| matches!(reply, Value::Error(_))).ok_or_else(unexpected)?)?,
        };
        connection.call(&[b"UNWATCH"]).await?;
        Ok(Some(outcome))
    }
}

async fn receive_put(connection: &mut Connection, command: &Command, size: u64) -> Result<Outcome> {
    let mut replies = vec![command.reply(connection).await?];
    for _ in ["SET", "SET", "EXEC"] {
        match connection.value().await {
            Ok(reply) => replies.push(reply),
            // A server that finds the value too long says so and hangs up.
            Err(_) if replies.iter().any(|reply| matches!(reply, Value::Error(reply) if code(reply) == "ERR")) => {
                connection.abandon();
                break;
            }
            Err(error) => return Err(error),
        }
    }
    match replies.into_iter().find(|reply| *reply != Value::Status).ok_or_else(unexpected)? {
        Value::Array(results) if results.len() == 2 => results
            .into_iter()
            .find(|result| *result != Value::Status)
            .map_or(Ok(Outcome::Done(Ok(Record::of_size(size)))), refused),
        Value::Nil => Ok(Outcome::Again),
        other => refused(other),
    }
}

/// After a mismatch, removes what is wrong, so that the error does not last: the record if another program has
/// overwritten the chunk, and otherwise both. The bytes that were read are never trusted.
pub async fn repair(connection: &mut Connection, command: &Command, seen: Vec<u8>, error: Error) -> Result<Outcome> {
    let (chunk, record) = command.keys();
    command.queue(connection, &[b"PTTL", chunk]);
    command.queue(connection, &[b"PTTL", record]);
    command.queue(connection, &[b"MGET", record]);
    connection.send().await?;
    let replies =
        (command.reply(connection).await?, command.reply(connection).await?, command.reply(connection).await?);
    let is_damaged = match replies {
        (Value::Integer(ttl), Value::Integer(record_ttl), Value::Array(now)) => {
            if now != [Value::Bulk(seen)] {
                return Ok(Outcome::Again);
            }
            expire_together(ttl, record_ttl)
        }
        (Value::Integer(_), Value::Integer(_), other) | (Value::Integer(_), other, _) | (other, ..) => {
            return refused(other);
        }
    };
    command.queue(connection, &[b"DEL", record, chunk][..if is_damaged { 3 } else { 2 }]);
    connection.send().await?;
    match command.reply(connection).await? {
        _ if is_damaged => Ok(Outcome::Done(Err(error))),
        Value::Integer(_) => Ok(Outcome::Again),
        other => refused(other),
    }
}

fn refused(reply: Value) -> Result<Outcome> {
    if let Value::Error(reply) = reply { Ok(Outcome::Refused(reply)) } else { Err(unexpected()) }
}

fn missing() -> Error {
    Status::NotFound.error("no such chunk")
}

fn lost_record() -> Error {
    Status::NotFound.error("the server has evicted its checksum")
}
