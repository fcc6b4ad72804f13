//! msgpack as a flat run of tokens. Reading borrows from the input and never allocates by a length that it claims.

use rmp::{Marker, encode};

use crate::runtime::{Error, Result, Status};

/// Keeps the recursion of whoever builds a tree from the tokens shallow.
const MAX_DEPTH: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token<'a> {
    Nil,
    Bool(bool),
    /// From `i64::MIN` to `u64::MAX`.
    Int(i128),
    Float(f64),
    Str(&'a str),
    Bytes(&'a [u8]),
    /// That many values follow.
    List(u32),
    /// That many keys follow, each with its value.
    Map(u32),
    Ext(i8, &'a [u8]),
}

impl Token<'_> {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Nil => "nil",
            Self::Bool(_) => "a bool",
            Self::Int(_) => "an int",
            Self::Float(_) => "a float",
            Self::Str(_) => "a string",
            Self::Bytes(_) => "bytes",
            Self::List(_) => "a list",
            Self::Map(_) => "a map",
            Self::Ext(..) => "an extension",
        }
    }

    /// The error for finding this token in place of `expected`.
    pub fn is_not(&self, expected: &str) -> Error {
        Error::invalid(format!("expected {expected}, found {}", self.kind()))
    }

    /// Appends the shortest form, as msgspec does. Lengths must fit 32 bits.
    pub fn write(self, out: &mut Vec<u8>) {
        // Writing to a vector cannot fail.
        match self {
            Self::Nil => _ = encode::write_nil(out),
            Self::Bool(value) => _ = encode::write_bool(out, value),
            Self::Int(value) if value < 0 => _ = encode::write_sint(out, value as i64),
            Self::Int(value) => _ = encode::write_uint(out, value as u64),
            Self::Float(value) => _ = encode::write_f64(out, value),
            Self::Str(text) => _ = encode::write_str(out, text),
            Self::Bytes(bytes) => _ = encode::write_bin(out, bytes),
            Self::List(count) => _ = encode::write_array_len(out, count),
            Self::Map(count) => _ = encode::write_map_len(out, count),
            Self::Ext(code, bytes) => {
                _ = encode::write_ext_meta(out, bytes.len() as u32, code);
                out.extend_from_slice(bytes);
            }
        }
    }
}

pub fn pack<'a>(tokens: impl IntoIterator<Item = Token<'a>>) -> Vec<u8> {
    let mut out = Vec::new();
    tokens.into_iter().for_each(|token| token.write(&mut out));
    out
}

/// Visits the tokens of a frame, which must hold exactly one value.
pub fn walk<'a>(frame: &'a [u8], visit: impl FnMut(Token<'a>)) -> Result<()> {
    let mut reader = Reader::new(frame);
    reader.value(visit)?;
    reader.finish()
}

