//! LMCache's cache key. It carries tokens, which the server hashes.

use super::Dialect;
use super::msgpack::{Reader, Token, pack};
use super::shape::{Shape, missing_field};
use crate::runtime::{Error, Result};

const MAX_SALT_CHARS: usize = 128;
const CONFIGS: Shape = Shape::Map(&Shape::Str, &Shape::Any);

/// Everything but the tokens, which are passed beside it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Key<'a> {
    pub model_name: &'a str,
    pub world_size: i64,
    /// `None` means every worker.
    pub worker_id: Option<u32>,
    pub start: i64,
    pub end: i64,
    pub request_id: &'a str,
    pub cache_salt: &'a str,
    /// A msgpack map, or empty. Not in 0.4.4.
    pub request_configs: &'a [u8],
    /// Not in 0.4.4.
    pub num_kv_readers: i64,
}

impl<'a> Key<'a> {
    pub fn write(&self, dialect: Dialect, tokens: &[u32]) -> Result<Vec<u8>> {
        use Token::{Bytes, Int, List, Map, Nil, Str};
        check_salt(self.cache_salt).map_err(|error| error.context("cache_salt"))?;
        let old = dialect == Dialect::V044;
        if old && (!self.request_configs.is_empty() || self.num_kv_readers > 1) {
            return Err(Error::invalid("a 0.4.4 key cannot carry request_configs or num_kv_readers"));
        }
        let mut out = pack([Map(if old { 8 } else { 10 })]);
        let field = |out: &mut Vec<u8>, name, value| [Str(name), value].into_iter().for_each(|t: Token| t.write(out));
        let packed: Vec<u8> = if old { Vec::new() } else { tokens.iter().flat_map(|id| id.to_be_bytes()).collect() };
        field(&mut out, "model_name", Str(self.model_name));
        field(&mut out, "world_size", Int(self.world_size.into()));
        field(&mut out, "worker_id", self.worker_id.map_or(Nil, |id| Int(id.into())));
        if old {
            field(&mut out, "token_ids", List(tokens.len() as u32));
            tokens.iter().for_each(|id| Int((*id).into()).write(&mut out));
        } else {
            field(&mut out, "token_bytes", Bytes(&packed));
        }
        field(&mut out, "start", Int(self.start.into()));
        field(&mut out, "end", Int(self.end.into()));
        field(&mut out, "request_id", Str(self.request_id));
        field(&mut out, "cache_salt", Str(self.cache_salt));
        if !old {
            Str("request_configs").write(&mut out);
            if self.request_configs.is_empty() {
                Nil.write(&mut out);
            } else {
                CONFIGS.check(self.request_configs).map_err(|e| Error::invalid(format!("request_configs: {e}")))?;
                out.extend_from_slice(self.request_configs);
            }
            field(&mut out, "num_kv_readers", Int(self.num_kv_readers.into()));
        }
        Ok(out)
    }

    /// Reads a key of either dialect.
    pub fn read(frame: &'a [u8]) -> Result<(Self, Vec<u32>)> {
        let (mut reader, mut tokens) = (Reader::new(frame), Vec::new());
        let key = Self::parse(&mut reader, None, Some(&mut tokens))?;
        reader.finish()?;
        Ok((key, tokens))
    }

    pub(super) fn check(reader: &mut Reader<'a>, dialect: Dialect) -> Result<()> {
        let field = if dialect == Dialect::V044 { "token_ids" } else { "token_bytes" };
        Self::parse(reader, Some(field), None).map(drop)
    }

    fn parse(reader: &mut Reader<'a>, token_field: Option<&str>, mut tokens: Option<&mut Vec<u32>>) -> Result<Self> {
        let mut key = Self::default();
        let token_name = token_field.unwrap_or("token_ids or token_bytes");
        let mut missing = vec!["model_name", "world_size", "worker_id", token_name, "start", "end", "request_id"];
        reader.fields(|name, reader| {
            match name {
                "model_name" => key.model_name = reader.str()?,
                "world_size" => key.world_size = reader.int()?,
                "worker_id" => key.worker_id = if reader.take_nil() { None } else { Some(reader.int()?) },
                "start" => key.start = reader.int()?,
                "end" => key.end = reader.int()?,
                "request_id" => key.request_id = reader.str()?,
                "cache_salt" => key.cache_salt = reader.str().and_then(|salt| check_salt(salt).map(|()| salt))?,
                "num_kv_readers" => key.num_kv_readers = reader.int()?,
                "request_configs" if reader.take_nil() => key.request_configs = &[],
                "request_configs" => {
                    key.request_configs = reader.skip()?;
                    CONFIGS.check(key.request_configs)?;
                }
                "token_ids" | "token_bytes" if token_field.is_none_or(|field| field == name) => {
                    read_tokens(reader, name == "token_bytes", tokens.as_deref_mut())?;
                    missing.retain(|field| *field != token_name);
                }
                _ => return reader.skip().map(drop),
            }
            missing.retain(|field| *field != name);
            Ok(())
        })?;
        missing.first().map_or(Ok(key), |name| Err(missing_field(name)))
    }
}

fn read_tokens(reader: &mut Reader, packed: bool, mut tokens: Option<&mut Vec<u32>>) -> Result<()> {
    if let Some(tokens) = &mut tokens {
        tokens.clear();
    }
    match reader.token()? {
        Token::Bytes(bytes) if packed => {
            let (ids, []) = bytes.as_chunks() else {
                return Err(Error::invalid(format!("{} bytes are not a whole number of tokens", bytes.len())));
            };
            if let Some(tokens) = tokens {
                tokens.extend(ids.iter().copied().map(u32::from_be_bytes));
            }
            Ok(())
        }
        Token::List(count) if !packed => (0..count).try_for_each(|_| {
            let id = reader.int()?;
            if let Some(tokens) = &mut tokens {
                tokens.push(id);
            }
            Ok(())
        }),
        other => Err(other.is_not(if packed { "bytes" } else { "a list" })),
    }
}

fn check_salt(salt: &str) -> Result<()> {
    if salt.contains(['@', '/', '\\', '\0']) || salt.chars().count() > MAX_SALT_CHARS {
        return Err(Error::invalid(format!(
            "it must have at most {MAX_SALT_CHARS} characters, and no @, slash, backslash or NUL"
        )));
    }
    Ok(())
}
