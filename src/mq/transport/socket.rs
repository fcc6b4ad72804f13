//! Whole messages in and out of a socket, without ever blocking.

use std::ffi::CString;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use zmq::{DONTWAIT, SNDMORE, SocketEvent};

use super::sys;
use crate::mq::budget::Charge;
use crate::mq::{MAX_PAYLOADS, Settings};
use crate::runtime::{Error, EventFd, Result, Status, panic_error, threads};

pub type Frame = zmq::Message;

/// Frames up to this size are copied into libzmq, where only the count of messages bounds them.
const COPY_LIMIT: usize = 1024;
/// One more than an identity, a uid, a type and the payloads, so that a message with too many stays too long.
const MAX_FRAMES: usize = MAX_PAYLOADS + 4;
/// The messages that libzmq holds from one peer before it stops reading, and for a server before calls wait with us.
const PIPE_SIZE: i32 = 1024;

/// Each handle has its own context, so that a slow name lookup delays no other, and close leaves nothing behind.
pub fn new_context() -> Result<zmq::Context> {
    // libzmq aborts if it runs out of descriptors while it starts its threads.
    (0..16).map(|_| EventFd::new()).collect::<Result<Vec<_>>>()?;
    let context = zmq::Context::new();
    // They start with the first socket, and take the name and the signal mask of the thread that makes it.
    let shared = context.clone();
    let starter = threads::spawn("ferry-mq-zmq", move || shared.socket(zmq::PAIR).map(drop))?;
    starter.join().map_err(|panic| panic_error(&*panic))?.map_err(failed)?;
    Ok(context)
}

fn failed(error: zmq::Error) -> Error {
    Status::Io.error(format!("ZeroMQ: {error}"))
}

#[derive(Debug, PartialEq, Eq)]
pub enum Sent {
    Queued,
    /// The peer's queue is full. The frames are as they were.
    Full,
    /// The peer has gone.
    Lost,
}

pub struct Socket {
    inner: zmq::Socket,
    fd: RawFd,
}

impl Socket {
    pub fn dealer(context: &zmq::Context, settings: &Settings, dead_after: Duration) -> Result<Self> {
        let mut socket = Self::new(context, zmq::DEALER, settings, Duration::ZERO)?;
        socket.inner.set_connect_timeout(5000).and(socket.inner.set_reconnect_ivl_max(500)).map_err(failed)?;
        // Not ZMTP heartbeats: one can abort a libzmq 4.3 peer whose receive queue is full.
        sys::set_retransmit_limit(&mut socket.inner, dead_after)?;
        Ok(socket)
    }

    pub fn router(context: &zmq::Context, settings: &Settings, linger: Duration, max_unread: usize) -> Result<Self> {
        let socket = Self::new(context, zmq::ROUTER, settings, linger)?;
        socket.inner.set_sndhwm(max_unread as i32).map_err(failed)?;
        // Otherwise a reply that cannot be queued vanishes without a word.
        socket.inner.set_router_mandatory(true).and(socket.inner.set_backlog(1024)).map_err(failed)?;
        Ok(socket)
    }

    fn new(context: &zmq::Context, kind: zmq::SocketType, settings: &Settings, linger: Duration) -> Result<Self> {
        let inner = context.socket(kind).map_err(failed)?;
        let configure = || {
            inner.set_linger(linger.as_millis().try_into().unwrap_or(i32::MAX))?;
            // libzmq can only hang up on a frame that is too large, so one that is a little over is let in and answered.
            inner.set_maxmsgsize(2 * settings.max_message as i64)?;
            inner.set_sndhwm(PIPE_SIZE)?;
            inner.set_rcvhwm(PIPE_SIZE)?;
            inner.get_fd()
        };
        Ok(Self { fd: configure().map_err(failed)?, inner })
    }

