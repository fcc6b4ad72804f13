//! A URL or path from the command line, with the options that apply to it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;

use crate::codes::{FERRY_DENIED, FERRY_INVALID, FERRY_NOT_FOUND};
use crate::error::{Error, Result, at};
use crate::library::{Fs, Kv};
use crate::option_owners::Owner;
use crate::options_file::{self, Setting};
use crate::patterns::Patterns;
use crate::units::{self, parse_duration, parse_size};

const CACHE_FILE: &str = "ferry-cache";
const SCHEMES: &str = "s3 s3a gs gcs az azure abfss file cache valkey valkeys redis rediss";
/// Before an option that `doctor` is to give the runtime, as in an engine's settings.
pub const RUNTIME_PREFIX: &str = "runtime.";
const TRIAL_PREFIX: &str = ".ferry-trial-";
/// What a trial made this long ago was left by a run that was killed.
pub const TRIAL_LIFE: Duration = Duration::from_secs(3600);

#[derive(Clone, Default)]
pub struct Options(Vec<Setting>);

impl Options {
    pub fn parse(pairs: &[String]) -> Result<Self> {
        // The text is not repeated, because it may be a secret.
        let malformed =
            || Error::invalid("an option is not of the form name=value; for a file, write options_file=PATH");
        let given = pairs.iter().map(|pair| Setting::parse(pair, None)).collect::<Option<_>>().ok_or_else(malformed)?;
        options_file::expand(given).map(Self).map_err(Error::invalid)
    }

    /// These, in place of any of the same names among `first`.
    pub fn after(&self, first: Vec<Setting>) -> Result<Self> {
        let first = Self(options_file::expand(first).map_err(Error::invalid)?);
        Ok(Self([first.filter(|name| self.get(name).is_none()).0, self.0.clone()].concat()))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|setting| setting.name == name).map(|setting| &*setting.value)
    }

    fn filter(&self, keep: impl Fn(&str) -> bool) -> Self {
        Self(self.0.iter().filter(|setting| keep(&setting.name)).cloned().collect())
    }

    /// With their places, for the library's errors.
    fn pairs(&self) -> Vec<String> {
        let entries = |Setting { name, value, place, is_number }: &Setting| {
            let sign = if *is_number { ":=" } else { "=" };
            [place.as_ref().map(|place| format!("#{place}")), Some(format!("{name}{sign}{value}"))]
        };
        self.0.iter().flat_map(entries).flatten().collect()
    }
}

fn is_of_tiers(name: &str) -> bool {
    Owner::of(name) == Some(Owner::Tiers)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Cache,
    Valkey,
    Local,
    /// A bucket or container.
    Objects,
}

#[derive(Clone)]
pub struct Target {
    pub kind: Kind,
    scheme: String,
    /// What follows `://`.
    pub rest: String,
    pub options: Options,
}

impl Target {
    /// A cache's folder means the cache, and not its files.
    pub fn new(text: &str, options: Options) -> Result<Self> {
        let target = Self::as_written(text, options)?;
        let is_cache = target.path().is_some_and(|path| path.join(CACHE_FILE).is_file());
        Ok(if is_cache { Self { kind: Kind::Cache, scheme: "cache".to_owned(), ..target } } else { target })
    }

