//! All that decides the bytes of a slot's state, but for the prompt and the LoRA scales, as the start of every key.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::settings::{Setting, Settings};
use super::{failure, warn_once};
use crate::error::{Result, at};
use crate::target::{Options, Target};

/// Settings that cannot change a state. Any other is in the key. A model's source is here since its contents are.
const HARMLESS: &str = "model model-url hf-repo hff hf-file docker-repo hft hf-token offline LLAMA_OFFLINE LLAMA_CACHE \
    host port reuse-port api-prefix api-key api-key-file path static-path a alias tags to timeout threads-http \
    metrics endpoint-metrics props endpoint-props slots no-slots endpoint-slots cors-origins sleep-idle-seconds \
    ui no-ui webui no-webui ui-config ui-config-file webui-config webui-config-file media-path \
    slot-save-path cache-ram sps slot-prompt-similarity warmup no-warmup perf no-perf mlock mmap no-mmap numa \
    t threads tb threads-batch C cpu-mask Cr cpu-range cpu-strict prio poll \
    v verbose log-verbose lv verbosity log-verbosity log-disable log-file log-colors log-prefix no-log-prefix \
    log-timestamps no-log-timestamps LLAMA_LOG_FILE LLAMA_LOG_COLORS LLAMA_LOG_VERBOSITY \
    n predict n-predict s seed samplers temp temperature top-k top-p min-p repeat-last-n repeat-penalty \
    presence-penalty frequency-penalty";
/// Lists of files, each perhaps with `:SCALE`, whose names do not matter.
const WEIGHTS: &str = "mmproj lora lora-scaled control-vector control-vector-scaled";
/// The back ends are left out, since each processor loads its own.
const LIBRARIES: [&str; 3] = ["libllama", "libmtmd", "libggml-base"];

/// The files that the server reads, as they were before it started.
pub struct Sources(Vec<(PathBuf, Option<[i64; 4]>)>);

impl Sources {
    pub fn find(settings: &Settings) -> Self {
        let mut sources = Self(Vec::new());
        weights(settings).chain(settings.value("model")).map(Path::new).for_each(|path| sources.add(path));
        sources
    }

    /// A file that has yet to be downloaded is added later.
    fn add(&mut self, path: &Path) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let parts = name.rsplit_once("-00001-of-").map(|(stem, _)| beside(path, |other| other.starts_with(stem)));
        let paths = parts.unwrap_or_else(|| vec![path.to_owned()]).into_iter().filter(|path| path.exists());
        self.0.extend(paths.map(|path| (path.clone(), stamp(&path))));
    }

    /// Otherwise nobody knows which bytes the server has mapped or loaded.
    pub fn are_unchanged(&self) -> bool {
        let changed = self.0.iter().find(|(path, before)| stamp(path) != *before);
        changed.inspect(|it| warn_once("prompts are not cached, since a file has changed", it.0.display())).is_none()
    }

    /// `props` is the server's `/props`, `process` its folder in /proc, and `settings` its own.
    pub fn key_prefix(&mut self, settings: &Settings, props: &Value, process: &Path) -> Result<String> {
        let folder = at(process, process.join("cwd").read_link())?;
        let model = &folder.join(props["model_path"].as_str().ok_or_else(|| failure("/props names no model"))?);
        self.add(model);
        weights(settings).for_each(|file| self.add(&folder.join(file)));
        let mut facts = vec![props["build_info"].clone(), json!(build(process)?), props["modalities"].clone()];
        facts.push(props["default_generation_settings"]["n_ctx"].clone());
        for setting in settings.all.iter().filter(|setting| !setting.is(HARMLESS)) {
            facts.push(json!([setting.name, described(setting, &folder)?]));
        }
        let has_projector = props["modalities"].as_object().is_some_and(|all| all.values().any(|on| on == true));
        if has_projector && settings.value("mmproj").is_none() {
            // It came with the model, into the same snapshot.
            let projectors = beside(model, |name| name.contains("mmproj") && name.ends_with(".gguf"));
            if projectors.is_empty() || settings.value("mmproj-url").is_some() {
                return Err(failure("the projector's file is unknown; name it with --mmproj"));
            }
            for path in projectors {
                self.add(&path);
                facts.push(contents(&path)?.into());
            }
        }
        let model = contents(model)?;
        let digest = blake3::hash(json!([model, facts]).to_string().as_bytes()).to_hex();
        Ok(format!("gguf-{}@llama1-{}@", &model[..16], &digest[..32]))
    }
}

fn weights(settings: &Settings) -> impl Iterator<Item = &str> {
    settings.all.iter().filter(|setting| setting.is(WEIGHTS)).flat_map(files).map(|(file, _)| file)
}

/// Each file's name, and its scale.
fn files(setting: &Setting) -> impl Iterator<Item = (&str, &str)> {
    let items = setting.values.iter().flat_map(|value| value.split(','));
    items.map(|item| item.rsplit_once(':').filter(|_| setting.name.ends_with("-scaled")).unwrap_or((item, "")))
}

fn described(setting: &Setting, folder: &Path) -> Result<Vec<Value>> {
    if setting.is(WEIGHTS) {
        return files(setting).map(|(file, scale)| Ok(json!([contents(&folder.join(file))?, scale]))).collect();
    }
    let if_a_file = |value| Some(folder.join(value)).filter(|path| path.is_file()).map(|it| contents(&it)).transpose();
    setting.values.iter().map(|value| Ok(json!([value, if_a_file(value)?]))).collect()
}

/// A build from source has no number, so this goes by the code that is running.
fn build(process: &Path) -> Result<BTreeSet<String>> {
    let maps = at(process, std::fs::read_to_string(process.join("maps")))?;
    let mapped = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let is_ours = |path: &&str| LIBRARIES.iter().any(|name| path.rsplit('/').next().unwrap_or(path).starts_with(name));
    let mut code: BTreeSet<_> = mapped.filter(is_ours).map(PathBuf::from).collect();
    code.insert(at(process, process.join("exe").read_link())?);
    code.iter().map(|path| contents(path)).collect()
}

/// With its numbered parts.
fn contents(path: &Path) -> Result<String> {
    at(path, path.metadata())?;
    let file = Target::new(&path.to_string_lossy(), Options::default())?.as_file();
    let (folder, name) = file.ok_or_else(|| failure(format!("{} is not a file", path.display())))?;
    folder.open_fs()?.model_identity(&name, &[])?.data().ok_or_else(|| failure("the library gave no identity"))
}

fn beside(path: &Path, is_wanted: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let entries = Path::new(".").join(path).with_file_name("").read_dir().into_iter().flatten().flatten();
    let wanted = entries.filter(|entry| is_wanted(&entry.file_name().to_string_lossy()));
    Vec::from_iter(wanted.map(|entry| entry.path()).collect::<BTreeSet<_>>())
}

fn stamp(path: &Path) -> Option<[i64; 4]> {
    path.metadata().ok().map(|file| [file.ino() as i64, file.size() as i64, file.ctime(), file.ctime_nsec()])
}