    /// Returns the address with its wildcard port filled in.
    pub fn bind(&mut self, address: &str) -> Result<String> {
        self.allow_ipv6_for(address)?;
        let c_address = CString::new(address).map_err(|_| Error::invalid("the URL holds a NUL"))?;
        sys::bind(&mut self.inner, &c_address).map_err(|error| match error.raw_os_error() {
            Some(libc::EADDRINUSE) => Status::Conflict.error("the address is in use"),
            Some(libc::ENODEV | libc::EADDRNOTAVAIL) => Error::invalid("this machine has no such address"),
            _ => error.into(),
        })?;
        Ok(self.inner.get_last_endpoint().map_err(failed)?.unwrap_or_else(|_| address.to_owned()))
    }

    pub fn connect(&self, address: &str) -> Result<()> {
        self.allow_ipv6_for(address)?;
        self.inner.connect(address).map_err(failed)
    }

    /// With IPv6 on, libzmq tries only the first address of a name, which for `localhost` is rarely the bound one.
    fn allow_ipv6_for(&self, address: &str) -> Result<()> {
        self.inner.set_ipv6(address.starts_with("tcp://[")).map_err(failed)
    }

    /// Signals a change only if the last call on the socket was a `receive` that gave `None`, or `is_ready`.
    pub fn fd(&self) -> RawFd {
        self.fd
    }

    /// Whether there is a message to read, or room to send.
    pub fn is_ready(&self) -> bool {
        self.inner.get_events().is_ok_and(|events| !events.is_empty())
    }

    pub fn has_peer(&mut self, identity: &[u8]) -> bool {
        sys::has_peer(&mut self.inner, identity)
    }

    pub fn receive(&self) -> Option<Vec<Frame>> {
        let mut frames = Vec::new();
        loop {
            let frame = self.inner.recv_msg(DONTWAIT).ok()?;
            let more = frame.get_more();
            if frames.len() < MAX_FRAMES {
                frames.push(frame);
            }
            if !more {
                return Some(frames);
            }
        }
    }

    /// Sends `head` and then `frames`. `charge` is held for as long as libzmq holds any large frame.
    pub fn send(&mut self, head: &[u8], frames: &mut Vec<Vec<u8>>, charge: &mut Option<Charge>) -> Sent {
        // A message is admitted whole or not at all, on its first frame.
        match self.inner.send(head, DONTWAIT | SNDMORE) {
            Ok(()) => {}
            Err(zmq::Error::EAGAIN) => return Sent::Full,
            Err(_) => return Sent::Lost,
        }
        let (count, mut shared) = (frames.len(), None);
        let mut sent = Sent::Queued;
        for (index, frame) in frames.drain(..).enumerate() {
            let flags = if index + 1 < count { DONTWAIT | SNDMORE } else { DONTWAIT };
            let result = if frame.len() <= COPY_LIMIT {
                self.inner.send(&frame[..], flags).map_err(io::Error::other)
            } else {
                let charge = shared.get_or_insert_with(|| Arc::new(charge.take())).clone();
                sys::send_owned(&mut self.inner, frame, charge, flags)
            };
            if result.is_err() {
                sent = Sent::Lost;
            }
        }
        sent
    }

    /// Starts reporting when the connection is made and lost.
    pub fn monitor(&self, context: &zmq::Context) -> Result<Monitor> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let address = format!("inproc://monitor-{}", SERIAL.fetch_add(1, Relaxed));
        let start = || {
            let inner = context.socket(zmq::PAIR)?;
            let events = SocketEvent::HANDSHAKE_SUCCEEDED.to_raw() | SocketEvent::DISCONNECTED.to_raw();
            self.inner.monitor(&address, events.into())?;
            inner.connect(&address)?;
            Ok(Monitor(Self { fd: inner.get_fd()?, inner }))
        };
        start().map_err(failed)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // libzmq's thread would block for ever on an event that nobody is left to read.
        sys::stop_monitor(&mut self.inner);
    }
}

/// Must be dropped after its socket.
pub struct Monitor(Socket);

impl Monitor {
    pub fn fd(&self) -> RawFd {
        self.0.fd
    }

    /// The next change: true for a connection that is ready, and false for one that has ended.
    pub fn next(&self) -> Option<bool> {
        Some(self.0.receive()?[0].starts_with(&SocketEvent::HANDSHAKE_SUCCEEDED.to_raw().to_ne_bytes()))
    }
}
