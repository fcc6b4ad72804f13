//! Reading replies, and reporting a failure in a form that the peer survives.

use std::ops::Deref;

use super::msgpack::{self, Reader, Token};
use super::shape::Shape;
use super::{Dialect, Id, Type};
use crate::runtime::{Error, Result, Status};

/// The type frame of 0.5.7's error reply.
pub const ERROR_TYPE: &str = "__lmcache_rpc_error__";
/// 0.5.7's only error code. The others are our status names in lower case.
const NO_HANDLER: &str = "operation_not_enabled";
const MAX_ERROR_TEXT: usize = 800;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorForm {
    /// `[uid][ERROR_TYPE][error]`. It kills the thread of a client before 0.5.5.
    Reply,
    /// `[uid][type][a value that means failure][error]`. Python ignores the last frame.
    Trailer,
    /// `[-1 - uid][type][nil][error]`, which Python ignores, then `[uid][type]`, which every release takes as None.
    Aside,
}

impl ErrorForm {
    /// The form for a peer that sent `id` and is taken to speak `dialect`.
    pub fn choose(dialect: Dialect, id: &Id) -> Self {
        // No client that sends names is too old for the error reply.
        if dialect != Dialect::V044 || matches!(id, Id::Name(_)) {
            return Self::Reply;
        }
        match dialect.identify(id.clone()).operation {
            // No chunk size is harmless.
            Some(operation) if matches!(operation.reply, Shape::Int) => Self::Aside,
            _ => Self::Trailer,
        }
    }

    /// The messages that fail the request whose first frames were `uid` and `type_frame`.
    pub fn messages(self, uid: &[u8], type_frame: &[u8], kind: &Type, error: &Error) -> Vec<Vec<Vec<u8>>> {
        let (report, nil) = (write_error(kind, error), msgpack::pack([Token::Nil]));
        match self {
            Self::Reply => vec![vec![uid.to_vec(), msgpack::pack([Token::Str(ERROR_TYPE)]), report]],
            Self::Trailer => {
                let mut value = Vec::new();
                kind.operation.map_or(&Shape::Nil, |operation| &operation.reply).write_failure(&mut value);
                vec![vec![uid.to_vec(), type_frame.to_vec(), value, report]]
            }
            Self::Aside => {
                let aside =
                    Reader::new(uid).int::<i64>().ok().filter(|uid| *uid >= 0).map(|uid| {
                        vec![msgpack::pack([Token::Int((-1 - uid).into())]), type_frame.to_vec(), nil, report]
                    });
                aside.into_iter().chain([vec![uid.to_vec(), type_frame.to_vec()]]).collect()
            }
        }
    }
}

/// The call that a reply ends.
pub fn call_of(frames: &[impl Deref<Target = [u8]>]) -> Option<u64> {
    let Token::Int(uid) = msgpack::scalar(frames.first()?)? else { return None };
    let is_aside = uid < 0 && frames.len() == 4;
    u64::try_from(if is_aside { -1 - uid } else { uid }).ok()
}

/// The value in a reply to a call of type `kind`, or the failure that it reports in any of the forms.
pub fn read<'f>(dialect: Dialect, kind: &Type, frames: &'f [impl Deref<Target = [u8]>]) -> Result<Option<&'f [u8]>> {
    let corrupt = |why: &str| Status::Corrupt.error(why);
    let id = frames.get(1).and_then(|frame| Id::read(frame)).ok_or_else(|| corrupt("the reply has no valid type"))?;
    if matches!(&id, Id::Name(name) if name == ERROR_TYPE) {
        let report = frames.get(2).and_then(|frame| read_error(frame));
        return Err(report.unwrap_or_else(|| corrupt("the server sent a malformed error reply")));
    }
    let answered = dialect.identify(id);
    if answered.id != kind.id {
        return Err(corrupt(&format!("the reply is for {answered}")));
    }
    if let Some(error) = frames.get(3).and_then(|frame| read_error(frame)) {
        return Err(error);
    }
    kind.check_reply(frames.get(2).map_or(&[], |frame| &**frame)).map_err(|error| corrupt(&error.message))
}

/// Whether a status can be a call's failure.
pub fn is_failure(status: Status) -> bool {
    !matches!(status, Status::Ok | Status::Pending | Status::Partial | Status::WouldDeadlock | Status::Forked)
}

fn write_error(kind: &Type, error: &Error) -> Vec<u8> {
    let code = if error.status == Status::Unsupported { NO_HANDLER } else { &error.status.name().to_lowercase() };
    let texts = ["code", code, "operation", &kind.to_string(), "message", shorten(&error.message)];
    msgpack::pack([Token::Map(3)].into_iter().chain(texts.map(Token::Str)))
}

fn read_error(frame: &[u8]) -> Option<Error> {
    let (mut code, mut message) = (None, "");
    let mut reader = Reader::new(frame);
    let read = reader.fields(|name, reader| match name {
        "code" => reader.str().map(|text| code = Some(text)),
        "message" => reader.str().map(|text| message = shorten(text)),
        _ => reader.skip().map(drop),
    });
    let code = read.ok().and(code)?;
    let named = (0..).map_while(Status::from_code).find(|status| status.name().eq_ignore_ascii_case(code));
    let status = named.filter(|status| is_failure(*status)).or((code == NO_HANDLER).then_some(Status::Unsupported));
    Some(match status {
        Some(status) => status.error(format!("the server says: {message}")),
        None => Status::Internal.error(format!("the server says: {message} ({code:.64})")),
    })
}

fn shorten(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_ERROR_TEXT)]
}
