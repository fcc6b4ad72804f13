use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;

use indicatif::ProgressBar;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;

use super::filter::{Copied, Filter};
use crate::codes::*;
use crate::error::{Error, Result, at, unless_missing};
use crate::key_names::{Owner, has_namespace};
use crate::library::{Entry, Fs, batches};
use crate::patterns::Patterns;
use crate::target::{Kind, Options, Target};
use crate::{output, signals};

const BUFFER: usize = 8 << 20;
/// How many files are tried before a failure of their store ends the copy.
const GROUP: usize = 64;

/// Copy files, folders, or the chunks of a KV store
#[derive(clap::Args)]
#[command(override_usage = "ferry cp [OPTIONS] <SOURCE>... <DESTINATION>")]
#[command(after_help = "\
A file keeps its name in a folder that exists, or after a final slash. With -r, one folder's contents go into the destination.
Several sources go into it under their own names.

Examples:
  ferry cp s3://bucket/llama/config.json .
  ferry cp *.json s3://bucket/llama/
  ferry cp s3://bucket/llama/config.json - | jq .
  ferry cp -r ./data s3://bucket/data --exclude '*.tmp'
  ferry cp -r s3://bucket/kv valkey://localhost:6379 -O ttl=1d")]
pub struct Args {
    /// The sources, and last the destination: each a URL, a path, or - for standard input or output
    #[arg(required = true, value_name = "URL")]
    sources: Vec<String>,
    #[arg(skip)]
    destination: String,
    /// Copy all that is under the source
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    /// It never asks, so this changes nothing
    #[arg(short, long, hide = true)]
    force: bool,
    /// An option of the destination; without any, it shares -o with a source of its own scheme
    #[arg(short = 'O', long, value_name = "NAME=VALUE")]
    destination_option: Vec<String>,
    #[command(flatten)]
    filter: Filter,
}

struct Copy<'a> {
    args: &'a Args,
    patterns: Patterns,
    copied: Copied<'a>,
}

pub fn run(mut args: Args, options: Options) -> Result<()> {
    let destination = args.sources.pop().filter(|_| !args.sources.is_empty());
    args.destination = destination.ok_or_else(|| Error::invalid("the destination is missing"))?;
    let own = (!args.destination_option.is_empty()).then(|| Options::parse(&args.destination_option)).transpose()?;
    let (mut pairs, mut names) = (Vec::new(), std::collections::HashSet::new());
    for source in &args.sources {
        let mut from = Target::new(source, options.clone())?;
        let mut to = from.beside(&args.destination, own.clone())?;
        if from.kind == Kind::Local && to.kind != Kind::Local && own.is_none() {
            to.options = std::mem::take(&mut from.options);
        }
        if args.sources.len() > 1 && args.destination != "-" && !from.has_only_keys() && !to.has_only_keys() {
            if to.path().is_some_and(|path| !path.is_dir()) && !args.destination.ends_with('/') {
                let advice = "several sources need a folder to go into; end a new one's name with a slash";
                return Err(Error::invalid(format!("{} is not a folder, and {advice}", to.shown())));
            }
            if source == "-" || !names.insert(from.name().to_owned()) {
                return Err(Error::invalid(format!("{} needs a name of its own in the folder", from.shown())));
            }
            to = to.join(from.name());
        }
        pairs.push((source == "-", from, to));
    }
    let mut copy = Copy { args: &args, patterns: args.filter.patterns.parse()?, copied: Copied::new(&args.filter) };
    for (is_stdin, from, to) in pairs {
        output::go_on(copy.operand(is_stdin, &from, to))?;
    }
    let is_silent = args.destination == "-" || (copy.copied.entries == 0 && output::exit_code().is_some());
    if is_silent { Ok(()) } else { copy.copied.report() }
}

