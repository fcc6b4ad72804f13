//! ZeroMQ's framing, ZMTP 3.1 with the NULL mechanism.
//!
//! libzmq's own reader holds a message of any number of frames, and can abort on a heartbeat. This one keeps a bounded
//! part of each message and passes over the rest. After the handshake, no sequence of bytes is an error.

use std::sync::Arc;

use crate::mq::MAX_PAYLOADS;
use crate::mq::budget::{Budget, Charge};

const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

const GREETING_LEN: usize = 64;
const SIGNATURE: &[u8] = b"\xff\0\0\0\0\0\0\0\x01\x7f\x03\x01NULL";
const READY: &[u8] = b"\x05READY";
const MAX_PING_CONTEXT: usize = 16;

/// A uid, a type and one payload more than is allowed, so that a message with too many stays too long.
const MAX_FRAMES: usize = MAX_PAYLOADS + 3;
/// The size of a command, and of the start of a message, that is kept without asking the budget.
pub const ALLOWANCE: usize = 64 << 10;

pub type Frame = Vec<u8>;
/// Why a peer cannot be talked to.
pub type Refusal = &'static str;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

impl Role {
    /// The greeting and the READY command.
    pub fn hello(self) -> Vec<u8> {
        let mut out = SIGNATURE.to_vec();
        out.resize(GREETING_LEN, 0);
        let kind = if self == Self::Client { b"DEALER" } else { b"ROUTER" };
        write_command(&mut out, &[READY, b"\x0bSocket-Type\0\0\0\x06", kind].concat());
        out
    }

    fn talks_to(self, kind: &[u8]) -> bool {
        matches!((self, kind), (_, b"DEALER" | b"ROUTER") | (Self::Client, b"REP") | (Self::Server, b"REQ"))
    }
}

/// Appends what comes before a frame's bytes.
pub fn write_header(out: &mut Vec<u8>, len: usize, more: bool) {
    let flags = if more { MORE } else { 0 };
    if let Ok(len) = u8::try_from(len) {
        return out.extend([flags, len]);
    }
    out.push(flags | LONG);
    out.extend((len as u64).to_be_bytes());
}

