//! The file of `name=value` lines behind the option `options_file`. The `ferry` command compiles this module too.

use super::text::read_settings;

pub const OPTION: &str = "options_file";

#[derive(Clone)]
pub struct Setting {
    pub name: String,
    pub value: String,
    /// The file and line that it came from, unless it was given directly.
    pub place: Option<String>,
    /// It was given as `name:=value`: a number of the caller's language, which for a duration means seconds.
    pub is_number: bool,
}

impl Setting {
    pub fn parse(pair: &str, place: Option<String>) -> Option<Self> {
        let (name, value) = pair.split_once('=')?;
        let is_number = name.ends_with(':');
        Some(Self { name: name.trim_end_matches(':').trim().to_owned(), value: value.to_owned(), place, is_number })
    }
}

/// Puts the settings of each `options_file` in front of the others. A name among those replaces the files' values.
pub fn expand(given: Vec<Setting>) -> Result<Vec<Setting>, String> {
    let (files, direct): (Vec<_>, Vec<_>) = given.into_iter().partition(|setting| setting.name == OPTION);
    let mut settings = Vec::new();
    for file in files {
        settings.extend(read(&file.value)?);
    }
    // A tier keeps its place in the order, and the last URL wins.
    let is_tier = |name: &str| name.matches('.').count() == 1;
    settings.retain(|setting| is_tier(&setting.name) || direct.iter().all(|other| other.name != setting.name));
    settings.extend(direct);
    Ok(settings)
}

fn read(path: &str) -> Result<Vec<Setting>, String> {
    let text = read_settings(path)
        .map_err(|error| format!("{OPTION} '{path}' cannot be read: {error}"))?
        .replace("\r\n", "\n");
    let lines = (1..).zip(text.split(['\n', '\r']).map(str::trim));
    let setting = |(number, line)| {
        let place = format!("{path}, line {number}");
        // The line is not repeated, because it may be a secret.
        let (name, value) = parse(line).map_err(|why| format!("{place}: {why}"))?;
        Ok(Setting { name: name.to_owned(), value: value.to_owned(), place: Some(place), is_number: false })
    };
    lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')).map(setting).collect()
}

fn parse(line: &str) -> Result<(&str, &str), &'static str> {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    let pair = line.split_once('=').filter(|(name, _)| is_name(name.trim_end()));
    let (name, rest) = pair.ok_or("it is not of the form name=value")?;
    let value = match rest.trim_start().split_at_checked(1) {
        Some((quote @ ("\"" | "'"), quoted)) => {
            let is_end = |(_, after): &(_, &str)| after.is_empty() || after.trim_start().starts_with('#');
            quoted.split_once(quote).filter(is_end).ok_or("its value must end at the closing quote")?.0
        }
        Some(_) | None => {
            let comment = rest.match_indices('#').find(|(at, _)| rest[..*at].ends_with(char::is_whitespace));
            rest[..comment.map_or(rest.len(), |(at, _)| at)].trim()
        }
    };
    match name.trim_end() {
        OPTION => Err("one options file cannot name another"),
        _ if value.starts_with(['“', '‘']) => Err("its value is in curly quotes; use straight ones"),
        _ if value.contains(['\0', char::REPLACEMENT_CHARACTER]) => Err("its value is not UTF-8 text"),
        name => Ok((name, value)),
    }
}
