//! What llama-server is told, by its config files, its environment and its arguments.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result, at};
use crate::output;

const VARIABLES: [&str; 4] = ["LLAMA_", "GGML_", "MTMD_", "AIP_MODE"];
/// The short flags and the variables that are looked at, by their long names.
const ALIASES: &str = "m=model mu=model-url hf=hf-repo hfr=hf-repo dr=docker-repo mm=mmproj mmu=mmproj-url np=parallel \
    n-parallel=parallel kvu=kv-unified no-kvu=no-kv-unified cram=cache-ram ag=agent webui-mcp-proxy=ui-mcp-proxy \
    LLAMA_API_KEY=api-key";
/// The server gets Ferry's values for these.
const REPLACED: &str = "host port cache-ram";
const REFUSED: [(&str, &str); 4] = [
    ("ssl-key-file ssl-cert-file", "put a reverse proxy in front for TLS"),
    ("models-dir models-preset", "the router mode starts servers of its own; run one ferry llama for each model"),
    ("slot-save-path", "Ferry saves and restores the slots itself"),
    ("connect connect-code AIP_MODE", "requests would reach the server without passing through the cache"),
];
/// Without a key, the server guards these by the address that it listens on, which is now a private socket.
const NEED_A_KEY: &str = "tools agent mcp-servers-config mcp-servers-json ui-mcp-proxy cors-origins";

pub struct Setting {
    pub name: String,
    pub values: Vec<String>,
}

pub struct Settings {
    /// In the order in which the server applies them.
    pub all: Vec<Setting>,
    /// Without the flags that Ferry replaces.
    pub command: Vec<String>,
}

impl Setting {
    fn new(name: &str, value: Option<&str>) -> Self {
        let name = match name.strip_prefix("LLAMA_ARG_") {
            Some(name) => name.to_lowercase().replace('_', "-"),
            None if name.starts_with('-') => name.trim_start_matches('-').replace('_', "-"),
            None => name.to_owned(),
        };
        let long = ALIASES.split(' ').find_map(|alias| alias.strip_prefix(&name)?.strip_prefix('='));
        Self { name: long.map_or(name, str::to_owned), values: value.into_iter().map(str::to_owned).collect() }
    }

    /// `names` are separated by spaces.
    pub fn is(&self, names: &str) -> bool {
        names.split(' ').any(|name| name == self.name)
    }

    fn is_on(&self) -> bool {
        self.values.first().is_none_or(|value| !["", "0", "false", "off", "disabled"].contains(&value.as_str()))
    }
}

impl Settings {
    /// Those that the user gave, unless Ferry cannot honour them.
    pub fn read(words: &[String]) -> Result<Self> {
        let settings = Self::of(words, Path::new("/proc/self"))?;
        settings.check().map(|()| settings)
    }

    /// Those that the server has, to which a script may have added.
    pub fn of_process(process: &Path) -> Result<Self> {
        Self::of(&strings(&process.join("cmdline"))?, process)
    }

    fn of(words: &[String], process: &Path) -> Result<Self> {
        let environment = strings(&process.join("environ"))?;
        let variables: BTreeMap<_, _> = environment.iter().filter_map(|entry| entry.split_once('=')).collect();
        let is_flag = |word: &str| word.starts_with('-') && word.parse::<f64>().is_err();
        let (program, arguments) = words.split_at(words.iter().position(|word| is_flag(word)).unwrap_or(words.len()));
        if program.is_empty() {
            return Err(Error::invalid("the command must start with the server, as in: -- llama-server -m FILE"));
        }
        let own = variables.iter().filter(|(name, _)| VARIABLES.iter().any(|start| name.starts_with(start)));
        let all = config_files(&variables).chain(own.map(|(name, value)| Setting::new(name, Some(value)))).collect();
        let mut settings = Self { all, command: program.to_vec() };
        for word in arguments {
            match settings.all.last_mut() {
                Some(last) if !is_flag(word) || (last.is("api-key") && last.values.is_empty()) => {
                    last.values.push(word.clone());
                }
                _ => settings.all.push(Setting::new(word, None)),
            }
            if settings.all.last().is_some_and(|last| !last.is(REPLACED)) {
                settings.command.push(word.clone());
            }
        }
        Ok(settings)
    }

    fn check(&self) -> Result<()> {
        let given = |names| self.all.iter().find(|setting| setting.is(names) && setting.is_on());
        let refuse = |setting: &Setting, why| Error::invalid(format!("cannot run with '{}': {why}", setting.name));
        if let Some(error) = REFUSED.iter().find_map(|(names, why)| Some(refuse(given(names)?, *why))) {
            return Err(error);
        }
        if let Some(setting) = given(NEED_A_KEY).filter(|setting| setting.values != ["*"])
            && self.api_key()?.is_none()
        {
            return Err(refuse(setting, "behind a proxy it is only safe with --api-key"));
        }
        if given("model model-url hf-repo docker-repo").is_none() {
            return Err(Error::invalid("name a model with -m or -hf: without one the server runs in router mode"));
        }
        if given("cache-ram").is_some() {
            output::warn("--cache-ram is ignored: the store takes its place, and can have a tier in RAM");
        }
        Ok(())
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.all.iter().rfind(|setting| setting.is(name))?.values.first().map(String::as_str)
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.all.iter().rfind(|setting| setting.is(name)).is_some_and(Setting::is_on)
    }

    /// One of the keys that the server accepts, for Ferry's own calls.
    pub fn api_key(&self) -> Result<Option<String>> {
        if let Some(key) = self.value("api-key").and_then(|keys| keys.split(',').find(|key| !key.is_empty())) {
            return Ok(Some(key.to_owned()));
        }
        let Some(path) = self.value("api-key-file").map(Path::new) else { return Ok(None) };
        let text = at(path, std::fs::read_to_string(path))?;
        Ok(text.lines().find(|line| !line.is_empty() && !line.starts_with('#')).map(str::to_owned))
    }

    /// Whether the slots share one context, as they do when the server chooses their number.
    pub fn slots_share_context(&self) -> bool {
        self.is_on("kv-unified") || self.value("parallel").is_none_or(|count| count.starts_with('-'))
    }
}

fn config_files(variables: &BTreeMap<&str, &str>) -> impl Iterator<Item = Setting> {
    let folder = |name| variables.get(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let folders = [Some("/etc".into()), folder("XDG_CONFIG_HOME").or_else(|| Some(folder("HOME")?.join(".config")))];
    let read = |folder: PathBuf| std::fs::read(folder.join("llama.cpp/config.ini")).ok();
    let parse = |bytes: Vec<u8>| -> Vec<_> {
        let mut applies = true;
        let setting = |line: &str| {
            if let Some(section) = line.strip_prefix('[') {
                applies = ["*", "default"].contains(&section.split(']').next()?.trim());
            }
            let (name, value) = line.split(['#', ';']).next()?.split_once('=').filter(|_| applies)?;
            Some(Setting::new(name.trim(), Some(value.trim())))
        };
        String::from_utf8_lossy(&bytes).lines().map(str::trim).filter_map(setting).collect()
    };
    folders.into_iter().flatten().filter_map(read).flat_map(parse)
}

/// A file of /proc that ends each with a NUL.
fn strings(path: &Path) -> Result<Vec<String>> {
    Ok(String::from_utf8_lossy(&at(path, std::fs::read(path))?).split_terminator('\0').map(str::to_owned).collect())
}
