use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use clap::ArgGroup;
use serde_json::json;

use super::now_ms;
use super::rm::{Removal, Safety, verb};
use super::stack::Stack;
use crate::codes::FERRY_BUSY;
use crate::error::{Error, Result};
use crate::key_names::{self, Owner};
use crate::library::{Entry, Kv};
use crate::output;
use crate::target::{self, Kind, Options, Target};

const MAX_PERIODS: usize = 1 << 16;

/// Trim a KV store, resize or empty a cache, or prune checkpoints and model snapshots
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ferry gc s3://bucket/kv --older-than 7d --max-bytes 2TiB --dry-run
  ferry gc s3://bucket/kv --model org/name --salt tenant-7
  ferry gc cache:///dev/shm/ferry --resize 128GiB
  ferry gc s3://bucket/checkpoints/run-1 --keep 3
  ferry gc /models/llama --snapshots-unused-for 30d")]
#[command(group = ArgGroup::new("trim").multiple(true))]
#[command(group = ArgGroup::new("other").conflicts_with_all(["trim", "any_key"]))]
#[command(group = ArgGroup::new("job").required(true).multiple(true))]
pub struct Args {
    /// A KV store, a checkpoint's folder, or the local folder of a pulled model
    url: String,
    /// Remove the oldest chunks until the rest are this large
    #[arg(long, value_name = "SIZE", value_parser = target::limit, groups = ["trim", "job"])]
    max_bytes: Option<u64>,
    /// Remove the chunks that were written longer ago than this
    #[arg(long, value_name = "DURATION", value_parser = target::age, groups = ["trim", "job"])]
    older_than: Option<Duration>,
    /// Only the chunks of this model, as du names it: all of them, unless a size or an age is given; may be repeated
    #[arg(long, groups = ["trim", "job"])]
    model: Vec<String>,
    /// Only this salt's chunks: all of them, unless a size or an age is given; may be repeated
    #[arg(long, groups = ["trim", "job"])]
    salt: Vec<String>,
    /// Also remove objects whose names are not in a known form of KV key
    #[arg(long, conflicts_with_all = ["model", "salt"])]
    any_key: bool,
    /// Remove every chunk of a cache
    #[arg(long, groups = ["other", "job"])]
    empty: bool,
    /// Give a cache this size, which empties it unless it has that size already
    #[arg(long, value_name = "SIZE", value_parser = target::limit, groups = ["other", "job"])]
    resize: Option<u64>,
    /// Keep this many generations of a checkpoint
    #[arg(long, value_name = "COUNT", groups = ["other", "job"])]
    keep: Option<u32>,
    /// Remove a pulled model's other snapshots that have not been used for this long
    #[arg(long, value_name = "DURATION", value_parser = target::age, groups = ["other", "job"])]
    snapshots_unused_for: Option<Duration>,
    #[command(flatten)]
    safety: Safety,
}

pub fn run(args: Args, options: Options) -> Result<()> {
    let (target, dry_run) = (Target::new(&args.url, options)?, args.safety.dry_run);
    if (args.empty || args.resize.is_some()) && target.kind != Kind::Cache {
        return Err(Error::invalid("--empty and --resize are for a cache:// URL"));
    }
    if let Some(size) = args.resize {
        return resize(&target, size, dry_run);
    }
    let snapshots = args.snapshots_unused_for.map(|age| format!("snapshots_unused_for={}us", age.as_micros()));
    if let Some(rule) = args.keep.map(|keep| format!("keep={keep}")).or(snapshots) {
        let names = target.open_fs()?.prune(&[rule, format!("dry_run={dry_run}")])?.entries();
        let total = (
            format!("{} {}", verb(dry_run), names.len()),
            json!({"type": "total", "entries": names.len(), "dry_run": dry_run}),
        );
        let row = |Entry { name, .. }| (format!("{} {name}", verb(dry_run)), json!({"type": "entry", "name": name}));
        return output::lines(names.into_iter().map(row).chain([total]));
    }
    if args.any_key {
        args.safety.check_root(&target)?;
    }
    Removal::run(&args.safety, |removal| trim(&args, &target, removal))
}

fn resize(target: &Target, size: u64, dry_run: bool) -> Result<()> {
    let max_bytes = |kv: Kv| kv.figures().map(|figures| figures.get("max_bytes").copied().unwrap_or_default());
    let before = max_bytes(target.inspect()?)?;
    let resized = target.without_tiers().with("max_bytes", size).with("resize", true);
    let after = if dry_run { size } else { max_bytes(resized.open_kv()?)? };
    let verb = if dry_run { "would resize" } else { "resized" };
    let text = format!("{verb} from {} to {}", output::size(before), output::size(after));
    output::line(text, json!({"type": "resize", "from_bytes": before, "to_bytes": after, "dry_run": dry_run}))
}