    /// As the library reads it, for what a server's settings name.
    pub fn as_written(text: &str, options: Options) -> Result<Self> {
        let (scheme, rest) = match text.split_once("://") {
            Some((scheme, rest)) if scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c)) => {
                (scheme.to_ascii_lowercase(), rest.to_owned())
            }
            None if !is_mistyped_url(text) => ("file".to_owned(), absolute(text)?),
            // The text is not repeated, because it may hold a password.
            _ => {
                return Err(Error::invalid(
                    "that looks like a mistyped URL, which needs :// after its scheme; if it is a path, put ./ before it",
                ));
            }
        };
        let kind = match &*scheme {
            "cache" => Kind::Cache,
            "valkey" | "valkeys" | "redis" | "rediss" => Kind::Valkey,
            "file" => Kind::Local,
            _ => Kind::Objects,
        };
        Ok(Self { kind, scheme, rest, options })
    }

    /// Only the parts that are known to hold no password.
    pub fn shown(&self) -> String {
        let is_number = |text: &str| text.parse::<u16>().is_ok();
        let is_host = |text: &str| {
            let host = text.rsplit_once(':').filter(|(_, port)| is_number(port)).map_or(text, |it| it.0);
            let marks = if host.starts_with('[') { "[]:." } else { "-._$" };
            !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        };
        let (rest, query) = self.rest.split_at(self.rest.find('?').unwrap_or(self.rest.len()));
        let (rest, query) = if query.contains('=') { (rest, "?...") } else { (&*self.rest, "") };
        let known = match self.kind {
            Kind::Cache | Kind::Local => Some(rest).filter(|rest| rest.starts_with('/')),
            Kind::Valkey => rest.rsplit('@').next().filter(|place| {
                let (hosts, db) = place.split_once('/').unwrap_or((place, ""));
                query.is_empty() && hosts.split(',').all(is_host) && (db.is_empty() || is_number(db))
            }),
            Kind::Objects => Some(rest).filter(|rest| {
                let authority = rest.split('/').next().unwrap_or_default().trim_start_matches("anonymous@");
                let is_azure = ["az", "abfs", "wasb"].iter().any(|start| self.scheme.starts_with(start));
                authority.splitn(1 + usize::from(is_azure), '@').all(is_host)
            }),
        };
        format!("{}://{}", self.scheme, known.map_or("...".to_owned(), |known| format!("{known}{query}")))
    }

    pub fn has_only_keys(&self) -> bool {
        matches!(self.kind, Kind::Cache | Kind::Valkey)
    }

    /// A second URL of the same command. Without options of its own, it shares these if it has the same scheme.
    pub fn beside(&self, text: &str, options: Option<Options>) -> Result<Self> {
        let other = Self::new(text, Options::default())?;
        let shared = (other.scheme == self.scheme).then(|| self.options.clone());
        Ok(Self { options: options.or(shared).unwrap_or_default(), ..other })
    }

    pub fn is_tls(&self) -> bool {
        matches!(&*self.scheme, "valkeys" | "rediss")
    }

    pub fn path(&self) -> Option<&Path> {
        Some(Path::new(&self.rest)).filter(|path| matches!(self.kind, Kind::Cache | Kind::Local) && path.is_absolute())
    }

    /// A whole bucket, file system or Valkey database.
    pub fn is_root(&self) -> bool {
        match self.kind {
            Kind::Cache => false,
            Kind::Valkey => self.options.get("key_prefix").is_none_or(str::is_empty),
            Kind::Local => Path::new(&self.rest).canonicalize().is_ok_and(|path| path.parent().is_none()),
            Kind::Objects => !self.rest.trim_end_matches('/').contains('/'),
        }
    }

    /// The folder and the name, if it could be a file.
    pub fn as_file(&self) -> Option<(Self, String)> {
        let (folder, name) =
            self.rest.rsplit_once('/').filter(|(_, name)| !name.is_empty() && !self.has_only_keys())?;
        Some((Self { rest: format!("{folder}/"), ..self.clone() }, name.to_owned()))
    }

    /// The last part of its path.
    pub fn name(&self) -> &str {
        self.rest.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
    }

    pub fn join(&self, name: &str) -> Self {
        Self { rest: format!("{}/{name}", self.rest.trim_end_matches('/')), ..self.clone() }
    }

    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self = self.without(name);
        self.options.0.extend(Setting::parse(&format!("{name}={}", value.to_string()), None));
        self
    }

    /// `names` are separated by spaces.
    pub fn without(&self, names: &str) -> Self {
        Self { options: self.options.filter(|name| names.split(' ').all(|other| other != name)), ..self.clone() }
    }

    pub fn without_tiers(&self) -> Self {
        Self {
            options: self.options.filter(|name| !is_of_tiers(name) && !name.starts_with(RUNTIME_PREFIX)),
            ..self.clone()
        }
    }

    /// Each tier by its name, as a store of its own.
    pub fn tiers(&self) -> Vec<(String, Result<Self>)> {
        let mut tiers = Vec::new();
        for name in self.options.0.iter().filter_map(|setting| setting.name.strip_prefix("tier.")) {
            if name.contains('.') || tiers.iter().any(|(known, _)| known == name) {
                continue;
            }
            let (url, prefix) =
                (self.options.get(&format!("tier.{name}")).unwrap_or_default(), format!("tier.{name}."));
            let own = |it: &Setting| Some(Setting { name: it.name.strip_prefix(&prefix)?.to_owned(), ..it.clone() });
            let options = Options(self.options.0.iter().filter_map(own).collect());
            // The library takes no relative path.
            let is_url = url.contains("://") || url.starts_with('/');
            let head = self.options.0.iter().rfind(|setting| setting.name.strip_prefix("tier.") == Some(name));
            let place = head.and_then(|head| head.place.as_ref()).map(|place| format!("{place}: ")).unwrap_or_default();
            let refusal = || Error::invalid(format!("{place}option tier.{name} must be a URL"));
            tiers.push((name.to_owned(), if is_url { Self::as_written(url, options) } else { Err(refusal()) }));
        }
        tiers
    }

    /// Opens it with all its tiers and all the options of its files, as a server does. Nothing is made or resized, and
    /// the room for new caches is not tried.
    pub fn rehearse(&self) -> Result<Kv> {
        let tiers = self.tiers().into_iter().filter_map(|(name, tier)| Some((format!("tier.{name}."), tier.ok()?)));
        let mut whole = self.clone();
        for (prefix, store) in tiers.chain([(String::new(), self.clone())]) {
            if store.kind == Kind::Cache && store.options.get("max_bytes").is_some() {
                whole = whole.with(&format!("{prefix}trial"), true).without(&format!("{prefix}resize"));
                if store.is_absent() {
                    whole = whole.with(&format!("{prefix}max_bytes"), "1MiB");
                }
            }
        }
        let (mut of_runtime, mut own) = (Options::default(), Options::default());
        for setting in whole.options.0 {
            let name = setting.name.trim_start_matches(RUNTIME_PREFIX).to_owned();
            if setting.place.is_none() && (name != setting.name || Owner::of(&name) == Some(Owner::Runtime)) {
                of_runtime.0.push(Setting { name, ..setting });
            } else if setting.place.is_some() || Owner::of(&name) != Some(Owner::Fs) {
                own.0.push(setting);
            }
        }
        Kv::open(&of_runtime.pairs(), &self.url(), &own.pairs())
    }

    /// A cache or a folder that has not been made yet.
    pub fn is_absent(&self) -> bool {
        let needed = |path: &Path| if self.kind == Kind::Cache { path.join(CACHE_FILE) } else { path.to_owned() };
        self.path().is_some_and(|path| needed(path).try_exists().is_ok_and(|exists| !exists))
    }

    /// In a bucket, it is one if a file is under it. One who may not list the bucket sees no folders.
    pub fn is_folder(&self) -> Result<bool> {
        if self.kind != Kind::Objects {
            return Ok(self.path().is_some_and(Path::is_dir));
        }
        match self.open_fs()?.first_page() {
            Err(error) if matches!(error.status, FERRY_DENIED | FERRY_NOT_FOUND) => Ok(false),
            page => Ok(!page?.is_empty()),
        }
    }

    /// For trying a store without making it. A cache that is absent gets files without names, and a folder a stand-in
    /// beside it, which goes with the `TempDir`.
    pub fn or_temporary(&self) -> Result<(Self, Option<TempDir>)> {
        let parent = self.path().filter(|_| self.is_absent()).and_then(|path| path.ancestors().find(|it| it.exists()));
        let Some(parent) = parent else { return Ok((self.without("resize"), None)) };
        for entry in parent.read_dir().into_iter().flatten().flatten() {
            let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            if entry.file_name().to_string_lossy().starts_with(TRIAL_PREFIX) && age() > Some(TRIAL_LIFE) {
                let _ = std::fs::remove_dir_all(entry.path());
            }
        }
        if self.kind == Kind::Cache {
            return Ok((self.clone().with("trial", true), None));
        }
        let folder = at(parent, tempfile::Builder::new().prefix(TRIAL_PREFIX).tempdir_in(parent))?;
        Ok((Self { rest: folder.path().join("store").display().to_string(), ..self.clone() }, Some(folder)))
    }

    /// The store as a server would open it.
    pub fn open_kv(&self) -> Result<Kv> {
        self.open(Kv::open, &[Owner::Kv, Owner::Tiers])
    }

    /// The store alone, to look at or clean. A cache is not made or resized, and its order of eviction is left alone.
    pub fn inspect(&self) -> Result<Kv> {
        if self.is_absent() {
            return Err(self.nothing_there());
        }
        self.as_found().open_kv()
    }

    /// The same, with these of its tiers in front of it.
    pub fn inspect_behind(&self, tiers: &[(String, Self)]) -> Result<Kv> {
        let mut stack = self.as_found();
        for (name, tier) in tiers {
            stack = stack.with(&format!("tier.{name}"), tier.url());
            let named = |setting: Setting| Setting { name: format!("tier.{name}.{}", setting.name), ..setting };
            stack.options.0.extend(tier.as_found().options.0.into_iter().map(named));
        }
        stack.open_kv()
    }

    fn as_found(&self) -> Self {
        match self.kind {
            Kind::Cache => self.without_tiers().without("max_bytes resize ttl").with("touch", false),
            _ => self.without_tiers(),
        }
    }

    fn url(&self) -> String {
        format!("{}://{}", self.scheme, self.rest)
    }

    pub fn open_fs(&self) -> Result<Fs> {
        self.open(Fs::open, &[Owner::Fs])
    }

    /// A server's options file serves every command, so each handle gets only the options that it takes.
    fn open<T>(&self, open: fn(&[String], &str, &[String]) -> Result<T>, owners: &[Owner]) -> Result<T> {
        let of_runtime = self.options.filter(|name| Owner::of(name) == Some(Owner::Runtime));
        let own = self.options.filter(|name| Owner::of(name).is_none_or(|owner| owners.contains(&owner)));
        open(&of_runtime.pairs(), &self.url(), &own.pairs())
    }

    pub fn nothing_there(&self) -> Error {
        let advice =
            if self.rest.contains('*') { "; for a pattern, give the folder with -r and --include" } else { "" };
        Error::new(FERRY_NOT_FOUND, format!("there is nothing at {}{advice}", self.shown()))
    }

    pub fn nothing_that_matches(&self, patterns: &Patterns) -> Error {
        match patterns.is_empty() {
            true => self.nothing_there(),
            false => Error::new(FERRY_NOT_FOUND, format!("nothing under {} matches the patterns", self.shown())),
        }
    }

    /// For a command that was given no `-r`.
    pub fn not_a_file(&self, status: i32) -> Error {
        let is_missing = status == FERRY_NOT_FOUND && self.is_folder().is_ok_and(|is_folder| !is_folder);
        if is_missing || self.is_absent() || self.rest.contains('*') {
            return self.nothing_there();
        }
        let advice = if self.has_only_keys() { "all of its keys" } else { "a folder" };
        let status = if self.path().is_some_and(Path::is_dir) { FERRY_INVALID } else { status };
        Error::new(status, format!("{} is not a file; for {advice}, add -r", self.shown()))
    }
}

