//! From a path to its shards. Known names are tried before a listing, which not every reader is allowed to make.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;

use super::catalog::{Catalog, StoredSlice, read_headers};
use super::header::Metadata;
use crate::checkpoint::atomic::{Checkpoint, Generation};
use crate::checkpoint::paths::join;
use crate::checkpoint::{corrupt, fetch, unless_missing};
use crate::disk::check_relative;
use crate::fs::model::marker::{PUSH_MARKER, check_not_pushing};
use crate::fs::model::shard_names;
use crate::fs::{Fs, Patterns};
use crate::runtime::{Job, Result, Status, decode};

const SHARD_SUFFIX: &str = ".safetensors";
const INDEX_SUFFIX: &str = ".safetensors.index.json";

#[derive(Deserialize)]
struct Index {
    /// The file of each tensor.
    weight_map: BTreeMap<String, String>,
}

pub struct Search<'a> {
    pub fs: &'a Arc<Fs>,
    pub job: &'a Job,
    pub limit: u64,
    /// If it has any, a folder's shards are the files that they select, whatever else is there.
    pub include: &'a Patterns,
}

impl Search<'_> {
    pub async fn open(&self, path: &str, generation: Option<Generation>) -> Result<Catalog> {
        let checkpoint = Checkpoint::new(self.fs, path, self.job, self.limit);
        if let Some(generation) = generation {
            return checkpoint.open_generation(generation).await;
        }
        if path.ends_with(SHARD_SUFFIX) {
            return self.shards(vec![path.to_owned()], &BTreeMap::new()).await;
        }
        if path.ends_with(".json") {
            return self.indexed(path, self.document(path).await?).await;
        }
        if !self.include.is_empty() {
            return self.listed(path).await;
        }
        let usual_index = join(path, &format!("model{INDEX_SUFFIX}"));
        // Without the right to list, S3 denies access to a manifest that is merely missing.
        match tokio::join!(checkpoint.current(), self.document(&usual_index)) {
            (Ok(Some(current)), _) => checkpoint.open_latest(current).await,
            (Err(error), index) if error.status != Status::Denied || index.is_err() => Err(error),
            (_, index) => match unless_missing(index)? {
                Some(index) => self.unrivalled(&usual_index, index).await,
                None => self.listed(path).await,
            },
        }
    }

    async fn document(&self, path: &str) -> Result<Vec<u8>> {
        Ok(fetch::document(&self.fs.engine.object(path, self.job.priority())?, self.limit).await?.0)
    }

    /// Refuses an index that has an unsharded copy beside it, since either could be left over from older weights.
    async fn unrivalled(&self, path: &str, index: Vec<u8>) -> Result<Catalog> {
        let single = path.trim_end_matches(".index.json");
        let object = self.fs.engine.object(single, self.job.priority())?;
        let (catalog, rival) = tokio::join!(self.indexed(path, index), object.stat());
        let is_named = catalog.as_ref().is_ok_and(|catalog| catalog.shards.iter().any(|shard| shard.path == single));
        match rival {
            Err(error) if !matches!(error.status, Status::NotFound | Status::Denied) => Err(error),
            Ok(_) if !is_named && catalog.is_ok() => Err(Status::Conflict
                .error(format!("{} is not among the files of its index; open one of the two by name", object.url()))),
            _ => catalog,
        }
    }

    async fn indexed(&self, path: &str, index: Vec<u8>) -> Result<Catalog> {
        let fault = |text: String| corrupt(format!("{}: {text:.600}", join(self.fs.scope.name(), path)));
        let index: Index =
            serde_json::from_str(&decode(&index)).map_err(|error| fault(format!("the index is malformed: {error}")))?;
        let (folder, mut homes) = (path.rsplit_once('/').map_or("", |(folder, _)| folder), index.weight_map);
        if homes.is_empty() {
            return Err(fault("the index names no tensors".to_owned()));
        }
        for file in homes.values_mut() {
            check_relative(file)
                .map_err(|error| fault(format!("'{file:.200}' is not inside the index's folder: {error}")))?;
            *file = join(folder, file);
        }
        let files: BTreeSet<_> = homes.values().cloned().collect();
        let catalog = self.shards(files.into_iter().collect(), &homes).await.map_err(|error| match error.status {
            Status::NotFound => error.context(format_args!(
                "the index {} names a file that is missing (if it is left from other weights, the option include passes over it)",
                join(self.fs.scope.name(), path)
            )),
            _ => error,
        })?;
        match homes.iter().find(|(name, _)| catalog.find(name).is_none()) {
            Some((name, file)) => Err(fault(format!("tensor '{name:.200}' is not in {file}, where the index puts it"))),
            None => Ok(catalog),
        }
    }

    async fn listed(&self, folder: &str) -> Result<Catalog> {
        // Hidden files are left out, since macOS puts a ._NAME beside each file that it copies.
        let prefix = join(folder, "");
        let keep = |name: String| {
            let own = &name[prefix.len()..];
            let is_known = match self.include.is_empty() {
                true => own.ends_with(SHARD_SUFFIX) || own.ends_with(INDEX_SUFFIX),
                false => own.ends_with(SHARD_SUFFIX) && self.include.selects(own),
            };
            (is_known && !own.starts_with('.')).then_some(name)
        };
        let names = self.fs.engine.names(prefix.clone(), false, self.fs.max_files, self.job.priority(), keep).await?;
        let (indexes, files): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| name.ends_with(INDEX_SUFFIX));
        let url = join(self.fs.scope.name(), folder);
        match &indexes[..] {
            [index] => self.unrivalled(index, self.document(index).await?).await,
            _ if files.is_empty() => Err(Status::NotFound.error(match self.include.is_empty() {
                true => format!("{url} holds no committed checkpoint and no {SHARD_SUFFIX} file"),
                false => format!("no {SHARD_SUFFIX} file in {url} matches the option include"),
            })),
            _ => {
                let stems = files.iter().map(|file| &file[prefix.len()..file.len() - SHARD_SUFFIX.len()]);
                shard_names::check(stems).map_err(|error| error.context(url))?;
                self.shards(files, &BTreeMap::new()).await
            }
        }
    }

    /// A tensor that has a home in `homes` is taken from that file only.
    async fn shards(&self, files: Vec<String>, homes: &BTreeMap<String, String>) -> Result<Catalog> {
        // One file is of one revision.
        let folder = files.get(1).map(|file| file.rsplit_once('/').map_or("", |(folder, _)| folder).to_owned());
        let files = files.into_iter().map(|path| (path, None)).collect();
        let read = read_headers(&self.fs.engine, files, self.limit, self.job).await;
        // Afterwards: loads are pinned to these versions, so they notice a push that begins later.
        if let Some(folder) = folder {
            match self.fs.engine.object(&join(&folder, PUSH_MARKER), self.job.priority())?.stat().await {
                Err(error) if matches!(error.status, Status::NotFound | Status::Denied) => {}
                marker => check_not_pushing(Some(marker?.size), &join(self.fs.scope.name(), &folder))?,
            }
        }
        let (shards, headers) = read?;
        let (mut metadata, mut entries) = (Metadata::new(), Vec::new());
        for (shard, header) in headers.into_iter().enumerate().rev() {
            metadata.extend(header.metadata);
            let at_home = header
                .tensors
                .into_iter()
                .filter(|(name, ..)| homes.get(name).is_none_or(|home| *home == shards[shard].path));
            entries
                .extend(at_home.map(|(name, form, offset)| (name, form, StoredSlice { shard, offset, slice: None })));
        }
        Catalog::new(shards, metadata, entries).map_err(|error| error.context(self.fs.scope.name()))
    }
}
