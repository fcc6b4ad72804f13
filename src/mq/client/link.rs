//! The connection to the server. Each one gets a new socket, so that libzmq cannot deliver a call late to the next.

use std::os::fd::RawFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::mq::Settings;
use crate::mq::transport::{Endpoint, Monitor, Signal, Socket, inproc, new_context};
use crate::runtime::Result;

/// The pause after a connection has ended. libzmq paces the attempts that follow.
const PAUSE: Duration = Duration::from_millis(50);

/// How the end of a connection is noticed.
enum Watch {
    Network(Monitor),
    Inproc(Weak<zmq::Context>),
}

struct Connection {
    socket: Socket,
    watch: Watch,
    ready: bool,
}

pub struct Link {
    connection: Option<Connection>,
    context: Option<zmq::Context>,
    endpoint: Endpoint,
    settings: Settings,
    dead_after: Duration,
    next_attempt: Option<Instant>,
}

impl Link {
    pub fn new(endpoint: Endpoint, settings: Settings, dead_after: Duration, signal: &Arc<Signal>) -> Result<Self> {
        let context = if matches!(endpoint, Endpoint::Inproc(_)) {
            inproc::watch(signal);
            None
        } else {
            Some(new_context()?)
        };
        let mut link = Self { connection: None, context, endpoint, settings, dead_after, next_attempt: None };
        link.connection = link.connect()?;
        Ok(link)
    }

    /// The socket, while it is connected.
    pub fn socket(&mut self) -> Option<&mut Socket> {
        self.connection.as_mut().filter(|connection| connection.ready).map(|connection| &mut connection.socket)
    }

    /// The descriptors of the socket and of its monitor.
    pub fn fds(&self) -> [Option<RawFd>; 2] {
        let Some(Connection { socket, watch, ready }) = &self.connection else { return [None; 2] };
        [ready.then(|| socket.fd()), if let Watch::Network(monitor) = watch { Some(monitor.fd()) } else { None }]
    }

    pub fn next_attempt(&self) -> Option<Instant> {
        self.next_attempt
    }

    /// Takes in what has happened to the connection. False if it has ended, and must be reset once it is drained.
    pub fn update(&mut self, monitor_readable: bool) -> bool {
        if self.connection.is_none() && self.next_attempt.is_none_or(|at| at <= Instant::now()) {
            self.next_attempt = None;
            match self.connect() {
                Ok(connection) => self.connection = connection,
                Err(error) => {
                    log::warn!("cannot connect to {}: {error}", self.endpoint);
                    self.next_attempt = Some(Instant::now() + 20 * PAUSE);
                }
            }
        }
        match &mut self.connection {
            Some(Connection { watch: Watch::Inproc(server), .. }) => server.strong_count() > 0,
            Some(Connection { watch: Watch::Network(monitor), ready, .. }) if monitor_readable => {
                std::iter::from_fn(|| monitor.next())
                    .inspect(|connected| *ready |= connected)
                    .all(|connected| connected)
            }
            _ => true,
        }
    }

    pub fn reset(&mut self) {
        self.connection = None;
        self.next_attempt = Some(Instant::now() + PAUSE);
    }

    /// Closes the socket. Dropping the result waits for libzmq's threads, which may be inside a name lookup.
    pub fn close(&mut self) -> Option<zmq::Context> {
        self.connection = None;
        self.context.take()
    }

    fn connect(&self) -> Result<Option<Connection>> {
        let dealer = |context: &zmq::Context| Socket::dealer(context, &self.settings, self.dead_after);
        match (&self.endpoint, &self.context) {
            (Endpoint::Inproc(name), _) => {
                let connect = |context: &_| dealer(context).and_then(|new| new.connect(inproc::ADDRESS).map(|()| new));
                let Some((socket, server)) = inproc::with_server(name, connect) else { return Ok(None) };
                Ok(Some(Connection { socket: socket?, watch: Watch::Inproc(server), ready: true }))
            }
            (endpoint, Some(context)) => {
                let socket = dealer(context)?;
                let monitor = socket.monitor(context)?;
                // Its descriptor signals only after it has once been found empty.
                monitor.next();
                let connection = Connection { socket, watch: Watch::Network(monitor), ready: false };
                connection.socket.connect(&endpoint.to_string())?;
                Ok(Some(connection))
            }
            (_, None) => Ok(None),
        }
    }
}
