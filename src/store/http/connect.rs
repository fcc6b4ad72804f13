//! Opens connections.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::net::TcpStream;

use super::Origin;
use super::socket::Socket;
use super::tls::Tls;
use crate::runtime::units::format_duration;
use crate::runtime::{Env, Error, Options, Result};

pub(super) struct Connector {
    tls: Tls,
    /// Used in place of DNS, if there are any.
    addresses: Vec<IpAddr>,
    timeout: Duration,
}

impl Connector {
    pub fn new(options: &mut Options, _env: &Env, default_ca_bundle: Option<String>) -> Result<Self> {
        let parse = |text: &str| text.split(',').map(|address| address.trim().parse().ok()).collect();
        Ok(Self {
            tls: Tls::new(options.text("ca_bundle").or(default_ca_bundle))?,
            addresses: options.typed("resolve", Vec::new(), &"none", "IP addresses, separated by commas", parse)?,
            timeout: options.period("connect_timeout", Duration::from_secs(3))?,
        })
    }

    pub async fn connect(&self, origin: &Origin) -> Result<Socket> {
        let connect = async {
            let tcp = self.tcp(origin).await.map_err(|error| Error::transient(error.to_string()))?;
            Ok(if origin.tls { Socket::new(self.tls.connect(origin.host(), tcp).await?) } else { Socket::new(tcp) })
        };
        let too_slow = |_| {
            Err(Error::transient(format!(
                "no answer within {} (option connect_timeout)",
                format_duration(self.timeout)
            )))
        };
        let socket = tokio::time::timeout(self.timeout, connect).await.unwrap_or_else(too_slow);
        socket.map_err(|error| error.context(format_args!("cannot connect to {}", origin.authority)))
    }

    async fn tcp(&self, origin: &Origin) -> std::io::Result<TcpStream> {
        let fixed: Vec<_> = self.addresses.iter().map(|address| SocketAddr::new(*address, origin.port())).collect();
        let tcp = if fixed.is_empty() {
            TcpStream::connect((origin.host(), origin.port())).await?
        } else {
            TcpStream::connect(&fixed[..]).await?
        };
        tcp.set_nodelay(true)?;
        Ok(tcp)
    }
}
