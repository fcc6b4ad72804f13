//! Which of a folder's files make a model, and whether they are one whole revision of it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use super::marker::{check_not_pushing, marked_folder};
use super::mode::Mode;
use super::shard_names;
use crate::disk;
use crate::fs::tree::{Files, Transfer, is_inside};
use crate::runtime::{Error, Result, Status, decode};

pub const INDEX_SUFFIX: &str = ".index.json";
const MAX_INDEX_BYTES: u64 = 256 << 20;

/// False for what tools keep beside a model. A clone's `.git` has its owner's token, and another copy of the weights.
pub fn is_of_model(name: &str) -> bool {
    ![".git/", ".cache/huggingface/", ".ferry/", "lost+found/"].iter().any(|folder| is_inside(name, folder))
}

/// In a cache's folder, such a file belongs to another model than the snapshots hold, as after a save into that folder.
pub fn is_beside_snapshots(name: &str) -> bool {
    !name.contains('/') && (Mode::of(name) == Mode::Full || name.ends_with("config.json"))
}

/// Leaves only the model's own files.
pub fn keep_model(files: &mut Files, url: &str) -> Result<()> {
    for (folder, marker) in files.iter().filter_map(|(name, meta)| Some((marked_folder(name)?, meta))) {
        check_not_pushing(Some(marker.size), &[url, folder].concat())?;
    }
    files.retain(|name, _| is_of_model(name));
    Ok(())
}

impl Transfer {
    /// With its hash objects.
    pub async fn model_files(&self) -> Result<Files> {
        let mut files = self.listing().await?.files;
        keep_model(&mut files, &self.url()).map(|()| files)
    }

    /// A listing is no snapshot: a push can begin between two of its pages. `listed` is the `digest` of the first.
    pub async fn check_still(&self, listed: &str) -> Result<()> {
        if digest(&self.model_files().await?) == listed {
            return Ok(());
        }
        Err(Status::Conflict.error(format!("{} changed while it was being pulled", self.url())))
    }
}

/// Of the name, size and version of each file.
pub fn digest(files: &Files) -> String {
    digest_of(files.iter().map(|(name, meta)| format!("{name}\0{}\0{}\0", meta.size, meta.revision())))
}

pub fn digest_of(rows: impl IntoIterator<Item = String>) -> String {
    let mut hasher = blake3::Hasher::new();
    rows.into_iter().for_each(|row| _ = hasher.update(row.as_bytes()));
    hasher.finalize().to_hex()[..32].to_owned()
}

/// Refuses weights among `wanted` that are numbered as N of M, unless the source `has` all M.
pub fn check_parts<'a>(wanted: impl Iterator<Item = &'a str>, has: impl Fn(&str) -> bool) -> Result<()> {
    let mut checked = BTreeSet::new();
    for name in wanted.filter(|name| Mode::of(name) == Mode::Full) {
        let Some(mut parts) = shard_names::parts_of(name, &has) else { continue };
        if parts.clone().next().is_some_and(|first| checked.insert(first))
            && let Some(absent) = parts.find(|part| !has(part))
        {
            return Err(missing(&absent, name));
        }
    }
    Ok(())
}

/// Refuses a local `folder` that lacks a file that an index names, unless that `is_left_out`. Beside other weights, an index
/// whose files are all absent belongs to another format. It blocks.
pub fn check_indexes(folder: &Path, names: &BTreeSet<String>, is_left_out: impl Fn(&str) -> bool) -> Result<()> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let has_weights = names.iter().any(|name| Mode::of(name) == Mode::Full);
    for index in names.iter().filter(|name| name.ends_with(INDEX_SUFFIX)) {
        let bytes = disk::read_regular(&folder.join(index), MAX_INDEX_BYTES)?;
        let Ok(Index { weight_map }) = serde_json::from_str(&decode(&bytes)) else { continue };
        let parts: BTreeSet<_> = weight_map.values().map(|file| [folder_of(index), file].concat()).collect();
        if (!has_weights || parts.iter().any(|part| names.contains(part)))
            && let Some(absent) = parts.iter().find(|part| !names.contains(*part) && !is_left_out(part))
        {
            return Err(missing(absent, index));
        }
    }
    Ok(())
}

/// Nothing, or text that ends in `/`.
pub fn folder_of(name: &str) -> &str {
    &name[..name.rfind('/').map_or(0, |slash| slash + 1)]
}

fn missing(part: &str, beside: &str) -> Error {
    Status::NotFound.error(format!("{part} is missing, and belongs with {beside}"))
}
