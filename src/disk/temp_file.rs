//! A file that appears under its name only when it is whole.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, retry_on_intr};

use super::rename::{Identity, rename_new, rename_over};
use super::unsupported::is_unsupported;
use super::{Access, Commit, Unlock, failed_call, synced};
use crate::runtime::{Error, Result, Status, threads};

/// Unfinished files start with this, and are never listed. Only a process that is killed leaves one behind.
pub const TEMP_PREFIX: &str = ".ferry-tmp-";

/// What a new file may take the place of. Anything else gives `Conflict`.
#[derive(Clone, Copy)]
pub enum Replace<'a> {
    Anything,
    Nothing,
    /// A file that passes this check.
    Only(&'a dyn Fn(&Path) -> Result<()>),
}

/// Its methods block. Dropping it removes the file, unless it was published.
pub struct TempFile {
    file: Arc<File>,
    temporary: PathBuf,
    target: PathBuf,
    is_published: AtomicBool,
}

impl TempFile {
    /// Makes the target's folders if they are missing. The file is no more open than the one that it will replace.
    pub fn new(target: PathBuf, access: Access) -> Result<Self> {
        let old = target.metadata().ok().filter(|old| !old.is_dir());
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(Error::invalid(format!("{} is a device, a pipe or a socket, not a file", target.display())));
        }
        let access = old.as_ref().map_or(access, |old| Access::of(&target, old).and(access));
        let temporary = temporary_name(&target);
        let file = into_folder_of(&target, access, || access.create_file(&temporary)).map_err(write_error)?;
        // Or root would lock a private file's owner out. Others may not give a file away.
        if let (Some(old), Access::AtMost { mode, .. }) = (old, access)
            && mode & 0o004 == 0
        {
            let _ = fchown(&file, Some(old.uid()), None);
        }
        // The lock tells this file from one that a killed process left. Without locks, none is ever swept away.
        let _ = file.try_lock();
        Ok(Self { file: file.into(), temporary, target, is_published: AtomicBool::new(false) })
    }

    /// Takes the disk space now, so that a full disk shows at once and parts in any order leave no fragments.
    pub fn reserving(self, size: u64) -> Result<Self> {
        match retry_on_intr(|| fallocate(&self.file, FallocateFlags::empty(), 0, size)) {
            Ok(()) | Err(Errno::NOTSUP | Errno::NOSYS | Errno::INVAL) => Ok(self),
            Err(error) => Err(io::Error::from(error).into()),
        }
    }

    pub fn file(&self) -> &Arc<File> {
        &self.file
    }

    pub fn target(&self) -> &Path {
        &self.target
    }

    /// For a download. Where a file's time cannot be set, the only loss is that it is fetched again.
    pub fn stamp(&self, time: SystemTime) -> Result<()> {
        match self.file.set_modified(time) {
            Err(error) if is_unsupported(&error) || error.kind() == ErrorKind::PermissionDenied => Ok(()),
            result => Ok(result?),
        }
    }

    /// If it is `durable`, a power cut leaves the old file or the whole new one. Syncing the folder makes it the new one.
    pub fn publish(&self, durable: bool) -> Result<()> {
        self.sync_if(durable)?;
        self.try_publish(Replace::Anything, false, &Commit::default()).map(drop)
    }

    /// Closes it, and leaves its temporary name and its target to the caller.
    pub(super) fn into_names(mut self) -> (PathBuf, PathBuf) {
        *self.is_published.get_mut() = true;
        (std::mem::take(&mut self.temporary), std::mem::take(&mut self.target))
    }

    pub fn sync_if(&self, durable: bool) -> Result<()> {
        Ok(if durable { synced(self.file.sync_all()) } else { Ok(()) }?)
    }

    /// False if it needs the folder's lock, and another has that.
    pub fn try_publish(&self, replace: Replace<'_>, durable: bool, commit: &Commit) -> Result<bool> {
        let (from, to) = (&self.temporary, &self.target);
        let (exists, changed) = (Status::Conflict.error("it exists already"), Status::Conflict.error("it has changed"));
        let rename = || commit.run(|| fs::rename(from, to)).map_err(write_error);
        let is_published = match replace {
            Replace::Anything => rename().map(|()| true),
            Replace::Nothing => match commit.run(|| rename_new(from, to)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(exists),
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    self.under_lock(|| if to.exists() { Err(exists) } else { rename() })
                }
                result => result.map(|()| true).map_err(write_error),
            },
            Replace::Only(check) => self.under_lock(|| {
                let found = Identity::of(to);
                let found = check(to).and_then(|()| found.map_err(|_| changed.clone()))?;
                commit.run(|| rename_over(from, to, found)).map_err(write_error)?.then_some(()).ok_or(changed)
            }),
        }?;
        if is_published {
            self.is_published.store(true, Relaxed);
            drop(Unlock(&self.file));
            if durable {
                sync_folder_of(to)?;
            }
        }
        Ok(is_published)
    }

    /// Conditional writers take turns, so of two that race, the loser is never seen. False if it is another's turn.
    fn under_lock(&self, step: impl FnOnce() -> Result<()>) -> Result<bool> {
        let folder = File::open(folder_of(&self.target)).map_err(write_error)?;
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(false),
            Err(TryLockError::Error(error)) => {
                return Err(failed_call(
                    "flock",
                    error,
                    "a conditional write needs it; on Lustre, mount with -o flock",
                ));
            }
            Ok(()) => {}
        }
        let _unlock = Unlock(&folder);
        step().map(|()| true)
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        if !*self.is_published.get_mut() {
            let _ = threads::may_block(|| fs::remove_file(&self.temporary));
        }
    }
}

pub(super) fn temporary_name(target: &Path) -> PathBuf {
    target.with_file_name(format!("{TEMP_PREFIX}{:016x}{:x}", fastrand::u64(..), std::process::id()))
}

/// Runs `step`, which makes a name beside `target`, and makes the folders that it lacks.
pub fn into_folder_of<T>(target: &Path, access: Access, step: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let mut result = step();
    // More than once, because a delete elsewhere may prune a folder just after it is made, or found to exist.
    for _ in 0..16 {
        if result.as_ref().is_err_and(|error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists)) {
            result = access.create_folder(folder_of(target)).and_then(|()| step());
        }
    }
    result
}

/// A folder that has gone since needs nothing.
pub fn sync_folder_of(path: &Path) -> io::Result<()> {
    match File::open(folder_of(path)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        folder => synced(folder?.sync_all()),
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

pub fn write_error(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::NotADirectory | ErrorKind::IsADirectory | ErrorKind::AlreadyExists => {
            Status::Conflict.error(format!("one name cannot be both a file and a folder: {error}"))
        }
        ErrorKind::NotFound => Status::Io.error(format!("its folder was removed: {error}")),
        _ if is_unsupported(&error) => {
            failed_call("rename", error, "files appear by a rename, so use a store's own URL or another mount")
        }
        _ => error.into(),
    }
}
