//! Turns S3's error replies into statuses, by their HTTP status and service code.

use std::fmt::Write;

use http::response::Parts;
use http::{Response, StatusCode};
use quick_xml::events::Event;
use serde::Deserialize;

use super::malformed;
use crate::runtime::{Error, Result, Retry, Status};
use crate::store::http::Download;

const MAX_ERROR_BODY: usize = 64 << 10;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Body {
    code: String,
    message: String,
    request_id: String,
}

pub struct Failure {
    status: StatusCode,
    body: Body,
}

impl Failure {
    pub async fn read(response: Response<Download>) -> Self {
        let (head, body) = response.into_parts();
        // The status still says enough if the body is cut short, or is a proxy's HTML.
        Self::new(&head, &body.bytes(MAX_ERROR_BODY).await.unwrap_or_default())
    }

    fn new(head: &Parts, document: &[u8]) -> Self {
        let mut body: Body = quick_xml::de::from_reader(document).unwrap_or_default();
        // A reply to HEAD has no body.
        for (field, header) in [(&mut body.request_id, "x-amz-request-id"), (&mut body.code, "x-minio-error-code")] {
            if field.is_empty() {
                *field = head.headers.get(header).and_then(|value| value.to_str().ok()).unwrap_or_default().to_owned();
            }
        }
        Self { status: head.status, body }
    }

    /// Without the right to list a bucket, S3 denies access to a key that is merely missing.
    pub fn may_hide_a_missing_key(&self) -> bool {
        self.status == StatusCode::FORBIDDEN && matches!(&*self.body.code, "" | "AccessDenied")
    }

    pub fn error(&self) -> Error {
        let (status, retry) = self.classify();
        let Body { code, message, request_id } = &self.body;
        let mut text = format!("HTTP {}", self.status.as_u16());
        for (before, part, after) in [(" ", code, ""), (": ", message, ""), (" (request id ", request_id, ")")] {
            if !part.is_empty() {
                let _ = write!(text, "{before}{part:.300}{after}");
            }
        }
        status.error(text).with_retry(retry)
    }

    fn classify(&self) -> (Status, Retry) {
        match (self.status.as_u16(), &*self.body.code) {
            (_, "SlowDown") | (429 | 503, _) => (Status::Unavailable, Retry::Throttled),
            (_, "RequestTimeout" | "IncompleteBody" | "InternalError") | (408, _) => {
                (Status::Unavailable, Retry::Backoff)
            }
            (_, "ConditionalRequestConflict" | "OperationAborted") => (Status::Conflict, Retry::Backoff),
            // A misspelt bucket must not look like an empty cache.
            (_, "NoSuchBucket") => (Status::Invalid, Retry::Never),
            (_, "NoSuchUpload" | "PreconditionFailed") | (409 | 412, _) => (Status::Conflict, Retry::Never),
            (_, "AccessDenied" | "ExpiredToken" | "InvalidToken") | (401 | 403 | 407, _) => {
                (Status::Denied, Retry::Never)
            }
            (404, _) => (Status::NotFound, Retry::Never),
            (416, _) => (Status::SizeMismatch, Retry::Never),
            (405 | 501, _) => (Status::Unsupported, Retry::Never),
            (300..=499, _) => (Status::Invalid, Retry::Never),
            _ => (Status::Unavailable, Retry::Backoff),
        }
    }
}

/// Passes a successful reply only if it is a whole XML document with the expected root.
pub fn check_document(head: &Parts, document: &[u8], expected: &str) -> Result<()> {
    match root_of(document) {
        Some(root) if root == expected => Ok(()),
        Some(root) if root == "Error" => Err(Failure::new(head, document).error()),
        _ => Err(malformed(&format!("no whole {expected} document"))),
    }
}

fn root_of(document: &[u8]) -> Option<String> {
    let mut reader = quick_xml::Reader::from_str(str::from_utf8(document).ok()?);
    loop {
        match reader.read_event().ok()? {
            Event::Start(root) => {
                reader.read_to_end(root.name()).ok()?;
                return Some(root.local_name().as_ref().to_owned());
            }
            Event::Eof => return None,
            _ => {}
        }
    }
}
