//! Removes the snapshots that nobody uses. Each has a file whose time is that of its last use, and on which its users hold
//! a shared `flock`.

use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;

use super::hash;
use super::layout::Layout;
use crate::disk::{self, at, open_regular, unless_missing};
use crate::fs::Fs;
use crate::fs::tree::Transfer;
use crate::runtime::{Error, Job, Result, Status};

/// Each takes a descriptor.
const MAX_HELD: NonZeroUsize = NonZeroUsize::new(16).unwrap();

/// For each model's folder, the snapshot that a handle pulled last.
pub struct HeldSnapshots(Mutex<LruCache<PathBuf, File>>);

impl Default for HeldSnapshots {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_HELD)))
    }
}

impl HeldSnapshots {
    /// Holds the snapshot while `check` looks at it, and from then on if that gives something. Where the lock cannot be had,
    /// as on a mount without locks, no prune gets its own either.
    pub(super) fn hold_if<T>(&self, layout: &Layout, hash: &str, check: impl FnOnce() -> Option<T>) -> Option<T> {
        let file = layout.mark_used(hash).filter(|file| file.try_lock_shared().is_ok());
        check().inspect(|_| drop(file.and_then(|file| self.0.lock().push(layout.root.clone(), file))))
    }
}

impl Fs {
    /// Prunes the model that was pulled into `folder` of this local filesystem.
    pub async fn prune_snapshots(
        self: Arc<Self>,
        folder: &str,
        unused_for: Duration,
        is_dry_run: bool,
        job: Job,
    ) -> Result<Vec<String>> {
        if self.engine.capabilities().local_root.is_none() {
            return Err(Error::option("snapshots_unused_for", "needs a pulled model's local directory"));
        }
        let layout = Layout::new(Path::new("/").join(&self.location.path).join(folder.trim_start_matches('/')));
        let mut transfer = Transfer::new(self, "", &layout.root, false, job)?;
        let absent = Status::NotFound.error(format!("{} has no refs/main", layout.root.display()));
        transfer.on_disk(layout.with(Layout::main)).await?.ok_or(absent)?;
        transfer.lock(layout.lock_file()).await?;
        transfer.on_disk(move || layout.prune("", unused_for, is_dry_run)).await
    }
}

impl Layout {
    fn open_use_file(&self, hash: &str) -> Result<File> {
        let path = self.notes_of(hash).join("used");
        let created = disk::make_parent(&path)
            .and_then(|()| open_regular(&path, File::options().read(true).append(true).create(true)));
        created.or_else(|_| open_regular(&path, File::options().read(true)))
    }

    pub fn mark_used(&self, hash: &str) -> Option<File> {
        // It sets the time, which otherwise only the file's owner may do.
        self.open_use_file(hash).ok().inspect(|file| _ = file.set_len(0))
    }

    /// It needs the lock. `own` stays in any case. Gives the snapshots that went.
    pub fn prune(&self, own: &str, unused_for: Duration, is_dry_run: bool) -> Result<Vec<String>> {
        let (refs, snapshots, trash) =
            (self.root.join("refs"), self.root.join("snapshots"), self.root.join(".ferry/pruned"));
        let named = disk::tree::walk(&refs)?.into_iter().map(|name| hash::read(&refs.join(name)));
        let named: Vec<_> = named.collect::<Result<_>>()?;
        let empty_trash = || unless_missing(&trash, fs::remove_dir_all(&trash));
        empty_trash()?;
        let mut removed = Vec::new();
        for entry in at(&snapshots, fs::read_dir(&snapshots))? {
            let Ok(hash) = at(&snapshots, entry)?.file_name().into_string() else { continue };
            let snapshot = self.snapshot(&hash);
            // One with links is huggingface_hub's.
            let is_link = |name: &PathBuf| snapshot.join(name).is_symlink();
            let is_named = hash == own || named.iter().flatten().any(|named| *named == hash);
            if is_named
                || snapshot.is_symlink()
                || !snapshot.is_dir()
                || disk::tree::walk(&snapshot)?.iter().any(is_link)
            {
                continue;
            }
            let used = self.open_use_file(&hash)?;
            let age = at(&snapshot, used.metadata().and_then(|file| file.modified()))?.elapsed().unwrap_or_default();
            if age < unused_for || used.try_lock().is_err() {
                continue;
            }
            if !is_dry_run {
                // In one step, so that a prune that is killed leaves no part of a snapshot.
                at(&snapshot, fs::rename(&snapshot, &trash))?;
                at(&snapshot, fs::remove_dir_all(self.notes_of(&hash)))?;
                empty_trash()?;
            }
            removed.push(hash);
        }
        Ok(removed)
    }
}
