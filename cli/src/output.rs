//! All that the command prints. Names come from stores, so nothing that a terminal would act on gets through.

use std::io::{self, ErrorKind, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, UNIX_EPOCH};

use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::{ffi, signals};

static IS_JSON: AtomicBool = AtomicBool::new(false);
static IS_QUIET: AtomicBool = AtomicBool::new(false);
/// Of the first failure that the command went on after.
static EXIT_CODE: OnceLock<u8> = OnceLock::new();
/// It draws on stderr, and only if that is a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub fn configure(is_json: bool, is_quiet: bool) {
    IS_JSON.store(is_json, Relaxed);
    IS_QUIET.store(is_quiet, Relaxed);
    if is_quiet {
        BARS.set_draw_target(ProgressDrawTarget::hidden());
    }
}

/// Says what was done, which `--quiet` leaves out.
pub fn report(text: String, json: Value) -> Result<()> {
    if IS_QUIET.load(Relaxed) { Ok(()) } else { line(text, json) }
}

/// As in GNU's tools, one operand's failure is reported and sets the exit code, and the rest are still tried.
pub fn go_on<T>(result: Result<T>) -> Result<Option<T>> {
    result.map(Some).or_else(|failure| {
        signals::check()?;
        error(&failure);
        EXIT_CODE.get_or_init(|| failure.exit_code());
        Ok(None)
    })
}

pub fn exit_code() -> Option<u8> {
    EXIT_CODE.get().copied()
}

/// Prints one result, in the form that was asked for.
pub fn line(text: impl AsRef<str>, json: Value) -> Result<()> {
    lines([(text.as_ref().to_owned(), json)])
}

/// A row whose form is empty or null, such as a heading, is left out.
pub fn lines(rows: impl IntoIterator<Item = (String, Value)>) -> Result<()> {
    let choose = |(text, json): (String, Value)| match IS_JSON.load(Relaxed) {
        true => (!json.is_null()).then(|| json.to_string()),
        false => (!text.is_empty()).then_some(text),
    };
    bytes(rows.into_iter().filter_map(choose).map(|row| printable(&row) + "\n").collect::<String>().as_bytes())
}

pub fn bytes(bytes: &[u8]) -> Result<()> {
    let written = BARS.suspend(|| io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()));
    if written.as_ref().is_err_and(|error| error.kind() == ErrorKind::BrokenPipe) {
        signals::note_closed_pipe();
    }
    Ok(written?)
}

pub fn warn(text: &str) {
    to_stderr(format!("ferry: {text}"), json!({"warning": text}));
}

pub fn note(text: &str) {
    to_stderr(format!("ferry: {text}"), json!({"note": text}));
}

fn error(error: &Error) {
    let json = json!({"error": error.message, "status": ffi::status_name(error.status)});
    to_stderr(format!("ferry: {}", error.message), json);
}

fn to_stderr(text: String, json: Value) {
    let line = printable(&if IS_JSON.load(Relaxed) { json.to_string() } else { text });
    let _ = BARS.suspend(|| writeln!(io::stderr(), "{line}"));
}

/// Escapes control characters, and those that reorder text, in a way that JSON reads too.
fn printable(text: &str) -> String {
    let is_active = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().fold(String::with_capacity(text.len()), |mut shown, c| {
        if is_active(c) {
            shown += &format!("\\u{:04x}", c as u32);
        } else {
            shown.push(c);
        }
        shown
    })
}

pub fn size(bytes: u64) -> String {
    HumanBytes(bytes).to_string()
}

pub fn total(entries: u64, bytes: u64) -> String {
    format!("{entries} {}, {}", if entries == 1 { "entry" } else { "entries" }, size(bytes))
}

/// In UTC. The library gives 0 for a time that is not known.
pub fn time(ms: i64) -> Option<String> {
    const YEAR_10000: u64 = 253_402_300_800_000;
    let ms = u64::try_from(ms).ok().filter(|ms| (1..YEAR_10000).contains(ms))?;
    Some(humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(ms)).to_string())
}

/// For bytes whose total is known, or soon will be.
pub fn byte_bar() -> ProgressBar {
    bar("{wide_bar} {binary_bytes}/{binary_total_bytes} {binary_bytes_per_sec} {eta}")
}

pub fn key_counter(doing: &str) -> ProgressBar {
    bar(&format!("{{spinner}} {doing}: {{human_pos}} keys {{elapsed}}"))
}

fn bar(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are literals");
    BARS.add(ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear))
}
