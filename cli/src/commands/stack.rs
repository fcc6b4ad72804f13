//! A KV store with the tiers that its options name. What is removed from it must leave them too, or they would serve it.

use std::collections::HashSet;

use crate::error::{Result, unless_missing};
use crate::key_names::without_namespace;
use crate::library::{Entry, Kv};
use crate::output;
use crate::target::Target;

pub struct Stack {
    /// The store alone.
    pub last: Kv,
    tiers: Vec<Kv>,
    /// As a server sees them, if there are tiers.
    tiered: Option<Kv>,
}

impl Stack {
    pub fn open(target: &Target) -> Result<Self> {
        let (last, mut present) = (target.inspect()?, Vec::new());
        for (name, tier) in target.tiers() {
            match tier? {
                tier if tier.is_absent() => output::warn(&format!(
                    "tier {name} is not at {} on this machine; run the command on each that has it",
                    tier.shown()
                )),
                tier if tier.shown() == target.shown() && tier.path().is_some() => {}
                tier => present.push((name, tier)),
            }
        }
        let tiers = present.iter().map(|(_, tier)| tier.inspect()).collect::<Result<_>>()?;
        let tiered = (!present.is_empty()).then(|| target.inspect_behind(&present)).transpose()?;
        Ok(Self { last, tiers, tiered })
    }

    pub fn whole(&self) -> &Kv {
        self.tiered.as_ref().unwrap_or(&self.last)
    }

    /// The chunks that only the tiers have, of those that `is_wanted`. What they hold for other stores is left out.
    pub fn list_tiers(
        &self,
        is_wanted: impl Fn(&Entry) -> bool,
        mut each: impl FnMut(Vec<Entry>) -> Result<()>,
    ) -> Result<()> {
        let own = |entry: Entry| Entry { name: without_namespace(&entry.name).to_owned(), ..entry };
        let mut seen = HashSet::new();
        for tier in &self.tiers {
            tier.list("", |page| {
                let page = looked_up(&self.last, page.into_iter().map(own).filter(&is_wanted).collect(), false)?;
                let mut page = looked_up(self.whole(), page, true)?;
                page.retain(|entry| seen.insert(entry.name.clone()));
                each(page)
            })?;
        }
        Ok(())
    }
}

/// The entries that `kv` has, or those that it lacks.
fn looked_up(kv: &Kv, entries: Vec<Entry>, is_there: bool) -> Result<Vec<Entry>> {
    if entries.is_empty() {
        return Ok(entries);
    }
    let results = kv.exists(&entries.iter().map(|entry| &*entry.name).collect::<Vec<_>>())?.items();
    let sizes: Vec<_> = results.into_iter().map(unless_missing).collect::<Result<_>>()?;
    Ok(entries.into_iter().zip(sizes).filter(|(_, size)| size.is_some() == is_there).map(|it| it.0).collect())
}
