use serde_json::json;

use crate::codes::*;
use crate::error::{Error, Result, unless_missing};
use crate::library::{Entry, batches};
use crate::output;
use crate::target::{Kind, Options, Target};

const MANIFEST: &str = "ferry-checkpoint.json";

/// Read a KV store, a cache or a checkpoint, and name what is damaged or has no checksum
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ferry verify cache:///nvme/ferry
  ferry verify s3://bucket/checkpoints/run-1

It exits with 1 if anything is damaged or unreadable.")]
pub struct Args {
    /// A KV store, or a checkpoint's folder
    url: String,
    /// Only keys that start with this
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    prefix: String,
}

#[derive(Default)]
struct Findings {
    sound: u64,
    unchecked: u64,
    damaged: u64,
    unreadable: u64,
}

impl Findings {
    fn report(count: &mut u64, kind: &str, name: &str, why: &str) -> Result<()> {
        *count += 1;
        output::line(format!("{kind:11} {name}: {why}"), json!({"type": kind, "name": name, "reason": why}))
    }

    fn add(&mut self, name: &str, result: Result<()>) -> Result<()> {
        let Err(error) = result else {
            self.sound += 1;
            return Ok(());
        };
        match error.status {
            FERRY_CORRUPT => Self::report(&mut self.damaged, "damaged", name, &error.message),
            // The rest would fail in the same way.
            FERRY_UNAVAILABLE => Err(error),
            _ => Self::report(&mut self.unreadable, "unreadable", name, &error.message),
        }
    }
}

pub fn run(args: Args, options: Options) -> Result<()> {
    let (target, mut findings) = (Target::new(&args.url, options)?.with("verify", true), Findings::default());
    // With no options, only the file can be at fault.
    if target.kind == Kind::Cache
        && let Err(error) = Target::new(&args.url, Options::default())?.inspect()
        && error.status == FERRY_INVALID
        && target.path().is_some()
    {
        return Err(Error::new(FERRY_CORRUPT, format!("its file holds no usable cache: {}", error.message)));
    }
    let fs = (!target.has_only_keys()).then(|| target.open_fs()).transpose()?;
    match fs.map(|fs| unless_missing(fs.stat(MANIFEST)).map(|found| found.map(|_| fs))).transpose()?.flatten() {
        Some(_) if !args.prefix.is_empty() => return Err(Error::invalid("--prefix is for KV keys, not a checkpoint")),
        Some(checkpoint) => checkpoint.read_tensors(|name, result| findings.add(name, result.map(drop)))?,
        None => chunks(&target, &args.prefix, &mut findings)?,
    }
    let Findings { sound, unchecked, damaged, unreadable } = findings;
    output::line(
        format!("{sound} sound, {unchecked} without a checksum, {damaged} damaged, {unreadable} unreadable"),
        json!({"type": "total", "sound": sound, "unchecked": unchecked, "damaged": damaged, "unreadable": unreadable}),
    )?;
    if damaged + unreadable == 0 { Ok(()) } else { Err(Error::new(FERRY_CORRUPT, "some of it cannot be used")) }
}

fn chunks(target: &Target, prefix: &str, findings: &mut Findings) -> Result<()> {
    let open = |is_strict| target.clone().with("require_checksum", is_strict).inspect();
    let (strict, lenient, counter) = (open(true)?, open(false)?, output::key_counter("reading"));
    let has_changed = |error: &Error| matches!(error.status, FERRY_NOT_FOUND | FERRY_SIZE_MISMATCH | FERRY_CONFLICT);
    let (mut has_shards, mut has_metadata) = (false, false);
    let mut check = |page: Vec<Entry>| {
        has_shards |= page.iter().any(|entry| is_of_a_save(&entry.name));
        has_metadata |= page.iter().any(|entry| entry.name.ends_with(".metadata"));
        for batch in batches(&page, |entry| entry.size) {
            let (mut doubted, mut errors) = (Vec::new(), Vec::new());
            for (entry, result) in batch.iter().zip(strict.read(batch)?) {
                match result {
                    Err(error) if error.status == FERRY_CORRUPT => {
                        doubted.push(entry.clone());
                        errors.push(error);
                    }
                    // Running servers replace and evict chunks.
                    Err(error) if has_changed(&error) => {}
                    result => findings.add(&entry.name, result.map(drop))?,
                }
            }
            // What only a strict reader refuses has no checksum.
            let again = if doubted.is_empty() { Vec::new() } else { lenient.read(&doubted)? };
            for ((entry, error), result) in doubted.iter().zip(errors).zip(again) {
                match result {
                    Ok(_) => Findings::report(&mut findings.unchecked, "unchecked", &entry.name, "it has no checksum")?,
                    Err(second) => findings.add(&entry.name, Err(if has_changed(&second) { error } else { second }))?,
                }
            }
            counter.inc(batch.len() as u64);
        }
        Ok(())
    };
    strict.list(prefix, &mut check)?;
    if has_shards && !has_metadata && prefix.is_empty() {
        let why = "it holds the shards of a checkpoint that was never committed";
        Findings::report(&mut findings.unreadable, "unreadable", &target.shown(), why)?;
    }
    if counter.position() == 0 && prefix.is_empty() && !super::ls::single_file(target)?.is_empty() {
        return Err(Error::invalid(format!("{} is a file; give its folder, and its name as --prefix", target.shown())));
    }
    Ok(())
}

/// In a generation's folder, or a shard of PyTorch's.
fn is_of_a_save(name: &str) -> bool {
    let generation = name.split_once('/').and_then(|(folder, _)| folder.strip_prefix("gen-")?.split_once('-'));
    generation.is_some_and(|(number, mark)| number.parse::<u64>().is_ok() && mark.len() == 16)
        || name.ends_with(".distcp")
}
