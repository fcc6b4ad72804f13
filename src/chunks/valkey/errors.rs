//! The servers' error replies, as statuses and advice.

use crate::runtime::{Error, Retry, Status};

/// The protocol makes an error's first word its code.
pub fn code(reply: &str) -> &str {
    reply.split(' ').next().unwrap_or_default()
}

/// Dragonfly has no code for it.
pub fn is_full(reply: &str) -> bool {
    code(reply) == "OOM" || reply.trim_start_matches("ERR ").starts_with("Out of memory")
}

pub fn refusal(reply: &str) -> Error {
    let (status, retry, advice) = match code(reply) {
        "OOM" => {
            (Status::Busy, Retry::Never, "it is full: set its maxmemory-policy to allkeys-lru, or raise maxmemory")
        }
        _ if is_full(reply) => {
            (Status::Busy, Retry::Never, "it is full: start it with --cache_mode, or raise maxmemory")
        }
        "MISCONF" => (
            Status::Io,
            Retry::Never,
            "it cannot write to its disk: mend that, or turn its snapshots and its append-only file off",
        ),
        "NOAUTH" => {
            (Status::Denied, Retry::Never, "give a password, in the URL or the option password or password_file")
        }
        "NOPERM" => (Status::Denied, Retry::Never, "allow that in the user's ACL"),
        "DENIED" => (Status::Denied, Retry::Never, "give the server a password, or turn its protected-mode off"),
        "WRONGTYPE" => (Status::Invalid, Retry::Never, "another program uses that key; set the option key_prefix"),
        "TRYAGAIN" | "ASK" | "MOVED" => (Status::Busy, Retry::Backoff, "the key's slot is being moved"),
        "READONLY" => (Status::Unavailable, Retry::Backoff, "name the primary in the URL"),
        "CLUSTERDOWN" => (
            Status::Unavailable,
            Retry::Backoff,
            "with cluster-require-full-coverage set to no, the other shards go on while one is down",
        ),
        // These have no codes of their own.
        "ERR" if reply.contains("invalid bulk length") => {
            (Status::Invalid, Retry::Never, "the chunk is too large: raise the server's proto-max-bulk-len")
        }
        "ERR" if reply.contains("unknown command") || reply.contains("unsupported command") => {
            (Status::Unsupported, Retry::Never, "name the servers themselves in the URL, not a proxy or a Sentinel")
        }
        _ => return Error::transient(format!("the server said '{reply:.200}'")),
    };
    status.error(format!("the server said '{reply:.200}' ({advice})")).with_retry(retry)
}

pub fn malformed(what: &str) -> Error {
    Error::transient(format!("the server does not speak as Valkey does: {what}"))
}

pub fn unexpected() -> Error {
    malformed("a reply is not of the kind that was asked for")
}
