//! Lists a folder tree in the order of the whole names, as S3 does.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{describe_file, is_missing};
use crate::disk::tree::is_lost_and_found;
use crate::disk::{Access, check_relative, is_reserved};
use crate::runtime::{Error, Result, Status, TtlCache};
use crate::store::{List, Meta, Page};

const MAX_LISTINGS: usize = 16;
/// The most names of one folder that a listing keeps. A larger folder is read again for the next ones.
const WINDOW: usize = if cfg!(test) { 8 } else { 200_000 };
const KEPT_FOR: Duration = Duration::from_secs(60);

/// The sorted names in each of the folders where a page ended, by that folder's name.
type OpenFolders = BTreeMap<String, Arc<Vec<String>>>;

/// The listings that are between two pages. Without them, each page would read and sort its whole folder again.
pub struct Listings(Mutex<TtlCache<OpenFolders>>);

impl Default for Listings {
    fn default() -> Self {
        Self(Mutex::new(TtlCache::new(MAX_LISTINGS, 0)))
    }
}

impl Listings {
    pub fn page(&self, root: &Path, list: &List) -> Result<Page> {
        let folder = list.prefix.rfind('/').map_or("", |slash| &list.prefix[..=slash]);
        folder.strip_suffix('/').map_or(Ok(()), check_relative)?;
        let key = |token: &String| format!("{}\0{}\0{token}", list.recursive, list.prefix);
        let mut walk = Walk { root, list, page: Page::default(), inside: Vec::new(), open: OpenFolders::new() };
        if let Some(key) = list.token.as_ref().map(key) {
            let mut listings = self.0.lock();
            walk.open = listings.get(&key).cloned().unwrap_or_default();
            listings.remove(&key);
        }
        walk.folder(folder, Access::ByUmask)?;
        if let Some(key) = walk.page.next.as_ref().map(key) {
            self.0.lock().insert(key, walk.open, 0, Some(Instant::now() + KEPT_FOR));
        }
        Ok(walk.page)
    }
}

struct Walk<'a> {
    root: &'a Path,
    list: &'a List,
    page: Page,
    /// The folders being walked. Links are followed, as model caches are made of them, but not in a circle.
    inside: Vec<(u64, u64)>,
    open: OpenFolders,
}

impl Walk<'_> {
    /// `folder` is empty or ends in `/`. Returns false once the page is full.
    fn folder(&mut self, folder: &str, above: Access) -> Result<bool> {
        let path = self.root.join(folder);
        let Some(found) = unless_missing(path.metadata(), &path)? else { return Ok(true) };
        let (identity, access) = ((found.dev(), found.ino()), Access::of(&path, &found).and(above));
        if is_lost_and_found(&path) || self.inside.contains(&identity) {
            return Ok(true);
        }
        self.inside.push(identity);
        let mut names = self.open.remove(folder).map_or_else(|| self.names(&path, folder, ""), Ok)?;
        while self.add(&names, access)? {
            if names.len() < WINDOW {
                self.inside.pop();
                return Ok(true);
            }
            names = self.names(&path, folder, &names[WINDOW - 1])?;
        }
        self.open.insert(folder.to_owned(), names);
        Ok(false)
    }

    /// Returns false once the page is full.
    fn add(&mut self, names: &[String], access: Access) -> Result<bool> {
        for name in names[names.partition_point(|name| !self.is_still_needed(name))..].iter().cloned() {
            let has_room = if !name.ends_with('/') {
                let path = self.root.join(&name);
                let found = unless_missing(path.metadata(), &path)?;
                // Passing over it would make a model with a file missing look whole.
                if found.is_none() && path.is_symlink() {
                    return Err(Status::Io.error(format!("{} is a broken link", path.display())));
                }
                let file = found.filter(fs::Metadata::is_file);
                let describe = |file| Meta { access: Access::of(&path, &file).and(access), ..describe_file(&file) };
                file.is_none_or(|file| self.page.add(self.list, name, Some(describe(file))))
            } else if self.list.recursive {
                self.folder(&name, access)?
            } else {
                self.page.add(self.list, name, None)
            };
            if !has_room {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// False for a name that earlier pages have given in full.
    fn is_still_needed(&self, name: &str) -> bool {
        let holds_token = || self.list.token.as_ref().is_some_and(|token| token.starts_with(name));
        self.list.is_past_token(name) || (self.list.recursive && name.ends_with('/') && holds_token())
    }

    /// The first names past `after` in one folder that have the prefix, sorted, with a `/` after those of folders.
    fn names(&self, path: &Path, folder: &str, after: &str) -> Result<Arc<Vec<String>>> {
        let (mut names, start) = (Vec::new(), self.list.prefix.get(folder.len()..).unwrap_or_default());
        for entry in unless_missing(fs::read_dir(path), path)?.into_iter().flatten() {
            let (file_name, entry) = entry.map(|entry| (entry.file_name(), entry))?;
            if !file_name.as_encoded_bytes().starts_with(start.as_bytes()) || is_reserved(file_name.as_encoded_bytes())
            {
                continue;
            }
            let not_text = || Error::invalid(format!("the name of {:?} is not UTF-8", entry.path()));
            let (file_name, kind) = (file_name.to_str().ok_or_else(not_text)?, entry.file_type()?);
            let is_folder = kind.is_dir() || (kind.is_symlink() && entry.path().is_dir());
            let name = [folder, file_name, if is_folder { "/" } else { "" }].concat();
            if *name > *after && self.is_still_needed(&name) {
                names.push(name);
            }
            if names.len() > WINDOW + WINDOW / 4 {
                names.select_nth_unstable(WINDOW);
                names.truncate(WINDOW);
            }
        }
        names.sort_unstable();
        names.truncate(WINDOW);
        Ok(Arc::new(names))
    }
}

fn unless_missing<T>(result: std::io::Result<T>, path: &Path) -> Result<Option<T>> {
    match result {
        Err(error) if is_missing(&error) => Ok(None),
        result => result.map(Some).map_err(|error| Error::from(error).context(path.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folders_larger_than_the_window_are_listed_whole_and_in_order() {
        let root = std::env::temp_dir().join(format!("ferry-list-{}", std::process::id()));
        let name = |n: usize| if n.is_multiple_of(3) { format!("{}/{n}", n % 11) } else { format!("{}-{n}", n % 11) };
        let mut expected: Vec<_> = (0..400).map(name).collect();
        expected.sort();
        for path in expected.iter().map(|name| root.join(name)) {
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, "")).unwrap();
        }
        for (limit, is_remembered) in [(1, true), (7, false), (WINDOW, true), (1000, true)] {
            let (listings, mut list, mut found) = (Listings::default(), List::new(String::new(), true, None), vec![]);
            list.limit = limit;
            loop {
                let fresh = Listings::default();
                let page = if is_remembered { &listings } else { &fresh }.page(&root, &list).unwrap();
                found.extend(page.entries.into_iter().map(|(name, _)| name));
                let Some(next) = page.next else { break };
                list.token = Some(next);
            }
            assert_eq!(found, expected);
        }
        fs::remove_dir_all(root).unwrap();
    }
}
