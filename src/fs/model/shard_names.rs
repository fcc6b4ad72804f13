//! What the names of a folder's weights say: whether they are one model, and all of it.

use std::collections::{BTreeMap, BTreeSet};

use super::revision::folder_of;
use crate::runtime::{Result, Status};

const SEPARATORS: [char; 4] = ['-', '_', '.', ' '];

/// The files whose names differ only in their number, as in `model-00002-of-00003` or `model-00002`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Set<'a> {
    before: &'a str,
    after: &'a str,
    total: Option<u32>,
}

/// `stems` are the names without `.safetensors`.
pub fn check<'a>(stems: impl Iterator<Item = &'a str>) -> Result<()> {
    let (mut sets, mut layouts) = (BTreeMap::<Set, BTreeMap<u32, usize>>::new(), BTreeMap::new());
    for stem in stems {
        let numbered = numbered(stem);
        let (before, total) = numbered.map_or((stem, None), |(set, ..)| (set.before, set.total));
        // Files of one family with other totals, or with none, are other copies of the same weights.
        let family = if numbered.is_some() && total.is_none() { stem } else { before.trim_end_matches(SEPARATORS) };
        layouts.entry((family.trim_end_matches(".safetensors"), total)).or_insert(stem);
        numbered.inspect(|(set, number, width)| _ = sets.entry(*set).or_default().insert(*number, *width));
    }
    let is_mistral = |family: &str| family.starts_with("consolidated");
    let mistral = layouts.iter().find(|((family, _), _)| is_mistral(family)).map(|(_, stem)| stem);
    let other = layouts.iter().find(|((family, _), _)| !is_mistral(family)).map(|(_, stem)| stem);
    let twins = layouts.iter().zip(layouts.iter().skip(1)).find(|(a, b)| a.0.0 == b.0.0).map(|(a, b)| (a.1, b.1));
    if let Some((one, other)) = mistral.zip(other).or(twins) {
        return Err(Status::Conflict.error(format!(
            "{one}.safetensors and {other}.safetensors belong to two layouts of a model; choose one with the option include"
        )));
    }
    for (Set { before, after, total }, numbers) in sets {
        let (present, width) =
            (numbers.keys().copied().collect::<BTreeSet<_>>(), numbers.values().min().map_or(0, |it| *it));
        let (least, most) = (*present.first().unwrap_or(&0), *present.last().unwrap_or(&0));
        // Some sets count from 0, and then the last number may be either. With no total, only a gap shows.
        let mut wanted = total.map_or(least..=most, |total| 1..=total.saturating_sub((least == 0).into()));
        if let Some(absent) = wanted.find(|number| !present.contains(number)) {
            let name = format!("{before}{absent:0width$}{after}.safetensors");
            return Err(Status::NotFound.error(format!("{name} is missing from a numbered set")));
        }
    }
    Ok(())
}

/// The paths of the set that a file numbered as N of M is in. `has` says whether it has a part 0, since some count from that.
pub fn parts_of(path: &str, has: impl Fn(&str) -> bool) -> Option<impl Iterator<Item = String> + Clone> {
    let (folder, name) = path.split_at(folder_of(path).len());
    let (Set { before, after, total }, number, width) = numbered(name).filter(|_| !name.starts_with('.'))?;
    let total = total.filter(|total| number <= *total)?;
    let is_padded = name[before.len()..].starts_with('0') || has(&format!("{folder}{before}{:0width$}{after}", 1));
    let width = if is_padded { width } else { 1 };
    let part = move |number: u32| format!("{folder}{before}{number:0width$}{after}");
    Some(if has(&part(0)) { 0..=total.saturating_sub(1) } else { 1..=total }.map(part))
}

/// Its set, its number, and how many digits that has. Without a total, only a padded number of four digits or more
/// counts, since `layer_01` may be followed by `layer_03`.
fn numbered(stem: &str) -> Option<(Set<'_>, u32, usize)> {
    let is_digit = |c: char| c.is_ascii_digit();
    let at = |end: usize, total| {
        let before = stem[..end].trim_end_matches(is_digit);
        Some((Set { before, after: &stem[end..], total }, stem[before.len()..end].parse().ok()?, end - before.len()))
    };
    let lower = stem.to_ascii_lowercase();
    let with_total = lower.rmatch_indices("of").find_map(|(mark, _)| {
        let total = stem[mark + 2..].trim_start_matches(SEPARATORS).split(|c| !is_digit(c)).next()?.parse().ok()?;
        at(stem[..mark].trim_end_matches(SEPARATORS).len(), Some(total))
    });
    with_total.or_else(|| {
        at(stem.len(), None).filter(|(set, _, width)| *width > 3 && stem[set.before.len()..].starts_with('0'))
    })
}
