//! A model's folder, and the steps that take it from one whole state to the next. They block, and need the lock.
//!
//! A new snapshot is built under `.ferry/` and appears in one rename. No step keeps a record of its progress: each
//! file's stamp says what it is, so a run can be killed anywhere and the next one carries on.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use super::mode::{Mode, Selection};
use super::record::{Origin, Pulled};
use super::{hash, revision};
use crate::disk::{self, Access, TempFile, at, unless_missing};
use crate::fs::tree::Files;
use crate::fs::tree::stamp::{is_current, stamp};
use crate::runtime::{Error, Result, Status};
use crate::store::Meta;

#[derive(Clone)]
pub struct Layout {
    pub root: PathBuf,
}

pub struct Plan {
    /// False if the snapshot is right as it is.
    pub is_staged: bool,
    /// False if `refs/main` names a fuller model, which stays.
    becomes_main: bool,
    /// The files that are left in the store.
    lacks: Vec<String>,
}

impl Layout {
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    /// A step that can be sent to a file thread.
    pub fn with<T, F: FnOnce(&Self) -> T>(&self, step: F) -> impl FnOnce() -> T + use<T, F> {
        let layout = self.clone();
        move || step(&layout)
    }

    pub fn main(&self) -> Result<Option<String>> {
        hash::read(&self.root.join("refs/main"))
    }

    /// Changes whenever a pull commits something new. It needs no lock.
    pub fn revision(&self) -> (Option<String>, Option<SystemTime>) {
        (self.main().ok().flatten(), self.root.join("snapshots").metadata().and_then(|found| found.modified()).ok())
    }

    pub fn snapshot(&self, hash: &str) -> PathBuf {
        self.root.join("snapshots").join(hash)
    }

    pub fn staging(&self) -> PathBuf {
        self.root.join(".ferry/staging")
    }

    /// Holds a snapshot's records, and the file that marks its use.
    pub fn notes_of(&self, hash: &str) -> PathBuf {
        self.root.join(".ferry/snapshots").join(hash)
    }

    pub fn hash_file(&self) -> PathBuf {
        self.root.join(".ferry/hash")
    }

    /// Files that an unfinished fuller pull had fetched when a narrower one came by.
    fn spare(&self) -> PathBuf {
        self.root.join(".ferry/spare")
    }

    /// The old snapshot, for a moment, on a file system that cannot exchange two folders.
    fn replaced(&self) -> PathBuf {
        self.root.join(".ferry/replaced")
    }

    pub fn lock_file(&self) -> PathBuf {
        self.root.join(".ferry/lock")
    }

    /// The folder that holds the files, and its hash if it has one.
    pub fn model_to_push(&self) -> Result<(PathBuf, Option<String>)> {
        let (folder, hash) = match self.main()? {
            Some(hash) => {
                let mut names = at(&self.root, fs::read_dir(&self.root))?.flatten().map(|entry| entry.file_name());
                if let Some(name) = names.find(|name| revision::is_beside_snapshots(&name.to_string_lossy())) {
                    return Err(Error::invalid(format!(
                        "{} holds two models, {} and the snapshot that refs/main names: push snapshots/{hash}, or move the \
                         other to a folder of its own",
                        self.root.display(),
                        name.display()
                    )));
                }
                (self.snapshot(&hash), Some(hash))
            }
            None if self.root.join("snapshots").is_dir() => {
                let root = self.root.display();
                return Err(Error::invalid(format!(
                    "{root} has snapshots/ but no refs/main: push one of the snapshots"
                )));
            }
            None => (self.root.clone(), hash::read(&self.root.join(hash::NAME))?),
        };
        let found = unless_missing(&folder, folder.metadata())?.filter(fs::Metadata::is_dir);
        found.ok_or_else(|| Status::NotFound.error(format!("there is no folder {}", folder.display())))?;
        Ok((folder, hash))
    }

    /// The snapshot for a revision. One name never holds two, since a server may be loading the first.
    pub fn name_for(&self, hash: Option<String>, identity: &str, listed: &Files) -> Result<String> {
        let (plain, own) = match &hash {
            Some(hash) => (hash.clone(), format!("{hash}-{identity:.12}")),
            // Ray, and Ferry before 1.2, name every such snapshot with zeros.
            None => ("0".repeat(40), format!("{identity:0<40}")),
        };
        let snapshot = self.snapshot(&plain);
        let is_listed = |name: &PathBuf| {
            name.to_str().and_then(|name| listed.get(name)).is_some_and(|meta| is_current(&snapshot.join(name), meta))
        };
        let fits = match self.is_pull_of(&plain, identity) {
            _ if !snapshot.exists() => hash.is_some(),
            Some(is_same) => is_same,
            None => disk::tree::walk(&snapshot)?.iter().all(is_listed),
        };
        Ok(if fits && !self.snapshot(&own).exists() { plain } else { own })
    }

