//! From the ranges that are wanted to the ranges that are requested.

use std::ops::Range;

/// Sorted ranges of at most `max_len` bytes that cover `wanted`, do not overlap, and bridge gaps up to `max_gap`.
pub fn merge(mut wanted: Vec<Range<u64>>, max_gap: u64, max_len: u64) -> Vec<Range<u64>> {
    wanted.sort_unstable_by_key(|range| range.start);
    let mut merged: Vec<Range<u64>> = Vec::new();
    for range in wanted {
        loop {
            let start = merged.last().map_or(range.start, |last| last.end.max(range.start));
            match merged.last_mut() {
                _ if start >= range.end => break,
                Some(last) if start - last.end <= max_gap && start - last.start < max_len => {
                    last.end = range.end.min(last.start + max_len);
                }
                _ => merged.push(start..range.end.min(start + max_len)),
            }
        }
    }
    merged
}

#[cfg(test)]
mod tests {
    use super::merge;

    #[test]
    fn all_that_is_wanted_is_requested_once_and_little_else() {
        let mut random = fastrand::Rng::with_seed(22);
        for _ in 0..2000 {
            let range = |(start, len)| start..start + len;
            let wanted: Vec<_> = (0..8).map(|_| range((random.u64(..200), random.u64(..30)))).collect();
            let (max_gap, max_len) = (random.u64(..20), random.u64(1..60));
            let merged = merge(wanted.clone(), max_gap, max_len);
            let is_wanted = |at: u64| wanted.iter().any(|range| range.contains(&at));
            assert!(merged.windows(2).all(|pair| pair[0].end <= pair[1].start));
            assert!((0..230).filter(|at| is_wanted(*at)).all(|at| merged.iter().any(|range| range.contains(&at))));
            for range in merged {
                assert!(range.end - range.start <= max_len && is_wanted(range.start) && is_wanted(range.end - 1));
                assert!(range.clone().all(|at| (at..=at + max_gap).any(is_wanted)));
            }
        }
    }
}
