use std::ffi::{c_char, c_void};

use crate::ffi::types::ferry_status;
use crate::ffi::{convert, guard};
use crate::mq::protocol::msgpack::{self, Token};
use crate::runtime::{Error, Result, Status};

/// ferry_msgpack_token.kind: nil. Each kind below names the token's fields that it uses.
pub const FERRY_MSGPACK_NIL: u32 = 0;
/// `integer` is 0 or 1.
pub const FERRY_MSGPACK_BOOL: u32 = 1;
/// `integer`.
pub const FERRY_MSGPACK_INT: u32 = 2;
/// `integer`, cast to uint64_t. Reading gives this only above INT64_MAX.
pub const FERRY_MSGPACK_UINT: u32 = 3;
/// `real`.
pub const FERRY_MSGPACK_FLOAT: u32 = 4;
/// `data` and `len`: UTF-8, with no NUL after it.
pub const FERRY_MSGPACK_STRING: u32 = 5;
/// `data` and `len`.
pub const FERRY_MSGPACK_BYTES: u32 = 6;
/// `len` values follow.
pub const FERRY_MSGPACK_LIST: u32 = 7;
/// `len` keys follow, each with its value.
pub const FERRY_MSGPACK_MAP: u32 = 8;
/// `data` and `len`, of the extension type in `integer`. LMCache's IPC wrappers are of type 1.
pub const FERRY_MSGPACK_EXTENSION: u32 = 9;

/// One token of a msgpack value. The list [1, "a"] is three: LIST with `len` 2, INT and STRING.
#[repr(C)]
pub struct ferry_msgpack_token {
    /// A FERRY_MSGPACK_ value.
    pub kind: u32,
    /// Must be 0.
    pub reserved: u32,
    pub integer: i64,
    pub real: f64,
    pub data: *const c_void,
    pub len: usize,
}

unsafe fn from_c<'a>(token: &ferry_msgpack_token) -> Result<Token<'a>> {
    convert::zero(token.reserved)?;
    let len =
        || u32::try_from(token.len).map_err(|_| Error::invalid(format!("len is {}, which is too large", token.len)));
    // SAFETY: passed on from the caller.
    let bytes = || unsafe { convert::bytes(token.data.cast(), token.len, u32::MAX as usize, "data") };
    Ok(match token.kind {
        FERRY_MSGPACK_NIL => Token::Nil,
        FERRY_MSGPACK_BOOL => Token::Bool(token.integer != 0),
        FERRY_MSGPACK_INT => Token::Int(token.integer.into()),
        FERRY_MSGPACK_UINT => Token::Int(token.integer.cast_unsigned().into()),
        FERRY_MSGPACK_FLOAT => Token::Float(token.real),
        FERRY_MSGPACK_STRING => Token::Str(convert::utf8(bytes()?, "the string")?),
        FERRY_MSGPACK_BYTES => Token::Bytes(bytes()?),
        FERRY_MSGPACK_LIST => Token::List(len()?),
        FERRY_MSGPACK_MAP => Token::Map(len()?),
        FERRY_MSGPACK_EXTENSION => {
            let code = token.integer.try_into().map_err(|_| Error::invalid("an extension type is from -128 to 127"))?;
            Token::Ext(code, bytes()?)
        }
        kind => return Err(Error::invalid(format!("kind is {kind}, but must be a FERRY_MSGPACK_ value"))),
    })
}

fn to_c(token: Token) -> ferry_msgpack_token {
    let of = |kind| ferry_msgpack_token { kind, reserved: 0, integer: 0, real: 0.0, data: std::ptr::null(), len: 0 };
    let number = |kind, integer| ferry_msgpack_token { integer, ..of(kind) };
    let run = |kind, bytes: &[u8]| ferry_msgpack_token { data: bytes.as_ptr().cast(), len: bytes.len(), ..of(kind) };
    match token {
        Token::Nil => of(FERRY_MSGPACK_NIL),
        Token::Bool(value) => number(FERRY_MSGPACK_BOOL, value.into()),
        Token::Int(value) if value > i64::MAX.into() => number(FERRY_MSGPACK_UINT, value as i64),
        Token::Int(value) => number(FERRY_MSGPACK_INT, value as i64),
        Token::Float(real) => ferry_msgpack_token { real, ..of(FERRY_MSGPACK_FLOAT) },
        Token::Str(text) => run(FERRY_MSGPACK_STRING, text.as_bytes()),
        Token::Bytes(bytes) => run(FERRY_MSGPACK_BYTES, bytes),
        Token::List(count) => ferry_msgpack_token { len: count as usize, ..of(FERRY_MSGPACK_LIST) },
        Token::Map(count) => ferry_msgpack_token { len: count as usize, ..of(FERRY_MSGPACK_MAP) },
        Token::Ext(code, bytes) => ferry_msgpack_token { integer: code.into(), ..run(FERRY_MSGPACK_EXTENSION, bytes) },
    }
}

/// The error for an array of tokens that is too short.
pub(super) fn check_room(count: usize, capacity: usize) -> Result<()> {
    if count <= capacity {
        return Ok(());
    }
    Err(Status::SizeMismatch.error(format!("there are {count} tokens, but room was given for {capacity}")))
}

/// Encodes tokens that make up exactly one value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_msgpack_write(
    tokens: *const ferry_msgpack_token,
    count: usize,
    buffer: *mut c_char,
    capacity: usize,
    len: *mut usize,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe {
        let mut value = Vec::new();
        for (index, token) in convert::array(tokens, count, "tokens")?.iter().enumerate() {
            from_c(token).map_err(|error| error.context(format_args!("token {index}")))?.write(&mut value);
        }
        msgpack::walk(&value, drop)
            .map_err(|error| Error::invalid(format!("the tokens are not one value: {error}")))?;
        convert::write_out(&value, buffer, capacity, len)
    })
}

/// Decodes exactly one value into `*count` tokens, which point into `data`. CORRUPT if it is malformed or nests deeper
/// than 128 levels. If the tokens do not fit, it gives SIZE_MISMATCH, and still sets `*count`, which may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_msgpack_read(
    data: *const c_void,
    len: usize,
    tokens: *mut ferry_msgpack_token,
    capacity: usize,
    count: *mut usize,
) -> ferry_status {
    // SAFETY: the header's rules, and nothing is written past `capacity`.
    guard::call(|| unsafe {
        convert::required((capacity == 0 || !tokens.is_null()).then_some(()), "tokens")?;
        let mut found = 0;
        msgpack::walk(convert::bytes(data.cast(), len, usize::MAX, "data")?, |token| {
            if found < capacity {
                tokens.add(found).write_unaligned(to_c(token));
            }
            found += 1;
        })?;
        convert::write_optional(count, found);
        check_room(found, capacity)
    })
}