/// The frame's token, if it has exactly one.
pub fn scalar(frame: &[u8]) -> Option<Token<'_>> {
    let mut reader = Reader::new(frame);
    reader.token().ok().filter(|_| reader.rest.is_empty())
}

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(frame: &'a [u8]) -> Self {
        Self { rest: frame }
    }

    pub fn finish(&self) -> Result<()> {
        match self.rest.len() {
            0 => Ok(()),
            extra => Err(malformed(&format!("{extra} bytes follow the value"))),
        }
    }

    pub fn token(&mut self) -> Result<Token<'a>> {
        Ok(match Marker::from_u8(self.take(1)?[0]) {
            Marker::Null => Token::Nil,
            Marker::False => Token::Bool(false),
            Marker::True => Token::Bool(true),
            Marker::FixPos(value) => Token::Int(value.into()),
            Marker::FixNeg(value) => Token::Int(value.into()),
            Marker::U8 => Token::Int(self.number(1)?.into()),
            Marker::U16 => Token::Int(self.number(2)?.into()),
            Marker::U32 => Token::Int(self.number(4)?.into()),
            Marker::U64 => Token::Int(self.number(8)?.into()),
            Marker::I8 => Token::Int((self.number(1)? as i8).into()),
            Marker::I16 => Token::Int((self.number(2)? as i16).into()),
            Marker::I32 => Token::Int((self.number(4)? as i32).into()),
            Marker::I64 => Token::Int((self.number(8)? as i64).into()),
            Marker::F32 => Token::Float(f32::from_bits(self.number(4)? as u32).into()),
            Marker::F64 => Token::Float(f64::from_bits(self.number(8)?)),
            Marker::FixStr(len) => text(self.take(len.into())?)?,
            Marker::Str8 => text(self.counted(1)?)?,
            Marker::Str16 => text(self.counted(2)?)?,
            Marker::Str32 => text(self.counted(4)?)?,
            Marker::Bin8 => Token::Bytes(self.counted(1)?),
            Marker::Bin16 => Token::Bytes(self.counted(2)?),
            Marker::Bin32 => Token::Bytes(self.counted(4)?),
            Marker::FixArray(count) => Token::List(count.into()),
            Marker::Array16 => Token::List(self.number(2)? as u32),
            Marker::Array32 => Token::List(self.number(4)? as u32),
            Marker::FixMap(count) => Token::Map(count.into()),
            Marker::Map16 => Token::Map(self.number(2)? as u32),
            Marker::Map32 => Token::Map(self.number(4)? as u32),
            Marker::FixExt1 => self.extension(1)?,
            Marker::FixExt2 => self.extension(2)?,
            Marker::FixExt4 => self.extension(4)?,
            Marker::FixExt8 => self.extension(8)?,
            Marker::FixExt16 => self.extension(16)?,
            Marker::Ext8 => self.number(1).and_then(|len| self.extension(len))?,
            Marker::Ext16 => self.number(2).and_then(|len| self.extension(len))?,
            Marker::Ext32 => self.number(4).and_then(|len| self.extension(len))?,
            Marker::Reserved => return Err(malformed("it holds the reserved byte 0xc1")),
        })
    }

    /// Passes over one value, and returns its bytes.
    pub fn skip(&mut self) -> Result<&'a [u8]> {
        let start = self.rest;
        self.value(|_| {})?;
        Ok(&start[..start.len() - self.rest.len()])
    }

    /// Reads a map whose keys are strings. `field` must read the value of each.
    pub fn fields(&mut self, mut field: impl FnMut(&'a str, &mut Self) -> Result<()>) -> Result<()> {
        let count = match self.token()? {
            Token::Map(count) => count,
            other => return Err(other.is_not("a map")),
        };
        (0..count).try_for_each(|_| {
            let name = self.str()?;
            field(name, self).map_err(|error| error.context(format_args!("field {name:.64}")))
        })
    }

    pub fn str(&mut self) -> Result<&'a str> {
        match self.token()? {
            Token::Str(text) => Ok(text),
            other => Err(other.is_not("a string")),
        }
    }

    pub fn int<T: TryFrom<i128>>(&mut self) -> Result<T> {
        match self.token()? {
            Token::Int(value) => T::try_from(value).map_err(|_| Error::invalid(format!("{value} is out of range"))),
            other => Err(other.is_not("an int")),
        }
    }

    /// Passes over a nil, if that is what comes next.
    pub fn take_nil(&mut self) -> bool {
        self.rest.strip_prefix(&[Marker::Null.to_u8()]).map(|rest| self.rest = rest).is_some()
    }

    fn value(&mut self, mut visit: impl FnMut(Token<'a>)) -> Result<()> {
        // How many values each open list or map still owes.
        let mut open: Vec<u64> = Vec::new();
        loop {
            let token = self.token()?;
            visit(token);
            if let Some(owed) = open.last_mut() {
                *owed -= 1;
            }
            match token {
                Token::List(count) => open.push(count.into()),
                Token::Map(count) => open.push(2 * u64::from(count)),
                _ => {}
            }
            if open.len() > MAX_DEPTH {
                return Err(malformed(&format!("it nests deeper than {MAX_DEPTH} levels")));
            }
            while open.pop_if(|owed| *owed == 0).is_some() {}
            if open.is_empty() {
                return Ok(());
            }
        }
    }

    fn take(&mut self, len: u64) -> Result<&'a [u8]> {
        self.rest.split_off(..len as usize).ok_or_else(|| malformed("it ends before its value does"))
    }

    fn number(&mut self, width: u64) -> Result<u64> {
        Ok(self.take(width)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    fn counted(&mut self, width: u64) -> Result<&'a [u8]> {
        let len = self.number(width)?;
        self.take(len)
    }

    fn extension(&mut self, len: u64) -> Result<Token<'a>> {
        Ok(Token::Ext(self.number(1)? as i8, self.take(len)?))
    }
}

fn text(bytes: &[u8]) -> Result<Token<'_>> {
    str::from_utf8(bytes).map(Token::Str).map_err(|_| malformed("a string is not UTF-8"))
}

fn malformed(why: &str) -> Error {
    Status::Corrupt.error(format!("malformed msgpack: {why}"))
}