fn trim(args: &Args, target: &Target, removal: &mut Removal) -> Result<()> {
    let (stack, mut strangers, mut has_pinned) = (Stack::open(target)?, 0u64, false);
    let has_salt = |owner: &Owner| args.salt.is_empty() || args.salt.contains(&owner.salt);
    let models = models(&args.model, &stack, has_salt)?;
    // A cache holds nothing but chunks. Other stores may hold models, or another program's data.
    let takes_any = args.model.is_empty() && args.salt.is_empty() && (args.any_key || target.kind == Kind::Cache);
    let is_chosen = |entry: &Entry| {
        let is_owner = |owner: Owner| (args.model.is_empty() || models.contains(&owner.model)) && has_salt(&owner);
        if takes_any { Some(true) } else { Owner::of(&entry.name).map(is_owner) }
    };
    let written_before = args.older_than.map(|age| now_ms() - age.as_millis() as i64);
    let is_expired = |entry: &Entry| match written_before {
        Some(limit) => (1..limit).contains(&entry.modified_ms),
        None => args.max_bytes.is_none(),
    };

    let mut ages = BytesByAge::default();
    if args.max_bytes.is_some() {
        let counter = output::key_counter("measuring");
        stack.last.list("", |page| {
            counter.inc(page.len() as u64);
            page.iter().filter(|it| is_chosen(it) == Some(true) && !is_expired(it)).for_each(|it| ages.add(it));
            Ok(())
        })?;
    }
    ages.keep_newest(args.max_bytes.unwrap_or_default());
    let counter = output::key_counter("trimming");
    stack.last.list("", |mut page| {
        counter.inc(page.len() as u64);
        page.retain(|entry| {
            let is_chosen = is_chosen(entry);
            strangers += u64::from(is_chosen.is_none());
            is_chosen == Some(true) && (is_expired(entry) || ages.take(entry))
        });
        let result = removal.keys(target, &stack, page);
        let is_pinned = target.kind == Kind::Cache && result.as_ref().is_err_and(|error| error.status == FERRY_BUSY);
        has_pinned |= is_pinned;
        if is_pinned { Ok(()) } else { result }
    })?;
    if has_pinned {
        output::warn("the chunks that await upload were left alone; ferry du counts them");
    }
    let is_wanted = |entry: &Entry| is_chosen(entry) == Some(true) && is_expired(entry);
    stack.list_tiers(is_wanted, |page| removal.keys(target, &stack, page))?;
    let takes_all_of_a_salt = !args.salt.is_empty() && args.older_than.is_none() && args.max_bytes.is_none();
    if takes_all_of_a_salt && args.model.is_empty() && removal.is_empty() {
        output::warn("no chunk matches --salt; ferry du shows the salts");
    }
    if strangers > 0 && args.model.is_empty() && args.salt.is_empty() {
        output::warn(&format!("names that are not KV keys were left alone ({strangers}); see --any-key"));
    }
    Ok(())
}

/// The models that `names` mean. All keys are seen first, so that nothing is removed if a name is ambiguous.
fn models(names: &[String], stack: &Stack, has_salt: impl Fn(&Owner) -> bool) -> Result<BTreeSet<String>> {
    if names.is_empty() {
        return Ok(BTreeSet::new());
    }
    let (mut fitting, counter) = (vec![BTreeSet::new(); names.len()], output::key_counter("matching"));
    let owner = |entry: &Entry| Owner::of(&entry.name).filter(&has_salt);
    let mut note = |page: Vec<Entry>| {
        counter.inc(page.len() as u64);
        for owner in page.iter().filter_map(owner) {
            for (name, fitting) in names.iter().zip(&mut fitting) {
                fitting.extend(owner.fit(name).map(|fit| (fit, owner.model.clone())));
            }
        }
        Ok(())
    };
    stack.last.list("", &mut note)?;
    stack.list_tiers(|entry| owner(entry).is_some_and(|it| names.iter().any(|name| it.fit(name).is_some())), note)?;
    let chosen: Vec<_> = names.iter().zip(&fitting).map(|(name, all)| key_names::choose(name, all)).collect();
    let chosen: BTreeSet<_> = chosen.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
    for (name, fitting) in names.iter().zip(&fitting) {
        if fitting.is_empty() {
            output::warn(&format!("no chunk matches --model {name}; ferry du shows the names"));
        }
        for (_, model) in fitting.iter().filter(|(_, model)| !chosen.contains(model)) {
            output::warn(&format!("'{model}' is left alone; if it is '{name}' too, add --model {model}"));
        }
    }
    Ok(chosen)
}

/// Bytes by the period in which they were written. Periods double in length as needed, so that memory is bounded.
#[derive(Default)]
struct BytesByAge {
    /// A period is 2 to this power milliseconds.
    shift: u32,
    periods: BTreeMap<i64, u64>,
}

impl BytesByAge {
    fn add(&mut self, entry: &Entry) {
        *self.periods.entry(entry.modified_ms >> self.shift).or_default() += entry.size;
        while self.periods.len() > MAX_PERIODS {
            self.shift += 1;
            for (period, bytes) in std::mem::take(&mut self.periods) {
                *self.periods.entry(period >> 1).or_default() += bytes;
            }
        }
    }

    /// Leaves in each period only the bytes that must go.
    fn keep_newest(&mut self, mut room: u64) {
        for bytes in self.periods.values_mut().rev() {
            let kept = room.min(*bytes);
            (*bytes, room) = (*bytes - kept, room - kept);
        }
    }

    /// True if the entry is among those that must go.
    fn take(&mut self, entry: &Entry) -> bool {
        let excess = self.periods.get_mut(&(entry.modified_ms >> self.shift)).filter(|bytes| **bytes > 0);
        excess.map(|bytes| *bytes = bytes.saturating_sub(entry.size)).is_some()
    }
}
