//! From the id of a model to its local folder.

use std::path::{Path, PathBuf};

use super::layout::Layout;
use crate::fs::tree::absolute;
use crate::runtime::{Env, Error, Options, Result, Status};

pub fn model_folder(id: &str, mut options: Options) -> Result<PathBuf> {
    let (cache, wants_snapshot) = (options.text("cache"), options.flag("snapshot", false)?);
    options.finish()?;
    let is_local = Path::new(id).exists();
    let root = if is_local { absolute(id)? } else { hub_cache(cache)?.join(repository_folder(id)?) };
    if !wants_snapshot {
        return Ok(root);
    }
    let layout = Layout::new(root.clone());
    match layout.main()?.map(|hash| layout.snapshot(&hash)) {
        Some(snapshot) if snapshot.is_dir() => Ok(snapshot),
        None if is_local => Ok(root),
        _ => Err(Status::NotFound.error(format!("{} holds no whole model", root.display()))),
    }
}

/// The Hub's own rule for ids, under which no two of them share a folder.
fn repository_folder(id: &str) -> Result<String> {
    let is_sound = |name: &str| {
        !name.is_empty()
            && name.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.".contains(&c))
            && name.trim_matches(['-', '.']) == name
            && !name.contains("--")
    };
    if !id.split('/').all(is_sound) {
        return Err(Error::invalid(format!(
            "the model id {id:?} is neither an existing path nor like org/name: each part takes letters, digits, '_', \
             and '.' or a single '-' inside"
        )));
    }
    Ok(format!("models--{}", id.replace('/', "--")))
}

/// The folder that huggingface_hub would use.
pub(super) fn hub_cache(given: Option<String>) -> Result<PathBuf> {
    if let Some(given) = given {
        return absolute(&given);
    }
    let env = Env::capture();
    let places = [
        ("HF_HUB_CACHE", ""),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HOME", "/hub"),
        ("XDG_CACHE_HOME", "/huggingface/hub"),
    ];
    let path = places.iter().find_map(|(name, rest)| Some(env.first(&[name])? + rest));
    absolute(&expand(path.as_deref().unwrap_or("~/.cache/huggingface/hub"), &env)?)
}

/// Expands a leading `~`, `$NAME` and `${NAME}`. As in Python, a variable that is not set stays as it is written.
pub fn expand(path: &str, env: &Env) -> Result<String> {
    let (mut expanded, mut rest) = (String::new(), path);
    if path == "~" || path.starts_with("~/") {
        let home = env.first(&["HOME"]).or_else(|| std::env::home_dir()?.into_os_string().into_string().ok());
        expanded = home.ok_or_else(|| Error::invalid(format!("cannot expand {path:?}: HOME is not set")))?;
        rest = &path[1..];
    }
    while let Some((before, after)) = rest.split_once('$') {
        let (name, tail) = after.strip_prefix('{').and_then(|braced| braced.split_once('}')).unwrap_or_else(|| {
            after.split_at(after.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(after.len()))
        });
        let value = env.first(&[name]);
        expanded += before;
        expanded += value.as_deref().unwrap_or("$");
        rest = if value.is_some() { tail } else { after };
    }
    Ok(expanded + rest)
}
