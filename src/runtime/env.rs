//! The environment, copied when a handle opens: reading it later, on our threads, would race with the host's `setenv`.

use std::collections::HashMap;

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
}
