//! What is said to a server for each item, and what its replies mean.
//!
//! Only a put is a transaction. A server that is full may refuse to queue anything in one, and must still be read.
//! While a slot is being moved, its servers take one key at a time, so a command is then sent in two parts.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use futures_util::{StreamExt, poll};
use tokio::time::Instant;

use super::Valkey;
use super::connection::Connection;
use super::errors::{code, is_full, malformed, refusal, unexpected};
use super::format::{
    KeyNames, LONGEST_TTL, TOMBSTONE, TOMBSTONE_TTL, expire_together, expiry_words, may_be_ours, new_record,
    split_record,
};
use super::node::Node;
use super::resp::{Header, Value};
use crate::chunks::{Content, Destination, PutMode, Record, codec};
use crate::memory::{Crc, SliceSums};
use crate::runtime::{Error, Result, Status};

/// Far above what a server can be set to take in practice. It bounds what is skipped of a value that does not fit.
const MAX_VALUE: u64 = 1 << 36;
/// Replies to `PTTL`.
const MISSING: i64 = -2;
const NO_EXPIRY: i64 = -1;

pub enum Operation {
    Get(Arc<dyn Destination>),
    Put(Arc<Content>, PutMode),
    Exists,
    Delete,
}

/// The keys that a command's next attempt is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Both,
    Chunk,
    Record,
}

pub struct Command {
    pub index: usize,
    pub names: KeyNames,
    pub operation: Operation,
    /// The bytes that it is expected to move.
    pub size: u64,
    /// Where `ASK` has sent its next attempt.
    pub asked: Option<Arc<Node>>,
    pub is_repeat: bool,
    pub asks_expiry: bool,
    pub part: Part,
    /// What the first part leaves for the second: the record, and for a put the words of its expiry.
    pub record: Vec<u8>,
    pub expiry: (&'static [u8], String),
}

/// The replies to `PTTL` and `PEXPIRETIME` for a chunk, if they were asked for.
type Expiry = Option<[Value; 2]>;

/// How one command ended, on a connection that is still in step.
pub enum Outcome {
    Done(Result<Record>),
    /// The server's error, which may be a redirection.
    Refused(String),
    /// The key changed meanwhile.
    Again,
    /// Its first part is done, and this one follows.
    Then(Part),
    /// The bytes do not fit this record. `repair` finds out why.
    Mismatch(Vec<u8>, Error),
}

impl Operation {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Get(_) => "get",
            Self::Put(..) => "put",
            Self::Exists => "stat",
            Self::Delete => "delete",
        }
    }

    fn likely_size(&self) -> u64 {
        match self {
            Self::Get(destination) => destination.likely_size(),
            Self::Put(source, _) => source.size(),
            Self::Exists | Self::Delete => 0,
        }
    }
}

impl Command {
    pub fn new(index: usize, names: KeyNames, operation: Operation, asks_expiry: bool) -> Self {
        let (asked, is_repeat, record, expiry) = Default::default();
        Self {
            index,
            names,
            size: operation.likely_size(),
            operation,
            asked,
            is_repeat,
            asks_expiry,
            part: Part::Both,
            record,
            expiry,
        }
    }

    /// Starts it again, one key at a time. A put knows its record only once it has sent the chunk.
    pub fn split(&mut self) {
        self.part = if matches!(self.operation, Operation::Put(..)) { Part::Chunk } else { Part::Record };
    }

    fn keys(&self) -> (&[u8], &[u8]) {
        (self.names.chunk.as_bytes(), self.names.record.as_bytes())
    }

    /// `ASKING` holds for one command.
    fn queue_asking(&self, connection: &mut Connection) {
        if self.asked.is_some() {
            connection.queue(&[b"ASKING"]);
        }
    }

    fn queue(&self, connection: &mut Connection, words: &[&[u8]]) {
        self.queue_asking(connection);
        connection.queue(words);
    }

    fn queue_record(&self, connection: &mut Connection) {
        self.queue(connection, &[b"SET", self.keys().1, &self.record, self.expiry.0, self.expiry.1.as_bytes()]);
    }

    fn queue_expiry(&self, connection: &mut Connection) {
        if self.asks_expiry {
            self.queue(connection, &[b"PTTL", self.keys().0]);
            self.queue(connection, &[b"PEXPIRETIME", self.keys().0]);
        }
    }

    async fn skip_asking(&self, connection: &mut Connection) -> Result<()> {
        if self.asked.is_some()
            && let Value::Error(reply) = connection.value().await?
        {
            return Err(refusal(&reply));
        }
        Ok(())
    }

    async fn reply(&self, connection: &mut Connection) -> Result<Value> {
        self.skip_asking(connection).await?;
        connection.value().await
    }

