//! The types of LMCache's payloads. A value that msgspec cannot decode hangs a Python call or kills its thread, so
//! these checks are at least as strict.

use super::msgpack::{Reader, Token};
use super::{Dialect, Key};
use crate::runtime::{Error, Result};

/// The extension type of a device IPC wrapper, whose content is never looked at.
const IPC_EXTENSION: i8 = 1;

pub enum Shape {
    Any,
    Nil,
    Bool,
    Int,
    Float,
    Str,
    Bytes,
    IpcWrapper,
    CacheKey(Dialect),
    OneOf(&'static [&'static str]),
    OrNil(&'static Shape),
    List(&'static Shape),
    Tuple(&'static [Shape]),
    Map(&'static Shape, &'static Shape),
    /// A map with these required and optional fields. Others are ignored.
    Record(&'static [Field], &'static [Field]),
}

pub type Field = (&'static str, Shape);

impl Shape {
    pub fn check(&self, frame: &[u8]) -> Result<()> {
        let mut reader = Reader::new(frame);
        self.read(&mut reader)?;
        reader.finish()
    }

    pub fn allows_nil(&self) -> bool {
        matches!(self, Self::Any | Self::Nil | Self::OrNil(_))
    }

    /// Appends the value of this type that most nearly says "failed". An optional int gives 0, because LMCache's
    /// callers take nil to mean "still running" and ask again.
    pub fn write_failure(&self, out: &mut Vec<u8>) {
        match self {
            Self::Bool => Token::Bool(false).write(out),
            Self::Int => Token::Int(0).write(out),
            Self::Str => Token::Str("").write(out),
            Self::Bytes => Token::Bytes(&[]).write(out),
            Self::List(_) => Token::List(0).write(out),
            Self::OrNil(inner) => inner.write_failure(out),
            Self::Tuple(items) => {
                Token::List(items.len() as u32).write(out);
                items.iter().for_each(|item| item.write_failure(out));
            }
            _ => Token::Nil.write(out),
        }
    }

    fn read(&self, reader: &mut Reader) -> Result<()> {
        let token = match self {
            Self::Any => return reader.skip().map(drop),
            Self::CacheKey(dialect) => return Key::check(reader, *dialect),
            Self::OrNil(inner) => return if reader.take_nil() { Ok(()) } else { inner.read(reader) },
            Self::Record(required, optional) => return read_record(reader, required, optional),
            _ => reader.token()?,
        };
        let item = |index: usize, shape: &Self, reader: &mut Reader| {
            shape.read(reader).map_err(|error| error.context(format_args!("item {index}")))
        };
        match (self, token) {
            (Self::Nil, Token::Nil)
            | (Self::Bool, Token::Bool(_))
            | (Self::Int | Self::Float, Token::Int(_))
            | (Self::Float, Token::Float(_))
            | (Self::Str, Token::Str(_))
            | (Self::Bytes, Token::Bytes(_))
            | (Self::IpcWrapper, Token::Ext(IPC_EXTENSION, _)) => Ok(()),
            (Self::OneOf(choices), Token::Str(text)) if choices.contains(&text) => Ok(()),
            (Self::List(shape), Token::List(count)) => (0..count as usize).try_for_each(|i| item(i, shape, reader)),
            (Self::Tuple(shapes), Token::List(count)) if count as usize == shapes.len() => {
                shapes.iter().enumerate().try_for_each(|(i, shape)| item(i, shape, reader))
            }
            (Self::Map(key, value), Token::Map(count)) => {
                (0..count as usize).try_for_each(|i| item(i, key, reader).and_then(|()| item(i, value, reader)))
            }
            _ => Err(token.is_not(&self.describe())),
        }
    }

    fn describe(&self) -> String {
        let example = match self {
            Self::IpcWrapper => return format!("an IPC wrapper (extension type {IPC_EXTENSION})"),
            Self::OneOf(choices) => return format!("one of {}", choices.join(", ")),
            Self::Tuple(items) => return format!("a list of {} items", items.len()),
            Self::OrNil(inner) => return inner.describe(),
            Self::Any | Self::Nil => Token::Nil,
            Self::Bool => Token::Bool(false),
            Self::Int => Token::Int(0),
            Self::Float => Token::Float(0.0),
            Self::Str => Token::Str(""),
            Self::Bytes => Token::Bytes(&[]),
            Self::List(_) => Token::List(0),
            Self::Map(..) | Self::Record(..) | Self::CacheKey(_) => Token::Map(0),
        };
        example.kind().to_owned()
    }
}

fn read_record(reader: &mut Reader, required: &[Field], optional: &[Field]) -> Result<()> {
    let mut seen = 0u32;
    reader.fields(|name, reader| {
        match required.iter().chain(optional).enumerate().find(|(_, field)| field.0 == name) {
            Some((index, (_, shape))) => {
                seen |= 1 << index;
                shape.read(reader)
            }
            None => reader.skip().map(drop),
        }
    })?;
    required.get(seen.trailing_ones() as usize).map_or(Ok(()), |field| Err(missing_field(field.0)))
}

pub fn missing_field(name: &str) -> Error {
    Error::invalid(format!("field {name} is missing"))
}
