//! Deleting and renaming files. All of it blocks, and nothing changes once the caller has gone.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::{Role, describe_file, is_missing, open};
use crate::disk::{self, Access, Commit, sidecar_of};
use crate::runtime::{Result, Status};

pub fn delete(root: &Path, path: &Path, version: Option<&str>, commit: &Commit) -> Result<()> {
    let is_meant = |path: &Path| path.metadata().is_ok_and(|found| Some(&*describe_file(&found).version) == version);
    let remove =
        || if version.is_some() { disk::remove_if(path, is_meant) } else { fs::remove_file(path).map(|()| true) };
    match commit.run(remove) {
        Ok(false) => return Err(Status::Conflict.error("it has changed")),
        Err(error) if !is_missing(&error) => return Err(error.into()),
        _ => {}
    }
    // A put may have written it since.
    let _ = commit.run(|| if path.exists() { Ok(()) } else { fs::remove_file(sidecar_of(path)) });
    prune_parents(root, path, commit);
    Ok(())
}

/// `None` if it takes a copy: across mounts, for a link, whose meaning depends on its place, with a sidecar, or onto the
/// file itself.
pub fn rename(root: &Path, from: &Path, to: &Path, commit: &Commit) -> Result<Option<u64>> {
    let (file, found, _) = open(from, Role::Plain)?;
    let is_same = to.metadata().is_ok_and(|other| (other.dev(), other.ino()) == (found.dev(), found.ino()));
    let is_special = to.metadata().is_ok_and(|other| !other.is_file() && !other.is_dir());
    if from.is_symlink() || is_same || is_special || [from, to].iter().any(|path| sidecar_of(path).exists()) {
        return Ok(None);
    }
    // Or a power cut could leave an empty file in place of the old target.
    disk::synced(file.sync_all())?;
    let renamed = disk::into_folder_of(to, Access::ByUmask, || commit.run(|| fs::rename(from, to)));
    match renamed.inspect_err(|_| prune_parents(root, to, commit)) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => return Ok(None),
        Err(error) if error.kind() == ErrorKind::NotFound => return Err(Status::NotFound.error("no such file")),
        result => result.map_err(disk::write_error)?,
    }
    disk::sync_folder_of(to)?;
    prune_parents(root, from, commit);
    Ok(Some(found.len()))
}

/// An object store has no empty folders.
fn prune_parents(root: &Path, path: &Path, commit: &Commit) {
    path.ancestors().skip(1).find(|folder| *folder == root || commit.run(|| fs::remove_dir(folder)).is_err());
}
