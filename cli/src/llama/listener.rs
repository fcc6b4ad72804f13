//! Listens where the server was told to.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tempfile::TempPath;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, UnixListener, lookup_host};

use super::proxy::Proxy;
use super::settings::Settings;
use super::{failure, warn_once};
use crate::error::{Error, Result, at};
use crate::output;

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, #[expect(dead_code, reason = "it removes the socket")] TempPath),
}

pub async fn bind(settings: &Settings) -> Result<Vec<Listener>> {
    let port = settings.value("port").unwrap_or("8080");
    let port: u16 = port.parse().map_err(|_| Error::invalid(format!("--port must be 0 to 65535, not '{port}'")))?;
    let mut listeners = Vec::new();
    for host in settings.value("host").unwrap_or("127.0.0.1").split(',').map(str::trim) {
        if host.ends_with(".sock") {
            let listener = at(Path::new(host), UnixListener::bind(host))?;
            listeners.push(Listener::Unix(listener, TempPath::try_from_path(host)?));
            output::note(&format!("listening on unix://{host}"));
        } else {
            let listener = bind_tcp(host.trim_matches(['[', ']']), port, settings.is_on("reuse-port")).await;
            let listener = listener.map_err(|error| failure(format!("cannot listen on {host}:{port}: {error}")))?;
            output::note(&format!("listening on http://{}", listener.local_addr()?));
            listeners.push(Listener::Tcp(listener));
        }
    }
    Ok(listeners)
}

async fn bind_tcp(host: &str, port: u16, shares_port: bool) -> io::Result<TcpListener> {
    let address = lookup_host((host, port)).await?.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::NotFound)?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(shares_port)?;
    // Connections inherit it.
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    socket.listen(1024)
}

impl Listener {
    pub async fn serve(self, proxy: Arc<Proxy>) {
        loop {
            let accepted = match &self {
                Self::Tcp(listener) => listener.accept().await.map(|(stream, _)| converse(stream, proxy.clone())),
                Self::Unix(listener, _) => listener.accept().await.map(|(stream, _)| converse(stream, proxy.clone())),
            };
            if let Err(error) = accepted {
                warn_once("cannot accept a connection", error);
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

fn converse(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, proxy: Arc<Proxy>) {
    let service = service_fn(move |request| {
        let proxy = proxy.clone();
        async move { Ok::<_, Infallible>(proxy.answer(request).await) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).preserve_header_case(true).title_case_headers(true).auto_date_header(false);
    tokio::spawn(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
}
