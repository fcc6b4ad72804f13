use std::collections::BTreeMap;
use std::time::Duration;

use indicatif::HumanDuration;
use serde_json::{Value, json};

use super::{ls, now_ms};
use crate::error::Result;
use crate::key_names::{Owner, has_namespace};
use crate::library::Entry;
use crate::output;
use crate::target::{Kind, Options, Target};

/// Further owners are counted together, so that memory is bounded.
const MAX_GROUPS: usize = 10_000;
/// Outside a cache, it takes a request to learn a compressed chunk's original size.
const SAMPLE: usize = 100;

/// Add up sizes, by model and salt, with the compression ratio; for a cache, also give its capacity, its hit rate and what awaits upload
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
#[command(after_help = "\
Examples:
  ferry du s3://bucket/kv
  ferry du cache:///dev/shm/ferry")]
pub struct Args {
    /// A KV store or a folder
    url: String,
    /// Only names that start with this
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    prefix: String,
    /// It always adds up, and gives units, so these change nothing
    #[arg(short = 's', short_alias = 'h', hide = true, action = clap::ArgAction::Count)]
    habits: u8,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
}

#[derive(Default)]
struct Usage {
    entries: u64,
    bytes: u64,
    oldest_ms: Option<i64>,
    newest_ms: Option<i64>,
}

impl Usage {
    fn add(&mut self, entry: &Entry) {
        let time = Some(entry.modified_ms).filter(|ms| *ms > 0);
        (self.entries, self.bytes) = (self.entries + 1, self.bytes.saturating_add(entry.size));
        (self.oldest_ms, self.newest_ms) = (self.oldest_ms.into_iter().chain(time).min(), self.newest_ms.max(time));
    }

    fn row(&self, name: &str, mut json: Value) -> (String, Value) {
        let age = |ms: Option<i64>| {
            ms.map_or("-".to_owned(), |ms| {
                HumanDuration(Duration::from_millis((now_ms() - ms).max(0) as u64)).to_string()
            })
        };
        (json["entries"], json["bytes"]) = (self.entries.into(), self.bytes.into());
        [json["oldest"], json["newest"]] = [self.oldest_ms, self.newest_ms].map(|ms| ms.and_then(output::time).into());
        (
            columns([
                &output::size(self.bytes),
                &self.entries.to_string(),
                &age(self.oldest_ms),
                &age(self.newest_ms),
                name,
            ]),
            json,
        )
    }
}

fn columns([size, entries, oldest, newest, name]: [&str; 5]) -> String {
    format!("{size:>11} {entries:>10} {oldest:>11} {newest:>11}  {name}")
}

pub fn run(args: Args, options: Options) -> Result<()> {
    let target = Target::new(&args.url, options)?;
    let (kv, counter) = (target.inspect()?, output::key_counter("listing"));
    let (mut total, mut groups) = (Usage::default(), BTreeMap::<Option<Owner>, Usage>::new());
    // A compressed chunk has an odd size, and a cache lists the original one.
    let (mut sample, mut odd_chunks, mut odd_bytes) = (Vec::new(), 0, 0.0);
    let mut of_a_tier = 0u64;
    let mut add = |page: Vec<Entry>| {
        counter.inc(page.len() as u64);
        for entry in page {
            let owner = Owner::of(&entry.name);
            of_a_tier += u64::from(has_namespace(&entry.name) && (owner.is_some() || target.has_only_keys()));
            if entry.size % 2 == 1 && target.kind != Kind::Cache {
                (odd_chunks, odd_bytes) = (odd_chunks + 1, odd_bytes + entry.size as f64);
                sample.push(entry.clone());
                if sample.len() > SAMPLE {
                    sample.swap_remove(fastrand::usize(..odd_chunks).min(SAMPLE));
                }
            }
            let has_room = groups.len() < MAX_GROUPS || groups.contains_key(&owner);
            groups.entry(owner.filter(|_| has_room)).or_default().add(&entry);
            total.add(&entry);
        }
        Ok(())
    };
    kv.list(&args.prefix, &mut add)?;
    if counter.position() == 0 && args.prefix.is_empty() {
        add(ls::single_file(&target)?)?;
    }
    drop(counter);

    let mut rows = vec![(columns(["SIZE", "ENTRIES", "OLDEST", "NEWEST", "MODEL"]), Value::Null)];
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(_, usage)| std::cmp::Reverse(usage.bytes));
    if groups.iter().any(|(owner, _)| owner.is_some()) {
        rows.extend(groups.iter().map(|(owner, usage)| match owner {
            Some(Owner { model, salt }) => {
                let name = if salt.is_empty() { model.clone() } else { format!("{model}, salt {salt}") };
                usage.row(&name, json!({"type": "group", "model": model, "salt": salt}))
            }
            None => usage.row("(other)", json!({"type": "group", "model": null, "salt": null})),
        }));
    }
    rows.push(total.row("total", json!({"type": "total"})));
    if of_a_tier > 0 {
        let text = format!("{of_a_tier} of them are a tier's: their keys start with a prefix for the store behind it.");
        rows.push((text, Value::Null));
    }
    let sampled = sample.iter().map(|entry| entry.size as f64).sum::<f64>().max(1.0);
    let saved = odd_bytes * (kv.original_sizes(&sample)?.into_iter().sum::<u64>() as f64 / sampled - 1.0);
    if saved > 0.0 {
        let (original, ratio) = (total.bytes + saved as u64, 1.0 + saved / total.bytes as f64);
        let text = format!("Compression: {ratio:.2}x. The chunks hold about {}.", output::size(original));
        rows.push((text, json!({"type": "compression", "ratio": ratio, "original_bytes": original})));
    }
    if target.kind == Kind::Cache {
        let figures = kv.figures()?;
        let figure = |name: &str| figures.get(name).copied().unwrap_or_default() as f64;
        let rate = |kind: &str| {
            let (hits, misses) = (figure(&format!("{kind}_hits")), figure(&format!("{kind}_misses")));
            if hits + misses == 0.0 {
                return format!("no {kind}s");
            }
            format!("{:.1}% of {} {kind}s", 100.0 * hits / (hits + misses), hits + misses)
        };
        let (room, used) =
            (output::size(figure("max_bytes") as u64), 100.0 * figure("used_bytes") / figure("max_bytes"));
        let ratio = total.bytes as f64 / figure("used_bytes").max(1.0);
        if ratio > 1.0 && args.prefix.is_empty() {
            let text = format!("Compression: {ratio:.2}x, with the rounding to pages.");
            rows.push((text, json!({"type": "compression", "ratio": ratio, "original_bytes": total.bytes})));
        }
        let mut json = json!(figures);
        json["type"] = "cache".into();
        let mut text = format!("The chunks take {used:.1}% of {room}. Hit rate: {}, {}.", rate("lookup"), rate("get"));
        if figure("backlog_chunks") > 0.0 {
            let size = output::size(figure("backlog_bytes") as u64);
            text += &format!(" {} chunks, {size}, await upload.", figure("backlog_chunks"));
        }
        rows.push((text, json));
    }
    output::lines(rows)
}
