//! s3torchconnector's prefix strategies, which spread ranks over key prefixes so that S3 throttles them less.

use crate::runtime::units::parse_count;
use crate::runtime::{Error, Options, Result};

#[derive(Clone, Copy, PartialEq)]
enum Strategy {
    Default,
    Digits(u64),
    RoundRobin,
}

const STRATEGIES: [(&str, Strategy); 4] = [
    ("default", Strategy::Default),
    ("binary", Strategy::Digits(2)),
    ("hex", Strategy::Digits(16)),
    ("round_robin", Strategy::RoundRobin),
];

/// What the names of `rank`'s files start with. It takes the strategy's options.
pub fn for_rank(rank: u32, world_size: u32, options: &mut Options) -> Result<String> {
    let strategy = options.choice("strategy", &STRATEGIES)?;
    let count = options.typed("prefix_count", None, &"world_size", "a whole number above zero", |text| {
        u32::try_from(parse_count(text)?).ok().filter(|count| *count > 0).map(Some)
    })?;
    let min_length = options.count("min_prefix_length", 10, 1..=255)?;
    let epoch = options.typed("epoch", None, &"none", "a whole number", |text| text.parse::<i64>().ok().map(Some))?;
    let prefixes = options.list("prefix");

    let misplaced = [
        ("prefix_count", count.is_some() && !matches!(strategy, Strategy::Digits(_)), "binary or hex"),
        ("epoch", epoch.is_some() && strategy == Strategy::Default, "binary, hex or round_robin"),
        ("prefix", !prefixes.is_empty() && strategy != Strategy::RoundRobin, "round_robin"),
    ];
    if let Some((name, _, strategies)) = misplaced.iter().find(|(_, is_misplaced, _)| *is_misplaced) {
        return Err(Error::option(name, format!("needs the strategy {strategies}")));
    }
    if world_size == 0 {
        return Err(Error::invalid("world_size is 0"));
    }
    let folder = match strategy {
        Strategy::Default => return Ok(format!("__{rank}_")),
        Strategy::Digits(base) => digits(rank.into(), count.unwrap_or(world_size).into(), base, min_length),
        Strategy::RoundRobin if prefixes.is_empty() => {
            return Err(Error::invalid("the strategy round_robin needs the option prefix at least once"));
        }
        Strategy::RoundRobin => prefixes[rank as usize % prefixes.len()].clone(),
    };
    let epoch = epoch.map(|epoch| format!("epoch_{epoch}/")).unwrap_or_default();
    Ok(format!("{folder}/{epoch}__{rank}_"))
}

/// The least significant digit comes first, so that neighbouring ranks differ at the very start.
fn digits(rank: u64, count: u64, base: u64, min_length: usize) -> String {
    let needed = (count - 1).checked_ilog(base).unwrap_or(0) as usize + 1;
    let rests = std::iter::successors(Some(rank % count), |rest| Some(rest / base));
    rests.take(needed.max(min_length)).map(|rest| format!("{:x}", rest % base)).collect()
}
