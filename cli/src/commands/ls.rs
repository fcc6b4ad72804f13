use serde_json::{Value, json};

use super::filter::Patterns;
use crate::error::{Result, unless_missing};
use crate::library::Entry;
use crate::output;
use crate::target::{Kind, Options, Target};

/// List files and folders, or the keys of a KV store
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
#[command(after_help = "\
Examples:
  ferry ls s3://bucket/models/
  ferry ls cache:///dev/shm/ferry --json")]
pub struct Args {
    /// A folder, a file or a KV store
    #[arg(default_value = ".", value_name = "URL")]
    urls: Vec<String>,
    /// List the files in all subfolders
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    /// It always gives times and sizes, so this changes nothing
    #[arg(short, hide = true)]
    long: bool,
    /// Only names that start with this; implies --recursive
    #[arg(long, value_name = "TEXT")]
    prefix: Option<String>,
    #[command(flatten)]
    patterns: Patterns,
    /// Give sizes in KiB, MiB and GiB
    #[arg(short, long)]
    human_readable: bool,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
}

pub fn run(args: Args, options: Options) -> Result<()> {
    for url in &args.urls {
        output::go_on(Target::new(url, options.clone()).and_then(|target| list(&args, target)))?;
    }
    Ok(())
}

fn list(args: &Args, target: Target) -> Result<()> {
    if target.path().is_some_and(|path| path.is_file()) {
        return print(args, single_file(&target)?);
    }
    if args.urls.len() > 1 && (target.kind != Kind::Local || !target.is_absent()) {
        output::line(format!("{}:", target.shown()), Value::Null)?;
    }
    let mut count = 0;
    let patterns = args.patterns.parse()?;
    let print = |mut page: Vec<Entry>| {
        count += page.len();
        page.retain(|entry| patterns.selects(&entry.name));
        print(args, page)
    };
    if args.recursive || args.prefix.is_some() || !patterns.is_empty() || target.has_only_keys() {
        target.inspect()?.list(args.prefix.as_deref().unwrap_or_default(), print)?;
    } else {
        target.open_fs()?.list(0, print)?;
    }
    if count > 0 || args.prefix.is_some() { Ok(()) } else { self::print(args, single_file(&target)?) }
}

fn print(args: &Args, page: Vec<Entry>) -> Result<()> {
    output::lines(page.into_iter().map(|Entry { name, size, modified_ms, is_folder, .. }| {
        if is_folder {
            return (format!("{:20} {:>12} {name}/", "", "DIR"), json!({"name": name, "type": "folder"}));
        }
        let time = output::time(modified_ms);
        let shown = if args.human_readable { output::size(size) } else { size.to_string() };
        let text = format!("{:20} {shown:>12} {name}", time.as_deref().unwrap_or("-"));
        (text, json!({"name": name, "type": "file", "bytes": size, "modified": time}))
    }))
}

/// After an empty listing: the file of that name, nothing for a place that exists, or else `NOT_FOUND`.
pub fn single_file(target: &Target) -> Result<Vec<Entry>> {
    if target.has_only_keys() || target.is_root() || target.path().is_some_and(|path| path.is_dir()) {
        return Ok(Vec::new());
    }
    let file = target.as_file().filter(|_| target.kind == Kind::Objects || !target.is_absent());
    let found = file.map(|(folder, name)| unless_missing(folder.open_fs()?.stat(&name))).transpose()?.flatten();
    Ok(vec![found.ok_or_else(|| target.nothing_there())?])
}
