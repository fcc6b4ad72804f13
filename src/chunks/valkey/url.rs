//! `valkey://[[user]:password@]host[:port][,host[:port]...][/db]`. No error repeats the URL, which may hold a password.

use std::fmt;

use percent_encoding::percent_decode_str;

use super::slots::host_and_port;
use crate::runtime::{Error, Result};

pub const SCHEMES: [&str; 4] = ["valkey", "valkeys", "redis", "rediss"];
const DEFAULT_PORT: u16 = 6379;
const MAX_HOSTS: usize = 256;

pub struct ValkeyUrl {
    pub scheme: String,
    pub username: Option<Vec<u8>>,
    pub password: Option<Vec<u8>>,
    /// Each as `host:port`.
    pub hosts: Vec<String>,
    pub db: u32,
}

impl ValkeyUrl {
    /// `rest` is all that follows `://`.
    pub fn parse(scheme: &str, rest: &str) -> Result<Self> {
        // At the last `@`, so that no part of a password that was not escaped is taken for a host.
        let (login, place) = rest.rsplit_once('@').unwrap_or(("", rest));
        // A lone word is a password, as for valkey-cli.
        let (username, password) = login.split_once(':').unwrap_or(("", login));
        let decode = |text: &str| (!text.is_empty()).then(|| percent_decode_str(text).collect());
        // After `?password=`, an `@` is in the password, and what follows it is no host.
        if place.contains(['?', '#']) || login.split_once('?').is_some_and(|(_, query)| query.contains('=')) {
            return Err(Error::invalid(
                "the URL has a query or a fragment; settings go in options, and a password's '?' is written %3F",
            ));
        }
        let (hosts, db) = place.split_once('/').unwrap_or((place, ""));
        let db = if db.is_empty() { Ok(0) } else { db.parse() }
            .map_err(|_| Error::invalid("the URL's path must be a database number; a prefix goes in key_prefix"))?;
        let hosts: Vec<_> = hosts.split(',').map(parse_host).collect::<Option<_>>().ok_or_else(|| {
            Error::invalid("the URL has a bad host or port; it must be like valkey://:password@host:6379,[::1]:6380/0")
        })?;
        if hosts.len() > MAX_HOSTS {
            return Err(Error::invalid(format!("the URL has more than {MAX_HOSTS} hosts; a few are enough")));
        }
        let scheme = scheme.to_ascii_lowercase();
        Ok(Self { scheme, username: decode(username), password: decode(password), hosts, db })
    }

    pub fn is_tls(&self) -> bool {
        matches!(&*self.scheme, "valkeys" | "rediss")
    }
}

fn parse_host(text: &str) -> Option<String> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok()?),
        None => (text, DEFAULT_PORT),
    };
    match host.strip_prefix('[') {
        Some(rest) => host_and_port(rest.strip_suffix(']')?, port),
        None => host_and_port(host, port).filter(|_| !host.contains(':')),
    }
}

impl fmt::Display for ValkeyUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}/{}", self.scheme, self.hosts.join(","), self.db)
    }
}
