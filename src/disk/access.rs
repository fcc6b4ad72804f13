//! Who may read the files and folders that Ferry makes.

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use nix::unistd::Group;

use crate::runtime::{Error, Options, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Access {
    #[default]
    ByUmask,
    /// The umask applies too.
    AtMost { mode: u32, group: u32 },
    /// Its owner, and this group whatever the umask. The folders that are made for it are private too.
    Private { group: Option<u32> },
}

impl Access {
    /// No more than a file gives, or than a folder gives to what is in it.
    pub fn of(path: &Path, found: &Metadata) -> Self {
        let mode = if found.is_dir() { 0o100 | ((found.mode() & 0o011) * 7) } else { found.mode() & 0o177 };
        // With an ACL, the group's bits are the most that any named user or group has.
        let has_acl = || rustix::fs::getxattr(path, "system.posix_acl_access", &mut [0; 0][..]).is_ok();
        let mode = if mode != without_group(mode) && has_acl() { without_group(mode) } else { mode };
        Self::AtMost { mode, group: found.gid() }
    }

    /// What both allow, for the first one's group.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::AtMost { mode, group }, Self::AtMost { mode: limit, group: theirs }) => {
                Self::AtMost { mode: mode & if group == theirs { limit } else { without_group(limit) }, group }
            }
            (Self::ByUmask, _) | (Self::AtMost { .. }, Self::Private { .. }) => other,
            _ => self,
        }
    }

    pub(super) fn create_file(self, path: &Path) -> io::Result<File> {
        let create = |mode| File::options().read(true).write(true).create_new(true).mode(0o600 | mode).open(path);
        let (file, limited) = match self {
            Self::ByUmask => return create(0o066),
            Self::AtMost { mode, .. } if mode == without_group(mode) => return create(mode),
            Self::AtMost { mode, group } => {
                let file = create(mode)?;
                let limited = fchown(&file, None, Some(group)).or_else(|_| {
                    let mode = file.metadata()?.mode() & (0o600 | without_group(mode));
                    file.set_permissions(Permissions::from_mode(mode))
                });
                (file, limited)
            }
            Self::Private { group } => {
                let file = create(0)?;
                let shared = group.map_or(Ok(()), |group| share(&file, group, 0o660));
                (file, shared)
            }
        };
        limited.map(|()| file).inspect_err(|_| _ = fs::remove_file(path))
    }

    /// With the missing ones above it.
    pub fn create_folder(self, path: &Path) -> io::Result<()> {
        let Self::Private { group } = self else { return fs::create_dir_all(path) };
        match (DirBuilder::new().mode(0o700).create(path), path.parent()) {
            (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound && !parent.is_symlink() => {
                self.create_folder(parent).and_then(|()| self.create_folder(path))
            }
            (Err(_), _) if path.is_dir() => Ok(()),
            (made, _) => made.and_then(|()| {
                let shared = group.map_or(Ok(()), |group| share(&File::open(path)?, group, 0o2770));
                shared.inspect_err(|_| _ = fs::remove_dir(path))
            }),
        }
    }
}

/// Leaves the group only what everyone has.
fn without_group(mode: u32) -> u32 {
    mode & (0o107 | (mode & 0o007) << 3)
}

pub fn share(file: &File, group: u32, mode: u32) -> io::Result<()> {
    let shared = fchown(file, None, Some(group)).and_then(|()| file.set_permissions(Permissions::from_mode(mode)));
    shared.map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("sharing it with group {group} (option group), which this user must be in: {error}"),
        )
    })
}

pub fn group_option(options: &mut Options) -> Result<Option<u32>> {
    let group = options.text("group").map(|name| {
        let by_name = || Some(Group::from_name(&name).ok()??.gid.as_raw());
        let unknown = || Error::option("group", format!("is '{name}', which is no group's name or number"));
        name.trim().parse().ok().or_else(by_name).ok_or_else(unknown)
    });
    group.transpose()
}
