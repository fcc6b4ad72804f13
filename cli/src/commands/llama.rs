use std::path::{Path, PathBuf};

use crate::codes::FERRY_NOT_FOUND;
use crate::error::{Error, Result, at};
use crate::llama::{self, Settings};
use crate::target::{Options, Target};

const MAX_DEFAULT_BYTES: u64 = 32 << 30;

/// Run llama-server behind a prompt cache that outlives it
#[derive(clap::Args)]
#[command(after_help = "\
Clients use the host and the port in the server's own arguments.

Examples:
  ferry llama -- llama-server -m model.gguf
  ferry llama --store s3://bucket/prompts -o options_file=/etc/ferry/kv.conf -- llama-server -m model.gguf")]
pub struct Args {
    /// Any KV URL [default: a cache in ~/.cache/ferry/llama]
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// The server and its arguments, such as -m model.gguf
    #[arg(trailing_var_arg = true, required = true, value_name = "COMMAND")]
    command: Vec<String>,
}

/// Gives the server's exit code.
pub fn run(args: Args, options: Options) -> Result<i32> {
    let settings = Settings::read(&args.command)?;
    find_program(&settings.command[0])?;
    let store = match args.store {
        Some(url) => Target::new(&url, options)?,
        None => with_a_size(Target::new(&format!("cache://{}", default_folder()?.display()), options)?)?,
    };
    llama::run(&settings, &store)
}

/// Before a port is taken or a cache is made.
fn find_program(name: &str) -> Result<()> {
    if name.contains('/') {
        return at(Path::new(name), std::fs::metadata(name)).map(drop);
    }
    let has_it = |folders| std::env::split_paths(&folders).any(|folder| folder.join(name).is_file());
    if std::env::var_os("PATH").is_none_or(has_it) {
        return Ok(());
    }
    Err(Error::new(FERRY_NOT_FOUND, format!("{name} is not on PATH; install llama.cpp, or give the server's path")))
}

fn default_folder() -> Result<PathBuf> {
    let given = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let folder = given.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Ok(folder.ok_or_else(|| Error::invalid("there is no home folder for the cache; give --store"))?.join("ferry/llama"))
}

/// A new cache takes a tenth of its file system's free space, unless it was given a size.
fn with_a_size(store: Target) -> Result<Target> {
    let needs_one = store.is_absent() && store.options.get("max_bytes").is_none();
    let parent = store.path().filter(|_| needs_one).and_then(|path| path.ancestors().find(|it| it.exists()));
    let Some(parent) = parent else { return Ok(store) };
    let free = at(parent, rustix::fs::statvfs(parent).map(|it| it.f_bavail * it.f_frsize).map_err(Into::into))?;
    Ok(store.with("max_bytes", (free / 10).min(MAX_DEFAULT_BYTES) >> 20 << 20))
}
