//! The connections to a server's socket: who is let in, and what they may hold.

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::zmtp::{Frame, Message, Refusal, Role};
use super::{Connection, PeerId, Sent, Socket, Window};
use crate::mq::Settings;
use crate::mq::budget::{Budget, Charge};

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub enum Arrival {
    Message(PeerId, Message),
    Refused(Refusal),
    /// Bytes that do not yet make a message.
    Partial,
}

struct Client {
    connection: Connection,
    /// When its last bytes came or, until the handshake is done, when it connected.
    heard: Instant,
}

pub struct Clients {
    socket: Socket,
    connected: HashMap<PeerId, Client>,
    /// Connections to end once the socket has run dry. libzmq never frees one that is ended while it is not being read.
    refused: HashSet<PeerId>,
    arrivals: VecDeque<Arrival>,
    intake: Arc<Budget>,
    next_sweep: Instant,
    settings: Settings,
    max_clients: usize,
    max_unread: usize,
}

impl Clients {
    pub fn new(socket: Socket, settings: Settings, intake: Arc<Budget>, max_clients: usize, max_unread: usize) -> Self {
        let (connected, refused, arrivals) = Default::default();
        let next_sweep = Instant::now();
        Self { socket, connected, refused, arrivals, intake, next_sweep, settings, max_clients, max_unread }
    }

    /// Signals a change only after a `receive` that gave `None`.
    pub fn fd(&self) -> RawFd {
        self.socket.fd()
    }

    pub fn is_connected(&mut self, peer: PeerId) -> bool {
        self.connected.contains_key(&peer) && self.socket.has_peer(peer)
    }

    pub fn send(&mut self, peer: PeerId, frames: &mut Vec<Frame>, charge: &mut Option<Charge>) -> Sent {
        let client = self.connected.get(&peer);
        client.map_or(Sent::Lost, |client| client.connection.send(&mut self.socket, None, frames, charge))
    }

    /// `None` once there is nothing to read.
    pub fn receive(&mut self) -> Option<Arrival> {
        if self.arrivals.is_empty() {
            match self.socket.read() {
                Some((peer, bytes)) => self.take_in(peer, &bytes),
                None if self.refused.is_empty() => return None,
                None => self.refused.drain().for_each(|peer| self.socket.hang_up(peer)),
            }
        }
        Some(self.arrivals.pop_front().unwrap_or(Arrival::Partial))
    }

    fn take_in(&mut self, peer: PeerId, bytes: &[u8]) {
        let now = Instant::now();
        if now >= self.next_sweep {
            self.sweep(now);
        }
        // No bytes mark a connection's start and its end.
        if bytes.is_empty() && (self.connected.remove(&peer).is_some() || self.refused.remove(&peer)) {
            return;
        }
        if !self.connected.contains_key(&peer) && !self.refused.contains(&peer) {
            self.admit(peer, now);
        }
        let Some(Client { connection, heard }) = self.connected.get_mut(&peer) else { return };
        let deliver = |message| self.arrivals.push_back(Arrival::Message(peer, message));
        match connection.read(&mut self.socket, bytes, deliver) {
            Ok(()) if connection.reader.is_open() => *heard = now,
            Ok(()) => {}
            Err(why) => self.refuse(peer, why),
        }
    }

    fn admit(&mut self, peer: PeerId, now: Instant) {
        if self.connected.len() >= self.max_clients {
            return self.refuse(peer, "there are too many clients (option max_clients)");
        }
        let (window, intake) = (Window::new(self.max_unread, None), self.intake.clone());
        let connection =
            Connection::new(&mut self.socket, peer, Role::Server, window, self.settings.max_message, intake);
        self.connected.insert(peer, Client { connection, heard: now });
    }

    fn refuse(&mut self, peer: PeerId, why: Refusal) {
        self.connected.remove(&peer);
        self.refused.insert(peer);
        self.arrivals.push_back(Arrival::Refused(why));
    }

    /// Takes back what stalled and departed clients hold. Only other traffic needs it, so no timer does.
    fn sweep(&mut self, now: Instant) {
        self.next_sweep = now + SWEEP_INTERVAL.min(self.settings.dead_after);
        // The end of a connection is not marked on `inproc`, or when its queue is full.
        self.connected.retain(|peer, _| self.socket.has_peer(*peer));
        let mut silent = Vec::new();
        for (peer, Client { connection, heard }) in &mut self.connected {
            if now - *heard >= self.settings.dead_after {
                connection.reader.shed();
                silent.extend((!connection.reader.is_open()).then_some(*peer));
            }
        }
        silent.into_iter().for_each(|peer| self.refuse(peer, "its handshake took too long (option dead_after)"));
    }
}
