//! One connection: commands are queued and sent together, and values pass through it a frame at a time.

use std::collections::VecDeque;

use bytes::{Buf, Bytes, BytesMut};

use super::errors::{code, malformed};
use super::format::now_ms;
use super::resp::{self, Header, Parsed, Value};
use crate::memory::{FRAME, YieldBudget};
use crate::net::TcpConnection;
use crate::runtime::Result;

/// The most that is gathered of a reply other than a chunk. It holds the slot map of a badly fragmented cluster.
const MAX_REPLY: usize = 8 << 20;
/// A shorter frame is cheaper to copy than to send as a piece of its own.
const WORTH_LENDING: usize = 2048;

pub struct Connection {
    tcp: TcpConnection,
    /// To be sent, followed by `text`.
    pieces: VecDeque<Bytes>,
    text: Vec<u8>,
    queued_frame_bytes: u64,
    received: BytesMut,
    /// What is left of the bulk that is being read. Asking for the next reply skips it.
    bulk_left: Option<u64>,
    is_abandoned: bool,
    turn: YieldBudget,
    /// Once asked: how far the server's clock is ahead, in milliseconds, unless it is too old to mark an expiry.
    clock_lead: Option<Option<i64>>,
}

impl Connection {
    pub fn new(tcp: TcpConnection) -> Self {
        let (pieces, text, received, turn, clock_lead) = Default::default();
        Self {
            tcp,
            pieces,
            text,
            queued_frame_bytes: 0,
            received,
            bulk_left: None,
            is_abandoned: false,
            turn,
            clock_lead,
        }
    }

    pub fn is_reusable(&self) -> bool {
        !self.is_abandoned && self.bulk_left.is_none() && self.received.is_empty()
    }

    /// Keeps it from being used again, as when a command was cut short.
    pub fn abandon(&mut self) {
        self.is_abandoned = true;
    }

    pub fn queue(&mut self, words: &[&[u8]]) {
        resp::write_length(&mut self.text, b'*', words.len() as u64);
        resp::write_words(&mut self.text, words);
    }

    /// Starts a command that has `before`, a value of `len` bytes, and then `words_after` more words.
    pub fn queue_value_start(&mut self, before: &[&[u8]], len: u64, words_after: usize) {
        resp::write_length(&mut self.text, b'*', (before.len() + 1 + words_after) as u64);
        resp::write_words(&mut self.text, before);
        resp::write_length(&mut self.text, b'$', len);
    }

    pub async fn queue_frame(&mut self, frame: Bytes) -> Result<()> {
        let len = frame.len();
        if len < WORTH_LENDING {
            self.text.extend_from_slice(&frame);
        } else {
            self.end_text();
            self.pieces.push_back(frame);
        }
        self.queued_frame_bytes += len as u64;
        if self.queued_frame_bytes >= FRAME {
            self.send().await?;
        }
        self.turn.spend(len).await;
        Ok(())
    }

    pub fn queue_value_end(&mut self, after: &[&[u8]]) {
        self.text.extend_from_slice(b"\r\n");
        resp::write_words(&mut self.text, after);
    }

    pub async fn send(&mut self) -> Result<()> {
        self.end_text();
        self.queued_frame_bytes = 0;
        self.tcp.write(&mut self.pieces).await
    }

    fn end_text(&mut self) {
        if !self.text.is_empty() {
            self.pieces.push_back(std::mem::take(&mut self.text).into());
        }
    }

    /// Sends one command, and gives its reply.
    pub async fn call(&mut self, words: &[&[u8]]) -> Result<Value> {
        self.queue(words);
        self.send().await?;
        self.value().await
    }

    /// Prepares `server_ms`, while nothing is queued. `key` may be any that the user can read.
    pub async fn learn_clock(&mut self, key: &str) -> Result<()> {
        if self.clock_lead.is_none() {
            self.queue(&[b"PEXPIRETIME", key.as_bytes()]);
            self.queue(&[b"TIME"]);
            self.send().await?;
            let is_old = matches!(self.value().await?, Value::Error(reply) if code(&reply) == "ERR");
            let number = |part: &Value| part.text()?.parse::<u32>().ok().map(i64::from);
            // Where the ACL hides it, this machine's clock stands in.
            let lead = match &self.value().await? {
                Value::Array(time) if let [seconds, micros] = &time[..] => {
                    number(seconds).zip(number(micros)).map_or(0, |(s, us)| s * 1000 + us / 1000 - now_ms() as i64)
                }
                _ => 0,
            };
            self.clock_lead = Some((!is_old).then_some(lead));
        }
        Ok(())
    }

    pub fn server_ms(&self) -> Option<u64> {
        now_ms().checked_add_signed(self.clock_lead??)
    }

    /// A field of the reply to `HELLO`, which every ACL allows.
    pub async fn hello(&mut self, field: &str) -> Result<String> {
        let Value::Array(fields) = self.call(&[b"HELLO", b"2"]).await? else { return Ok(String::new()) };
        let found = fields.chunks(2).find(|pair| pair[0].text() == Some(field));
        Ok(found.and_then(|pair| pair.last()?.text()).unwrap_or_default().to_owned())
    }

    pub async fn value(&mut self) -> Result<Value> {
        while self.frame().await?.is_some() {}
        self.parse(resp::parse_value).await
    }

    /// If it is a bulk's, `frame` gives the contents.
    pub async fn header(&mut self) -> Result<Header> {
        while self.frame().await?.is_some() {}
        let header = self.parse(resp::parse_header).await?;
        if let Header::Bulk(len) = header {
            self.bulk_left = Some(len);
        }
        Ok(header)
    }

    pub async fn frame(&mut self) -> Result<Option<Bytes>> {
        let Some(left) = self.bulk_left else { return Ok(None) };
        if left == 0 {
            self.bulk_left = None;
            return self.parse(resp::parse_bulk_end).await.map(|()| None);
        }
        if self.received.is_empty() {
            self.receive().await?;
        }
        let len = left.min(self.received.len() as u64);
        self.bulk_left = Some(left - len);
        self.turn.spend(len as usize).await;
        Ok(Some(self.received.split_to(len as usize).freeze()))
    }

    async fn parse<T>(&mut self, parse: fn(&[u8]) -> Parsed<T>) -> Result<T> {
        loop {
            if let Some((parsed, used)) = parse(&self.received).map_err(malformed)? {
                self.received.advance(used);
                return Ok(parsed);
            }
            if self.received.len() >= MAX_REPLY {
                return Err(malformed("a reply is too long"));
            }
            self.receive().await?;
        }
    }

    async fn receive(&mut self) -> Result<()> {
        // Once the frames have been dropped this takes their memory back, so the buffer stays in the processor's cache.
        self.received.reserve(FRAME as usize - self.received.len() % FRAME as usize);
        self.tcp.read(&mut self.received).await
    }
}
