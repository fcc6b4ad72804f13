//! Statuses, and errors that keep their cause.

use std::ffi::{CStr, CString};
use std::{fmt, io};

use super::codes::*;

pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! statuses {
    ($($variant:ident = $code:ident, $name:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(i32)]
        pub enum Status { $($variant = $code),* }

        impl Status {
            pub fn from_code(code: i32) -> Option<Self> {
                match code { $($code => Some(Self::$variant),)* _ => None }
            }

            pub fn c_name(self) -> &'static CStr {
                match self { $(Self::$variant => $name),* }
            }
        }
    };
}

statuses! {
    Ok = FERRY_OK, c"OK";
    Pending = FERRY_PENDING, c"PENDING";
    Partial = FERRY_PARTIAL, c"PARTIAL";
    NotFound = FERRY_NOT_FOUND, c"NOT_FOUND";
    Cancelled = FERRY_CANCELLED, c"CANCELLED";
    Timeout = FERRY_TIMEOUT, c"TIMEOUT";
    Busy = FERRY_BUSY, c"BUSY";
    Closed = FERRY_CLOSED, c"CLOSED";
    Invalid = FERRY_INVALID, c"INVALID";
    SizeMismatch = FERRY_SIZE_MISMATCH, c"SIZE_MISMATCH";
    Denied = FERRY_DENIED, c"DENIED";
    Unavailable = FERRY_UNAVAILABLE, c"UNAVAILABLE";
    Corrupt = FERRY_CORRUPT, c"CORRUPT";
    Device = FERRY_DEVICE, c"DEVICE";
    Unsupported = FERRY_UNSUPPORTED, c"UNSUPPORTED";
    WouldDeadlock = FERRY_WOULD_DEADLOCK, c"WOULD_DEADLOCK";
    Forked = FERRY_FORKED, c"FORKED";
    Internal = FERRY_INTERNAL, c"INTERNAL";
    Conflict = FERRY_CONFLICT, c"CONFLICT";
    Io = FERRY_IO, c"IO";
}

impl Status {
    pub fn name(self) -> &'static str {
        self.c_name().to_str().unwrap_or_default()
    }

    pub fn error(self, message: impl Into<String>) -> Error {
        Error { status: self, message: message.into(), retry: Retry::Never, size: 0, option: None }
    }
}

/// Whether another attempt can help. Decided where the error arises, never from its text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    Never,
    /// Nothing is wrong with the peer: an idle connection had been closed, say.
    Now,
    Backoff,
    /// The peer asked for less traffic.
    Throttled,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub status: Status,
    pub message: String,
    pub retry: Retry,
    /// The true size, for `SizeMismatch`.
    pub size: u64,
    /// The option that is at fault, as `name` or `name=value`. It is never shown.
    pub option: Option<Box<str>>,
}

impl Error {
    pub fn invalid(message: impl Into<String>) -> Self {
        Status::Invalid.error(message)
    }

    /// "option NAME", followed by `fault`.
    pub fn option(name: &str, fault: impl fmt::Display) -> Self {
        Self::invalid(format!("option {name} {fault}")).about(name)
    }

    /// Lets the caller be told the line of an options file.
    pub fn about(self, option: &str) -> Self {
        Self { option: Some(option.into()), ..self }
    }

    /// For an error of a group of options, such as `tier.ram`.
    pub fn in_group(self, group: &str) -> Self {
        let option = self.option.as_ref().map_or(group.to_owned(), |option| format!("{group}.{option}"));
        self.about(&option)
    }

    /// The peer failed in a way that may pass.
    pub fn transient(message: impl Into<String>) -> Self {
        Status::Unavailable.error(message).with_retry(Retry::Backoff)
    }

    pub fn size_mismatch(actual: u64, room: u64) -> Self {
        Self {
            size: actual,
            ..Status::SizeMismatch.error(format!("it has {actual} bytes, but room was given for {room}"))
        }
    }

    pub fn with_retry(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }

    /// Puts `what` in front of the message.
    pub fn context(self, what: impl fmt::Display) -> Self {
        Self { message: format!("{what}: {}", self.message), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// For local files. An `Error` that travelled inside an `io::Error` comes back out unchanged.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast::<Self>().unwrap_or_else(|error| {
            let status = match error.kind() {
                io::ErrorKind::NotFound => Status::NotFound,
                io::ErrorKind::PermissionDenied => Status::Denied,
                io::ErrorKind::InvalidFilename | io::ErrorKind::InvalidInput => Status::Invalid,
                _ => Status::Io,
            };
            status.error(error.to_string())
        })
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Status::Internal.error(error.to_string())
    }
}

/// An error and its sources on one line.
pub fn causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for source in std::iter::successors(error.source(), |error| error.source()) {
        let cause = source.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// Text for C and for logs. Control characters are escaped, so a key cannot cut it short or forge a log line.
pub fn c_line(text: &str) -> CString {
    let mut line = String::with_capacity(text.len() + 1);
    for c in text.chars() {
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    CString::new(line).unwrap_or_default()
}