    /// Leaves in `listed` what the snapshot should have. Returns the rest, and whether the snapshot is right as it is.
    fn choose(&self, hash: &str, listed: &mut Files, asked: &Selection) -> Result<(Files, bool)> {
        let snapshot = self.snapshot(hash);
        let present = disk::tree::walk(&snapshot)?;
        // A snapshot is brought up to date in the fullest mode that it has ever had, and keeps what it has.
        let (mode, present) = (mode_of(&present).max(asked.mode), HashSet::<_>::from_iter(present));
        let lacks = self.lacks(hash);
        let is_asked = |name: &str| asked.takes(name) || (asked.rules.selects(name) && !lacks.contains(name));
        let is_selected = |name: &str| name == hash::NAME || is_asked(name) || present.contains(Path::new(name));
        let unwanted: Files = listed.extract_if(.., |name, _| Mode::of(name) > mode || !is_selected(name)).collect();
        if listed.keys().all(|name| name == hash::NAME) {
            return Err(Status::NotFound.error("none of its files matches the options mode, include and exclude"));
        }
        revision::check_parts(listed.keys().map(|name| &**name), |it| {
            listed.contains_key(it) || unwanted.contains_key(it)
        })?;
        let is_whole = listed.iter().all(|(name, meta)| is_current(&snapshot.join(name), meta));
        Ok((unwanted, is_whole && present.len() == listed.len()))
    }

    /// It changes nothing, and needs no lock.
    pub fn is_up_to_date(&self, hash: &str, mut listed: Files, asked: &Selection) -> bool {
        self.choose(hash, &mut listed, asked).is_ok_and(|(_, is_right)| is_right)
    }

    /// Stages what is on the disk already, and returns what must be downloaded into the staging folder.
    pub fn prepare(&self, hash: &str, mut wanted: Files, asked: &Selection) -> Result<(Plan, Files)> {
        let (snapshot, (unwanted, is_right)) = (self.snapshot(hash), self.choose(hash, &mut wanted, asked)?);
        let main = match self.main() {
            Err(error) if error.status == Status::Corrupt => None,
            main => main?.map(|main| self.snapshot(&main)),
        };
        let in_main =
            main.as_deref().filter(|main| **main != snapshot).map(disk::tree::walk).transpose()?.unwrap_or_default();
        let (main_mode, excludes_main) =
            (mode_of(&in_main), in_main.iter().any(|name| !asked.rules.selects(&name.to_string_lossy())));
        let has_weights = wanted.keys().chain(unwanted.keys()).any(|name| Mode::of(name) == Mode::Full);
        if main_mode == Mode::Full && !has_weights {
            return Err(Status::NotFound
                .error(format!("it has no weights, and would replace those in {}", self.root.display())));
        }
        let thins_main = |name: &String| match asked.rules.selects(name) {
            true => name != hash::NAME && Mode::of(name) <= main_mode,
            false => excludes_main,
        };
        let becomes_main = !unwanted.keys().any(thins_main);

        let (staging, spare) = (self.staging(), self.spare());
        disk::tree::sweep(&self.root.join(".ferry"));
        disk::tree::sweep(&self.root.join("refs"));
        let nothing = Files::new();
        let to_stage = if is_right { &nothing } else { &wanted };
        let is_among = |files: &Files, folder: &Path, name: &str| {
            files.get(name).is_some_and(|meta| is_current(&folder.join(name), meta))
        };
        // What is out of date goes first, since its name may be a folder's now.
        for folder in [&staging, &spare] {
            disk::tree::prune(folder, |name| is_among(to_stage, folder, name) || is_among(&unwanted, folder, name))?;
        }
        move_files(&staging, &spare, &unwanted)?;
        move_files(&spare, &staging, to_stage)?;

        let mut missing = Files::new();
        let donors: Vec<_> = [Some(snapshot), main, Some(self.replaced())].into_iter().flatten().collect();
        while let Some((name, meta)) = wanted.pop_first().filter(|_| !is_right) {
            let target = staging.join(&name);
            if is_current(&target, &meta) {
                continue;
            }
            let copies = donors.iter().map(|donor| donor.join(&name));
            match copies.chain((name == hash::NAME).then(|| self.hash_file())).find(|copy| is_current(copy, &meta)) {
                Some(copy) => reuse(&copy, target, &meta, asked.rules.durable)?,
                None => _ = missing.insert(name, meta),
            }
        }
        Ok((Plan { is_staged: !is_right, becomes_main, lacks: unwanted.into_keys().collect() }, missing))
    }

