//! The text of an AWS config or credentials file, read as botocore reads it. The INI crates do not: they lack its nested
//! settings, or take quotes and backslashes out of values.
//!
//! Some files that botocore refuses are read too: with a byte order mark, a comment after a value, a heading given twice
//! or uneven indentation.

use std::collections::HashMap;

/// A nested setting is filed as `outer.inner`.
pub type Section = HashMap<String, String>;

/// Its value is a command line: it may hold `#` and `;`, and go on over several lines.
const COMMAND: &str = "credential_process";

/// The sections by their headings, in the order of the file.
pub fn parse(text: &str) -> Vec<(String, Section)> {
    let (mut sections, mut places) = (Vec::<(String, Section)>::new(), HashMap::new());
    // The setting that lines which are indented further belong to, and its indentation.
    let (mut current, mut outer) = (None, None::<(String, usize)>);
    for raw in text.split(['\n', '\r']) {
        let (line, indent) = (raw.trim(), raw.len() - raw.trim_start().len());
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        outer = outer.filter(|(_, outer_indent)| indent > *outer_indent);
        if let Some(rest) = line.strip_prefix('[').filter(|_| outer.is_none()) {
            let heading = without_comment(rest).rsplit_once(']').map_or(rest, |(heading, _)| heading).trim();
            let place = *places.entry(heading).or_insert(sections.len());
            sections.extend((place == sections.len()).then(|| (heading.to_owned(), Section::new())));
            current = Some(place);
            continue;
        }
        let Some((_, section)) = current.map(|place| &mut sections[place]) else { continue };
        let setting = line.split_once(['=', ':']).map(|(name, value)| (name.trim().to_lowercase(), value));
        match (&outer, setting) {
            (Some((name, _)), _) if name == COMMAND => section.entry(name.clone()).or_default().extend(["\n", line]),
            (Some((outer, _)), Some((name, value))) => {
                section.insert(format!("{outer}.{name}"), without_comment(value).trim().to_owned());
            }
            (None, Some((name, value))) => {
                let value = if name == COMMAND { value } else { without_comment(value) }.trim();
                outer = (value.is_empty() || name == COMMAND).then(|| (name.clone(), indent));
                section.extend((!value.is_empty()).then(|| (name, value.to_owned())));
            }
            (_, None) => {}
        }
    }
    let defaults = places.get("DEFAULT").map(|place| sections.remove(*place).1).unwrap_or_default();
    for (name, value) in &defaults {
        sections.iter_mut().for_each(|(_, section)| _ = section.entry(name.clone()).or_insert_with(|| value.clone()));
    }
    sections
}

fn without_comment(text: &str) -> &str {
    &text[..[" #", " ;", "\t#", "\t;"].iter().filter_map(|mark| text.find(mark)).min().unwrap_or(text.len())]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_nesting_and_line_ends_are_understood() {
        let text = "[ profile a ] ; [b]\r\n# k = no\r\nKey=a#b=c ; note\r\ns3 =\r\n  url = u\r\nlast: 1\r\n";
        let expected = [("key", "a#b=c"), ("s3.url", "u"), ("last", "1")].map(|(k, v)| (k.to_owned(), v.to_owned()));
        assert_eq!(parse(text), [("profile a".to_owned(), expected.into())]);
    }

    #[test]
    fn no_text_spoils_the_section_after_it() {
        let mut random = fastrand::Rng::with_seed(5);
        let pieces = ["[", "]", "=", " ", "\t", "\n", "\r\n", "#", ";", "é", "a", "\"", "\u{a0}", "\0"];
        for _ in 0..5000 {
            let noise: String = (0..random.usize(..24)).map(|_| random.choice(pieces).unwrap()).collect();
            assert_eq!(parse(&format!("{noise}\n[z]\n  k = v")).pop().unwrap().1["k"], "v", "{noise:?}");
        }
    }
}
