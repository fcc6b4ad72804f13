//! Sizes and durations as people write them.

use std::time::Duration;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
pub const TIB: u64 = 1 << 40;

const BINARY: [(&str, u64); 5] = [("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB), ("B", 1)];
const DECIMAL: [(&str, u64); 5] =
    [("TB", 1_000_000_000_000), ("GB", 1_000_000_000), ("MB", 1_000_000), ("KB", 1000), ("", 1)];
const MICROS: [(&str, u64); 7] = [
    ("d", 86_400_000_000),
    ("h", 3_600_000_000),
    ("min", 60_000_000),
    ("m", 60_000_000),
    ("s", 1_000_000),
    ("ms", 1000),
    ("us", 1),
];
/// Keeps `Instant + Duration` far from overflow.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 86_400);

/// `8MiB`, `1.5 GB` or a number of bytes. A bare `8M` could mean either, and is refused.
pub fn parse_size(text: &str) -> Option<u64> {
    scaled(text, &BINARY).or_else(|| scaled(text, &DECIMAL))
}

/// `250ms`, `1.5s` or `2 min`. Only zero may come without a unit, and `1M` is refused.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let micros = if text == "0" { 0 } else { scaled(text, &MICROS)? };
    Some(Duration::from_micros(micros)).filter(|duration| *duration <= LONGEST && ambiguity(text).is_none())
}

/// Why an amount has no one meaning, in words that follow it in an error.
pub fn ambiguity(text: &str) -> Option<&'static str> {
    let why = "a bare M is ambiguous: for minutes or months write min or d, and for a size MB or MiB";
    (text.ends_with('M') && scaled(text, &[("M", 0)]).is_some()).then_some(why)
}

pub fn format_size(bytes: u64) -> String {
    in_largest_unit(bytes, &BINARY)
}

pub fn format_duration(duration: Duration) -> String {
    in_largest_unit(duration.as_micros() as u64, &MICROS[4..])
}

fn scaled(text: &str, units: &[(&str, u64)]) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let scale = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim_start()))?.1;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    // A fraction of a byte is a thousands separator in disguise, as in 1.000.
    if scale == 1 && !fraction.is_empty() {
        return None;
    }
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    (digits.checked_mul(scale.into())? / 10u128.checked_pow(fraction.len() as u32)?).try_into().ok()
}

fn in_largest_unit(value: u64, units: &[(&str, u64)]) -> String {
    let unit = units.iter().find(|(_, scale)| value != 0 && value.is_multiple_of(*scale));
    unit.map_or("0".to_owned(), |(name, scale)| format!("{}{name}", value / scale))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for (text, bytes) in
            [("8MiB", 8 * MIB), ("8 mib", 8 * MIB), ("1.5GB", 1_500_000_000), ("4096", 4096), (".5KiB", 512)]
        {
            assert_eq!(parse_size(text), Some(bytes), "{text}");
        }
        for text in ["", "MiB", "8M", "-1", "1,5GB", "1.000", "1.2.3MB", "1e3", "99999999999TiB"] {
            assert_eq!(parse_size(text), None, "{text}");
        }
    }

    #[test]
    fn durations() {
        for (text, ms) in [("250ms", 250), ("1.5 S", 1500), ("2min", 120_000), ("2m", 120_000), ("0", 0)] {
            assert_eq!(parse_duration(text), Some(Duration::from_millis(ms)), "{text}");
        }
        for text in ["", "5", "-1s", "1s500ms", "99999d", "1M", "1.5 M"] {
            assert_eq!(parse_duration(text), None, "{text}");
        }
    }

    #[test]
    fn formatted_values_parse_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let value = random.u64(..1000) << random.u32(..38);
            assert_eq!(parse_size(&format_size(value)), Some(value));
            let duration = Duration::from_micros(value);
            assert_eq!(parse_duration(&format_duration(duration)), Some(duration));
        }
    }
}