    /// Puts the staged snapshot in its place, and only then points `refs/main` at it.
    pub fn commit(&self, plan: Plan, pulled: &Pulled, origin: Origin, asked: &Selection) -> Result<()> {
        let durable = asked.rules.durable;
        let (staging, snapshot) = (self.staging(), self.snapshot(&pulled.hash));
        let folder = if plan.is_staged { &staging } else { &snapshot };
        let names = disk::tree::walk(folder)?.into_iter().filter_map(|name| name.into_os_string().into_string().ok());
        let is_left_out = |name: &str| !asked.takes(name);
        revision::check_indexes(folder, &names.collect(), is_left_out)?;
        let record = self.write_record(pulled, folder, origin, plan.lacks, durable)?;
        let is_main = self.main().is_ok_and(|main| main.as_ref() == Some(&pulled.hash));
        if plan.is_staged {
            if durable {
                disk::tree::sync_folders(&staging, disk::tree::folders(&staging)?)?;
            }
            disk::make_parent(&snapshot)?;
            self.swap_in(&staging, &snapshot)?;
        }
        if durable && (plan.is_staged || !is_main) {
            disk::tree::sync_folders(&snapshot, [snapshot.clone()].into())?;
        }
        if plan.becomes_main {
            // A server may have loaded the old one a moment ago.
            self.main().ok().flatten().and_then(|old| self.mark_used(&old));
            write_if_changed(&self.root.join("refs/main"), pulled.hash.as_bytes(), durable)?;
        }
        // The model is in place. What cannot be removed now, the next run tries again.
        for old in [staging, self.replaced()] {
            let _ = fs::remove_dir_all(old);
        }
        let _ = fs::remove_dir(self.spare());
        self.records_of(&pulled.hash).into_iter().filter(|old| *old != record).for_each(|old| _ = fs::remove_file(old));
        disk::tree::sweep(&self.notes_of(&pulled.hash));
        Ok(())
    }

    fn swap_in(&self, staging: &Path, snapshot: &Path) -> Result<()> {
        if unless_missing(snapshot, snapshot.symlink_metadata())?.is_some() {
            match renameat_with(CWD, staging, CWD, snapshot, RenameFlags::EXCHANGE) {
                Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {
                    let replaced = self.replaced();
                    unless_missing(&replaced, fs::remove_dir_all(&replaced))?;
                    at(snapshot, fs::rename(snapshot, &replaced))?;
                }
                result => return at(snapshot, result.map_err(Into::into)),
            }
        }
        at(snapshot, fs::rename(staging, snapshot))
    }
}

fn mode_of(names: &[PathBuf]) -> Mode {
    names.iter().filter_map(|name| name.to_str()).map(Mode::of).max().unwrap_or(Mode::Tokenizer)
}

pub fn write_if_changed(path: &Path, text: &[u8], durable: bool) -> Result<()> {
    if disk::read_regular(path, text.len() as u64 + 1).is_ok_and(|old| old == text) {
        return Ok(());
    }
    let write = || {
        let temp = TempFile::new(path.to_owned(), Access::ByUmask)?;
        temp.file().as_ref().write_all(text)?;
        temp.publish(durable)?;
        if durable { disk::sync_folder_of(path).map_err(Error::from) } else { Ok(()) }
    };
    write().map_err(|error| error.context(path.display()))
}

fn move_files(from: &Path, to: &Path, chosen: &Files) -> Result<()> {
    for name in
        disk::tree::walk(from)?.iter().filter(|name| name.to_str().is_some_and(|name| chosen.contains_key(name)))
    {
        let (source, target) = (from.join(name), to.join(name));
        disk::make_parent(&target)?;
        at(&source, fs::rename(&source, target))?;
    }
    // The folders that this emptied.
    disk::tree::prune(from, |name| !name.ends_with('/')).map(drop)
}

/// A hard link, or a copy where there are none.
fn reuse(copy: &Path, target: PathBuf, meta: &Meta, durable: bool) -> Result<()> {
    disk::make_parent(&target)?;
    let mut file = at(copy, File::open(copy))?;
    // The pull that fetched it may not have synced it.
    if fs::hard_link(copy, &target).is_ok() {
        return at(copy, if durable { disk::synced(file.sync_all()) } else { Ok(()) });
    }
    let temp = TempFile::new(target, meta.access)?;
    at(copy, std::io::copy(&mut file, &mut &**temp.file()))?;
    temp.stamp(stamp(meta))?;
    temp.publish(durable)
}
