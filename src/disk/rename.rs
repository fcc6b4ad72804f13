//! Conditions on a name that hold against writers who take no lock.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use super::temp_file::temporary_name;

/// Tells one file from the next under a name, though inode numbers are reused.
#[derive(Clone, Copy, PartialEq)]
pub struct Identity(u64, i64, i64);

impl Identity {
    pub fn of(path: &Path) -> io::Result<Self> {
        path.symlink_metadata().map(|found| Self(found.ino(), found.mtime(), found.mtime_nsec()))
    }
}

/// `Unsupported` if the file system does not have that kind.
fn rename_with(from: &Path, to: &Path, flags: RenameFlags) -> io::Result<()> {
    match renameat_with(CWD, from, CWD, to, flags) {
        Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => Err(ErrorKind::Unsupported.into()),
        result => Ok(result?),
    }
}

/// `AlreadyExists` if `to` does, and `Unsupported` if the file system has no one step for this.
pub fn rename_new(from: &Path, to: &Path) -> io::Result<()> {
    match rename_with(from, to, RenameFlags::NOREPLACE) {
        Err(error) if error.kind() == ErrorKind::Unsupported => match rustix::fs::link(from, to) {
            Err(Errno::PERM | Errno::NOSYS | Errno::NOTSUP) => Err(error),
            linked => Ok(linked.map(|()| _ = fs::remove_file(from))?),
        },
        result => result,
    }
}

/// Renames `from` over `to` if that is still `expected`. If not, what is there stays, and the result is false.
pub fn rename_over(from: &Path, to: &Path, expected: Identity) -> io::Result<bool> {
    let own = Identity::of(from)?;
    match rename_with(from, to, RenameFlags::EXCHANGE) {
        Err(error) if error.kind() == ErrorKind::Unsupported => return fs::rename(from, to).map(|()| true),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        result => result?,
    }
    let (mut taken, mut left) = (Identity::of(from)?, own);
    if taken == expected {
        return fs::remove_file(from).map(|()| true);
    }
    // Another's write goes back. If that in turn takes out a still newer one, so does that.
    while rename_with(from, to, RenameFlags::EXCHANGE).is_ok() && Identity::of(from)? != left {
        (taken, left) = (Identity::of(from)?, taken);
    }
    Ok(false)
}

/// Removes a file if `is_meant` says so of it, and it is still that file once it has been moved out of other writers' way.
pub fn remove_if(path: &Path, is_meant: impl Fn(&Path) -> bool) -> io::Result<bool> {
    let aside = temporary_name(path);
    let found = Identity::of(path)?;
    if !is_meant(path) {
        return Ok(false);
    }
    fs::rename(path, &aside)?;
    let is_removed = Identity::of(&aside)? == found;
    match if is_removed { fs::remove_file(&aside) } else { rename_new(&aside, path) } {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => fs::remove_file(&aside)?,
        Err(error) if error.kind() == ErrorKind::Unsupported => fs::rename(&aside, path)?,
        result => result?,
    }
    Ok(is_removed)
}
