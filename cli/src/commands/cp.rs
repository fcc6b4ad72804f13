use std::fs::File;
use std::io::Write;

use indicatif::ProgressBar;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::json;

use super::models::Filter;
use crate::codes::*;
use crate::error::{Error, Result, at, unless_missing};
use crate::key_names::Owner;
use crate::library::batches;
use crate::target::{Kind, Options, Target};
use crate::{output, signals};

const BUFFER: usize = 8 << 20;

/// Copy a file, a folder, or the chunks of a KV store
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ferry cp s3://bucket/llama/config.json .
  ferry cp s3://bucket/llama/config.json - | jq .
  ferry cp -r ./data s3://bucket/data --exclude .tmp
  ferry cp -r s3://bucket/kv valkey://localhost:6379 -O ttl=1d")]
pub struct Args {
    /// A URL, a path, or - for standard input
    source: String,
    /// A URL, a path, or - for standard output; a file keeps its name in a local folder, or after a final slash
    destination: String,
    /// Copy all that is under the source
    #[arg(short, long)]
    recursive: bool,
    /// An option of the destination; without any, it shares -o with a source of its own scheme
    #[arg(short = 'O', long, value_name = "NAME=VALUE")]
    destination_option: Vec<String>,
    #[command(flatten)]
    filter: Filter,
}

pub fn run(args: Args, options: Options) -> Result<()> {
    let own = (!args.destination_option.is_empty()).then(|| Options::parse(&args.destination_option)).transpose()?;
    let mut from = Target::new(&args.source, options)?;
    let mut to = from.beside(&args.destination, own.clone())?;
    if from.kind == Kind::Local && to.kind != Kind::Local && own.is_none() {
        to.options = std::mem::take(&mut from.options);
    }
    let (filter, has_pipe) = (args.filter.options(), args.source == "-" || args.destination == "-");
    let has_keys = from.has_only_keys() || to.has_only_keys();
    if (has_keys && !args.recursive) || (has_pipe && args.recursive) {
        return Err(Error::invalid("-r is needed for a cache or Valkey, and cannot be used with -"));
    }
    args.filter.check(&to)?;
    // As chunks they are kept private, which files from a bucket are not.
    let has_keys = has_keys
        || (args.recursive
            && filter.is_empty()
            && from.kind == Kind::Objects
            && to.kind == Kind::Local
            && holds_chunks(&from)?);
    match (from.path(), to.path()) {
        (_, Some(_)) if args.recursive && !has_keys => {
            args.filter.report(&from.open_fs()?.download(&to.rest, &filter)?)
        }
        (Some(_), _) if args.recursive && !has_keys => args.filter.report(&to.open_fs()?.upload(&from.rest, &filter)?),
        _ if !filter.is_empty() => Err(Error::invalid(
            "--include, --exclude, --prune, --dry-run and --durable are for a folder with one local side",
        )),
        _ if has_keys => chunks(&from, &to),
        _ if args.recursive => files(&from, &to),
        _ => one_file(&args, &from, to),
    }
}

fn holds_chunks(folder: &Target) -> Result<bool> {
    let first = folder.open_fs()?.first_page()?;
    Ok(!first.is_empty() && first.iter().all(|entry| Owner::of(&entry.name).is_some()))
}

fn chunks(from: &Target, to: &Target) -> Result<()> {
    let (source, destination) = (from.inspect()?, to.without_tiers().without("resize").open_kv()?);
    let (counter, mut bytes) = (output::key_counter("copying"), 0);
    source.list("", |page| {
        for batch in batches(&page, |entry| entry.size) {
            let keys: Vec<_> = batch.iter().map(|entry| &*entry.name).collect();
            for result in source.copy(&keys, &destination)?.items() {
                // Running servers evict chunks.
                if let Some(size) = unless_missing(result)? {
                    bytes += size;
                    counter.inc(1);
                }
            }
        }
        Ok(())
    })?;
    report_copy(counter.position(), bytes)
}

