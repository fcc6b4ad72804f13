//! The flags that choose a tree's files, and the report of a copy.

use serde_json::json;

use crate::error::{Error, Result};
use crate::library::Request;
use crate::output;
use crate::patterns;
use crate::target::Target;

#[derive(clap::Args)]
pub struct Patterns {
    /// Only files whose paths hold this text, or match this glob; may be repeated
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
    /// Leave out files whose paths end in this text, or match this glob; may be repeated
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
}

#[derive(clap::Args)]
pub struct Durable {
    /// Sync local files, so that they survive a power cut [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub durable: Option<String>,
}

/// The options of a tree.
#[derive(clap::Args)]
pub struct Filter {
    #[command(flatten)]
    pub patterns: Patterns,
    /// Remove from the destination the files that the source does not have, except those that the patterns leave out
    #[arg(long)]
    prune: bool,
    /// Only name what would be copied and removed
    #[arg(long, alias = "dryrun")]
    pub dry_run: bool,
    #[command(flatten)]
    durable: Durable,
}

impl Patterns {
    pub fn options(&self) -> Vec<String> {
        [pairs("include", &self.include), pairs("exclude", &self.exclude)].concat()
    }

    pub fn parse(&self) -> Result<patterns::Patterns> {
        let refusal = |(name, fault)| Error::invalid(format!("--{name} {fault}"));
        patterns::Patterns::new(&self.include, &self.exclude).map_err(refusal)
    }
}

impl Filter {
    pub fn options(&self) -> Vec<String> {
        let flags = [("prune=true", self.prune), ("dry_run=true", self.dry_run)];
        let flags = flags.into_iter().filter(|flag| flag.1).map(|flag| flag.0.to_owned()).collect();
        [self.patterns.options(), flags, pairs("durable", &self.durable.durable)].concat()
    }

    /// Pruning a whole bucket is a removal like any other.
    pub fn check(&self, destination: &Target) -> Result<()> {
        if self.prune && destination.is_root() {
            return Err(Error::invalid("--prune is refused on a whole store; name a folder in it"));
        }
        Ok(())
    }

    pub fn refuse_tree_flags(&self) -> Result<()> {
        if self.prune || self.durable.durable.is_some() {
            return Err(Error::invalid("--prune and --durable are for a folder with one local side"));
        }
        Ok(())
    }
}

pub struct Copied<'a> {
    filter: &'a Filter,
    pub entries: u64,
    bytes: u64,
    removed: u64,
}

impl<'a> Copied<'a> {
    pub fn new(filter: &'a Filter) -> Self {
        Self { filter, entries: 0, bytes: 0, removed: 0 }
    }

    fn verbs(&self) -> [&'static str; 2] {
        if self.filter.dry_run { ["would copy", "would remove"] } else { ["copied", "removed"] }
    }

    fn name(&self, verb: &str, kind: &str, name: &str) -> Result<()> {
        output::report(format!("{verb} {name}"), json!({"type": kind, "name": name, "dry_run": self.filter.dry_run}))
    }

    /// A dry run also names it.
    pub fn add(&mut self, name: &str, bytes: u64) -> Result<()> {
        (self.entries, self.bytes) = (self.entries + 1, self.bytes.saturating_add(bytes));
        if self.filter.dry_run { self.name(self.verbs()[0], "entry", name) } else { Ok(()) }
    }

    pub fn add_tree(&mut self, request: &Request) -> Result<()> {
        self.entries += request.progress().files_done;
        self.bytes += request.bytes();
        request.entries().into_iter().try_for_each(|entry| {
            self.removed += u64::from(entry.is_deleted);
            match entry.is_deleted {
                true => self.name(self.verbs()[1], "removed", &entry.name),
                false => self.add(&entry.name, entry.size),
            }
        })
    }

    pub fn report(&self) -> Result<()> {
        let (Self { filter, entries, bytes, removed }, verbs) = (self, self.verbs());
        let pruned = if filter.prune { format!("; {} {removed}", verbs[1]) } else { String::new() };
        output::report(
            format!("{} {}{pruned}", verbs[0], output::total(*entries, *bytes)),
            json!({"type": "total", "entries": entries, "bytes": bytes, "removed": removed, "dry_run": filter.dry_run}),
        )
    }
}

pub fn pairs<'a>(name: &str, values: impl IntoIterator<Item = &'a String>) -> Vec<String> {
    values.into_iter().map(|value| format!("{name}={value}")).collect()
}
