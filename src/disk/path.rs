//! Local paths: checking them, and naming them in errors.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use super::TEMP_PREFIX;
use crate::runtime::{Error, Result, Status};

const MAX_NAME_BYTES: usize = 255;
const SIDECAR_PREFIX: &str = ".ferry-crc-";

/// The file that holds the checksums of `path`, on a mount without extended attributes.
pub fn sidecar_of(path: &Path) -> PathBuf {
    let digest = blake3::hash(path.file_name().unwrap_or_default().as_encoded_bytes()).to_hex();
    path.with_file_name(format!("{SIDECAR_PREFIX}{digest:.32}"))
}

pub(super) fn is_sidecar(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(SIDECAR_PREFIX.as_bytes()))
}

/// True for the name of an unfinished file or a sidecar, which are never listed or uploaded.
pub fn is_reserved(name: &[u8]) -> bool {
    [TEMP_PREFIX, SIDECAR_PREFIX].iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}

/// Names the path in a local error. NOT_FOUND is kept for what a store does not have.
pub fn at<T>(path: &Path, result: io::Result<T>) -> Result<T> {
    result.map_err(|error| {
        let error = Error::from(error).context(path.display());
        if error.status == Status::NotFound { Error { status: Status::Io, ..error } } else { error }
    })
}

pub fn unless_missing<T>(path: &Path, result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        result => at(path, result).map(Some),
    }
}

/// Refuses a relative path that could leave its folder, or that a file system would take for another path.
pub fn check_relative(path: &str) -> Result<()> {
    for name in path.split('/') {
        let fault = match name {
            "" => "an empty part",
            "." | ".." => "a part that is '.' or '..'",
            _ if name.contains('\0') => "a NUL byte",
            _ if name.len() > MAX_NAME_BYTES => "a part of more than 255 bytes",
            _ if is_reserved(name.as_bytes()) => "a part that is reserved for unfinished files and checksums",
            _ => continue,
        };
        return Err(Error::invalid(format!("the name has {fault}, so it cannot be a file's")));
    }
    Ok(())
}

/// Refuses to make a folder out of what is more likely a slip in a URL. One that exists may have any name.
pub fn check_new_folder(path: &Path) -> Result<()> {
    let missing = path.ancestors().take_while(|folder| folder.symlink_metadata().is_err());
    for (depth, name) in missing.filter_map(|folder| folder.file_name()?.to_str()).enumerate() {
        let slip = match name {
            _ if depth > 0 && name.trim_end().ends_with([',', ';', ':']) => {
                "is a list or holds another URL, but must name one folder (each tier has an option of its own)"
            }
            _ if name.split_once('?').is_some_and(|(_, query)| query.contains('=')) => {
                "has a query, but settings go in options"
            }
            _ if name == "~"
                || name.starts_with('$')
                || name.contains("${")
                || name.contains("$(")
                || name.contains("{{") =>
            {
                "has a ~ or a variable, which nothing has expanded"
            }
            _ if name.contains("%20") => "has %20, but is not decoded",
            _ if name.trim() != name || name.ends_with(['"', '\'']) => "has a stray space, line end or quote",
            _ => continue,
        };
        return Err(Error::invalid(format!("the URL's path {slip}; if such a folder is meant, make it first")));
    }
    Ok(())
}

/// Refuses a named pipe, a socket or a device, whose open or read could wait for ever.
pub fn open_regular(path: &Path, options: &mut OpenOptions) -> Result<File> {
    let special = || Status::Io.error(format!("{} is not a regular file", path.display()));
    match options.custom_flags(libc::O_NONBLOCK).open(path) {
        Err(error) if error.raw_os_error() == Some(libc::ENXIO) => Err(special()),
        opened => {
            Some(at(path, opened)?).filter(|file| file.metadata().is_ok_and(|it| it.is_file())).ok_or_else(special)
        }
    }
}

/// The first `limit` bytes.
pub fn read_regular(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    at(path, open_regular(path, File::options().read(true))?.take(limit).read_to_end(&mut bytes)).map(|_| bytes)
}

pub fn make_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| at(parent, fs::create_dir_all(parent)))
}

/// Where an absolute path leads, or would once its missing folders were made.
pub fn resolve(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut resolved, part| {
        if part == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(part);
        }
        resolved.canonicalize().unwrap_or(resolved)
    })
}
