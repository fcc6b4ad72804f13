//! The stores that an engine's JSON settings name, with the options that Ferry's adapters would open them with.

use std::path::Path;

use serde_json::{Map, Value};

use crate::error::{Error, Result, at};
use crate::options_file::Setting;
use crate::target::{Options, RUNTIME_PREFIX, Target};
use crate::text::read_settings;

/// What the engines and the adapters keep for themselves.
const NOT_OPTIONS: [&str; 8] =
    ["url", "type", "module_path", "namespace", "lookup_timeout", "chunk_tokens", "layerwise", "flatten"];

/// `text` is JSON or a file of it, or else the URL of a store. `options` win over those in the JSON.
pub fn targets(text: &str, options: Options) -> Result<Vec<Target>> {
    let path = text.trim_start_matches('@');
    let (json, place) = if text.trim_start().starts_with('{') {
        (text.to_owned(), "the JSON")
    } else if path != text || path.ends_with(".json") || Path::new(path).metadata().is_ok_and(|found| !found.is_dir()) {
        (at(Path::new(path), read_settings(path))?, path)
    } else {
        return Ok(vec![Target::new(text, options)?]);
    };
    let advice = "give a store's URL, or the JSON that vLLM, SGLang or LMCache is started with";
    let config: Value = serde_json::from_str(&json)
        .map_err(|error| Error::invalid(format!("{place} is not JSON ({error}): {advice}")))?;
    let found =
        config.as_object().filter(|own| own.contains_key("url")).map_or_else(|| adapters(&config), |own| vec![own]);
    if found.is_empty() {
        return Err(Error::invalid(format!("{place} has no settings for Ferry: {advice}")));
    }
    let target = |adapter: &Map<String, Value>| {
        let url = adapter.get("url").and_then(Value::as_str);
        let url = url.ok_or_else(|| Error::invalid(format!("{place} gives Ferry no url")))?;
        let given = adapter.iter().filter(|(name, _)| !NOT_OPTIONS.contains(&name.as_str()));
        let setting =
            |pair: String| Setting::parse(&pair, (!pair.starts_with(RUNTIME_PREFIX)).then(|| place.to_owned()));
        Target::as_written(
            url,
            options.after(given.flat_map(|(name, value)| pairs(name, value)).filter_map(setting).collect())?,
        )
    };
    found.into_iter().map(target).collect()
}

/// The settings of SGLang's backend, LMCache's plugin and vLLM's tiers and connectors, however deep they are.
fn adapters(config: &Value) -> Vec<&Map<String, Value>> {
    let is_ours = |field: &str| config[field].as_str().is_some_and(|module| module.starts_with("ferry."));
    match config {
        Value::Object(own) if is_ours("module_path") => {
            vec![config["ferry"].as_object().or(config["adapter_params"].as_object()).unwrap_or(own)]
        }
        Value::Object(own) if is_ours("kv_connector_module_path") => {
            vec![config["kv_connector_extra_config"].as_object().unwrap_or(own)]
        }
        Value::Object(fields) => fields.values().flat_map(adapters).collect(),
        Value::Array(items) => items.iter().flat_map(adapters).collect(),
        _ => Vec::new(),
    }
}

/// As the Python package spells them.
fn pairs(name: &str, value: &Value) -> Vec<String> {
    let inner = |field: &str| if field == "url" { name.to_owned() } else { format!("{name}.{field}") };
    match value {
        Value::Object(fields) => fields.iter().flat_map(|(field, value)| pairs(&inner(field), value)).collect(),
        Value::Array(items) => items.iter().flat_map(|item| pairs(name, item)).collect(),
        Value::String(text) => vec![format!("{name}={text}")],
        Value::Number(number) => vec![format!("{name}:={number}")],
        Value::Bool(flag) => vec![format!("{name}={flag}")],
        Value::Null => Vec::new(),
    }
}
