//! One member of an etcd cluster, and the HTTP/2 connection to it.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{Request, Response, Uri};
use hyper::body::Incoming;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::body::Body;
use tonic::client::Grpc;

use crate::cluster::split_address;
use crate::runtime::{Error, Result, causes};

const DEFAULT_PORT: u16 = 2379;

pub struct Member {
    pub address: String,
    host: String,
    port: u16,
    origin: Uri,
    tls: Option<TlsConnector>,
    link: Mutex<Option<Link>>,
    connecting: tokio::sync::Mutex<()>,
}

/// A connection. It ends when its last clone and its last stream have gone, and never reconnects by itself.
#[derive(Clone)]
pub struct Link {
    sender: Arc<http2::SendRequest<Body>>,
    origin: Uri,
}

impl Member {
    pub fn new(address: &str, tls: Option<TlsConnector>) -> Result<Self> {
        let (host, port) = split_address(address, DEFAULT_PORT)?;
        let address = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let origin = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
        let origin = origin.parse().map_err(|error| Error::invalid(format!("'{address}' is no address: {error}")))?;
        let (link, connecting) = Default::default();
        Ok(Self { address, host: host.to_owned(), port, origin, tls, link, connecting })
    }

    pub async fn link(&self) -> Result<Link> {
        let _turn = self.connecting.lock().await;
        if let Some(link) = self.link.lock().clone().filter(|link| !link.sender.is_closed()) {
            return Ok(link);
        }
        let sender = Box::pin(self.connect()).await.map_err(|error| Error::transient(causes(&*error)))?;
        Ok(self.link.lock().insert(Link { sender: Arc::new(sender), origin: self.origin.clone() }).clone())
    }

    /// The next call gets a new connection, since this one may lead nowhere. Calls that are on it go on.
    pub fn forget(&self, link: &Link) {
        self.link.lock().take_if(|held| Arc::ptr_eq(&held.sender, &link.sender));
    }

    async fn connect(&self) -> Result<http2::SendRequest<Body>, Box<dyn std::error::Error + Send + Sync>> {
        let tcp = TcpStream::connect((self.host.as_str(), self.port)).await?;
        tcp.set_nodelay(true)?;
        Ok(match &self.tls {
            None => handshake(tcp).await?,
            Some(tls) => handshake(tls.connect(ServerName::try_from(self.host.clone())?, tcp).await?).await?,
        })
    }
}

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> hyper::Result<http2::SendRequest<Body>> {
    let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
    // Not tied to the handle's scope, because workers still use it to remove their keys while that closes.
    tokio::spawn(connection);
    Ok(sender)
}

impl Link {
    pub fn grpc(&self, max_reply: u64) -> Grpc<Self> {
        Grpc::with_origin(self.clone(), self.origin.clone()).max_decoding_message_size(max_reply as usize)
    }
}

impl tower::Service<Request<Body>> for Link {
    type Response = Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<'static, hyper::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let mut sender = http2::SendRequest::clone(&self.sender);
        async move { sender.send_request(request).await }.boxed()
    }
}
