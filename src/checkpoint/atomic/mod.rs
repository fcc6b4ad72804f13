//! Atomic checkpoints: ranks fill a fresh generation, and one conditional write of the manifest publishes it.
//!
//! A generation carries the number that it will have if it is committed, and can replace only the number before. So
//! once the manifest has reached its number, it has won or lost for good. That lets a prune tell what is dead from what
//! is still being saved, with no clock and no lock.

mod commit;
mod format;
mod prune;
mod save;

use std::sync::Arc;

use bytes::Bytes;

pub use self::commit::{begin, commit};
pub use self::format::Generation;
use self::format::{ARCHIVE, CUTS, Cuts, MANIFEST, Manifest};
pub use self::prune::prune;
pub use self::save::{Rank, save};
use super::paths::join;
use super::tensors::TensorSpec;
use super::tensors::catalog::{Catalog, Shard, StoredSlice, read_headers};
use super::tensors::header::Header;
use super::{corrupt, fetch, unless_missing};
use crate::fs::Fs;
use crate::runtime::{Error, Job, Result, Status};
use crate::store::Condition;
use crate::transfer::{Object, Write};

/// The metadata entry under which an open checkpoint gives its generation.
const GENERATION_METADATA: &str = "ferry.generation";
const MOST_REOPENS: usize = 100;

/// A checkpoint's folder, as one request sees it.
#[derive(Clone)]
pub(super) struct Checkpoint {
    fs: Arc<Fs>,
    folder: String,
    job: Job,
    /// The most bytes that a header or a manifest may have.
    limit: u64,
}

/// A manifest or a receipt, as it is in the store.
pub(super) struct Published {
    manifest: Manifest,
    bytes: Vec<u8>,
    version: String,
}

impl Checkpoint {
    pub fn new(fs: &Arc<Fs>, folder: &str, job: &Job, limit: u64) -> Self {
        Self { fs: fs.clone(), folder: folder.to_owned(), job: job.clone(), limit }
    }

    /// `None` before the first commit.
    pub async fn current(&self) -> Result<Option<Published>> {
        self.read(&self.object(MANIFEST)?).await
    }

    /// Moves on to a newer checkpoint if this one is pruned while its headers are being read.
    pub async fn open_latest(&self, mut current: Published) -> Result<Catalog> {
        for _ in 0..MOST_REOPENS {
            match self.open(&current.manifest).await {
                Err(error) if error.status == Status::NotFound => {
                    let generation = current.manifest.generation;
                    current = self.current().await?.filter(|now| now.manifest.generation != generation).ok_or(error)?;
                }
                result => return result,
            }
        }
        Err(Status::Conflict.error(format!("{} is pruned again and again while it is being opened", self.url())))
    }

    pub async fn open_generation(&self, generation: Generation) -> Result<Catalog> {
        let published = match self.current().await? {
            Some(current) if current.manifest.generation == generation => Some(current),
            _ => self.read(&self.object_in(generation, ARCHIVE)?).await?,
        };
        let absent = || {
            Status::NotFound.error(format!("{generation} of {} was never committed, or has been pruned", self.url()))
        };
        self.open(&published.ok_or_else(absent)?.manifest).await
    }

    async fn open(&self, manifest: &Manifest) -> Result<Catalog> {
        let (shards, headers) = self.headers(manifest).await?;
        assemble(manifest, shards, headers).map_err(|error| error.context(self.url()))
    }

    async fn headers(&self, manifest: &Manifest) -> Result<(Vec<Shard>, Vec<Header>)> {
        let folder = join(&self.folder, &manifest.generation.to_string());
        let files = manifest.shards.iter().map(|shard| Ok((join(&folder, &shard.path), Some(shard.expected()?))));
        let files = files.collect::<Result<_>>().map_err(|error| error.context(self.url()))?;
        read_headers(&self.fs.engine, files, self.limit, &self.job).await
    }

    async fn read(&self, object: &Object) -> Result<Option<Published>> {
        let Some((bytes, meta)) = unless_missing(fetch::document(object, self.limit).await)? else { return Ok(None) };
        let manifest = Manifest::parse(&bytes).map_err(|error| error.context(object.url()))?;
        Ok(Some(Published { manifest, bytes, version: meta.version }))
    }

    /// Refuses a document that could not be read back.
    async fn write(&self, object: &Object, bytes: Vec<u8>, condition: Condition) -> Result<()> {
        if bytes.len() as u64 > self.limit {
            let (url, len, limit) = (object.url(), bytes.len(), self.limit);
            return Err(Error::invalid(format!(
                "{url} would have {len} bytes, above the limit of {limit}; raise the option block_size"
            )));
        }
        let write = Write { checksum: true, single: true, condition, durable: true, ..Write::default() };
        object.write(Arc::new(Bytes::from(bytes)), write, &self.job).await.map(drop)
    }

    fn object(&self, name: &str) -> Result<Object> {
        self.fs.engine.object(&join(&self.folder, name), self.job.priority())
    }

    fn object_in(&self, generation: Generation, name: &str) -> Result<Object> {
        self.object(&format!("{generation}/{name}"))
    }

    fn url(&self) -> String {
        join(self.fs.scope.name(), &self.folder)
    }
}

/// Joins the slices that the ranks saved into whole tensors.
fn assemble(manifest: &Manifest, shards: Vec<Shard>, headers: Vec<Header>) -> Result<Catalog> {
    let mut entries = Vec::new();
    for (shard, Header { metadata, tensors }) in headers.into_iter().enumerate() {
        let fault = |what: String| corrupt(format!("{}: its {CUTS} {what:.400}", shards[shard].path));
        let cuts = metadata.get(CUTS).map(|json| serde_json::from_str::<Cuts>(json)).transpose();
        let mut cuts = cuts.map_err(|error| fault(format!("is malformed: {error}")))?.unwrap_or_default();
        for (name, mut form, offset) in tensors {
            let mut slice = None;
            if let Some(cut) = cuts.remove(&name) {
                slice = Some(cut.slice);
                let whole = TensorSpec::new(form.dtype(), cut.shape)
                    .ok()
                    .filter(|whole| whole.sliced(slice).is_ok_and(|part| part == form));
                form = whole.ok_or_else(|| fault(format!("does not fit tensor '{name:.200}'")))?;
            }
            entries.push((name, form, StoredSlice { shard, offset, slice }));
        }
    }
    let mut metadata = manifest.metadata.clone();
    metadata.insert(GENERATION_METADATA.to_owned(), manifest.generation.to_string());
    Catalog::new(shards, metadata, entries)
}
