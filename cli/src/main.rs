//! The `ferry` command. It is a host like any other: it loads libferry, and uses only the C ABI.

mod commands;
mod cuda;
mod engine_config;
mod error;
mod ffi;
mod key_names;
mod library;
mod llama;
mod output;
mod signals;
mod target;

#[expect(dead_code, reason = "the command uses only some")]
#[path = "../../src/runtime/codes.rs"]
mod codes;
#[path = "../../src/runtime/option_owners.rs"]
mod option_owners;
#[path = "../../src/runtime/options_file.rs"]
mod options_file;
#[path = "../../src/fs/tree/patterns.rs"]
mod patterns;
#[expect(dead_code, reason = "the command uses only some")]
#[path = "../../src/runtime/text.rs"]
mod text;
#[cfg_attr(not(test), expect(dead_code, reason = "the command uses only some"))]
#[path = "../../src/runtime/units.rs"]
mod units;

use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, Parser, Subcommand};

use self::commands::{bench, cp, doctor, du, gc, ls, models, rm, verify};
use self::error::Result;
use self::target::Options;

/// See, check and clean what Ferry has stored
#[derive(Parser)]
#[command(
    name = "ferry",
    version,
    after_help = "\
URLs:
  s3://bucket/prefix, gs://, azure://, file:///dir or a path, cache:///dir, valkey://host:port

Examples:
  ferry doctor s3://bucket/kv -o options_file=/etc/ferry/kv.conf
  ferry du cache:///dev/shm/ferry
  ferry gc s3://bucket/kv --older-than 7d --dry-run

Exit codes:
  0 success, 1 failure or damage found, 2 bad arguments or options, 3 not found, 4 denied, 5 unreachable"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// An option of the store, such as endpoint=URL; options_file=PATH keeps secrets off the command line
    #[arg(short, long, global = true, value_name = "NAME=VALUE", help_heading = "Common options")]
    option: Vec<String>,
    /// Print one JSON object on each line
    #[arg(long, global = true, help_heading = "Common options")]
    json: bool,
    /// Show no progress, and no report of what was copied or removed
    #[arg(short, long, global = true, alias = "only-show-errors", help_heading = "Common options")]
    quiet: bool,
}

#[derive(Subcommand)]
enum Command {
    Doctor(doctor::Args),
    Ls(ls::Args),
    Du(du::Args),
    Cp(cp::Args),
    Rm(rm::Args),
    Pull(models::Pull),
    Push(models::Push),
    Identity(models::Identity),
    Verify(verify::Args),
    Gc(gc::Args),
    Bench(bench::Args),
    Llama(commands::llama::Args),
    /// Print a completion script for a shell
    #[command(after_help = "Examples:\n  source <(ferry completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
}

fn run(cli: Cli) -> Result<()> {
    if let Command::Completions { shell } = cli.command {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Cli::command(), "ferry", &mut script);
        return output::bytes(&script);
    }
    // That command passes signals on to its server.
    if !matches!(cli.command, Command::Llama(_)) {
        signals::catch()?;
    }
    ffi::load(matches!(cli.command, Command::Llama(_)))?;
    let options = Options::parse(&cli.option)?;
    match cli.command {
        Command::Doctor(args) => doctor::run(args, options),
        Command::Ls(args) => ls::run(args, options),
        Command::Du(args) => du::run(args, options),
        Command::Cp(args) => cp::run(args, options),
        Command::Rm(args) => rm::run(args, options),
        Command::Pull(args) => models::pull(args, options),
        Command::Push(args) => models::push(args, options),
        Command::Identity(args) => models::identity(args, options),
        Command::Verify(args) => verify::run(args, options),
        Command::Gc(args) => gc::run(args, options),
        Command::Bench(args) => bench::run(args, options),
        Command::Llama(args) => std::process::exit(commands::llama::run(args, options)?),
        Command::Completions { .. } => Ok(()),
    }
}

/// What to write here, for a flag or a command of another tool.
fn counterpart(word: &str) -> Option<&'static str> {
    Some(match word {
        "--endpoint-url" => "-o endpoint=URL",
        "--profile" => "-o profile=NAME",
        "--region" => "-o region=NAME",
        "--no-sign-request" => "s3://anonymous@BUCKET",
        "--delete" => "--prune",
        "-n" | "-v" => "--dry-run to see the names",
        "-a" => "-r",
        "--local-dir" | "sync" => "ferry cp -r FOLDER DESTINATION",
        "cat" => "ferry cp FILE -",
        "mv" => "ferry cp, and then ferry rm",
        "download" => "ferry pull",
        "upload" => "ferry push",
        _ => return None,
    })
}

fn with_advice(mut error: clap::Error) -> clap::Error {
    let word = error.get(ContextKind::InvalidArg).or(error.get(ContextKind::InvalidSubcommand));
    if let Some(ours) = word.and_then(|word| counterpart(&word.to_string())) {
        error.remove(ContextKind::SuggestedArg);
        error.remove(ContextKind::SuggestedSubcommand);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![format!("use {ours}").into()]));
    }
    error
}

fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| with_advice(error).exit());
    output::configure(cli.json, cli.quiet);
    match output::go_on(run(cli)) {
        Ok(_) => output::exit_code().unwrap_or(0),
        Err(_) => signals::exit_code().unwrap_or(1),
    }
    .into()
}
