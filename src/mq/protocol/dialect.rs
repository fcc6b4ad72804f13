//! Request types, and what they are called on the wire in each dialect.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;

use super::msgpack::{self, Token};
use super::operations::{EVENT_STREAM, Operation, V044, V057};
use super::reply::ERROR_TYPE;
use crate::runtime::{Error, Result, Status, nearest};

const MAX_NAME: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    V044,
    V057,
    /// The frames of 0.5.7, without its operations.
    Plain,
}

impl Dialect {
    pub const CHOICES: &str = "one of 0.4.4, 0.5.7, plain";

    pub fn find(text: &str) -> Option<Self> {
        match text.trim().to_lowercase().as_str() {
            "0.4.4" => Some(Self::V044),
            "0.5.7" | "0.5.7.post1" => Some(Self::V057),
            "plain" => Some(Self::Plain),
            _ => None,
        }
    }

    pub(super) fn operations(self) -> &'static [Operation] {
        match self {
            Self::V044 => V044,
            Self::V057 => V057,
            Self::Plain => &[],
        }
    }

    /// The type that a caller means by `name`. Beside LMCache's operations, an application's own need a dot or a
    /// number: a misspelt name must not reach a 0.4.4 server, whose thread it would kill.
    pub fn resolve(self, name: &str) -> Result<Type<'static>> {
        if let Some(operation) = self.operations().iter().find(|known| known.name.eq_ignore_ascii_case(name)) {
            return Ok(operation.into());
        }
        if name.is_empty() || name.len() > MAX_NAME || name == ERROR_TYPE {
            return Err(Error::invalid(format!(
                "a request type must have 1 to {MAX_NAME} bytes, and not be {ERROR_TYPE}"
            )));
        }
        if name.bytes().all(|byte| byte.is_ascii_digit()) {
            let id: u32 =
                name.parse().map_err(|_| Error::invalid(format!("request type {name} is above {}", u32::MAX)))?;
            return Ok(self.identify(Id::Number(id.into())));
        }
        if self == Self::Plain || name.contains('.') {
            return Ok(Type { id: Id::Name(name.to_owned().into()), operation: None });
        }
        if self == Self::V057 && name.eq_ignore_ascii_case(EVENT_STREAM) {
            return Err(Status::Unsupported.error(format!("{EVENT_STREAM} is a stream, and only calls are supported")));
        }
        let near = nearest(name, self.operations().iter().map(|known| known.name)).unwrap_or_default();
        Err(Error::invalid(format!(
            "LMCache {self} has no operation '{name}'; the nearest is '{near}', and a type of your own needs a dot in its name"
        )))
    }

    /// The type that a peer means by `id`. 0.5.7 also accepts the names of operations that have a number.
    pub fn identify(self, id: Id<'_>) -> Type<'_> {
        let matches = |known: &&Operation| match &id {
            Id::Number(number) => known.id.map(i128::from) == Some(*number),
            Id::Name(name) => self == Self::V057 && known.name == name,
        };
        self.operations().iter().find(matches).map_or(Type { id, operation: None }, Type::from)
    }

    /// The other LMCache dialect, if a request that this one cannot take is a valid one there.
    pub fn mistaken_for(self, id: &Id, payloads: &[impl Deref<Target = [u8]>]) -> Option<Self> {
        let fits = |dialect: Self| {
            let kind = dialect.identify(id.clone());
            kind.operation.is_some() && kind.check_payloads(payloads).is_ok()
        };
        let suspects = matches!(id, Id::Number(_)) && !fits(self);
        [Self::V044, Self::V057].into_iter().find(|other| suspects && *other != self && fits(*other))
    }
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V044 => "0.4.4",
            Self::V057 => "0.5.7",
            Self::Plain => "plain",
        })
    }
}

/// The content of a type frame.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Id<'a> {
    Number(i128),
    Name(Cow<'a, str>),
}

impl<'a> Id<'a> {
    pub fn read(frame: &'a [u8]) -> Option<Self> {
        match msgpack::scalar(frame)? {
            Token::Int(number) => Some(Self::Number(number)),
            Token::Str(name) if name.len() <= MAX_NAME => Some(Self::Name(name.into())),
            _ => None,
        }
    }

    pub fn frame(&self) -> Vec<u8> {
        msgpack::pack([match self {
            Self::Number(number) => Token::Int(*number),
            Self::Name(name) => Token::Str(name),
        }])
    }
}

/// One of LMCache's operations, whose values are checked, or an application's own type, whose frames are opaque.
#[derive(Clone)]
pub struct Type<'a> {
    pub id: Id<'a>,
    pub(super) operation: Option<&'static Operation>,
}

impl From<&'static Operation> for Type<'_> {
    fn from(operation: &'static Operation) -> Self {
        let id = operation.id.map_or(Id::Name(operation.name.into()), |id| Id::Number(id.into()));
        Self { id, operation: Some(operation) }
    }
}

impl Type<'_> {
    pub fn check_count(&self, count: usize) -> Result<()> {
        self.operation.map_or(Ok(()), |operation| self.expect_count(operation.payloads.len(), count))
    }

    pub fn expect_count(&self, expected: usize, count: usize) -> Result<()> {
        if count == expected {
            return Ok(());
        }
        Err(Error::invalid(format!("the payload count of {self} is {expected}, not {count}")))
    }

    pub fn check_payloads(&self, payloads: &[impl Deref<Target = [u8]>]) -> Result<()> {
        self.check_count(payloads.len())?;
        let shapes = self.operation.map_or(&[][..], |operation| operation.payloads);
        shapes.iter().zip(payloads).enumerate().try_for_each(|(index, (shape, payload))| {
            shape.check(payload).map_err(|error| Error::invalid(format!("payload {index} of {self}: {error}")))
        })
    }

    /// The frame to carry for a reply's value, or `None` if there is no value. An operation's nil counts as none.
    pub fn check_reply<'v>(&self, value: &'v [u8]) -> Result<Option<&'v [u8]>> {
        let Some(operation) = self.operation else { return Ok(Some(value).filter(|value| !value.is_empty())) };
        let nil = value.is_empty() || msgpack::scalar(value) == Some(Token::Nil);
        match (nil, operation.reply.allows_nil()) {
            (true, true) => Ok(None),
            (true, false) => Err(Error::invalid("it needs a value, but has none")),
            (false, _) => operation.reply.check(value).map(|()| Some(value)),
        }
        .map_err(|error| Error::invalid(format!("the reply to {self}: {error}")))
    }
}

impl fmt::Display for Type<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.operation, &self.id) {
            (Some(operation), _) => f.write_str(operation.name),
            (None, Id::Name(name)) => f.write_str(name),
            (None, Id::Number(number)) => write!(f, "type {number}"),
        }
    }
}
