//! The listening socket and its connections.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_rustls::TlsAcceptor;

use super::{Server, exposed};
use crate::cluster::{split_address, split_url};
use crate::net::tls;
use crate::runtime::metrics::Gauge;
use crate::runtime::{DescriptorUse, Error, Options, Permit, Result, Scope, Shared, Status};

const BACKLOG: u32 = 4096;
/// Room for the longest key, percent-encoded, and ordinary headers.
const MAX_HEAD: usize = 64 << 10;
/// How many connections past `max_connections` may be waiting for their 429. Any more are just closed.
const MAX_REFUSALS: usize = 64;
/// For each of a refusal's two steps.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);
const FULL: &str = r#"{"error":"too many connections (option max_connections, or ulimit -n)"}"#;
/// Time for the runtime's idle connections to close, if they hold its last descriptors.
const RECLAIM_WAIT: Duration = Duration::from_millis(5);

pub struct Settings {
    pub idle_timeout: Duration,
    max_connections: usize,
    tls: Option<TlsAcceptor>,
}

impl Settings {
    pub fn new(options: &mut Options) -> Result<Self> {
        let acceptor = |identity| {
            let builder = ServerConfig::builder_with_provider(Arc::new(default_provider()))
                .with_safe_default_protocol_versions()
                .map_err(|error| Status::Internal.error(error.to_string()))?;
            Ok::<_, Error>(TlsAcceptor::from(Arc::new(builder.with_no_client_auth().with_cert_resolver(identity))))
        };
        Ok(Self {
            // Above the 15 s for which aiohttp keeps a connection, so that Python workers never race with our close.
            idle_timeout: options.period("idle_timeout", Duration::from_secs(30))?,
            max_connections: options.count("max_connections", 4096, 1..=1 << 20)?,
            tls: tls::identity(options)?.map(|identity| acceptor(identity)).transpose()?,
        })
    }
}

pub struct Listener {
    /// With the port that was bound.
    pub url: String,
    socket: TcpListener,
    settings: Settings,
}

/// One of `max_connections`.
struct ConnectionPermit {
    _permit: OwnedSemaphorePermit,
    _descriptor: Permit,
    open: Gauge,
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.open.dec();
    }
}

impl Listener {
    pub fn bind(url: &str, settings: Settings, may_be_exposed: bool, runtime: &Shared) -> Result<Self> {
        let (scheme, rest) = split_url(url)?;
        let default_port = match (scheme.as_str(), settings.tls.is_some()) {
            ("http", false) => 80,
            ("https", true) => 443,
            ("http", true) => return Err(Error::invalid("cert_file and key_file need an https:// URL")),
            ("https", false) => return Err(Error::invalid("an https:// server needs options cert_file and key_file")),
            _ => return Err(Error::invalid(format!("a server's URL is http:// or https://, not {scheme}://"))),
        };
        let (host, port) = split_address(rest, default_port)?;
        // Looking up a name would be network I/O on the caller's thread.
        let ip = if host.eq_ignore_ascii_case("localhost") { Ok(Ipv4Addr::LOCALHOST.into()) } else { host.parse() };
        let ip: IpAddr =
            ip.map_err(|_| Error::invalid(format!("a server binds an IP address or localhost, not '{host}'")))?;
        if !(ip.to_canonical().is_loopback() || may_be_exposed) {
            return Err(exposed(format_args!("{ip} is not a loopback address")));
        }
        let _context = runtime.tokio().enter();
        let listen = || {
            let socket = if ip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(SocketAddr::new(ip, port))?;
            Ok((socket.local_addr()?, socket.listen(BACKLOG)?))
        };
        let (address, socket) = listen()
            .map_err(|error: std::io::Error| Error::from(error).context(format_args!("listening on {rest}")))?;
        Ok(Self { url: format!("{scheme}://{address}"), socket, settings })
    }

    pub async fn accept(self, server: Arc<Server>, scope: Arc<Scope>) {
        let permits = Arc::new(Semaphore::new(self.settings.max_connections));
        let refusals = Arc::new(Semaphore::new(MAX_REFUSALS));
        let open = scope.runtime().metrics.gauge("ferry_cluster_connections", "Connections to embedded servers.", &[]);
        loop {
            let stream = match self.socket.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    // Most likely the process is out of descriptors, which trying again at once cannot mend.
                    log::warn!("{} cannot accept a connection: {error}", self.url);
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let descriptor = tokio::time::timeout(RECLAIM_WAIT, scope.runtime().descriptors.take(DescriptorUse::Held));
            let (Ok(permit), Ok(Ok(_descriptor))) = (permits.clone().try_acquire_owned(), descriptor.await) else {
                log::debug!("{}: {FULL}", self.url);
                if let (None, Ok(permit)) = (&self.settings.tls, refusals.clone().try_acquire_owned()) {
                    let _ = scope.spawn(turn_away(stream, permit));
                }
                continue;
            };
            open.inc();
            let permit = ConnectionPermit { _permit: permit, _descriptor, open: open.clone() };
            let (server, tls, idle_timeout) = (server.clone(), self.settings.tls.clone(), self.settings.idle_timeout);
            let _ = stream.set_nodelay(true);
            let _ = scope.spawn(async move {
                let _permit = permit;
                let Some(tls) = tls else { return serve(stream, &server, idle_timeout).await };
                match tokio::time::timeout(idle_timeout, tls.accept(stream)).await {
                    Ok(Ok(stream)) => serve(stream, &server, idle_timeout).await,
                    Ok(Err(error)) => log::debug!("a TLS handshake with the cluster server failed: {error}"),
                    Err(_) => {}
                }
            });
        }
    }
}

/// A client drops a reply that comes before its request, and closing with input unread resets the connection. So this
/// reads the head before it replies, and whatever follows before it closes.
async fn turn_away(mut stream: TcpStream, _permit: OwnedSemaphorePermit) {
    let read_head = async {
        let mut lines = BufReader::new((&mut stream).take(MAX_HEAD as u64)).split(b'\n');
        while lines.next_segment().await.is_ok_and(|line| line.is_some_and(|line| !line.trim_ascii().is_empty())) {}
    };
    let _ = tokio::time::timeout(REFUSAL_TIMEOUT, read_head).await;
    let reply = async {
        let head = "HTTP/1.1 429 Too Many Requests\r\ncontent-type: application/json\r\nconnection: close";
        stream.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{FULL}", FULL.len()).as_bytes()).await?;
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    let _ = tokio::time::timeout(REFUSAL_TIMEOUT, reply).await;
}

/// A client has `idle_timeout` to read each reply and send the next request's head. That one rule ends idle
/// connections, dripped headers and unread replies alike. Handlers bound their own time.
async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, server: &Server, idle_timeout: Duration) {
    let client_due = &Mutex::new(Some(Instant::now() + idle_timeout));
    let service = service_fn(|request: http::Request<Incoming>| async move {
        *client_due.lock() = None;
        let response = server.answer(request.map(Body::new)).await;
        *client_due.lock() = Some(Instant::now() + idle_timeout);
        Ok::<_, Infallible>(response)
    });
    let overdue = async {
        loop {
            let (due, now) = (*client_due.lock(), Instant::now());
            match due {
                Some(due) if due <= now => return,
                due => tokio::time::sleep_until(due.unwrap_or(now + idle_timeout).into()).await,
            }
        }
    };
    let connection = http1::Builder::new()
        .header_read_timeout(None)
        .max_buf_size(MAX_HEAD)
        .serve_connection(TokioIo::new(stream), service);
    tokio::select! {
        biased;
        _ = connection => {}
        () = overdue => {}
    }
}