    async fn expiry(&self, connection: &mut Connection) -> Result<Expiry> {
        Ok(if self.asks_expiry { Some([self.reply(connection).await?, self.reply(connection).await?]) } else { None })
    }
}

impl Valkey {
    /// Queues a command. If it gives an outcome, the command has ended early and nothing more may be sent.
    pub(super) async fn send(&self, connection: &mut Connection, command: &mut Command) -> Result<Option<Outcome>> {
        let (chunk, record) = command.keys();
        match (&command.operation, command.part) {
            (Operation::Get(_) | Operation::Exists, Part::Record) => command.queue(connection, &[b"MGET", record]),
            (Operation::Get(_), part) => {
                command.queue_expiry(connection);
                let words: &[&[u8]] = if part == Part::Both { &[b"MGET", record, chunk] } else { &[b"MGET", chunk] };
                command.queue(connection, words);
            }
            (Operation::Put(..), Part::Record) => command.queue_record(connection),
            (Operation::Put(content, mode), _) => {
                return self.send_put(connection, content.clone(), *mode, command).await;
            }
            (Operation::Exists, part) => {
                command.queue_expiry(connection);
                // Unlike EXISTS, STRLEN counts as a use. The record must stay as young as its chunk.
                command.queue(connection, &[b"STRLEN", chunk]);
                command.queue(connection, &[b"PTTL", chunk]);
                if part == Part::Both {
                    command.queue(connection, &[b"MGET", record]);
                    if self.checks.is_required {
                        command.queue(connection, &[b"PTTL", record]);
                    }
                }
            }
            (Operation::Delete, part) => {
                if part != Part::Chunk && self.is_tier {
                    let ttl = TOMBSTONE_TTL.as_millis().to_string();
                    command.queue(connection, &[b"SET", record, TOMBSTONE, b"PX", ttl.as_bytes()]);
                }
                match (part, self.is_tier) {
                    (Part::Record, true) => {}
                    (Part::Record, false) => command.queue(connection, &[b"DEL", record]),
                    (Part::Both, false) => command.queue(connection, &[b"DEL", chunk, record]),
                    _ => command.queue(connection, &[b"DEL", chunk]),
                }
            }
        }
        Ok(None)
    }

    /// The record follows the chunk, so the source is read only once.
    async fn send_put(
        &self,
        connection: &mut Connection,
        content: Arc<Content>,
        mode: PutMode,
        command: &mut Command,
    ) -> Result<Option<Outcome>> {
        let (known, source) = match after_sending_if_slow(connection, content.to_store(mode)).await? {
            Ok(stored) => stored,
            Err(error) => {
                connection.abandon();
                return Ok(Some(Outcome::Done(Err(error))));
            }
        };
        let (size, is_whole) = (source.size(), command.part == Part::Both);
        if is_whole {
            if mode.create_only
                && let Some(ended) = self.watch_missing(connection, command, mode.read_at).await?
            {
                return Ok(Some(ended));
            }
            connection.queue(&[b"MULTI"]);
        } else if mode.read_at.is_some() {
            // Without a transaction, a fill could undo a delete.
            return Ok(Some(conflict("its slot is being moved")));
        }
        let needs_nx = mode.create_only && !is_whole;
        command.queue_asking(connection);
        connection.queue_value_start(&[b"SET", command.keys().0], size, 2 + usize::from(needs_nx));
        let (mut frames, mut sums, mut sent) = (source.read(0..size), SliceSums::new(size, mode.layering), 0);
        while sent < size {
            let frame = after_sending_if_slow(connection, frames.next()).await?;
            match frame.unwrap_or_else(|| Err(Status::Internal.error("its source ended early"))) {
                Ok(frame) => {
                    if known.encoding.is_none() {
                        sums.update(&frame);
                    }
                    sent += frame.len() as u64;
                    connection.queue_frame(frame).await?;
                }
                Err(error) => {
                    connection.abandon();
                    return Ok(Some(Outcome::Done(Err(error))));
                }
            }
        }
        let record = known.encoding_text().map(|checksum| (checksum, known.layers_text())).unwrap_or_else(|| {
            let (crc, layers) = sums.finish();
            (crc.stored(), layers.and_then(|layers| layers.stored()))
        });
        command.record = new_record(&record.0, record.1).into_bytes();
        command.expiry = expiry_words(self.ttl.unwrap_or(LONGEST_TTL), connection.server_ms());
        connection
            .queue_value_end(&[command.expiry.0, command.expiry.1.as_bytes(), b"NX"][..2 + usize::from(needs_nx)]);
        if is_whole {
            command.queue_record(connection);
            connection.queue(&[b"EXEC"]);
        }
        Ok(None)
    }

