//! Object stores behind one trait. A store makes one attempt at each call; `transfer` does the rest.

mod cloud;
mod credential_cache;
mod file;
mod foreign_reply;
mod listing;
mod mem;
mod open;
pub mod s3;
mod url;

use std::ops::Range;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{Stream, StreamExt};

pub use self::file::{Checksums, Role, describe_file};
#[cfg(test)]
pub use self::open::open;
pub use self::open::{Opener, set_up};
pub use self::url::{Location, Scheme};
use crate::disk::Access;
use crate::memory::ByteStream;
use crate::net::Download;
pub use crate::net::Payload;
use crate::runtime::units::{GIB, MIB};
use crate::runtime::{Result, Status};

/// The user metadata entry that holds an object's checksum.
pub const CHECKSUM_NAME: &str = "ferry-crc";
/// And the one that holds the checksums of a chunk's layers.
pub const LAYERS_NAME: &str = "ferry-layers";

/// S3's limits, which every store follows, so that what works on one works on all.
pub const MAX_KEY_BYTES: usize = 1024;
pub const MAX_PARTS: u64 = 10_000;
pub const MAX_PART: u64 = 5 * GIB;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Meta {
    pub size: u64,
    /// Changes whenever the content does. Empty if the server gives none.
    pub version: String,
    /// Milliseconds since 1970, or 0.
    pub modified_ms: i64,
    /// The text of `CHECKSUM_NAME`. Listings leave it out.
    pub checksum: Option<String>,
    /// The text of `LAYERS_NAME`. Listings leave it out.
    pub layers: Option<String>,
    /// A local file's ctime, which alone shows that `cp -p` overwrote it. It is no part of the version, since a new hard
    /// link moves it too, and must not fail a read that is under way.
    pub changed: Option<SystemTime>,
    /// Who can read it, if it is a local file.
    pub access: Access,
}

impl Meta {
    /// Text that differs between any two contents that the name has had.
    pub fn revision(&self) -> String {
        let version =
            if self.version.is_empty() { &format!("@{}", self.modified_ms) } else { self.version.trim_matches('"') };
        match self.changed.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()) {
            Some(changed) => format!("{version}-{:x}", changed.as_nanos()),
            None => version.to_owned(),
        }
    }

    /// Some servers quote a tag in a header and not in a listing.
    pub fn is_version(&self, version: &str) -> bool {
        self.version.trim_matches('"') == version.trim_matches('"')
    }
}

pub struct Reply {
    pub meta: Meta,
    /// What `body` claims to carry. A server that ignores ranges makes this more than was asked for.
    pub range: Range<u64>,
    pub body: Body,
}

pub enum Body {
    Frames(ByteStream),
    /// It can be received straight into its destination.
    Http(Box<Download>),
}

impl Stream for Body {
    type Item = Result<Bytes>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        match self.get_mut() {
            Self::Frames(frames) => frames.poll_next_unpin(cx),
            Self::Http(download) => download.poll_next_unpin(cx),
        }
    }
}

impl Body {
    pub fn new(frames: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Self {
        Self::Frames(frames.boxed())
    }
}

/// A write that does not meet its condition gives `Conflict`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Condition {
    #[default]
    Always,
    Absent,
    Version(String),
}

