//! TensorRT-LLM's worker registry: its key layout and records, and the two sides that use them.

mod router;
mod worker;

use std::fmt::Write;

use serde::Deserialize;

pub use self::router::{Changes, Router};
pub use self::worker::Worker;
use crate::runtime::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Context = 0,
    Generation = 1,
}

impl Role {
    pub fn from_code(code: u32) -> Result<Self> {
        match code {
            0 => Ok(Self::Context),
            1 => Ok(Self::Generation),
            _ => Err(Error::invalid(format!("role is {code}, but must be 0 (context) or 1 (generation)"))),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Record {
    id: String,
    host: String,
    port: u16,
    role: Role,
}

/// An empty name gives a double slash, which is part of the layout.
fn workers_prefix(cluster_name: &str) -> String {
    format!("/trtllm-disagg/{cluster_name}/workers/")
}

impl Record {
    fn new(id: String, host: &str, port: u32, role: Role) -> Result<Self> {
        // A router puts the host in a URL, where these characters would make it mean something else.
        if host.is_empty() || host.contains(|c: char| c.is_control() || c.is_whitespace() || "/\\?#@".contains(c)) {
            return Err(Error::invalid(format!("'{host:.200}' is not a host name or an IP address")));
        }
        let port = u16::try_from(port).ok().filter(|port| *port != 0);
        let port = port.ok_or_else(|| Error::invalid("a worker's port must be from 1 to 65535"))?;
        if id.is_empty() || id.contains(char::is_control) {
            return Err(Error::invalid("a worker's id must not be empty or hold control characters"));
        }
        Ok(Self { id, host: host.to_owned(), port, role })
    }

    /// Reads the value of the key that ends in `id`.
    fn parse(id: &[u8], value: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Members {
            worker_id: String,
            host: String,
            port: u32,
            role: u32,
        }
        let members: Members = serde_json::from_slice(value).map_err(|error| Error::invalid(error.to_string()))?;
        if members.worker_id.as_bytes() != id {
            return Err(Error::invalid("its worker_id is not the end of its key"));
        }
        Self::new(members.worker_id, &members.host, members.port, Role::from_code(members.role)?)
    }

    /// When the worker started, if its id has the usual form: `ROLE-host:port-milliseconds-pid-random`.
    fn started_ms(&self) -> Option<u64> {
        let mut fields = self.id.rsplitn(4, '-').skip(2);
        let (ms, head) = (fields.next()?, fields.next()?);
        ms.parse().ok().filter(|_| head.ends_with(&format!(":{}", self.port)))
    }

    /// Byte for byte what Python's `json.dumps` writes. TensorRT-LLM refuses a record with any other member.
    fn to_json(&self) -> String {
        let (id, host) = (ascii_json(&self.id), ascii_json(&self.host));
        format!(r#"{{"worker_id": {id}, "host": {host}, "port": {}, "role": {}}}"#, self.port, self.role as u32)
    }
}

fn ascii_json(text: &str) -> String {
    let mut json = String::new();
    for unit in serde_json::Value::from(text).to_string().encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => json.push(byte.into()),
            _ => _ = write!(json, "\\u{unit:04x}"),
        }
    }
    json
}
