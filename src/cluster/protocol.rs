//! What the HTTP client and server share beyond TensorRT-LLM's five routes: the long poll, and the bearer token.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::backend::Position;
use crate::runtime::{Error, Options, Result};

pub const WATCH_PATH: &str = "/ferry/v1/watch";

/// The `result` of a long poll.
#[derive(Serialize, Deserialize)]
pub struct Update<Text> {
    /// To be sent back with the next poll.
    pub cursor: String,
    /// The events are the whole prefix, and replace what the client holds.
    pub snapshot: bool,
    /// A key and its value, which is null once the key is gone.
    pub events: Vec<(Text, Option<Text>)>,
}

impl Position {
    pub fn to_cursor(self) -> String {
        format!("{:x}-{}", self.epoch, self.revision)
    }

    pub fn from_cursor(cursor: &str) -> Option<Self> {
        let (epoch, revision) = cursor.split_once('-')?;
        Some(Self { epoch: u64::from_str_radix(epoch, 16).ok()?, revision: revision.parse().ok()? })
    }
}

/// An empty one is refused, because it is most likely an unset variable, and would leave the server open.
pub fn token(options: &mut Options) -> Result<Option<Arc<str>>> {
    match options.text("token") {
        Some(token) if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) => {
            Err(Error::option("token", "must be printable ASCII without spaces or line ends, and not empty"))
        }
        token => Ok(token.map(Arc::from)),
    }
}
