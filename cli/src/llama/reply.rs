//! A reply on its way to the client, and what it tells of the prompt's reuse.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming};
use hyper::http::request::Parts;
use memchr::memmem;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::upstream::Body;

/// Shows `observe` each piece before the client gets it, and drops it when the server has finished. As in the server
/// itself, a client that reads slowly has its reply kept for it, and holds no slot.
pub fn relay(mut content: Incoming, is_resumable: bool, mut observe: impl FnMut(&[u8]) + Send + 'static) -> Body {
    let (client, frames) = unbounded_channel();
    tokio::spawn(async move {
        loop {
            let frame = tokio::select! {
                biased;
                frame = content.frame() => frame,
                () = client.closed(), if !is_resumable => None,
            };
            let Some(frame) = frame else { break };
            frame.iter().filter_map(Frame::data_ref).for_each(|data| observe(data));
            let is_broken = frame.is_err();
            if (client.send(frame).is_err() && !is_resumable) || is_broken {
                break;
            }
        }
        drop(observe);
    });
    Frames(frames).boxed()
}

struct Frames(UnboundedReceiver<hyper::Result<Frame<Bytes>>>);

impl hyper::body::Body for Frames {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.0.poll_recv(context)
    }
}

/// The server goes on with such a request after its client has left.
pub fn is_resumable(request: &Parts) -> bool {
    request.headers.contains_key("x-conversation-id")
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
