//! URLs. They are checked here, because libzmq has more transports and syntax than are safe to expose.

use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;

use super::{Socket, inproc};
use crate::runtime::{Error, Result, Status};

/// The room for a path in a `sockaddr_un`.
const MAX_IPC_PATH: usize = 107;

#[derive(Clone)]
pub enum Endpoint {
    /// An IPv6 host keeps its brackets.
    Tcp {
        host: String,
        port: u16,
    },
    Ipc(String),
    Inproc(String),
}

impl Endpoint {
    pub fn parse(url: &str) -> Result<Self> {
        let invalid = |why: &str| Error::invalid(format!("the URL {why}"));
        let (scheme, rest) =
            url.split_once("://").ok_or_else(|| invalid("must start with tcp://, ipc:// or inproc://"))?;
        match scheme.to_ascii_lowercase().as_str() {
            "tcp" => {
                let parts = rest.trim_end_matches('/').rsplit_once(':').filter(|(host, _)| is_host(host));
                let (host, port) =
                    parts.ok_or_else(|| invalid("must be tcp://HOST:PORT, with an IPv6 host in brackets"))?;
                let number = if port == "*" { Ok(0) } else { port.parse() };
                Ok(Self::Tcp {
                    host: host.to_owned(),
                    port: number.map_err(|_| invalid("needs a port from 0 to 65535"))?,
                })
            }
            "ipc" | "inproc" if rest.is_empty() => Err(invalid("has no name after its scheme")),
            "ipc" if rest.len() > MAX_IPC_PATH => {
                Err(invalid(&format!("has a path of more than {MAX_IPC_PATH} bytes")))
            }
            "ipc" if rest.starts_with('*') || rest == "@" => Err(invalid("needs a path, or @ and a name")),
            "ipc" => Ok(Self::Ipc(rest.to_owned())),
            "inproc" => Ok(Self::Inproc(rest.to_owned())),
            _ => {
                Err(Status::Unsupported
                    .error(format!("transport '{scheme:.32}' is not allowed; use tcp, ipc or inproc")))
            }
        }
    }

    pub fn check_connectable(&self) -> Result<()> {
        match self {
            Self::Tcp { host, port } if host == "*" || *port == 0 => {
                Err(Error::invalid(format!("{self} has a wildcard, which only a server can use")))
            }
            _ => Ok(()),
        }
    }

    /// Returns the URL that was bound, and the claim on an `inproc` name.
    pub fn bind(
        &self,
        socket: &mut Socket,
        context: &zmq::Context,
        may_be_exposed: bool,
    ) -> Result<(String, Option<inproc::BoundName>)> {
        let address = match self {
            Self::Tcp { host, port } => {
                let local = local_address(host, *port);
                if !(may_be_exposed || local.is_some_and(|local| local.ip().to_canonical().is_loopback())) {
                    return Err(Error::invalid(
                        "it is not a loopback address, so anyone who can reach it could call every handler; \
                         on a network that you trust, set option allow_unauthenticated=true",
                    ));
                }
                local.map_or(self.to_string(), |ip| format!("tcp://{ip}"))
            }
            Self::Ipc(path) => check_replaceable(path).map(|()| self.to_string())?,
            Self::Inproc(name) => {
                socket.bind(inproc::ADDRESS)?;
                return Ok((self.to_string(), Some(inproc::claim(name, context)?)));
            }
        };
        Ok((socket.bind(&address)?, None))
    }
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Tcp { host, port } => write!(f, "tcp://{host}:{port}"),
            Self::Ipc(path) => write!(f, "ipc://{path}"),
            Self::Inproc(name) => write!(f, "inproc://{name}"),
        }
    }
}

fn is_host(host: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(inner) => {
            let (ip, zone) = inner.split_once('%').unwrap_or((inner, "0"));
            ip.parse::<Ipv6Addr>().is_ok() && is_name(zone)
        }
        None => host == "*" || is_name(host),
    }
}

/// The bundled libzmq binds addresses, but not names such as `localhost`.
fn local_address(host: &str, port: u16) -> Option<SocketAddr> {
    if host == "*" || host.starts_with('[') {
        return format!("{host}:{port}").parse().ok();
    }
    (host, port).to_socket_addrs().ok()?.find(SocketAddr::is_ipv4)
}

/// libzmq deletes whatever is at the path. Only a socket that nobody listens on may go.
fn check_replaceable(path: &str) -> Result<()> {
    match std::fs::symlink_metadata(path) {
        Ok(found) if !found.file_type().is_socket() => {
            Err(Status::Conflict.error("the path exists, and is not a socket"))
        }
        Ok(_) if UnixStream::connect(path).is_ok() => Err(Status::Conflict.error("the address is in use")),
        _ => Ok(()),
    }
}
