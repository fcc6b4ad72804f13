//! The environment, copied when a handle opens: reading it later, on our threads, would race with the host's `setenv`.

use std::collections::HashMap;

use super::{Error, Result};

#[derive(Clone, Default)]
pub struct Env(pub HashMap<String, String>);

impl Env {
    pub fn capture() -> Self {
        let text =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        Self(text.filter(|(_, value)| !value.is_empty()).collect())
    }

    /// The first of `names` that is set and not empty.
    pub fn first(&self, names: &[&str]) -> Option<String> {
        names.iter().find_map(|name| self.0.get(*name).cloned())
    }

    /// Expands a leading `~`, `$NAME` and `${NAME}`. As in Python, a variable that is not set stays as it is written.
    pub fn expand(&self, path: &str) -> Result<String> {
        let (mut expanded, mut rest) = (String::new(), path);
        if path == "~" || path.starts_with("~/") {
            let home = self.first(&["HOME"]).or_else(|| std::env::home_dir()?.into_os_string().into_string().ok());
            expanded = home.ok_or_else(|| Error::invalid(format!("cannot expand {path:?}: HOME is not set")))?;
            rest = &path[1..];
        }
        while let Some((before, after)) = rest.split_once('$') {
            let (name, tail) = after.strip_prefix('{').and_then(|braced| braced.split_once('}')).unwrap_or_else(|| {
                after.split_at(after.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(after.len()))
            });
            let value = self.first(&[name]);
            expanded += before;
            expanded += value.as_deref().unwrap_or("$");
            rest = if value.is_some() { tail } else { after };
        }
        Ok(expanded + rest)
    }
}
