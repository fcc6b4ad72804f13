use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde_json::json;
use walkdir::WalkDir;

use super::filter;
use super::stack::Stack;
use crate::codes::{FERRY_INVALID, FERRY_NOT_FOUND};
use crate::error::{Error, Result, at, unless_missing};
use crate::key_names::has_prefix;
use crate::library::Entry;
use crate::patterns::Patterns;
use crate::target::{Kind, Options, Target};
use crate::{output, signals};

/// Remove files, some keys, or all that is under a URL
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ferry rm s3://bucket/models/old/config.json
  ferry rm -r s3://bucket/models/old --include '*.bin' --dry-run
  ferry rm valkey://localhost:6379 --key KEY")]
pub struct Args {
    /// A file, a folder or a KV store
    #[arg(required = true, value_name = "URL")]
    urls: Vec<String>,
    /// Remove all that is under the URL
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    /// Pass over what does not exist
    #[arg(short, long)]
    force: bool,
    #[command(flatten)]
    patterns: filter::Patterns,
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
    #[arg(short = 'n', long, alias = "dryrun")]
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
        if (result.is_err() || output::exit_code().is_some()) && entries == 0 {
            return result;
        }
        let text = format!("{} {}", verb(dry_run), output::total(entries, bytes));
        result
            .and(output::report(text, json!({"type": "total", "entries": entries, "bytes": bytes, "dry_run": dry_run})))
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

    /// As `rm -r` does: links are removed and not followed, and a file that cannot be removed does not stop the rest.
    fn local_tree(&mut self, root: &Path, patterns: &Patterns) -> Result<()> {
        let root = root.components().as_path();
        let name = |path: &Path| path.strip_prefix(root).ok().filter(|_| path != root).map(Path::to_owned);
        let name = |path: &Path| name(path).or(path.file_name().map(Into::into)).unwrap_or_default();
        let mut walk = WalkDir::new(root).follow_root_links(false).into_iter();
        let (mut folders, mut failed) = (Vec::new(), Vec::<PathBuf>::new());
        while let Some(found) = walk.next() {
            signals::check()?;
            let found = match found {
                Ok(found) => found,
                Err(error) => {
                    failed.push(error.path().unwrap_or(root).to_owned());
                    let cause = error.into_io_error().unwrap_or(ErrorKind::Other.into());
                    output::go_on(at::<()>(&failed[failed.len() - 1], Err(cause)))?;
                    continue;
                }
            };
            let (path, name) = (found.path(), name(found.path()).to_string_lossy().into_owned());
            if !found.file_type().is_dir() {
                if patterns.may_remove(&name) && output::go_on(self.local_file(path))?.is_none() {
                    failed.push(path.to_owned());
                }
            } else if found.depth() > 0 && !patterns.leads_to(&format!("{name}/")) {
                walk.skip_current_dir();
            } else if patterns.is_empty() && !self.dry_run {
                folders.push(found.into_path());
            }
        }
        for folder in folders.iter().rev() {
            let result = std::fs::remove_dir(folder);
            if result.is_err() && !failed.iter().any(|path| path.starts_with(folder)) {
                output::go_on(at(folder, result))?;
                failed.push(folder.clone());
            }
        }
        Ok(())
    }

    fn local_file(&mut self, path: &Path) -> Result<()> {
        let size = at(path, path.symlink_metadata())?.len();
        if !self.dry_run {
            at(path, std::fs::remove_file(path))?;
        }
        self.note(&path.to_string_lossy(), size)
    }

    fn file(&mut self, target: &Target, patterns: &Patterns) -> Result<()> {
        let (folder, name) = target.as_file().ok_or_else(|| target.not_a_file(FERRY_INVALID))?;
        if !patterns.may_remove(&name) {
            return Ok(());
        }
        if let Some(path) = target.path() {
            return if is_real_folder(path) { Err(target.not_a_file(FERRY_INVALID)) } else { self.local_file(path) };
        }
        let fs = folder.open_fs()?;
        let file = unless_missing(fs.stat(&name))?.ok_or_else(|| target.not_a_file(FERRY_NOT_FOUND))?;
        if self.dry_run { Ok(()) } else { fs.remove(&name) }.and_then(|()| self.note(&name, file.size))
    }
}

fn is_real_folder(path: &Path) -> bool {
    path.components().as_path().symlink_metadata().is_ok_and(|found| found.is_dir())
}

pub fn verb(dry_run: bool) -> &'static str {
    if dry_run { "would remove" } else { "removed" }
}

pub fn run(args: Args, options: Options) -> Result<()> {
    let patterns = args.patterns.parse()?;
    Removal::run(&args.safety, |removal| {
        args.urls.iter().try_for_each(|url| {
            let result = operand(&args, url, &options, &patterns, removal);
            output::go_on(if args.force { unless_missing(result).map(drop) } else { result }).map(drop)
        })
    })
}

fn operand(args: &Args, url: &str, options: &Options, patterns: &Patterns, removal: &mut Removal) -> Result<()> {
    let (target, prefix) = (Target::new(url, options.clone())?, args.prefix.as_deref().unwrap_or_default());
    if !args.key.is_empty() {
        let (stack, keys): (_, Vec<_>) = (Stack::open(&target)?, args.key.iter().map(String::as_str).collect());
        let mut entries = Vec::new();
        for (name, size) in args.key.iter().cloned().zip(stack.whole().exists(&keys)?.items()) {
            let size = output::go_on(if args.force { unless_missing(size) } else { size.map(Some) })?.flatten();
            entries.extend(size.map(|size| Entry { name, size, ..Entry::default() }));
        }
        return removal.keys(&target, &stack, entries);
    }
    if !args.recursive {
        return removal.file(&target, patterns);
    }
    if prefix.is_empty() || target.kind == Kind::Local {
        args.safety.check_root(&target)?;
    }
    let is_narrowed = !prefix.is_empty() || !patterns.is_empty();
    if !is_narrowed && matches!(url.trim_end_matches('/').rsplit('/').next(), Some("." | "..")) {
        return Err(Error::invalid("refusing to remove '.' or '..'; give the folder by its name"));
    }
    let tree = target.path().filter(|_| target.kind == Kind::Local && prefix.is_empty());
    if let Some(root) = tree.filter(|root| target.tiers().is_empty() || !is_real_folder(root)) {
        at(root, root.components().as_path().symlink_metadata())?;
        return removal.local_tree(root, patterns);
    }
    let (stack, counter) = (Stack::open(&target)?, output::key_counter("removing"));
    let is_wanted = |entry: &Entry| has_prefix(&entry.name, prefix) && patterns.may_remove(&entry.name);
    let before = removal.entries;
    stack.last.list(prefix, |page| {
        counter.inc(page.len() as u64);
        removal.keys(&target, &stack, page.into_iter().filter(is_wanted).collect())
    })?;
    stack.list_tiers(is_wanted, |page| removal.keys(&target, &stack, page))?;
    if let Some(root) = tree.filter(|_| !removal.dry_run) {
        return removal.local_tree(root, patterns);
    }
    let is_empty = removal.entries == before && counter.position() == 0;
    if is_empty && prefix.is_empty() && !super::ls::single_file(&target)?.is_empty() {
        removal.file(&target, patterns)?;
    }
    Ok(())
}
