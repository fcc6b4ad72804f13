//! Counts, sizes and durations as people and their tools write them. The `ferry` command compiles this module too.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
pub const TIB: u64 = 1 << 40;

const BINARY: [(&str, u64); 5] = [("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB), ("B", 1)];
const MICROS: [(&str, u64); 3] = [("s", 1_000_000), ("ms", 1000), ("us", 1)];
/// Keeps `Instant + Duration` far from overflow.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 86_400);

/// Gives `parse` the text trimmed and in lower case. An error is words to follow "but", with the cause if that is known.
pub fn read<T>(text: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T, String> {
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let lower = text.to_lowercase();
    let fits = |unit: &str| parse(&format!("{lower}{unit}")).is_some();
    let has_capital_m = units_in(&text).any(|unit| unit == "M");
    Err(match parse(&lower) {
        Some(_) if has_capital_m => "a bare M is ambiguous: for minutes or months write min or d".into(),
        Some(value) => return Ok(value),
        None if lower.ends_with(char::is_alphabetic) && (fits("ib") || fits("b")) => {
            format!(
                "that is ambiguous, since tools differ on it: write {text}iB for a power of 1024, or {text}B for one of 1000"
            )
        }
        None if fits("s") && lower.parse::<f64>().is_ok() => format!("needs a unit, as in {text}s or {text}ms"),
        None if lower.ends_with('%') => format!("a percentage does not say of what, so it must be {expected}"),
        None if lower.contains(',')
            && parse(&lower.replace(',', "")).or_else(|| parse(&lower.replace(',', "."))).is_some() =>
        {
            "a comma is ambiguous: write a decimal point, and no mark between thousands".into()
        }
        None if units_in(&lower).any(|unit| unit.starts_with("mo") || unit.starts_with('y')) => {
            "months and years vary in length: write a number of days".into()
        }
        None => format!("must be {expected}"),
    })
}

/// `1000`, or as JSON, YAML and TOML may write it: `1000.0`, `1e+03` or `1_000`.
pub fn parse_count(text: &str) -> Option<u64> {
    // In 1.000, the point may stand between thousands.
    let is_grouped = text.split_once('.').is_some_and(|(whole, rest)| whole.len() <= 3 && rest == "000");
    let is_whole = |number: &f64| number.fract() == 0.0 && (0.0..=(1u64 << 53) as f64).contains(number) && !is_grouped;
    let digits = text.replace('_', "");
    digits.parse().ok().or_else(|| Some(digits.parse().ok().filter(is_whole)? as u64))
}

/// `8MiB`, `8Mi`, `1.5 GB` or a number of bytes. `8M` is binary to Docker and decimal to Kubernetes, and is refused.
pub fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = split_unit(text);
    match unit.to_ascii_lowercase().as_bytes() {
        b"" | b"b" => parse_count(number),
        // The crate takes no `.5`, and overflows when it rounds a number of more than twenty digits.
        [b'k' | b'm' | b'g' | b't' | b'p', b'b' | b'i'] | [_, b'i', b'b'] => {
            parse_size::parse_size(format!("{}{unit}", number.parse::<f64>().ok()?)).ok()
        }
        _ => None,
    }
}

/// `250ms`, `1h30m`, `1.5 days` or `PT1H30M`. Only zero may come without a unit.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let exact = |text: &str| -> Option<Duration> {
        let span: Span = text.replace('μ', "µ").parse().ok()?;
        span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
    };
    let (number, unit) = split_unit(text);
    let duration = match number.parse::<f64>() {
        Ok(0.0) if unit.is_empty() => Duration::ZERO,
        // jiff takes no fraction of a day.
        Ok(number) => exact(text)
            .or_else(|| Duration::try_from_secs_f64(number * exact(&format!("1{unit}"))?.as_secs_f64()).ok())?,
        // It would take the comma of 1,500ms for a decimal one.
        Err(_) if text.replace(", ", " ").contains(',') => return None,
        Err(_) => exact(text)?,
    };
    Some(duration).filter(|duration| *duration <= LONGEST)
}

fn split_unit(text: &str) -> (&str, &str) {
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    (number.trim_end(), unit)
}

/// The words of an amount, which starts with a number.
fn units_in(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphabetic()).filter(|_| !text.starts_with(char::is_alphabetic))
}

pub fn format_size(bytes: u64) -> String {
    in_largest_unit(bytes, &BINARY)
}

pub fn format_duration(duration: Duration) -> String {
    in_largest_unit(duration.as_micros() as u64, &MICROS)
}

fn in_largest_unit(value: u64, units: &[(&str, u64)]) -> String {
    let unit = units.iter().find(|(_, scale)| value != 0 && value.is_multiple_of(*scale));
    unit.map_or("0".to_owned(), |(name, scale)| format!("{}{name}", value / scale))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_refused<T: std::fmt::Debug>(parse: fn(&str) -> Option<T>, cause: &str, texts: &[&str]) {
        for text in texts {
            let why = read(text, "an amount", parse).expect_err(text);
            assert!(why.contains(cause), "{text}: {why}");
        }
    }

    #[test]
    fn sizes() {
        for text in ["64GiB", "64Gi", " 64\u{a0}gib\n", "65536Mi", ".0625TiB", "68719476736", "68_719_476_736 B"] {
            assert_eq!(read(text, "", parse_size), Ok(64 * GIB), "{text}");
        }
        for text in ["1.5GB", "1500 MB", "1.5e9", "1.5E+09", "1500000000.0", "15e2MB"] {
            assert_eq!(read(text, "", parse_size), Ok(1_500_000_000), "{text}");
        }
        assert_refused(parse_size, "iB for a power of 1024", &["8M", "8m", "64G", "1.5 T", "4k"]);
        assert_refused(parse_size, "percentage", &["80%", "80 %"]);
        assert_refused(parse_size, "comma", &["1,5GB", "1,000,000"]);
        let others = [
            "",
            "MiB",
            "-1",
            "-1GB",
            "1.000",
            "0.5",
            "1.2.3MB",
            "1e30",
            "nan",
            "99999999999TiB",
            "8Q",
            "64iB",
            "1ek",
            "1 2GB",
        ];
        assert_refused(parse_size, "must be an amount", &others);
    }

    #[test]
    fn durations() {
        for text in ["90min", "90m", "1h30m", "1h30m0s", "1.5 H", "1 hour 30 minutes", "5400.0s", "PT1H30M", ".0625d"] {
            assert_eq!(read(text, "", parse_duration), Ok(Duration::from_secs(5400)), "{text}");
        }
        for (text, micros) in [
            ("0", 0),
            ("0.3333h", 1_199_880_000),
            ("5.s", 5_000_000),
            ("1e-05s", 10),
            ("5µs", 5),
            ("5μs", 5),
            ("1s500ms", 1_500_000),
            ("1w", 604_800_000_000),
        ] {
            assert_eq!(read(text, "", parse_duration), Ok(Duration::from_micros(micros)), "{text}");
        }
        assert_refused(parse_duration, "a bare M", &["1M", "1.5 M", "1M30s"]);
        assert_refused(parse_duration, "needs a unit", &["5", "0.5"]);
        assert_refused(parse_duration, "vary in length", &["1mo", "2 months", "1y"]);
        assert_refused(parse_duration, "comma", &["1,5s", "1,500ms"]);
        assert_refused(parse_duration, "must be an amount", &["", "-1s", "99999d", "1h30", "1:30", "P1M", "1 2s"]);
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