fn write_command(out: &mut Vec<u8>, body: &[u8]) {
    out.extend([COMMAND, body.len() as u8]);
    out.extend(body);
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Message {
    pub frames: Vec<Frame>,
    /// Bytes that were not kept, because the message was too large or there was no room. Their frames are empty.
    pub skipped: usize,
}

impl Message {
    /// The bytes that were sent after the uid and the type.
    pub fn payload_size(&self) -> usize {
        self.frames.iter().skip(2).map(Vec::len).fold(self.skipped, usize::saturating_add)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    Message(Message),
    /// A heartbeat came, and these bytes answer it.
    Pong(Vec<u8>),
}

#[derive(PartialEq, Eq)]
enum Stage {
    Greeting,
    Ready,
    Open,
}

/// The frame that is being read.
struct Body {
    flags: u8,
    left: u64,
    /// `None` if it is passed over.
    bytes: Option<Vec<u8>>,
}

/// Reads one connection's bytes, however they are divided.
pub struct Reader {
    role: Role,
    stage: Stage,
    /// What has come of the greeting, or of a frame's header.
    header: Vec<u8>,
    body: Option<Body>,
    message: Message,
    kept: usize,
    charges: Vec<Charge>,
    limit: usize,
    budget: Arc<Budget>,
}

impl Reader {
    /// Large messages draw on `budget` until they are whole.
    pub fn new(role: Role, max_message: usize, budget: Arc<Budget>) -> Self {
        Self {
            role,
            stage: Stage::Greeting,
            header: Vec::new(),
            body: None,
            message: Message::default(),
            kept: 0,
            charges: Vec::new(),
            limit: max_message + ALLOWANCE,
            budget,
        }
    }

    /// Whether the handshake is done.
    pub fn is_open(&self) -> bool {
        self.stage == Stage::Open
    }

    /// Takes from `input` until there is an event, or nothing is left.
    pub fn read(&mut self, input: &mut &[u8]) -> Result<Option<Event>, Refusal> {
        if self.stage == Stage::Greeting && !self.read_greeting(input)? {
            return Ok(None);
        }
        loop {
            let Some(mut body) = self.body.take().or_else(|| self.read_header(input)) else { return Ok(None) };
            let bytes = take(input, body.left.try_into().unwrap_or(usize::MAX));
            body.left -= bytes.len() as u64;
            body.bytes.iter_mut().for_each(|kept| kept.extend_from_slice(bytes));
            if body.left > 0 {
                self.body = Some(body);
                return Ok(None);
            }
            if let Some(event) = self.end_frame(body.flags, body.bytes.unwrap_or_default())? {
                return Ok(Some(event));
            }
        }
    }

    /// Gives back what an unfinished message has drawn from the budget. The rest of it will be passed over.
    pub fn shed(&mut self) {
        if self.charges.is_empty() {
            return;
        }
        if let Some(body) = self.body.as_mut().filter(|body| body.flags & COMMAND == 0) {
            body.bytes = None;
        }
        let mut left = 0;
        for (index, frame) in self.message.frames.iter_mut().enumerate() {
            if index >= 2 || left + frame.len() > ALLOWANCE {
                *frame = Vec::new();
            }
            left += frame.len();
        }
        self.message.skipped = self.message.skipped.saturating_add(self.kept - left);
        self.kept = left;
        self.charges.clear();
    }

    /// True once it is whole.
    fn read_greeting(&mut self, input: &mut &[u8]) -> Result<bool, Refusal> {
        self.header.extend_from_slice(take(input, GREETING_LEN - self.header.len()));
        let differs = |index: usize, fits: fn(u8) -> bool| self.header.get(index).is_some_and(|byte| !fits(*byte));
        if differs(0, |byte| byte == 0xff) || differs(9, |byte| byte & 1 == 1) || differs(10, |major| major >= 3) {
            return Err("it does not speak ZeroMQ 4's protocol");
        }
        if self.header.len() < GREETING_LEN {
            return Ok(false);
        }
        if !self.header[12..].starts_with(b"NULL\0") {
            return Err("it asks for a ZeroMQ security mechanism");
        }
        self.header.clear();
        self.stage = Stage::Ready;
        Ok(true)
    }

    fn read_header(&mut self, input: &mut &[u8]) -> Option<Body> {
        let flags = *self.header.first().or(input.first())?;
        let len = if flags & LONG == 0 { 2 } else { 9 };
        self.header.extend_from_slice(take(input, len - self.header.len()));
        let left = self.header.get(1..len)?.iter().fold(0, |size, byte| size << 8 | u64::from(*byte));
        self.header.clear();
        let size = left.try_into().unwrap_or(usize::MAX);
        let bytes = if flags & COMMAND != 0 || !self.is_open() {
            (size <= ALLOWANCE).then(Vec::new)
        } else if self.message.frames.len() < MAX_FRAMES {
            self.make_room(size).or_else(|| {
                self.message.skipped = self.message.skipped.saturating_add(size);
                None
            })
        } else {
            None
        };
        Some(Body { flags, left, bytes })
    }

    fn make_room(&mut self, size: usize) -> Option<Vec<u8>> {
        let kept = self.kept.checked_add(size).filter(|kept| *kept <= self.limit && self.message.skipped == 0)?;
        let charge = if kept > ALLOWANCE && size > 0 { Some(self.budget.charge(size)?) } else { None };
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(size).ok()?;
        self.charges.extend(charge);
        self.kept = kept;
        Some(bytes)
    }

    fn end_frame(&mut self, flags: u8, bytes: Vec<u8>) -> Result<Option<Event>, Refusal> {
        if !self.is_open() {
            let properties = bytes.strip_prefix(READY).filter(|_| flags & COMMAND != 0);
            let kind = properties.and_then(socket_type).ok_or("it did not complete ZeroMQ's handshake")?;
            if !self.role.talks_to(kind) {
                return Err("its kind of ZeroMQ socket is not one for calls");
            }
            self.stage = Stage::Open;
            return Ok(None);
        }
        if flags & COMMAND != 0 {
            return Ok(pong(&bytes).map(Event::Pong));
        }
        if self.message.frames.len() < MAX_FRAMES {
            self.message.frames.push(bytes);
        }
        if flags & MORE != 0 {
            return Ok(None);
        }
        self.kept = 0;
        self.charges.clear();
        Ok(Some(Event::Message(std::mem::take(&mut self.message))))
    }
}

/// Up to `len` bytes from the front.
fn take<'a>(input: &mut &'a [u8], len: usize) -> &'a [u8] {
    input.split_off(..len.min(input.len())).unwrap_or_default()
}

fn socket_type(mut properties: &[u8]) -> Option<&[u8]> {
    loop {
        let len = *properties.split_off_first()?;
        let name = properties.split_off(..len.into())?;
        let len = u32::from_be_bytes(properties.split_off(..4)?.try_into().ok()?);
        let value = properties.split_off(..len as usize)?;
        if name.eq_ignore_ascii_case(b"Socket-Type") {
            return Some(value);
        }
    }
}

/// The answer to a command, if it is a PING.
fn pong(command: &[u8]) -> Option<Vec<u8>> {
    let (_ttl, mut context) = command.strip_prefix(b"\x04PING")?.split_at_checked(2)?;
    let mut out = Vec::new();
    write_command(&mut out, &[b"\x04PONG", take(&mut context, MAX_PING_CONTEXT)].concat());
    Some(out)
}

#[cfg(test)]
mod fuzz;
