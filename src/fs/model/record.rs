//! The record that lets a snapshot be trusted without its store.
//!
//! A record is named by a digest of its snapshot's file names, sizes and times. So it can be written before the snapshot
//! appears, and no longer applies once anything in that has changed.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::layout::{Layout, write_if_changed};
use super::mode::Selection;
use super::revision::digest_of;
use crate::disk::{self, at};
use crate::fs::tree::Transfer;
use crate::runtime::Result;

const VERSION: u32 = 2;
const MAX_BYTES: u64 = 256 << 20;
const SUFFIX: &str = ".json";

pub struct Pulled {
    pub hash: String,
    pub identity: String,
}

/// One URL means another place on each server.
#[derive(Deserialize, PartialEq, Serialize)]
pub struct Origin {
    url: String,
    /// Version 1 did not record it.
    endpoint: Option<String>,
}

impl Origin {
    pub fn of(transfer: &Transfer) -> Self {
        Self { url: transfer.url(), endpoint: Some(transfer.fs.engine.capabilities().endpoint.clone()) }
    }
}

#[derive(Deserialize, Serialize)]
struct Record {
    version: u32,
    #[serde(flatten)]
    origin: Origin,
    identity: String,
    /// The model's files that the snapshot does not have.
    lacks: Vec<String>,
}

impl Record {
    fn read(path: &Path) -> Option<Self> {
        serde_json::from_slice(&disk::read_regular(path, MAX_BYTES).ok()?)
            .ok()
            .filter(|it: &Self| it.version <= VERSION)
    }
}

fn digest_of_folder(folder: &Path) -> Result<String> {
    let mut names = disk::tree::walk(folder)?;
    names.sort_unstable();
    let row = |name: &PathBuf| {
        let file = at(folder, folder.join(name).metadata())?;
        Ok(format!("{}\0{}\0{}.{}\0", name.display(), file.len(), file.mtime(), file.mtime_nsec()))
    };
    Ok(digest_of(names.iter().map(row).collect::<Result<Vec<_>>>()?))
}

impl Layout {
    /// `folder` is, or is about to be, the snapshot. Returns the record's path.
    pub fn write_record(
        &self,
        pulled: &Pulled,
        folder: &Path,
        origin: Origin,
        lacks: Vec<String>,
        durable: bool,
    ) -> Result<PathBuf> {
        let path = self.notes_of(&pulled.hash).join(digest_of_folder(folder)? + SUFFIX);
        let record = Record { version: VERSION, origin, identity: pulled.identity.clone(), lacks };
        write_if_changed(&path, serde_json::json!(record).to_string().as_bytes(), durable).map(|()| path)
    }

    /// Whether the snapshot `hash` was pulled as the model `identity`, if a record says. Version 1 made identities otherwise.
    pub fn is_pull_of(&self, hash: &str, identity: &str) -> Option<bool> {
        let records = self.records_of(hash).into_iter().filter_map(|path| Record::read(&path));
        records.filter(|record| record.version == VERSION).map(|record| record.identity == identity).min()
    }

    pub fn records_of(&self, hash: &str) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.notes_of(hash)).into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter(|path| path.to_string_lossy().ends_with(SUFFIX)).collect()
    }

    /// The files that the snapshot's last pull left in the store.
    pub fn lacks(&self, hash: &str) -> HashSet<String> {
        self.records_of(hash).iter().filter_map(|path| Record::read(path)).flat_map(|record| record.lacks).collect()
    }

    /// `None` unless the snapshot came from `origin`, is as its pull left it, and has all that is asked for.
    pub fn whole_copy(&self, hash: String, origin: &Origin, asked: &Selection) -> Option<Pulled> {
        let record = Record::read(&self.notes_of(&hash).join(digest_of_folder(&self.snapshot(&hash)).ok()? + SUFFIX))?;
        let fits = record.origin == *origin && !record.lacks.iter().any(|name| asked.takes(name));
        fits.then_some(Pulled { hash, identity: record.identity })
    }
}
