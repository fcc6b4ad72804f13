//! `name=value` options. Each layer takes the ones it knows, and `finish` refuses the rest.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::option_owners::Owner;
use super::options_file::{self, Setting};
use super::units::{self, format_duration, format_size, parse_count, parse_duration, parse_size};
use super::{Error, Result};

#[derive(Clone)]
pub struct Options {
    /// What is being configured, such as `kv`.
    owner: &'static str,
    given: Vec<Setting>,
    known: Vec<&'static str>,
}

impl Options {
    /// Reads each `options_file`, which blocks. An entry that starts with `#` says where the next one came from.
    pub fn parse<'a>(owner: &'static str, pairs: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let (mut settings, mut place) = (Vec::new(), None);
        for (index, pair) in pairs.into_iter().enumerate() {
            if let Some(origin) = pair.strip_prefix('#') {
                place = Some(origin.to_owned());
                continue;
            }
            // The text may be a secret that lost its name, so only what looks like a name is repeated.
            let shown =
                || if is_name(pair) { format!("option '{pair}'") } else { format!("the option at index {index}") };
            let malformed = || Error::invalid(format!("{} is not of the form name=value", shown()));
            settings.push(Setting::parse(pair, place.take()).ok_or_else(malformed)?);
        }
        let given = options_file::expand(settings).map_err(Error::invalid)?;
        Ok(Self { owner, given, known: vec![options_file::OPTION] })
    }

    /// All that were given, if any has a place, for `locate`.
    pub fn placed(&self) -> Vec<Setting> {
        if self.given.iter().any(|setting| setting.place.is_some()) { self.given.clone() } else { Vec::new() }
    }

    /// Every value of an option that may be repeated, exactly as given.
    pub fn list(&mut self, name: &'static str) -> Vec<String> {
        self.take(name, &"none")
    }

    /// A name, path or secret, exactly as given. The last one wins.
    pub fn text(&mut self, name: &'static str) -> Option<String> {
        self.list(name).pop()
    }

    pub fn flag(&mut self, name: &'static str, default: bool) -> Result<bool> {
        self.typed(name, default, &default, "true or false", parse_flag)
    }

    /// `None` for `auto`, the default.
    pub fn flag_or_auto(&mut self, name: &'static str) -> Result<Option<bool>> {
        let parse = |text: &str| if text == "auto" { Some(None) } else { parse_flag(text).map(Some) };
        self.typed(name, None, &"auto", "true, false or auto", parse)
    }

    /// One of `choices`, whose names are in lower case. The first is the default.
    pub fn choice<T: Copy>(&mut self, name: &'static str, choices: &[(&str, T)]) -> Result<T> {
        let names: Vec<_> = choices.iter().map(|choice| choice.0).collect();
        self.typed(name, choices[0].1, &names[0], &format!("one of {}", names.join(", ")), |text| {
            choices.iter().find(|choice| choice.0 == text).map(|choice| choice.1)
        })
    }

    pub fn count(&mut self, name: &'static str, default: usize, range: RangeInclusive<usize>) -> Result<usize> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.typed(name, default, &default, &expected, |text| {
            Some(parse_count(text)? as usize).filter(|n| range.contains(n))
        })
    }

    pub fn size(&mut self, name: &'static str, default: u64, range: RangeInclusive<u64>) -> Result<u64> {
        let expected = format!("a size from {} to {}", format_size(*range.start()), format_size(*range.end()));
        self.typed(name, default, &format_size(default), &expected, |text| {
            parse_size(text).filter(|n| range.contains(n))
        })
    }

    /// A duration, which may be zero.
    pub fn duration(&mut self, name: &'static str, default: Duration) -> Result<Duration> {
        self.typed(name, default, &format_duration(default), "a duration such as 250ms or 10s", parse_duration)
    }

    /// A duration above zero.
    pub fn period(&mut self, name: &'static str, default: Duration) -> Result<Duration> {
        self.typed(name, default, &format_duration(default), "a duration above zero, such as 250ms or 10s", |text| {
            parse_duration(text).filter(|duration| !duration.is_zero())
        })
    }

    /// A duration, or `none` for no limit.
    pub fn limit(&mut self, name: &'static str, default: Option<Duration>) -> Result<Option<Duration>> {
        let shown = default.map_or("none".to_owned(), format_duration);
        self.typed(name, default, &shown, "a duration such as 250ms or 10s, or none", |text| {
            if text == "none" { Some(None) } else { parse_duration(text).map(Some) }
        })
    }

    /// The same for a deadline or a time to live, where some tools take zero for no limit and others for no time.
    pub fn time_limit(&mut self, name: &'static str, default: Option<Duration>) -> Result<Option<Duration>> {
        match self.limit(name, default)? {
            Some(Duration::ZERO) => Err(Error::option(name, "is zero, which is ambiguous: for no limit, write none")),
            limit => Ok(limit),
        }
    }

    /// Any other kind of value. `parse` sees it trimmed and in lower case.
    pub fn typed<T>(
        &mut self,
        name: &'static str,
        default: T,
        shown_default: &dyn Display,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<T> {
        let is_number = self.given.iter().any(|setting| setting.name == name && setting.is_number);
        let parse = |text: &str| parse(text).or_else(|| is_number.then(|| parse(&format!("{text}s")))?);
        self.take(name, shown_default).iter().try_fold(default, |_, text| {
            let fault =
                |why| Error::option(name, format_args!("is '{text}', but {why}")).about(&format!("{name}={text}"));
            units::read(text, expected, parse).map_err(fault)
        })
    }

    /// Takes every `KIND.NAME=VALUE`, with its `KIND.NAME.OPTION=VALUE` options, in the order in which the names were given.
    pub fn groups(&mut self, kind: &str) -> Result<Vec<(String, String, Self)>> {
        let prefix = format!("{kind}.");
        let taken = self.given.extract_if(.., |setting| setting.name.starts_with(&prefix));
        let (members, heads): (Vec<_>, Vec<_>) = taken.partition(|setting| setting.name[prefix.len()..].contains('.'));
        let mut groups = Vec::<(String, String, Self)>::new();
        for Setting { name: whole, value, .. } in heads {
            let name = whole[prefix.len()..].to_owned();
            if name.is_empty()
                || name.len() > 64
                || !name.bytes().all(|c| c.is_ascii_alphanumeric() || b"_-".contains(&c))
            {
                return Err(Error::invalid(format!("a {kind}'s name must be 1 to 64 letters, digits, '_' or '-'"))
                    .about(&whole));
            }
            match groups.iter_mut().find(|group| group.0 == name) {
                Some(group) => group.1 = value,
                None => groups.push((name, value, Self { owner: self.owner, given: Vec::new(), known: Vec::new() })),
            }
        }
        for member in members {
            let (name, option) = member.name[prefix.len()..].split_once('.').unwrap_or_default();
            let group = groups.iter_mut().find(|group| group.0 == name);
            let lone = || Error::option(&member.name, format_args!("is given, but no {prefix}{name:.64}"));
            group.ok_or_else(lone)?.2.given.push(Setting { name: option.to_owned(), ..member });
        }
        Ok(groups)
    }

    /// Fails if an option was given that nobody took.
    pub fn finish(&self) -> Result<()> {
        let Some(Setting { name, .. }) = self.given.first() else { return Ok(()) };
        let shown = if is_name(name) { name } else { "(not a name)" };
        let hint = match Owner::of(name) {
            Some(Owner::Runtime) => Some("; it is one of the runtime's".to_owned()),
            _ if self.owner == "kv" && name.starts_with("tier") => {
                Some("; a tier is given as tier.NAME=URL".to_owned())
            }
            _ if self.owner == "kv" && name == "max_bytes" => {
                Some("; only cache:// and mem:// take it, and a tier's is tier.NAME.max_bytes".to_owned())
            }
            _ => nearest(name, self.known.iter().copied()).map(|near| format!("; the nearest valid one is '{near}'")),
        };
        Err(Error::invalid(format!("unknown {} option '{shown}'{}", self.owner, hint.unwrap_or_default())).about(name))
    }

    fn take(&mut self, name: &'static str, default: &dyn Display) -> Vec<String> {
        // The options page is checked against these records.
        log::debug!("{} option {name} defaults to {default}", self.owner);
        self.known.push(name);
        self.given.extract_if(.., |setting| setting.name == name).map(|setting| setting.value).collect()
    }
}

/// Puts the file and line before an error that is about one of the `settings`, or about the group that one starts.
pub fn locate(settings: &[Setting], error: Error) -> Error {
    let Some(option) = error.option.as_deref() else { return error };
    let (name, value) = option.split_once('=').map_or((option, None), |(name, value)| (name, Some(value)));
    let own = settings.iter().rfind(|setting| setting.name == name && value.is_none_or(|value| value == setting.value));
    let group =
        || settings.iter().rfind(|setting| name.rsplit_once('.').is_some_and(|(group, _)| setting.name == group));
    match own.or_else(group).and_then(|setting| setting.place.as_ref()) {
        Some(place) => error.context(place),
        None => error,
    }
}

fn parse_flag(text: &str) -> Option<bool> {
    match text {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

fn is_name(text: &str) -> bool {
    text.len() < 32 && text.chars().all(|c| c.is_alphanumeric() || "_-. ".contains(c))
}

/// The candidate that `word` is most likely a slip for.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.to_lowercase().chars().take(64).collect();
    let likeness =
        |name: &str| strsim::normalized_damerau_levenshtein(&word, name) + strsim::sorensen_dice(&word, name);
    candidates.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}