impl Condition {
    /// For stores that check it themselves.
    fn check(&self, current_version: Option<&str>) -> Result<()> {
        match self {
            Self::Absent if current_version.is_some() => Err(Status::Conflict.error("it exists already")),
            Self::Version(expected) if current_version != Some(expected) => {
                Err(Status::Conflict.error("it has changed"))
            }
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Put {
    pub checksum: Option<String>,
    pub layers: Option<String>,
    pub condition: Condition,
    /// Survive a power cut. Remote stores always do.
    pub durable: bool,
    /// Who may read it, if it becomes a local file.
    pub access: Access,
    /// Its checksums come from another object.
    pub is_copy: bool,
}

impl Put {
    /// The original may be deleted next, so the copy is durable.
    pub fn copy_of(meta: &Meta) -> Self {
        Self {
            checksum: meta.checksum.clone(),
            layers: meta.layers.clone(),
            condition: Condition::Always,
            durable: true,
            access: meta.access,
            is_copy: true,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct List {
    /// Plain text that the names start with. It need not end at a `/`.
    pub prefix: String,
    /// Otherwise names are cut after the next `/`, and given once, as folders.
    pub recursive: bool,
    /// `Page::next` of the page before.
    pub token: Option<String>,
    /// A page may be shorter, and yet not be the last.
    pub limit: usize,
}

#[derive(Debug, Default)]
pub struct Page {
    /// Whole names. One that ends in `/` has no `Meta` if it is a folder, and has one if it is a marker object.
    pub entries: Vec<(String, Option<Meta>)>,
    pub next: Option<String>,
}

/// What an operator may want to know of a store, by name, as far as it is known by now. It holds no secret.
pub type Facts = Vec<(&'static str, String)>;

/// How a store differs from others, for those who use it.
pub struct Capabilities {
    /// Calls cross a network, where a second try can overtake a slow first one.
    pub is_remote: bool,
    /// Objects are plain files under this folder, which other programs may use as such.
    pub local_root: Option<PathBuf>,
    /// The server, if one was chosen: a URL means another place on each.
    pub endpoint: String,
    /// Larger objects are copied in parts, with `Upload::copy_part`.
    pub copy_limit: u64,
    /// The least size of a part other than the last.
    pub min_part: u64,
    pub max_part: u64,
    /// All parts but the last must have one size.
    pub has_equal_parts: bool,
    /// An upload that completes makes the others of that name give `Conflict`.
    pub drops_rival_uploads: bool,
}

impl Default for Capabilities {
    fn default() -> Self {
        Self {
            is_remote: false,
            local_root: None,
            endpoint: String::new(),
            copy_limit: u64::MAX,
            min_part: 5 * MIB,
            max_part: MAX_PART,
            has_equal_parts: false,
            drops_rival_uploads: false,
        }
    }
}

/// Paths are relative to the bucket, and have passed `check_path`.
#[async_trait]
pub trait Store: Send + Sync {
    /// Refuses a name that this store could not keep exactly as given.
    fn check_path(&self, _path: &str) -> Result<()> {
        Ok(())
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn facts(&self) -> Facts {
        Facts::new()
    }

    /// True while a put or a part needs `Payload::md5`. A refusal can make it so.
    fn wants_md5(&self) -> bool {
        false
    }

    /// `range` is not empty, and is clipped to the object. A store may refuse another `version` with `Conflict`.
    async fn get(&self, path: &str, range: Range<u64>, version: Option<&str>) -> Result<Reply>;

    async fn head(&self, path: &str) -> Result<Meta>;

    /// Publishes the whole object or nothing, and returns its version.
    async fn put(&self, path: &str, payload: Payload, put: &Put) -> Result<String>;

    async fn begin_upload(&self, path: &str, put: &Put) -> Result<Arc<dyn Upload>>;

    /// Copies the version of `from` that `meta` describes, with its checksum, without moving it through the caller.
    async fn copy(&self, from: &str, meta: &Meta, to: &str) -> Result<()>;

    /// Succeeds if the object was missing, too. A store that can spares any other `version`, and gives `Conflict`.
    async fn delete(&self, path: &str, version: Option<&str>) -> Result<()>;

    /// Moves an object in one step, and gives its size. `None` if that takes a copy and a delete.
    async fn rename(&self, _from: &str, _to: &str) -> Result<Option<u64>> {
        Ok(None)
    }

    async fn list(&self, list: &List) -> Result<Page>;

    /// Removes a folder with all that is in it, unfinished files included. False if the store has no such call.
    async fn remove_folder(&self, _path: &str) -> Result<bool> {
        Ok(false)
    }
}

/// An object that is written in parts, in any order and more than once, and appears on `complete`.
#[async_trait]
pub trait Upload: Send + Sync {
    /// `index` counts from 0, and `offset` is where the part starts in the object. Returns a tag for `complete`.
    async fn put_part(&self, index: usize, offset: u64, payload: Payload) -> Result<String>;

    /// Like `put_part`, from a range of another object. Only a store with a `copy_limit` needs it.
    async fn copy_part(&self, _index: usize, _from: &str, _meta: &Meta, _range: Range<u64>) -> Result<String> {
        Err(Status::Unsupported.error("this store cannot copy part of an object"))
    }

    /// Whether a part has any size, and waits for no network.
    async fn is_on_local_disk(&self) -> bool {
        false
    }

    /// Takes the tag of every part, in order, and returns the object's version.
    async fn complete(&self, tags: &[String]) -> Result<String>;

    async fn abort(&self) -> Result<()>;
}

/// The part of `range` that an object of `size` bytes has.
pub fn clip(range: &Range<u64>, size: u64) -> Range<u64> {
    range.start.min(size)..range.end.min(size)
}

fn unix_ms(time: SystemTime) -> i64 {
    time.duration_since(std::time::UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}
