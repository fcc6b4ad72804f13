use std::time::Duration;

use serde_json::json;

use super::filter::{Copied, Durable, Filter, Patterns, pairs};
use crate::error::{Error, Result};
use crate::library::model_folder;
use crate::target::{self, Options, Target};
use crate::{output, signals};

/// Download a model or a LoRA adapter, and print the folder to load it from
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ferry pull s3://bucket/llama /models/llama --prune-after 30d
  ferry pull s3://bucket/llama --model-id org/llama --mode tokenizer
  ferry pull s3://bucket/llama /models/llama --include '*.json' --include '*.safetensors'
  ferry pull s3://bucket/adapters --lora llama:support

With --json it also prints the model's identity, for use in KV keys.")]
#[command(override_usage = "ferry pull [OPTIONS] <URL> <DIRECTORY|--model-id <ORG/NAME>|--lora <BASE:ADAPTER>>")]
#[command(group = clap::ArgGroup::new("place").required(true))]
pub struct Pull {
    /// The model's folder in a store or on this machine, and not its name on the Hugging Face Hub
    url: String,
    /// The local folder, which gets refs/main and snapshots/
    #[arg(group = "place")]
    directory: Option<String>,
    /// Pull into this model's folder in the Hugging Face cache
    #[arg(long, value_name = "ORG/NAME", group = "place")]
    model_id: Option<String>,
    /// Pull this adapter, from the folder of its name under the URL
    #[arg(long, value_name = "BASE:ADAPTER", group = "place")]
    #[arg(conflicts_with_all = ["mode", "include", "exclude", "offline_after", "prune_after", "extra"])]
    lora: Option<String>,
    /// The cache's folder, in place of the HF_* variables
    #[arg(long, value_name = "DIRECTORY", conflicts_with = "directory")]
    cache: Option<String>,
    /// Which files to pull
    #[arg(long, value_parser = ["full", "no_weights", "tokenizer"])]
    mode: Option<String>,
    #[command(flatten)]
    patterns: Patterns,
    /// Use the local copy if the store fails, or is silent for this long
    #[arg(long, value_name = "DURATION")]
    offline_after: Option<String>,
    /// Remove the other snapshots that have not been used for this long
    #[arg(long, value_name = "DURATION", value_parser = target::age)]
    prune_after: Option<Duration>,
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

/// Print the identity of a model or an adapter, which changes with any byte of its files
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

pub fn pull(args: Pull, options: Options) -> Result<()> {
    if args.directory.as_ref().is_some_and(|directory| directory.contains('*')) {
        return Err(Error::invalid("the directory has a *; give each pattern its own --include or --exclude"));
    }
    let target = Target::new(&args.url, options)?;
    if target.is_absent() {
        let mut error = target.nothing_there();
        if !args.url.starts_with(['/', '.']) && !args.url.contains("://") {
            error.message += "; pull takes a URL or a path, so for a name on the Hugging Face Hub, use hf download";
        }
        return Err(error);
    }
    let (fs, cache) = (target.open_fs()?, pairs("cache", &args.cache));
    let common = [vec!["identity=true".to_owned()], pairs("durable", &args.durable.durable)].concat();
    let pulled = if let Some(id) = &args.lora {
        fs.pull_lora(id, &[common, cache, pairs("max_adapters", &args.max_adapters)].concat())?
    } else {
        let directory = args.directory.map_or_else(|| model_folder(&args.model_id.unwrap_or_default(), &cache), Ok)?;
        let extra = |pair: &[String]| Ok((target.beside(&pair[0], None)?.open_fs()?, pair[1].clone()));
        let extras: Vec<_> = args.extra.chunks(2).map(extra).collect::<Result<_>>()?;
        let prune_after = args.prune_after.map(|age| format!("{}us", age.as_micros()));
        let ages = [pairs("offline_after", &args.offline_after), pairs("prune_after", &prune_after)].concat();
        fs.pull(&directory, &extras, &[common, ages, pairs("mode", &args.mode), args.patterns.options()].concat())?
    };
    let (path, identity) = (pulled.data().unwrap_or_default(), pulled.entries().pop().map(|entry| entry.data));
    output::line(&path, json!({"type": "model", "path": path, "identity": identity, "bytes": pulled.bytes()}))
}

pub fn push(args: Push, options: Options) -> Result<()> {
    let target = Target::new(&args.url, options)?;
    args.filter.check(&target)?;
    let mut copied = Copied::new(&args.filter);
    let pushed = target.open_fs()?.push(&args.directory, &args.filter.options());
    if pushed.is_err() && signals::check().is_err() && !args.filter.dry_run {
        output::warn(&format!("interrupted: push again, since pulls of {} may fail until then", target.shown()));
    }
    copied.add_tree(&pushed?)?;
    copied.report()
}

pub fn identity(args: Identity, options: Options) -> Result<()> {
    let target = Target::new(&args.url, options)?;
    let (folder, name) = target.as_file().unwrap_or((target, String::new()));
    let identity = folder.open_fs()?.model_identity(&name, &args.patterns.options())?.data().unwrap_or_default();
    output::line(&identity, json!({"type": "model", "identity": identity}))
}