fn files(from: &Target, to: &Target) -> Result<()> {
    // The copies would be listed, and copied again.
    let folder = |target: &Target| format!("{}/", target.shown().trim_end_matches('/'));
    if folder(to).starts_with(&folder(from)) && to.options.get("endpoint") == from.options.get("endpoint") {
        return Err(Error::invalid("the destination is inside the source"));
    }
    let (source, destination, bar, mut count) = (from.open_fs()?, to.open_fs()?, output::byte_bar(), 0);
    source.list(FERRY_FLAG_RECURSIVE, |page| {
        bar.inc_length(page.iter().map(|entry| entry.size).sum());
        count += page.len() as u64;
        // Several at once, since each small file takes two round trips.
        std::thread::scope(|scope| {
            let copy = |name: &str| source.copy(name, &destination, name, None).map(|size| bar.inc(size));
            let shares = page.chunks(page.len().div_ceil(8).max(1));
            let workers: Vec<_> =
                shares.map(|share| scope.spawn(move || share.iter().try_for_each(|it| copy(&it.name)))).collect();
            workers.into_iter().try_for_each(|worker| worker.join().expect("it does not panic"))
        })
    })?;
    if count == 0 { Err(from.nothing_there()) } else { report_copy(count, bar.position()) }
}

fn one_file(args: &Args, from: &Target, mut to: Target) -> Result<()> {
    let no_file = |status| Error::new(status, format!("{} is not a file; -r copies a folder", from.shown()));
    let (mut source, bar) = (None, output::byte_bar());
    if args.source != "-" {
        let (folder, name) = from.as_file().ok_or_else(|| no_file(FERRY_INVALID))?;
        let fs = folder.open_fs()?;
        bar.set_length(unless_missing(fs.stat(&name))?.ok_or_else(|| no_file(FERRY_NOT_FOUND))?.size);
        if args.destination != "-" && (to.as_file().is_none() || to.path().is_some_and(|path| path.is_dir())) {
            to.rest = format!("{}/{name}", to.rest.trim_end_matches('/'));
        }
        source = Some((fs, name));
    }
    let pump_to = |bar: &ProgressBar, write: &dyn Fn(&mut [u8]) -> Result<()>| match &source {
        Some((fs, name)) => fs.reader(name).and_then(|reader| pump(bar, |buffer| reader.read(buffer), write)),
        None => pump(bar, read_stdin, write),
    };
    if args.destination == "-" {
        return pump_to(&ProgressBar::hidden(), &|bytes| output::bytes(bytes));
    }
    // As cp does, it writes to a device or a pipe, and through a link.
    if let Some(path) = to.path().filter(|path| path.exists()) {
        if !path.is_file() {
            let device = at(path, File::options().append(true).open(path))?;
            return pump_to(&ProgressBar::hidden(), &|bytes| at(path, (&device).write_all(bytes)));
        }
        to.rest = at(path, path.canonicalize())?.display().to_string();
    }
    let (folder, name) = to.as_file().ok_or_else(|| Error::invalid("the destination needs a file's name"))?;
    let destination = folder.open_fs()?;
    if let Some((fs, old_name)) = &source {
        return report_copy(1, fs.copy(old_name, &destination, &name, Some(&bar))?);
    }
    let writer = destination.writer(&name, &[])?;
    pump_to(&bar, &|bytes| writer.write(bytes))?;
    writer.finish().and_then(|()| report_copy(1, bar.position()))
}

fn report_copy(entries: u64, bytes: u64) -> Result<()> {
    let text = format!("copied {entries} entries, {}", output::size(bytes));
    output::line(text, json!({"type": "total", "entries": entries, "bytes": bytes}))
}

/// It polls, since a plain read would go on waiting after a signal.
fn read_stdin(buffer: &mut [u8]) -> Result<usize> {
    let (stdin, pause) = (std::io::stdin(), Timespec { tv_sec: 0, tv_nsec: 50_000_000 });
    while !poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&pause)).is_ok_and(|ready| ready > 0) {
        signals::check()?;
    }
    Ok(rustix::io::read(&stdin, buffer).map_err(std::io::Error::from)?)
}

fn pump(
    bar: &ProgressBar,
    read: impl Fn(&mut [u8]) -> Result<usize>,
    write: impl Fn(&mut [u8]) -> Result<()>,
) -> Result<()> {
    let mut buffer = vec![0; BUFFER];
    while let count @ 1.. = read(&mut buffer)? {
        write(&mut buffer[..count])?;
        bar.inc(count as u64);
    }
    Ok(())
}