    pub(super) async fn receive(&self, connection: &mut Connection, command: &mut Command) -> Result<Outcome> {
        match (&command.operation, command.part) {
            (Operation::Get(_) | Operation::Exists, Part::Record) => match command.reply(connection).await? {
                Value::Array(mut record) => {
                    command.record = record_in(record.pop().ok_or_else(unexpected)?)?;
                    Ok(Outcome::Then(Part::Chunk))
                }
                other => refused(other),
            },
            (Operation::Get(destination), _) => self.receive_get(connection, command, &**destination).await,
            (Operation::Put(content, mode), Part::Both) => receive_put(connection, content.record(*mode)).await,
            (Operation::Put(content, mode), part) => match command.reply(connection).await? {
                Value::Status if part == Part::Chunk => Ok(Outcome::Then(Part::Record)),
                Value::Status => Ok(Outcome::Done(Ok(content.record(*mode)))),
                Value::Nil => Ok(conflict("it exists already")),
                other => refused(other),
            },
            (Operation::Exists, _) => self.receive_exists(connection, command).await,
            (Operation::Delete, part) => {
                let first = command.reply(connection).await?;
                let second =
                    if self.is_tier && part == Part::Both { command.reply(connection).await? } else { Value::Nil };
                // A server that is too full for the tombstone refuses the fill too.
                match [first, second].into_iter().find(|reply| matches!(reply, Value::Error(reply) if !is_full(reply)))
                {
                    Some(error) => refused(error),
                    None if part == Part::Record => Ok(Outcome::Then(Part::Chunk)),
                    None => Ok(Outcome::Done(Ok(Record::default()))),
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
        let expiry = command.expiry(connection).await?;
        command.skip_asking(connection).await?;
        let record = match (connection.header().await?, command.part) {
            (Header::Array(2), Part::Both) => record_in(connection.value().await?)?,
            (Header::Array(1), Part::Chunk) => command.record.clone(),
            (Header::Error(reply), _) => return Ok(Outcome::Refused(reply)),
            _ => return Err(unexpected()),
        };
        let size = match connection.header().await? {
            Header::Bulk(size @ ..=MAX_VALUE) => size,
            Header::Bulk(_) => return Err(malformed("a value is too long")),
            Header::Nil => return Ok(Outcome::Done(Err(missing()))),
            _ => return Err(unexpected()),
        };
        if record.is_empty()
            && let Some(ended) = self.unless_foreign(expiry)
        {
            return Ok(ended);
        }
        let text = String::from_utf8_lossy(&record);
        let (checksum, _, layers) = split_record(&text);
        let expected = match Crc::parse_stored(checksum) {
            _ if !self.checks.verify => None,
            Ok(expected) => expected,
            Err(error) => return Ok(Outcome::Mismatch(record, error)),
        };
        let found = match Record::from_stored(size, expected, Some(checksum), Some(layers)) {
            Ok(found) => found,
            Err(error) if error.status == Status::Corrupt => return Ok(Outcome::Mismatch(record, error)),
            Err(error) => return Ok(Outcome::Done(Err(error))),
        };
        let mut writer = match codec::accept(destination, &found, None) {
            Ok(sink) => sink.writer(0..size),
            Err(error) => return Ok(Outcome::Done(Err(error))),
        };
        let mut crc = Crc::default();
        while let Some(frame) = connection.frame().await? {
            let written = writer.write_frame(frame.into(), expected.is_some().then_some(&mut crc));
            if let Err(error) = written.await {
                // Only the checksum of the stored bytes can say that they are what is wrong.
                if let Some(expected) = expected.filter(|_| found.encoding.is_some() && error.status == Status::Corrupt)
                {
                    while let Some(frame) = connection.frame().await? {
                        crc.update(&frame);
                    }
                    if let Err(error) = crc.check(expected) {
                        return Ok(Outcome::Mismatch(record, error));
                    }
                }
                return Ok(Outcome::Done(Err(error)));
            }
        }
        Ok(match (writer.finish().await, expected.map_or(Ok(()), |expected| crc.check(expected))) {
            (Err(error), summed) if summed.is_ok() || error.status != Status::Corrupt => Outcome::Done(Err(error)),
            (_, Err(error)) => Outcome::Mismatch(record, error),
            _ => Outcome::Done(self.checks.count(expected.is_some()).map(|()| found)),
        })
    }

    async fn receive_exists(&self, connection: &mut Connection, command: &Command) -> Result<Outcome> {
        let (expiry, is_whole) = (command.expiry(connection).await?, command.part == Part::Both);
        let (size, ttl) = (command.reply(connection).await?, command.reply(connection).await?);
        let record = if is_whole { command.reply(connection).await? } else { Value::Nil };
        let record_ttl =
            if is_whole && self.checks.is_required { Some(command.reply(connection).await?) } else { None };
        let (size, ttl) = match (size, ttl) {
            (Value::Integer(size @ 0..), Value::Integer(ttl)) => (size as u64, ttl),
            (Value::Integer(0..), other) | (other, _) => return refused(other),
        };
        let record = match record {
            Value::Nil => command.record.clone(),
            Value::Array(mut record) => record_in(record.pop().ok_or_else(unexpected)?)?,
            other => return refused(other),
        };
        let (has_record, record) = (!record.is_empty(), String::from_utf8_lossy(&record));
        let (checksum, _, layers) = split_record(&record);
        let is_checkable = has_record
            && record_ttl
                .is_none_or(|reply| matches!(reply, Value::Integer(record_ttl) if expire_together(ttl, record_ttl)));
        Ok(match () {
            () if ttl == MISSING => Outcome::Done(Err(missing())),
            // STRLEN also gives 0 for a missing key, and a put may have come between the two commands.
            () if size == 0 && !command.is_repeat => Outcome::Again,
            // A hit would fail every get, and never be stored again.
            () if self.checks.is_required && !is_checkable => {
                Outcome::Done(Err(Status::NotFound.error("it has no checksum, and require_checksum is set")))
            }
            () if !has_record && let Some(ended) = self.unless_foreign(expiry) => ended,
            () => Outcome::Done(match Record::from_stored(size, None, Some(checksum), Some(layers)) {
                // Another program has overwritten it.
                Err(error) if error.status == Status::Corrupt => Ok(Record::of_size(size)),
                found => found,
            }),
        })
    }

    /// How a command for a chunk that has no record ends. It goes on only if Ferry cannot have written the chunk.
    fn unless_foreign(&self, expiry: Expiry) -> Option<Outcome> {
        let is_ours = match expiry {
            _ if !self.checks.verify => false,
            _ if self.is_tier => true,
            None => {
                self.has_seen_bare.store(true, Relaxed);
                return Some(Outcome::Again);
            }
            Some([Value::Error(reply), _]) => return Some(Outcome::Refused(reply)),
            Some([Value::Integer(left @ 0..), at]) => {
                let (left, at) = (
                    Duration::from_millis(left as u64),
                    if let Value::Integer(at @ 0..) = at { Some(at as u64) } else { None },
                );
                // Resharding shifts an expiry, which can take it off the mark.
                may_be_ours(left, at) || (self.ttl.is_some_and(|ttl| left <= ttl) && self.topology.is_cluster())
            }
            Some([left, _]) => left != Value::Integer(NO_EXPIRY),
        };
        is_ours.then(|| Outcome::Done(Err(Status::NotFound.error("the server has evicted its checksum"))))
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
        command.queue_expiry(connection);
        connection.send().await?;
        let mut replies = Vec::new();
        for _ in words {
            replies.push(command.reply(connection).await?);
        }
        let expiry = command.expiry(connection).await?;
        let is_there = matches!(replies[2], Value::Integer(ttl) if ttl != MISSING);
        let is_bare = is_there && matches!(&replies[3], Value::Array(record) if record[..] == [Value::Nil]);
        // A chunk that has lost its record counts as missing.
        let ended = match is_bare.then(|| self.unless_foreign(expiry)).flatten() {
            Some(Outcome::Done(_)) => None,
            other => other.or_else(|| is_there.then(|| conflict("it exists already"))),
        };
        let outcome = match &replies[..] {
            _ if let Some(ended) = ended => ended,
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

/// The frames that are queued may hold the pinned memory that a read of a source needs.
async fn after_sending_if_slow<T>(connection: &mut Connection, read: impl Future<Output = T>) -> Result<T> {
    let mut read = pin!(read);
    if let Poll::Ready(value) = poll!(&mut read) {
        return Ok(value);
    }
    connection.send().await?;
    Ok(read.await)
}

async fn receive_put(connection: &mut Connection, record: Record) -> Result<Outcome> {
    let mut replies = vec![connection.value().await?];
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
        Value::Array(results) if results.len() == 2 => {
            results.into_iter().find(|result| *result != Value::Status).map_or(Ok(Outcome::Done(Ok(record))), refused)
        }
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

fn conflict(cause: &str) -> Outcome {
    Outcome::Done(Err(Status::Conflict.error(cause)))
}

/// Empty if there is none.
fn record_in(reply: Value) -> Result<Vec<u8>> {
    match reply {
        Value::Bulk(record) if record != TOMBSTONE => Ok(record),
        Value::Bulk(_) | Value::Nil => Ok(Vec::new()),
        _ => Err(unexpected()),
    }
}