impl Copy<'_> {
    fn operand(&mut self, is_stdin: bool, from: &Target, to: Target) -> Result<()> {
        let (args, has_keys) = (self.args, from.has_only_keys() || to.has_only_keys());
        if has_keys && !args.recursive {
            return Err(Error::invalid(
                "a cache or Valkey has keys, not files: copy all of them, or a folder, with -r",
            ));
        }
        if args.recursive && (is_stdin || args.destination == "-") {
            return Err(Error::invalid("-r cannot be used with -, which stands for one file"));
        }
        args.filter.check(&to)?;
        if !has_keys && (!args.recursive || (args.filter.refuse_tree_flags().is_ok() && is_file(from)?)) {
            args.filter.refuse_tree_flags()?;
            return self.one_file(is_stdin, from, to);
        }
        if from.is_absent() {
            return Err(from.nothing_there());
        }
        let options = args.filter.options();
        // As chunks they are kept private, which files from a bucket are not.
        let has_keys = has_keys
            || (options.is_empty() && from.kind == Kind::Objects && to.kind == Kind::Local && holds_chunks(from)?);
        if has_keys || (from.kind != Kind::Local && to.kind != Kind::Local) {
            args.filter.refuse_tree_flags()?;
            return if has_keys { self.chunks(from, &to) } else { self.files(from, &to) };
        }
        // A download passes over the files that are up to date, and an upload never enters an excluded folder.
        let is_upload = from.kind == Kind::Local && (to.kind != Kind::Local || !self.patterns.is_empty());
        self.copied.add_tree(&match is_upload {
            true => to.open_fs()?.upload(&from.rest, &options)?,
            false => from.open_fs()?.download(&to.rest, &options)?,
        })
    }

    /// Those that are to be copied now. A dry run only names them.
    fn chosen(&mut self, mut page: Vec<Entry>) -> Result<Vec<Entry>> {
        page.retain(|entry| self.patterns.selects(&entry.name));
        if self.args.filter.dry_run {
            page.drain(..).try_for_each(|entry| self.copied.add(&entry.name, entry.size))?;
        }
        Ok(page)
    }

    /// It goes on after a fault of this entry alone.
    fn note(&mut self, name: &str, result: Result<u64>) -> Result<()> {
        match result {
            Ok(size) => self.copied.add(name, size),
            Err(error) if matches!(error.status, FERRY_DENIED | FERRY_UNAVAILABLE | FERRY_TIMEOUT | FERRY_IO) => {
                Err(error)
            }
            failure => output::go_on(failure).map(drop),
        }
    }

    fn chunks(&mut self, from: &Target, to: &Target) -> Result<()> {
        let advise = |mut error: Error| {
            if error.status == FERRY_INVALID && from.kind != to.kind && from.kind != Kind::Local {
                error.message += "; -o gives the source's options, and -O the destination's";
            }
            error
        };
        let (source, counter) = (from.inspect().map_err(advise)?, output::key_counter("copying"));
        let open = || to.without_tiers().without("resize").open_kv().map_err(advise);
        let destination = (!self.args.filter.dry_run).then(open).transpose()?;
        source.list("", |page| {
            // To a store of its own kind, a tier moves as a tier.
            if from.has_only_keys() && from.kind != to.kind && page.iter().any(|entry| has_namespace(&entry.name)) {
                return Err(Error::invalid(format!(
                    "{} is a tier, whose keys start with a prefix for the store behind it, so a server on {} would \
                     not find them; copy from that store instead",
                    from.shown(),
                    to.shown()
                )));
            }
            let (page, Some(destination)) = (self.chosen(page)?, &destination) else { return Ok(()) };
            for batch in batches(&page, |entry| entry.size) {
                let keys: Vec<_> = batch.iter().map(|entry| &*entry.name).collect();
                for (key, result) in keys.iter().zip(source.copy(&keys, destination)?.items()) {
                    // Running servers evict chunks.
                    unless_missing(result).transpose().map_or(Ok(()), |result| self.note(key, result))?;
                }
                counter.inc(keys.len() as u64);
            }
            Ok(())
        })
    }

    fn files(&mut self, from: &Target, to: &Target) -> Result<()> {
        // The copies would be listed, and copied again.
        let folder = |target: &Target| target.join("").shown();
        if folder(to).starts_with(&folder(from)) && to.options.get("endpoint") == from.options.get("endpoint") {
            return Err(Error::invalid("the destination is inside the source"));
        }
        let (source, destination, bar, mut has_any) = (from.open_fs()?, to.open_fs()?, output::byte_bar(), false);
        source.list(FERRY_FLAG_RECURSIVE, |page| {
            has_any |= page.iter().any(|entry| self.patterns.selects(&entry.name));
            let page = self.chosen(page)?;
            bar.inc_length(page.iter().map(|entry| entry.size).sum());
            // Several at once, since each small file takes two round trips.
            for group in page.chunks(GROUP) {
                let copy = |it: &Entry| source.copy(&it.name, &destination, &it.name, None).inspect(|n| bar.inc(*n));
                let results: Vec<_> = std::thread::scope(|scope| {
                    let start = |share| scope.spawn(move || <[Entry]>::iter(share).map(copy).collect::<Vec<_>>());
                    let workers: Vec<_> = group.chunks(group.len().div_ceil(8)).map(start).collect();
                    workers.into_iter().flat_map(|worker| worker.join().expect("it does not panic")).collect()
                });
                group.iter().zip(results).try_for_each(|(entry, result)| self.note(&entry.name, result))?;
            }
            Ok(())
        })?;
        if has_any { Ok(()) } else { Err(from.nothing_that_matches(&self.patterns)) }
    }

    fn one_file(&mut self, is_stdin: bool, from: &Target, mut to: Target) -> Result<()> {
        let (bar, is_stdout) = (output::byte_bar(), self.args.destination == "-");
        let source = if is_stdin { Source::Stream(stdin()?) } else { Source::open(from, &bar)? };
        if !self.patterns.is_empty() && !self.patterns.selects(from.name()) {
            return Ok(());
        }
        if self.args.filter.dry_run {
            return self.copied.add(from.name(), bar.length().unwrap_or(0));
        }
        if is_stdout {
            return source.pump(&ProgressBar::hidden(), |bytes| output::bytes(bytes));
        }
        if to.as_file().is_none() || to.is_folder()? {
            if is_stdin || self.args.sources.len() > 1 {
                return Err(Error::invalid(format!("{} is a folder; the destination needs a file's name", to.shown())));
            }
            to = to.join(from.name());
        }
        // As cp does, it writes to a device or a pipe, and through a link.
        if let Some(path) = to.path().filter(|path| path.exists() && !path.is_dir()) {
            if !path.is_file() {
                let device = at(path, File::options().append(true).open(path))?;
                return source.pump(&ProgressBar::hidden(), |bytes| at(path, (&device).write_all(bytes)));
            }
            let real = at(path, path.canonicalize())?;
            if from.path().is_some_and(|path| path.canonicalize().is_ok_and(|path| path == real)) {
                return Err(Error::invalid(format!("{} and {} are the same file", from.shown(), to.shown())));
            }
            to.rest = real.display().to_string();
        }
        let (folder, name) = to.as_file().ok_or_else(|| Error::invalid("the destination needs a file's name"))?;
        let destination = folder.open_fs()?;
        if let Source::File(fs, old_name) = &source {
            return self.copied.add(&name, fs.copy(old_name, &destination, &name, Some(&bar))?);
        }
        let writer = destination.writer(&name, &[])?;
        source.pump(&bar, |bytes| writer.write(bytes))?;
        writer.finish().and_then(|()| self.copied.add(&name, bar.position()))
    }
}

