//! Plain or TLS connections for protocols other than HTTP, with the same DNS, timeouts and certificates.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWrite};

use super::connect::{Connector, Route};
use super::socket::Socket;
use super::stall::StallDetector;
use super::tls::{Bundle, Tls, identity};
use super::{Origin, stall_timeout};
use crate::runtime::{Error, Options, Permit, Result, Retry, Status};

/// The most pieces that one system call is given.
const MAX_SLICES: usize = 128;

pub struct Dialer {
    connector: Connector,
    is_tls: bool,
    stall_timeout: Duration,
}

/// A host and port, and what has been learnt of its addresses.
pub struct TcpTarget {
    origin: Origin,
    route: Route,
}

impl Dialer {
    /// A server's certificate may be for its own host, or for any of `entries`: the addresses that the user gave, from
    /// which the others are learnt.
    pub fn new(is_tls: bool, entries: &[String], options: &mut Options) -> Result<Self> {
        let (ca_bundle, identity) = (Bundle::from_options(options), identity(options)?);
        if !is_tls && (ca_bundle.is_some() || identity.is_some()) {
            return Err(Error::invalid("options ca_bundle, cert_file and key_file need a URL whose scheme has TLS"));
        }
        let hosts = entries.iter().filter_map(|entry| Some(entry.rsplit_once(':')?.0.trim_matches(['[', ']'])));
        let aliases = hosts.filter(|_| is_tls).filter_map(|host| host.to_owned().try_into().ok()).collect();
        let connector = Connector::direct(Tls::new(ca_bundle, identity, aliases)?, options)?;
        Ok(Self { connector, is_tls, stall_timeout: stall_timeout(options)? })
    }

    /// `address` is `host:port`.
    pub fn target(&self, address: &str) -> Result<TcpTarget> {
        let authority = address.parse().map_err(|_| Error::invalid(format!("'{address}' is not a host and port")))?;
        let origin = Origin { tls: self.is_tls, authority, address: None };
        Ok(TcpTarget { route: self.connector.route(&origin)?, origin })
    }

    pub async fn connect(&self, target: &TcpTarget, descriptor: Permit) -> Result<TcpConnection> {
        let (socket, _) = self.connector.connect(&target.origin, &target.route, descriptor).await?;
        Ok(TcpConnection { socket, stall: StallDetector::new(self.stall_timeout) })
    }
}

/// Its calls fail once the peer has been silent for `stall_timeout`.
pub struct TcpConnection {
    socket: Socket,
    stall: StallDetector,
}

impl TcpConnection {
    /// Appends at least one byte to `buffer`, which must have room.
    pub async fn read(&mut self, buffer: &mut BytesMut) -> Result<()> {
        match self.unless_stalled(|socket, cx| pin!(socket.read_buf(buffer)).poll(cx)).await? {
            0 => Err(Error::transient("the server closed the connection").with_retry(Retry::Now)),
            _ => Ok(()),
        }
    }

    /// Sends all of `pieces`, none of which may be empty, and lets go of each as it leaves.
    pub async fn write(&mut self, pieces: &mut VecDeque<Bytes>) -> Result<()> {
        self.stall.restart();
        while !pieces.is_empty() {
            let slices: Vec<_> = pieces.iter().take(MAX_SLICES).map(|piece| IoSlice::new(piece)).collect();
            let mut sent = self.unless_stalled(|socket, cx| Pin::new(socket).poll_write_vectored(cx, &slices)).await?;
            while let Some(piece) = pieces.pop_front_if(|piece| piece.len() <= sent) {
                sent -= piece.len();
            }
            if let Some(piece) = pieces.front_mut() {
                piece.advance(sent);
            }
        }
        self.unless_stalled(|socket, cx| Pin::new(socket).poll_flush(cx)).await
    }

    async fn unless_stalled<T>(
        &mut self,
        mut poll: impl FnMut(&mut Socket, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Result<T> {
        poll_fn(|cx| match poll(&mut self.socket, cx) {
            Poll::Ready(result) => Poll::Ready(result.map_err(transport_error)),
            Poll::Pending => self.stall.poll(cx, &self.socket.activity).map(Err),
        })
        .await
    }
}

fn transport_error(error: io::Error) -> Error {
    use rustls::AlertDescription as Alert;
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        // In TLS 1.3 the server's verdict on the client comes after the handshake.
        Some(rustls::Error::AlertReceived(
            Alert::BadCertificate
            | Alert::CertificateExpired
            | Alert::CertificateRequired
            | Alert::DecryptError
            | Alert::UnknownCA
            | Alert::UnsupportedCertificate,
        )) => {
            Status::Denied.error(format!("TLS: {error} (set cert_file and key_file to a pair that the server trusts)"))
        }
        _ => Error::transient(error.to_string()).with_retry(Retry::Now),
    }
}
