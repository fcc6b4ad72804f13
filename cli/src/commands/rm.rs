use std::path::Path;

use serde_json::json;
use walkdir::WalkDir;

use super::stack::Stack;
use crate::codes::FERRY_NOT_FOUND;
use crate::error::{Error, Result, at, unless_missing};
use crate::library::Entry;
use crate::target::{Kind, Options, Target};
use crate::{output, signals};

/// Remove a file, some keys, or all that is under a URL
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ferry rm s3://bucket/models/old/config.json
  ferry rm -r s3://bucket/models/old --dry-run
  ferry rm valkey://localhost:6379 --key KEY")]
pub struct Args {
    /// A file, a folder or a KV store
    url: String,
    /// Remove all that is under the URL
    #[arg(short, long)]
    recursive: bool,
    /// With --recursive, only names that start with this
    #[arg(long, value_name = "TEXT", requires = "recursive")]
    prefix: Option<String>,
    /// Remove this key of a KV store; may be repeated
    #[arg(long, conflicts_with = "recursive")]
    key: Vec<String>,
    #[command(flatten)]
    safety: Safety,
}

#[derive(clap::Args)]
pub struct Safety {
    /// Name what would be removed, and remove nothing
    #[arg(short = 'n', long)]
    pub dry_run: bool,
    /// Let it work on a whole bucket, Valkey database or file system
    #[arg(long)]
    allow_root: bool,
}

impl Safety {
    pub fn check_root(&self, target: &Target) -> Result<()> {
        if target.is_root() && !self.allow_root {
            return Err(Error::invalid(format!(
                "{} is a whole store; if you mean all of it, add --allow-root",
                target.shown()
            )));
        }
        Ok(())
    }
}

/// Removes, counts and reports.
pub struct Removal {
    dry_run: bool,
    entries: u64,
    bytes: u64,
}

impl Removal {
    /// The total is printed also if `work` fails.
    pub fn run(safety: &Safety, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let mut removal = Self { dry_run: safety.dry_run, entries: 0, bytes: 0 };
        let result = work(&mut removal);
        let Self { dry_run, entries, bytes } = removal;
        if result.is_err() && entries == 0 {
            return result;
        }
        let text = format!("{} {entries} entries, {}", verb(dry_run), output::size(bytes));
        result.and(output::line(text, json!({"type": "total", "entries": entries, "bytes": bytes, "dry_run": dry_run})))
    }

    pub fn is_empty(&self) -> bool {
        self.entries == 0
    }

    fn note(&mut self, name: &str, bytes: u64) -> Result<()> {
        (self.entries, self.bytes) = (self.entries + 1, self.bytes.saturating_add(bytes));
        if !self.dry_run {
            return Ok(());
        }
        output::line(format!("would remove {name}"), json!({"type": "entry", "name": name, "bytes": bytes}))
    }

    pub fn keys(&mut self, target: &Target, stack: &Stack, mut entries: Vec<Entry>) -> Result<()> {
        if let Some(root) = target.path().filter(|_| target.kind == Kind::Local) {
            // A listing follows links to folders, and what is behind them belongs to somebody else.
            let is_behind_link = |name: &str| {
                Path::new(name).ancestors().skip(1).any(|it| it.file_name().is_some() && root.join(it).is_symlink())
            };
            entries.retain(|entry| !is_behind_link(&entry.name));
        }
        let keys: Vec<_> = entries.iter().map(|entry| &*entry.name).collect();
        let results = if self.dry_run || keys.is_empty() {
            vec![Ok(0); keys.len()]
        } else {
            stack.whole().delete(&keys)?.items()
        };
        for (entry, _) in entries.iter().zip(&results).filter(|(_, result)| result.is_ok()) {
            self.note(&entry.name, entry.size)?;
        }
        results.into_iter().try_for_each(|result| result.map(drop))
    }

    /// As `rm -r` does: links are removed, and not followed.
    fn local_tree(&mut self, root: &Path) -> Result<()> {
        for found in WalkDir::new(root.components().as_path()).follow_root_links(false).contents_first(true) {
            signals::check()?;
            let found = at(root, found.map_err(Into::into))?;
            let (path, is_folder) = (found.path(), found.file_type().is_dir());
            let size = at(path, path.symlink_metadata())?.len();
            if !self.dry_run {
                at(path, if is_folder { std::fs::remove_dir(path) } else { std::fs::remove_file(path) })?;
            }
            if !is_folder {
                self.note(&path.to_string_lossy(), size)?;
            }
        }
        Ok(())
    }

    fn file(&mut self, target: &Target) -> Result<()> {
        let advice = || format!("{} is not a file; -r removes all that is under it, and --key one key", target.shown());
        let (folder, name) = target.as_file().ok_or_else(|| Error::invalid(advice()))?;
        let fs = folder.open_fs()?;
        let file = unless_missing(fs.stat(&name))?.ok_or_else(|| Error::new(FERRY_NOT_FOUND, advice()))?;
        match target.path() {
            Some(path) => self.local_tree(path),
            None if self.dry_run => self.note(&name, file.size),
            None => fs.remove(&name).and_then(|()| self.note(&name, file.size)),
        }
    }
}

fn is_real_folder(path: &Path) -> bool {
    path.components().as_path().symlink_metadata().is_ok_and(|found| found.is_dir())
}

pub fn verb(dry_run: bool) -> &'static str {
    if dry_run { "would remove" } else { "removed" }
}

pub fn run(args: Args, options: Options) -> Result<()> {
    let (target, prefix) = (Target::new(&args.url, options)?, args.prefix.unwrap_or_default());
    Removal::run(&args.safety, |removal| {
        if !args.key.is_empty() {
            let target = target.clone().of_chunks();
            let (stack, keys): (_, Vec<_>) = (Stack::open(&target)?, args.key.iter().map(String::as_str).collect());
            let sizes = stack.whole().exists(&keys)?.ok()?.items().into_iter().flatten();
            let entry = |(name, size)| Entry { name, size, ..Entry::default() };
            return removal.keys(&target, &stack, args.key.iter().cloned().zip(sizes).map(entry).collect());
        }
        if !args.recursive {
            return removal.file(&target);
        }
        if prefix.is_empty() || target.kind == Kind::Local {
            args.safety.check_root(&target)?;
        }
        let tree = target.path().filter(|_| target.kind == Kind::Local && prefix.is_empty());
        if let Some(root) = tree.filter(|root| target.tiers().is_empty() || !is_real_folder(root)) {
            return removal.local_tree(root);
        }
        let (stack, counter) = (Stack::open(&target)?, output::key_counter("removing"));
        stack.last.list(&prefix, |page| {
            counter.inc(page.len() as u64);
            removal.keys(&target, &stack, page)
        })?;
        stack.list_tiers(|entry| entry.name.starts_with(&prefix), |page| removal.keys(&target, &stack, page))?;
        if let Some(root) = tree.filter(|_| !removal.dry_run) {
            return removal.local_tree(root);
        }
        if removal.is_empty() && prefix.is_empty() && !super::ls::single_file(&target)?.is_empty() {
            removal.file(&target)?;
        }
        Ok(())
    })
}