/// Such as `s3:/bucket`, `s3//bucket` or `user:password@host`, unless there is a file of that name.
fn is_mistyped_url(text: &str) -> bool {
    let is_scheme = |name: &str| SCHEMES.split(' ').any(|known| known.eq_ignore_ascii_case(name));
    let lacks_a_mark = text.split_once(":/").is_some_and(|(scheme, _)| !scheme.contains('/'))
        || [":", "//", ";/"].iter().any(|mark| text.split_once(mark).is_some_and(|(name, _)| is_scheme(name)));
    let has_login = text.split_once(':').is_some_and(|(_, rest)| rest.contains('@')) || text.contains("password=");
    (lacks_a_mark || has_login) && !text.starts_with(['/', '.']) && !Path::new(text).exists()
}

/// The library takes no `..`, so the folders that exist are resolved. The last name stays, since it may be a link.
fn absolute(text: &str) -> Result<String> {
    if text.is_empty() {
        return Err(Error::invalid("a path is empty"));
    }
    let path = at(Path::new(text), std::path::absolute(text))?;
    let last_step_up = path.ancestors().find(|folder| folder.ends_with(".."));
    let path: PathBuf = match last_step_up {
        Some(folder) => at(folder, folder.canonicalize())?.join(path.strip_prefix(folder).unwrap_or(&path)),
        None => path,
    };
    path.into_os_string().into_string().map_err(|_| Error::new(FERRY_INVALID, "the path is not UTF-8"))
}

pub fn size(text: &str) -> std::result::Result<u64, String> {
    units::read(text, "a size, such as 500MiB or 2TB", parse_size)
}

/// A size to cut a store down to. A small number of bytes is more likely a larger size that lacks its unit.
pub fn limit(text: &str) -> std::result::Result<u64, String> {
    match (size(text)?, text.trim()) {
        (1..units::MIB, text) if !text.ends_with(char::is_alphabetic) => {
            Err(format!("needs a unit, as in {text}GiB, or {text}B for bytes"))
        }
        (size, _) => Ok(size),
    }
}

pub fn age(text: &str) -> std::result::Result<Duration, String> {
    if let Ok(number @ f64::MIN_POSITIVE..f64::INFINITY) = text.trim().parse() {
        return Err(format!("needs a unit, as in {number}d or {number}h"));
    }
    units::read(text, "a duration, such as 30min, 12h or 7d", parse_duration)
}
