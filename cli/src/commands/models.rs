use serde_json::json;

use crate::error::{Error, Result};
use crate::library::{Entry, Request, model_folder};
use crate::output;
use crate::target::{Options, Target};

/// Download a model or a LoRA adapter, and print the folder to load it from
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ferry pull s3://bucket/llama /models/llama --prune-after 30d
  ferry pull s3://bucket/llama --model-id org/llama --mode tokenizer
  ferry pull s3://bucket/adapters --lora llama:support

With --json it also prints the model's identity, for use in KV keys.")]
#[command(group = clap::ArgGroup::new("place").required(true))]
pub struct Pull {
    /// The model's folder in a store
    url: String,
    /// The local folder, which gets refs/main and snapshots/
    #[arg(group = "place")]
    directory: Option<String>,
    /// Pull into this model's folder in the Hugging Face cache
    #[arg(long, value_name = "ORG/NAME", group = "place")]
    model_id: Option<String>,
    /// Pull this adapter, from the folder of its name under the URL
    #[arg(long, value_name = "BASE:ADAPTER", group = "place")]
    #[arg(conflicts_with_all = ["mode", "exclude", "offline_after", "prune_after", "extra"])]
    lora: Option<String>,
    /// The cache's folder, in place of the HF_* variables
    #[arg(long, value_name = "DIRECTORY", conflicts_with = "directory")]
    cache: Option<String>,
    /// Which files to pull
    #[arg(long, value_parser = ["full", "no_weights", "tokenizer"])]
    mode: Option<String>,
    /// Leave out files whose paths end in this text, or match this glob; may be repeated
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Use the local copy if the store fails, or is silent for this long
    #[arg(long, value_name = "DURATION")]
    offline_after: Option<String>,
    /// Remove the other snapshots that have not been used for this long
    #[arg(long, value_name = "DURATION")]
    prune_after: Option<String>,
    /// Also download this folder into that directory; may be repeated
    #[arg(long, num_args = 2, value_names = ["URL", "DIRECTORY"])]
    extra: Vec<String>,
    /// How many adapters of the base model to keep
    #[arg(long, value_name = "COUNT", conflicts_with_all = ["directory", "model_id"])]
    max_adapters: Option<String>,
    #[command(flatten)]
    durable: Durable,
}

/// Upload a model
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ferry push /models/llama s3://bucket/llama --prune")]
pub struct Push {
    /// A local folder that holds the model, or that it was pulled into
    directory: String,
    /// The model's folder in a store
    url: String,
    #[command(flatten)]
    filter: Filter,
}

/// Print the identity of a model or an adapter, which changes with any byte of its files and not with their place
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ferry identity /models/llama
  ferry identity s3://bucket/models/llama.gguf")]
pub struct Identity {
    /// A folder or a file, by its path or URL
    url: String,
    #[command(flatten)]
    patterns: Patterns,
}

#[derive(clap::Args)]
struct Patterns {
    /// Only files whose paths hold this text, or match this glob; may be repeated
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
    /// Leave out files whose paths end in this text, or match this glob; may be repeated
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
}

#[derive(clap::Args)]
struct Durable {
    /// Sync local files, so that they survive a power cut [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    durable: Option<String>,
}

/// The options of a tree.
#[derive(clap::Args)]
pub struct Filter {
    #[command(flatten)]
    patterns: Patterns,
    /// Remove from the destination the files that the source does not have, except those that the patterns leave out
    #[arg(long)]
    prune: bool,
    /// Only name what would be copied and removed
    #[arg(short = 'n', long)]
    dry_run: bool,
    #[command(flatten)]
    durable: Durable,
}

impl Patterns {
    fn options(&self) -> Vec<String> {
        [pairs("include", &self.include), pairs("exclude", &self.exclude)].concat()
    }
}

