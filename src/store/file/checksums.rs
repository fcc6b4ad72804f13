//! Keeps a file's checksums: in extended attributes or, on a mount without those, in a sidecar. All of it blocks.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::disk::{Access, TempFile, at, sidecar_of, unless_missing};
use crate::runtime::{Result, Status};
use crate::store::{CHECKSUM_NAME, LAYERS_NAME, Put};

/// The attribute that holds `Checksums::modified` of a plain file.
const COPIED_NAME: &str = "ferry-copied";
const SIDECAR_VERSION: u32 = 1;

/// What a file is opened as.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Any change to its bytes is damage.
    Chunk,
    /// People may edit it, and it then loses the checksums that it was copied with.
    Plain,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Checksums {
    pub crc: Option<String>,
    pub layers: Option<String>,
    /// The file's mtime when they were written.
    modified: String,
    copied: bool,
}

/// A file and its sidecar cannot be replaced in one step. So the sidecar goes first, and describes both the new file and
/// the old, in that order.
#[derive(Deserialize, Serialize)]
struct Sidecar {
    version: u32,
    files: Vec<Checksums>,
}

impl Checksums {
    pub fn read(file: &File, found: &Metadata, path: &Path, role: Role) -> Result<Self> {
        let mut text = [0; 2048];
        let mut get = |name| match fgetxattr(file, attribute(name), &mut text) {
            Ok(len) => Ok(Some(String::from_utf8_lossy(&text[..len]).into_owned())),
            Err(Errno::NODATA | Errno::NOTSUP | Errno::NOSYS) => Ok(None),
            Err(error) => Err(io::Error::from(error)),
        };
        let own = match get(CHECKSUM_NAME)? {
            None => Self::in_sidecar(path, found)?,
            crc => {
                let copied = if role == Role::Plain { get(COPIED_NAME)? } else { None };
                Self { crc, layers: get(LAYERS_NAME)?, copied: copied.is_some(), modified: copied.unwrap_or_default() }
            }
        };
        let is_edited = role == Role::Plain && own.copied && own.modified != modified(found);
        Ok(if is_edited { Self::default() } else { own })
    }

    /// A file that neither entry was written for has been changed in place, or copied, since.
    fn in_sidecar(path: &Path, found: &Metadata) -> Result<Self> {
        let path = sidecar_of(path);
        let Some(text) = unless_missing(&path, fs::read(&path))? else { return Ok(Self::default()) };
        let damaged = |error| Status::Corrupt.error(format!("its checksum in {} is damaged: {error}", path.display()));
        let Sidecar { version, files } = serde_json::from_slice(&text).map_err(damaged)?;
        let own = files.iter().find(|it| it.modified == modified(found)).or(files.first());
        Ok(own.filter(|_| version == SIDECAR_VERSION).cloned().unwrap_or_default())
    }

    /// For a file that has its bytes and its time, and is about to be published.
    pub fn write(temp: &TempFile, put: &Put, role: Role) -> Result<()> {
        let (target, sidecar) = (temp.target(), sidecar_of(temp.target()));
        if put.checksum.is_none() {
            return unless_missing(&sidecar, fs::remove_file(&sidecar)).map(drop);
        }
        let found = temp.file().metadata()?;
        let (modified, copied) = (modified(&found), role == Role::Plain && put.is_copy);
        let own = Self { crc: put.checksum.clone(), layers: put.layers.clone(), modified, copied };
        match own.set_attributes(temp.file()) {
            Err(Errno::NOTSUP | Errno::NOSYS) => {}
            result => return Ok(result.map_err(io::Error::from)?),
        }
        let old = match target.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            old => {
                let old = at(target, old)?;
                Self::in_sidecar(target, &old).ok().map(|sums| Self { modified: self::modified(&old), ..sums })
            }
        };
        let text =
            serde_json::json!(Sidecar { version: SIDECAR_VERSION, files: [own].into_iter().chain(old).collect() });
        let beside = TempFile::new(sidecar, Access::of(target, &found).and(put.access))?;
        beside.file().as_ref().write_all(text.to_string().as_bytes())?;
        beside.publish(put.durable)
    }

    fn set_attributes(&self, file: &File) -> rustix::io::Result<()> {
        let copied = self.copied.then_some(&self.modified);
        [(CHECKSUM_NAME, self.crc.as_ref()), (LAYERS_NAME, self.layers.as_ref()), (COPIED_NAME, copied)]
            .into_iter()
            .filter_map(|(name, value)| Some((attribute(name), value?)))
            .try_for_each(|(name, value)| fsetxattr(file, name, value.as_bytes(), XattrFlags::empty()))
    }
}

fn attribute(name: &str) -> String {
    format!("user.{name}")
}

fn modified(found: &Metadata) -> String {
    format!("{}.{:09}", found.mtime(), found.mtime_nsec())
}
