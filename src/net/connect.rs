//! Opens connections.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout_at};

use super::Origin;
use super::dns::{Address, Addresses, PendingReply};
use super::proxy::{Proxies, Proxy};
use super::socket::Socket;
use super::tls::{Bundle, Tls};
use crate::runtime::units::format_duration;
use crate::runtime::{Env, Error, Options, Permit, Result};

/// How long an address may be silent before the next is tried beside it, as in RFC 8305.
const HEAD_START: Duration = Duration::from_millis(250);

/// The way to an origin.
pub(super) struct Route {
    pub proxy: Option<Proxy>,
    /// The proxy's, if there is one.
    pub addresses: Arc<Addresses>,
}

pub(super) struct Connector {
    tls: Arc<Tls>,
    /// Used in place of DNS and of any proxy, if there are any.
    addresses: Vec<IpAddr>,
    proxies: Proxies,
    timeout: Duration,
}

impl Connector {
    pub fn new(options: &mut Options, env: &Env, default_ca_bundle: Option<Bundle>) -> Result<Self> {
        let parse = |text: &str| text.split(',').map(|address| address.trim().parse().ok()).collect();
        Ok(Self {
            tls: Arc::new(Tls::new(Bundle::from_options(options).or(default_ca_bundle), None, Vec::new())?),
            addresses: options.typed("resolve", Vec::new(), &"none", "IP addresses, separated by commas", parse)?,
            proxies: Proxies::new(options, env)?,
            timeout: connect_timeout(options)?,
        })
    }

    /// For protocols other than HTTP, which no proxy carries.
    pub fn direct(tls: Tls, options: &mut Options) -> Result<Self> {
        let timeout = connect_timeout(options)?;
        Ok(Self { tls: Arc::new(tls), addresses: Vec::new(), proxies: Proxies::default(), timeout })
    }

    pub fn for_other_hosts(&self) -> Self {
        Self { tls: self.tls.clone(), addresses: Vec::new(), proxies: self.proxies.clone(), timeout: self.timeout }
    }

    pub fn without_proxies(self) -> Self {
        Self { proxies: Proxies::default(), ..self }
    }

    pub fn route(&self, origin: &Origin) -> Result<Route> {
        let proxy = if self.addresses.is_empty() { self.proxies.choose(origin)? } else { None };
        let host = proxy.as_ref().map_or(origin, |proxy| &proxy.origin).host();
        Ok(Route { addresses: Arc::new(Addresses::new(host, &self.addresses)), proxy })
    }

    pub async fn connect(&self, origin: &Origin, route: &Route, descriptor: Permit) -> Result<(Socket, Arc<Address>)> {
        let deadline = Instant::now() + self.timeout;
        let connect = async {
            let port = route.proxy.as_ref().map_or(origin, |proxy| &proxy.origin).port();
            let (tcp, address) = self.until(deadline, first_to_accept(&route.addresses, port)).await?;
            let wait = PendingReply(Some(&address));
            let socket = self.until(deadline, self.secure(tcp, origin, route, descriptor)).await;
            wait.end();
            Ok((socket.inspect_err(|_| address.failed())?, address))
        };
        connect.await.map_err(|error: Error| {
            let through = route.proxy.as_ref().map(|proxy| format!(" through the proxy {}", proxy.origin.authority));
            error.context(format_args!("cannot connect to {}{}", origin.authority, through.unwrap_or_default()))
        })
    }

    async fn secure(&self, mut tcp: TcpStream, origin: &Origin, route: &Route, descriptor: Permit) -> Result<Socket> {
        if !origin.tls {
            return Ok(Socket::new(tcp, descriptor));
        }
        if let Some(proxy) = &route.proxy {
            proxy.tunnel(&mut tcp, origin).await?;
        }
        Ok(Socket::new(self.tls.connect(origin.host(), tcp).await?, descriptor))
    }

    async fn until<T>(&self, deadline: Instant, step: impl Future<Output = Result<T>>) -> Result<T> {
        timeout_at(deadline, step).await.unwrap_or_else(|_| {
            let limit = format_duration(self.timeout);
            Err(Error::transient(format!("no answer within {limit} (option connect_timeout)")))
        })
    }
}

fn connect_timeout(options: &mut Options) -> Result<Duration> {
    options.period("connect_timeout", Duration::from_secs(3))
}

async fn first_to_accept(addresses: &Arc<Addresses>, port: u16) -> Result<(TcpStream, Arc<Address>)> {
    let candidates = addresses.candidates().await.map_err(|error| Error::transient(error.to_string()))?;
    let (mut waiting, mut running) = (candidates.iter().enumerate(), FuturesUnordered::new());
    let mut cause = "the host has no address".to_owned();
    loop {
        running.extend(waiting.next().map(|(index, address)| async move { (index, dial(address.ip, port).await) }));
        let finished = tokio::select! {
            biased;
            finished = running.next() => finished,
            () = sleep(HEAD_START), if waiting.len() > 0 => continue,
        };
        match finished {
            Some((index, Ok(tcp))) => {
                candidates[..index].iter().for_each(|overtaken| overtaken.failed());
                return Ok((tcp, candidates[index].clone()));
            }
            Some((index, Err(error))) => {
                candidates[index].failed();
                cause = error.to_string();
            }
            None => return Err(Error::transient(cause)),
        }
    }
}

async fn dial(ip: IpAddr, port: u16) -> std::io::Result<TcpStream> {
    let tcp = TcpStream::connect((ip, port)).await?;
    tcp.set_nodelay(true)?;
    Ok(tcp)
}
