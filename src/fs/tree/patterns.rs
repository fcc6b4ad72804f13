//! The options `include` and `exclude`. The `ferry` command compiles this module too.

use glob::Pattern;

const MAX_CHOICES: usize = 256;

#[derive(Clone, Default)]
pub struct Patterns {
    include: Vec<Filter>,
    exclude: Vec<Filter>,
}

#[derive(Clone)]
struct Filter {
    text: String,
    /// If the text has a wildcard. As in `hf` and `aws s3`, a `*` also matches slashes.
    globs: Vec<Pattern>,
}

impl Filter {
    fn new(text: &str) -> Result<Self, &'static str> {
        // A relative path starts with neither, so such a pattern would match nothing.
        let text = text.trim_start_matches("./");
        let text = if text.ends_with('/') || text.contains('*') { text.trim_start_matches('/') } else { text };
        let whole = if text.ends_with('/') { format!("{text}*") } else { text.to_owned() };
        let choices = if text.contains(['*', '?', '[', '{']) { choices(&whole)? } else { Vec::new() };
        let glob = |mut choice: String| {
            while choice.contains("**") {
                choice = choice.replace("**", "*");
            }
            // A bracket that is never closed stands for itself.
            Pattern::new(&choice).or_else(|_| Pattern::new(&choice.replace('[', "[[]"))).map_err(|_| "is not a glob")
        };
        Ok(Self { text: text.to_owned(), globs: choices.into_iter().map(glob).collect::<Result<_, _>>()? })
    }

    fn globs(&self, name: &str) -> bool {
        self.globs.iter().any(|glob| glob.matches(name))
    }
}

/// One pattern for each choice in `{a,b}`, and for `**/` as no folder and as some.
fn choices(pattern: &str) -> Result<Vec<String>, &'static str> {
    let (mut pending, mut done) = (vec![pattern.replace("**/", "{,*/}")], Vec::new());
    while let Some(text) = pending.pop() {
        let group = text.rmatch_indices('{').find_map(|(start, _)| {
            let (inside, after) = text[start + 1..].split_once('}')?;
            inside.contains(',').then_some((&text[..start], inside, after))
        });
        match group {
            Some((before, inside, after)) => pending.extend(inside.split(',').map(|it| [before, it, after].concat())),
            None => done.push(text),
        }
        if pending.len() + done.len() > MAX_CHOICES {
            return Err("has too many choices in braces");
        }
    }
    Ok(done)
}

impl Patterns {
    /// An error has the option's name, and its fault.
    pub fn new(include: &[String], exclude: &[String]) -> Result<Self, (&'static str, &'static str)> {
        let filters = |name, texts: &[String]| {
            texts.iter().map(|text| Filter::new(text).map_err(|fault| (name, fault))).collect::<Result<Vec<_>, _>>()
        };
        let (include, mut exclude) = (filters("include", include)?, filters("exclude", exclude)?);
        // `aws s3` needs `--exclude '*'` before its includes.
        exclude.retain(|filter| include.is_empty() || filter.text != "*");
        if exclude.iter().any(|filter| filter.text.trim_start_matches('*').is_empty()) {
            return Err(("exclude", "would exclude every file"));
        }
        Ok(Self { include, exclude })
    }

    pub fn is_empty(&self) -> bool {
        self.include.is_empty() && self.exclude.is_empty()
    }

    /// A folder's name ends in `/`.
    pub fn selects(&self, name: &str) -> bool {
        let is_included = |filter: &Filter| name.contains(&filter.text) || filter.globs(name);
        (self.include.is_empty() || self.include.iter().any(is_included)) && !self.excludes(name)
    }

    /// As `selects`, but also true for a folder that could hold a selected file.
    pub fn leads_to(&self, name: &str) -> bool {
        if name.ends_with('/') { !self.excludes(name) } else { self.selects(name) }
    }

    /// An `exclude` may be meant for a folder, or a link to one, with or without its slash. A removal spares either.
    pub fn may_remove(&self, name: &str) -> bool {
        let is_meant = |filter: &Filter| is_inside(&format!("{name}/"), &format!("{}/", filter.text.trim_matches('/')));
        self.selects(name) && !self.exclude.iter().any(is_meant)
    }

    pub fn excludes(&self, name: &str) -> bool {
        self.exclude.iter().any(|filter| {
            let text = filter.text.trim_start_matches('*');
            let is_literal = if text.ends_with('/') { is_inside(name, text) } else { name.ends_with(text) };
            is_literal || (filter.globs(name) && (!name.ends_with('/') || filter.text.ends_with(['*', '/'])))
        })
    }
}

/// True if `folder`, which ends in a slash, is on the path, at any depth.
pub fn is_inside(path: &str, folder: &str) -> bool {
    path.match_indices(folder).any(|(at, _)| at == 0 || path[..at].ends_with('/'))
}
