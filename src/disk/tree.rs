//! Walking and pruning a local tree. All of it blocks.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::path::is_sidecar;
use super::{
    Access, Commit, DOWNLOAD_LOCK, TEMP_PREFIX, at, is_reserved, open_regular, sidecar_of, synced, unless_missing,
};
use crate::runtime::{Error, Result};

/// Everything under `root` that is not a folder, links included, relative to it. A missing root is empty.
pub fn walk(root: &Path) -> Result<Vec<PathBuf>> {
    Ok(files_and_folders(root)?.0)
}

/// A folder comes before those inside it, and the root first.
fn files_and_folders(root: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let (mut found, mut folders, mut visited) = (Vec::new(), vec![PathBuf::new()], 0);
    while let Some(folder) = folders.get(visited).cloned() {
        visited += 1;
        let path = root.join(&folder);
        if is_lost_and_found(&path) {
            continue;
        }
        for entry in unless_missing(&path, fs::read_dir(&path))?.into_iter().flatten() {
            let entry = at(&path, entry)?;
            let is_folder = at(&path, entry.file_type())?.is_dir();
            if is_folder { &mut folders } else { &mut found }.push(folder.join(entry.file_name()));
        }
    }
    Ok((found, folders))
}

/// The top of a volume has one, which only root can read.
pub fn is_lost_and_found(path: &Path) -> bool {
    path.ends_with("lost+found") && fs::read_dir(path).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
}

/// The files under `root` that `keep` refuses.
pub fn surplus(root: &Path, keep: impl Fn(&str) -> bool) -> Result<Vec<PathBuf>> {
    let mut files = walk(root)?;
    files.retain(|name| !name.ends_with(DOWNLOAD_LOCK) && !is_sidecar(name) && !keep(&name.to_string_lossy()));
    Ok(files)
}

/// Removes the `surplus` files and gives them. Then the empty folders go, unless `keep` takes their names with a final `/`.
pub fn prune(root: &Path, keep: impl Fn(&str) -> bool) -> Result<Vec<PathBuf>> {
    let files = surplus(root, &keep)?;
    for path in files.iter().map(|name| root.join(name)) {
        unless_missing(&path, fs::remove_file(&path))?;
        let _ = fs::remove_file(sidecar_of(&path));
    }
    for folder in files_and_folders(root)?.1[1..].iter().rev() {
        if !keep(&format!("{}/", folder.display())) {
            let _ = fs::remove_dir(root.join(folder));
        }
    }
    Ok(files)
}

/// Makes the names in `folders`, which are under `root`, survive a power cut.
pub fn sync_folders(root: &Path, folders: BTreeSet<PathBuf>) -> Result<()> {
    // Those above may be new too, unless they cannot be read.
    let above = root.ancestors().skip(1).filter(|_| !folders.is_empty());
    let mut opened = folders.iter().map(PathBuf::as_path).chain(above).filter_map(|path| File::open(path).ok());
    at(root, opened.try_for_each(|folder| synced(folder.sync_all())))
}

/// `root` and the folders under it.
pub fn folders(root: &Path) -> Result<BTreeSet<PathBuf>> {
    Ok(files_and_folders(root)?.1.into_iter().map(|name| root.join(name)).collect())
}

/// Removes `root` and all in it. What someone writes there meanwhile stays, for the next removal.
pub fn remove(root: &Path, commit: &Commit) -> Result<()> {
    let (files, folders) =
        if root.is_symlink() { (vec![root.to_owned()], Vec::new()) } else { files_and_folders(root)? };
    for path in files.into_iter().map(|name| root.join(name)) {
        unless_missing(&path, commit.run(|| fs::remove_file(&path)))?;
    }
    for path in folders.into_iter().rev().map(|name| root.join(name)) {
        match commit.run(|| fs::remove_dir(&path)) {
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {}
            result => _ = unless_missing(&path, result)?,
        }
    }
    Ok(())
}

/// Removes the unfinished files that a killed process left in one folder. A live writer has its own locked.
pub fn sweep(folder: &Path) {
    let entries =
        fs::read_dir(folder).into_iter().flatten().flatten().filter(|entry| entry.file_name() != DOWNLOAD_LOCK);
    for entry in entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(TEMP_PREFIX.as_bytes())) {
        if open_regular(&entry.path(), File::options().write(true)).is_ok_and(|file| file.try_lock().is_ok()) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// A file to upload.
pub struct Source {
    pub name: String,
    pub size: u64,
    /// Who can read it, through the folders that lead to it.
    pub access: Access,
}

impl Source {
    pub fn is_among(sorted: &[Self], name: &str) -> bool {
        sorted.binary_search_by(|source| (*source.name).cmp(name)).is_ok()
    }
}

/// The files under `root` that `takes` accepts, by name. It is also asked about each folder, with a final `/`.
/// Links are followed, since model caches are made of them.
pub fn sources(root: &Path, limit: usize, takes: &dyn Fn(&str) -> bool) -> Result<Vec<Source>> {
    let mut sources = Sources { found: Vec::new(), inside: Vec::new(), limit, takes };
    sources.folder(root, &at(root, root.metadata())?, "", Access::ByUmask)?;
    sources.found.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    Ok(sources.found)
}

struct Sources<'a> {
    found: Vec<Source>,
    inside: Vec<(u64, u64)>,
    limit: usize,
    takes: &'a dyn Fn(&str) -> bool,
}

impl Sources<'_> {
    fn folder(&mut self, path: &Path, metadata: &Metadata, prefix: &str, above: Access) -> Result<()> {
        let access = Access::of(path, metadata).and(above);
        let identity = (metadata.dev(), metadata.ino());
        if self.inside.contains(&identity) {
            return Err(Error::invalid(format!("{} is a link to a folder that holds it", path.display())));
        }
        self.inside.push(identity);
        for entry in at(path, fs::read_dir(path))? {
            let path = at(path, entry)?.path();
            let name = path.file_name().and_then(|name| name.to_str());
            let name = name.ok_or_else(|| Error::invalid(format!("the name of {path:?} is not UTF-8")))?;
            let is_folder = path.is_dir();
            let (is_own, name) =
                (is_reserved(name.as_bytes()), [prefix, name, if is_folder { "/" } else { "" }].concat());
            if is_own || !(self.takes)(&name) || is_lost_and_found(&path) {
                continue;
            }
            // A broken link is an error: passing over it would upload a model with a file missing.
            let metadata = at(&path, path.metadata())?;
            if is_folder {
                self.folder(&path, &metadata, &name, access)?;
            } else if metadata.is_file() {
                self.found.push(Source {
                    name,
                    size: metadata.len(),
                    access: Access::of(&path, &metadata).and(access),
                });
                check_count(self.found.len(), self.limit)?;
            }
        }
        self.inside.pop();
        Ok(())
    }
}

pub fn check_count(files: usize, limit: usize) -> Result<()> {
    if files > limit {
        Err(Error::invalid(format!("it has more than {limit} files (option max_files)")))
    } else {
        Ok(())
    }
}