impl Filter {
    pub fn options(&self) -> Vec<String> {
        let flags = [("prune=true", self.prune), ("dry_run=true", self.dry_run)];
        let flags = flags.into_iter().filter(|flag| flag.1).map(|flag| flag.0.to_owned()).collect();
        [self.patterns.options(), flags, pairs("durable", &self.durable.durable)].concat()
    }

    pub fn report(&self, request: &Request) -> Result<()> {
        let (entries, dry_run) = (request.entries(), self.dry_run);
        let [copied, removed] = if dry_run { ["would copy", "would remove"] } else { ["copied", "removed"] };
        output::lines(entries.iter().map(|Entry { name, is_deleted, .. }| {
            let (verb, kind) = if *is_deleted { (removed, "removed") } else { (copied, "entry") };
            (format!("{verb} {name}"), json!({"type": kind, "name": name, "dry_run": dry_run}))
        }))?;
        let (gone, pending): (Vec<_>, Vec<_>) = entries.iter().partition(|entry| entry.is_deleted);
        let count = request.progress().files_done + pending.len() as u64;
        let bytes = request.bytes() + pending.iter().map(|entry| entry.size).sum::<u64>();
        let pruned = if self.prune { format!("; {removed} {}", gone.len()) } else { String::new() };
        output::line(
            format!("{copied} {count} entries, {}{pruned}", output::size(bytes)),
            json!({"type": "total", "entries": count, "bytes": bytes, "removed": gone.len(), "dry_run": dry_run}),
        )
    }

    /// Pruning a whole bucket is a removal like any other.
    pub fn check(&self, destination: &Target) -> Result<()> {
        if self.prune && destination.is_root() {
            return Err(Error::invalid("--prune is refused on a whole store; name a folder in it"));
        }
        Ok(())
    }
}

fn pairs<'a>(name: &str, values: impl IntoIterator<Item = &'a String>) -> Vec<String> {
    values.into_iter().map(|value| format!("{name}={value}")).collect()
}

pub fn pull(args: Pull, options: Options) -> Result<()> {
    let target = Target::new(&args.url, options)?;
    let (fs, cache) = (target.open_fs()?, pairs("cache", &args.cache));
    let common = [vec!["identity=true".to_owned()], pairs("durable", &args.durable.durable)].concat();
    let pulled = if let Some(id) = &args.lora {
        fs.pull_lora(id, &[common, cache, pairs("max_adapters", &args.max_adapters)].concat())?
    } else {
        let directory = args.directory.map_or_else(|| model_folder(&args.model_id.unwrap_or_default(), &cache), Ok)?;
        let extra = |pair: &[String]| Ok((target.beside(&pair[0], None)?.open_fs()?, pair[1].clone()));
        let extras: Vec<_> = args.extra.chunks(2).map(extra).collect::<Result<_>>()?;
        let ages = [pairs("offline_after", &args.offline_after), pairs("prune_after", &args.prune_after)].concat();
        fs.pull(
            &directory,
            &extras,
            &[common, ages, pairs("mode", &args.mode), pairs("exclude", &args.exclude)].concat(),
        )?
    };
    let (path, identity) = (pulled.data().unwrap_or_default(), pulled.entries().pop().map(|entry| entry.data));
    output::line(&path, json!({"type": "model", "path": path, "identity": identity, "bytes": pulled.bytes()}))
}

pub fn push(args: Push, options: Options) -> Result<()> {
    let target = Target::new(&args.url, options)?;
    args.filter.check(&target)?;
    args.filter.report(&target.open_fs()?.push(&args.directory, &args.filter.options())?)
}

pub fn identity(args: Identity, options: Options) -> Result<()> {
    let target = Target::new(&args.url, options)?;
    let (folder, name) = target.as_file().unwrap_or((target, String::new()));
    let identity = folder.open_fs()?.model_identity(&name, &args.patterns.options())?.data().unwrap_or_default();
    output::line(&identity, json!({"type": "model", "identity": identity}))
}