/// In a bucket, one name can be both, and then `-r` means the folder.
fn is_file(target: &Target) -> Result<bool> {
    match target.path() {
        Some(path) => Ok(path.exists() && !path.is_dir()),
        None if target.as_file().is_none() || target.is_folder()? => Ok(false),
        None => Ok(unless_missing(super::ls::single_file(target))?.is_some()),
    }
}

fn holds_chunks(folder: &Target) -> Result<bool> {
    let first = folder.open_fs()?.first_page()?;
    Ok(!first.is_empty() && first.iter().all(|entry| Owner::of(&entry.name).is_some()))
}

enum Source {
    File(Fs, String),
    /// Standard input, a pipe or a device.
    Stream(File),
}

fn stdin() -> Result<File> {
    Ok(std::io::stdin().as_fd().try_clone_to_owned()?.into())
}

impl Source {
    /// Gives the bar its length.
    fn open(from: &Target, bar: &ProgressBar) -> Result<Self> {
        if let Some(path) = from.path().filter(|path| path.exists() && !path.is_file() && !path.is_dir()) {
            let without_waiting = OFlags::NONBLOCK.bits() as i32;
            return at(path, File::options().read(true).custom_flags(without_waiting).open(path)).map(Self::Stream);
        }
        let (folder, name) = from.as_file().ok_or_else(|| from.not_a_file(FERRY_INVALID))?;
        let fs = folder.open_fs()?;
        bar.set_length(unless_missing(fs.stat(&name))?.ok_or_else(|| from.not_a_file(FERRY_NOT_FOUND))?.size);
        Ok(Self::File(fs, name))
    }

    fn pump(&self, bar: &ProgressBar, write: impl Fn(&mut [u8]) -> Result<()>) -> Result<()> {
        let read: &dyn Fn(&mut [u8]) -> Result<usize> = match self {
            Self::File(fs, name) => {
                let reader = fs.reader(name)?;
                &move |buffer| reader.read(buffer)
            }
            Self::Stream(stream) => &|buffer| read_stream(stream, buffer),
        };
        let mut buffer = vec![0; BUFFER];
        while let count @ 1.. = read(&mut buffer)? {
            write(&mut buffer[..count])?;
            bar.inc(count as u64);
        }
        Ok(())
    }
}

/// It polls, since a plain read would go on waiting after a signal.
fn read_stream(stream: &File, buffer: &mut [u8]) -> Result<usize> {
    let pause = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
    loop {
        signals::check()?;
        if poll(&mut [PollFd::new(stream, PollFlags::IN)], Some(&pause)).is_ok_and(|ready| ready > 0) {
            return Ok(rustix::io::read(stream, buffer).map_err(std::io::Error::from)?);
        }
    }
}
