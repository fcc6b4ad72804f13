//! A reply on its way to the client, and what it tells of the prompt's reuse.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::http::request::Parts;
use memchr::memmem;

/// Keeps `T` until the server has finished, and shows it each piece before the client gets it.
pub struct Reply<T: Send + 'static> {
    parts: Option<(Incoming, T)>,
    observe: fn(&mut T, &[u8]),
    is_resumable: bool,
}

impl<T: Send + 'static> Reply<T> {
    pub fn new(content: Incoming, observer: T, observe: fn(&mut T, &[u8]), is_resumable: bool) -> Self {
        Self { parts: Some((content, observer)), observe, is_resumable }
    }
}

/// The server goes on with such a request after its client has left.
pub fn is_resumable(request: &Parts) -> bool {
    request.headers.contains_key("x-conversation-id")
}

impl<T: Send + Unpin + 'static> Body for Reply<T> {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        let Some((content, observer)) = &mut this.parts else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(content).poll_frame(context));
        match &frame {
            Some(Ok(frame)) => (this.observe)(observer, frame.data_ref().map_or(&[], |data| data)),
            _ => this.parts = None,
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.parts.as_ref().map_or(SizeHint::with_exact(0), |(content, _)| content.size_hint())
    }
}

impl<T: Send + 'static> Drop for Reply<T> {
    fn drop(&mut self) {
        let Some((mut content, mut observer)) = self.parts.take().filter(|_| self.is_resumable) else { return };
        let observe = self.observe;
        tokio::spawn(async move {
            while let Some(Ok(frame)) = content.frame().await {
                observe(&mut observer, frame.data_ref().map_or(&[], |data| data));
            }
        });
    }
}

/// Quotes are escaped inside JSON strings, so generated text matches none of these.
const COUNTS: [&str; 8] = [
    "\"cache_n\":",
    "\"cached_tokens\":",
    "\"cache_read_input_tokens\":",
    "\"prompt_n\":",
    "\"input_tokens\":",
    "\"predicted_n\":",
    "\"output_tokens\":",
    "\"prompt_tokens\":",
];
const ENDS: [&str; 4] =
    ["\"stop\":true", "\"finish_reason\":\"", "\"type\":\"message_delta\"", "\"type\":\"response.completed\""];
/// More than a name and its number, which may be split between two pieces.
const OVERLAP: usize = 64;

/// The server's own counts of tokens, in whichever API's words.
#[derive(Default)]
pub struct Usage {
    counts: [Option<u64>; COUNTS.len()],
    tail: Vec<u8>,
    pub has_ended: bool,
}

impl Usage {
    pub fn read(&mut self, piece: &[u8]) {
        self.tail.extend_from_slice(piece);
        for (name, count) in COUNTS.iter().zip(&mut self.counts) {
            let Some(at) = memmem::rfind(&self.tail, name.as_bytes()) else { continue };
            let digits = self.tail[at + name.len()..].split(|byte| !byte.is_ascii_digit()).next().unwrap_or_default();
            *count = String::from_utf8_lossy(digits).parse().ok().or(*count);
        }
        self.has_ended |= ENDS.iter().any(|end| memmem::find(&self.tail, end.as_bytes()).is_some());
        self.tail.drain(..self.tail.len().saturating_sub(OVERLAP));
    }

    /// The prompt's tokens that were reused, and all of them.
    pub fn prompt(&self) -> Option<(u64, u64)> {
        match self.counts {
            [Some(reused), _, _, Some(new), ..] | [_, _, Some(reused), _, Some(new), ..] => {
                Some((reused, reused.saturating_add(new)))
            }
            [_, Some(reused), _, _, Some(all), ..] | [_, Some(reused), .., Some(all)] => Some((reused, all)),
            _ => None,
        }
    }

    pub fn generated(&self) -> u64 {
        let [.., predicted, output, _] = self.counts;
        predicted.or(output).unwrap_or_default()
    }
}
