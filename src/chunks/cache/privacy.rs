//! Whose folder and files a cache may use, and who else may reach them. All of it blocks.
//!
//! Whoever can write to the files can read the prompts in them, and choose what a get returns.

use std::fs::{File, Metadata, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::{Gid, getegid, geteuid, getgroups};
use rustix::fs::{AtFlags, OFlags, statat};

use super::folder::open_in;
use crate::disk;
use crate::runtime::{Env, Options, Result, Status};

pub const SHARING: &str = "use another folder, or have all its users set the option group (in a pod whose user changes, \
                           fsGroup with fsGroupChangePolicy: Always is enough)";
/// An empty file that tells a cache that was shared on purpose from one that was opened to a group from outside, as
/// the kubelet does for `fsGroup` at each mount.
const SHARED_MARK: &str = "ferry-shared";

#[derive(Clone)]
pub struct Privacy {
    path: PathBuf,
    group: Option<u32>,
    is_in_pod: bool,
}

impl Privacy {
    pub fn new(path: &Path, options: &mut Options) -> Result<Self> {
        let is_in_pod = Env::capture().first(&["KUBERNETES_SERVICE_HOST"]).is_some();
        Ok(Self { path: path.to_owned(), group: disk::group_option(options)?, is_in_pod })
    }

    /// Root's is a mount point, such as /dev/shm or a container's volume. The files in it are checked too.
    pub fn check_folder(&self, found: &Metadata) -> Result<()> {
        if found.uid() == 0 { Ok(()) } else { self.check_owner("the folder", found) }
    }

    pub fn admit_folder(&self, folder: &File) -> Result<()> {
        let found = folder.metadata()?;
        self.check_folder(&found)?;
        if found.mode() & 0o077 == 0 { self.share(folder, 0o2770) } else { Ok(()) }
    }

    /// Makes one of the cache's files as private or as shared as it should be, or refuses it.
    pub fn admit_file(&self, folder: &File, file: &File) -> Result<Metadata> {
        let found = file.metadata()?;
        self.check_owner("its file", &found)?;
        let is_marked = statat(folder, SHARED_MARK, AtFlags::SYMLINK_NOFOLLOW).is_ok();
        let is_open_to_group = found.mode() & 0o070 != 0 && Some(found.gid()) != self.group;
        if found.mode() & 0o007 != 0 || (is_open_to_group && is_marked) {
            return Err(Status::Denied.error(format!(
                "its file is open to others (mode {:o}, group {}): name that group in the option group, or remove the folder",
                found.mode() & 0o777,
                found.gid()
            )));
        }
        if self.group.is_some() {
            self.share(file, 0o660)?;
            if !is_marked {
                let _ = open_in(folder, SHARED_MARK, OFlags::CREATE);
            }
        } else if is_open_to_group && is_ours(&found) {
            file.set_permissions(Permissions::from_mode(0o600))?;
            // A volume's own folder may serve other containers too.
            let is_inside = self.path.join("..").metadata().is_ok_and(|parent| belongs_to(&parent, found.gid()));
            if is_inside && is_ours(&folder.metadata()?) {
                folder.set_permissions(Permissions::from_mode(0o700))?;
            }
        }
        Ok(found)
    }

    /// Opens something of ours to the group, if one was named.
    pub fn share(&self, file: &File, mode: u32) -> Result<()> {
        match self.group {
            Some(group) if is_ours(&file.metadata()?) => Ok(disk::share(file, group, mode)?),
            _ => Ok(()),
        }
    }

    fn check_owner(&self, what: &str, found: &Metadata) -> Result<()> {
        if is_ours(found) || Some(found.gid()) == self.group || self.is_pods_volume(found.gid()) {
            return Ok(());
        }
        Err(Status::Denied.error(format!("{what} belongs to another user ({}); {SHARING}", found.uid())))
    }

    /// Whether root has given the volume to a group of this pod's, which is then all that identifies the pod: its user
    /// may change at each start. On other machines, such a folder is one that strangers share.
    fn is_pods_volume(&self, group: u32) -> bool {
        let is_member = || getgroups().into_iter().flatten().chain([getegid()]).any(|own| own == Gid::from_raw(group));
        let is_from_root = |path: PathBuf| {
            let folders = path.ancestors().map_while(|folder| folder.metadata().ok());
            folders.take_while(|found| belongs_to(found, group)).any(|found| found.uid() == 0)
        };
        self.is_in_pod && self.group.is_none() && is_member() && self.path.canonicalize().is_ok_and(is_from_root)
    }
}

fn is_ours(found: &Metadata) -> bool {
    found.uid() == geteuid().as_raw()
}

/// Whether a folder gives what is made in it to this group.
fn belongs_to(folder: &Metadata, group: u32) -> bool {
    folder.gid() == group && folder.mode() & libc::S_ISGID != 0
}
