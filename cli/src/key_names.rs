//! Reads the model and the salt out of a KV key, in the forms that ferry_keys_new and the engines' adapters make.

use std::collections::BTreeSet;

use percent_encoding::percent_decode_str;

use crate::error::{Error, Result};

/// What a key of the adapters' first scheme keeps of a model's path.
const KEPT_CHARS: usize = 64;
const IDENTITY_DIGITS: usize = 16;
const MAX_SUGGESTIONS: usize = 32;

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    /// Enough of the key to tell its model from any other.
    pub model: String,
    pub salt: String,
}

/// How well a name that a user gives fits a key's model.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    Exact,
    /// The key spells the whole name in its own way.
    Respelt,
    /// The name could as well be that of a model which has no chunks here.
    Partial,
}

impl Owner {
    /// `None` if the name is not such a key.
    pub fn of(key: &str) -> Option<Self> {
        let is_number = |text: &str| text.parse::<u32>().is_ok();
        let is_hash = |text: &str| text.len() >= 16 && is_hex(text);
        let is_rank = |text: &str| text.len() == 8 && is_hex(text);
        let is_of = |text: &str, schemes: &[&str]| schemes.iter().any(|scheme| text.starts_with(scheme));
        let key = without_namespace(key);
        let (model, salt) = match key.split('@').collect::<Vec<_>>()[..] {
            [model, rank, hash, salt] | [model, rank, _, hash, salt] if is_rank(rank) && is_hash(hash) => (model, salt),
            [model, rank, hash] | [model, rank, _, hash] if is_rank(rank) && is_hash(hash) => (model, ""),
            [model, world_size, worker, _, _, ..] if is_number(world_size) && is_number(worker) => (model, ""),
            // The first field is the end of a path, so only the digest tells two models apart.
            [path, digest, _, ..] if is_of(digest, &["vllm1-", "sglang1-"]) => {
                (&key[..path.len() + 1 + digest.len()], "")
            }
            [model, digest, _, ..] if is_of(digest, &["vllm2-", "sglang2-", "llama1-"]) => (model, ""),
            _ => return None,
        };
        Some(Self { model: model.to_owned(), salt: salt.to_owned() })
    }

    pub fn fit(&self, name: &str) -> Option<Fit> {
        if self.model == name {
            return Some(Fit::Exact);
        }
        if let Some((path, _)) = self.model.split_once('@') {
            let fit = if path.len() < KEPT_CHARS { Fit::Respelt } else { Fit::Partial };
            return (path == path_in_keys(name)).then_some(fit);
        }
        if self.model == name.replace('/', "_") || percent_decode_str(&self.model).decode_utf8_lossy() == name {
            return Some(Fit::Respelt);
        }
        let (label, identity) = self.model.rsplit_once('-')?;
        (label == name && identity.len() == IDENTITY_DIGITS && is_hex(identity)).then_some(Fit::Partial)
    }
}

/// The one model that `name` means, of those in a store that fit it.
pub fn choose(name: &str, fitting: &BTreeSet<(Fit, String)>) -> Result<Option<String>> {
    match Vec::from_iter(fitting)[..] {
        [] => Ok(None),
        [(Fit::Exact, model), ..] | [(Fit::Respelt, model)] => Ok(Some(model.clone())),
        _ => {
            let flags: Vec<_> = fitting.iter().take(MAX_SUGGESTIONS).map(|it| format!("--model {}", it.1)).collect();
            Err(Error::invalid(format!(
                "'{name}' could mean more than one model; give the names that ferry du shows, such as {}",
                flags.join(" ")
            )))
        }
    }
}

/// A tier puts a namespace before each key, to keep apart the stores behind it.
pub fn without_namespace(key: &str) -> &str {
    key.split_once('/').filter(|(store, _)| store.len() == 24 && is_hex(store)).map_or(key, |it| it.1)
}

pub fn has_namespace(key: &str) -> bool {
    without_namespace(key) != key
}

pub fn has_prefix(key: &str, prefix: &str) -> bool {
    key.starts_with(prefix) || without_namespace(key).starts_with(prefix)
}

/// Each run of other characters than letters, digits and `-` is one `_`.
fn path_in_keys(name: &str) -> String {
    let words: Vec<_> = name.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').collect();
    let kept = words.iter().enumerate().filter(|(at, word)| !word.is_empty() || *at == 0 || at + 1 == words.len());
    let path = kept.map(|(_, word)| *word).collect::<Vec<_>>().join("_");
    path[path.len().saturating_sub(KEPT_CHARS)..].to_owned()
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|c| c.is_ascii_hexdigit())
}
