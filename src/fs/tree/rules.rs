//! Which files of a tree to copy, and how.

use glob::Pattern;

use crate::runtime::{Error, Options, Result};

#[derive(Clone, Default)]
pub struct Rules {
    include: Vec<Filter>,
    exclude: Vec<Filter>,
    /// Remove from the destination the selected files that the source does not have.
    pub prune: bool,
    pub durable: bool,
    pub dry_run: bool,
}

#[derive(Clone)]
struct Filter {
    text: String,
    /// If the text has a wildcard. As in `hf` and `aws s3`, a `*` also matches slashes.
    glob: Option<Pattern>,
}

impl Filter {
    fn new(text: String) -> Self {
        // A relative path starts with neither, so such a pattern would match nothing.
        let text = text.trim_start_matches("./");
        let text = if text.ends_with(['/', '*']) { text.trim_start_matches('/') } else { text }.to_owned();
        let stars = text.replace("**/", "*").replace("**", "*");
        let pattern = if text.ends_with('/') { stars + "*" } else { stars };
        Self { glob: Pattern::new(&pattern).ok().filter(|_| text.contains(['*', '?', '['])), text }
    }

    fn globs(&self, name: &str) -> bool {
        self.glob.as_ref().is_some_and(|glob| glob.matches(name))
    }
}

impl Rules {
    pub fn new(mut options: Options) -> Result<Self> {
        let (prune, dry_run) = (options.flag("prune", false)?, options.flag("dry_run", false)?);
        let rules = Self { prune, dry_run, durable: options.flag("durable", true)?, ..Self::filters(&mut options)? };
        options.finish().map(|()| rules)
    }

    /// Takes only the options `include` and `exclude`.
    pub fn filters(options: &mut Options) -> Result<Self> {
        let include = options.list("include").into_iter().map(Filter::new).collect();
        Ok(Self { include, ..Self::excluding(options)? })
    }

    /// Takes only the option `exclude`.
    pub fn excluding(options: &mut Options) -> Result<Self> {
        let exclude: Vec<_> = options.list("exclude").into_iter().map(Filter::new).collect();
        if exclude.iter().any(|filter| filter.text.trim_start_matches('*').is_empty()) {
            return Err(Error::option("exclude", "would exclude every file"));
        }
        Ok(Self { exclude, ..Self::default() })
    }

    pub fn everything(durable: bool) -> Self {
        Self { durable, ..Self::default() }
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

    /// An `exclude` may be meant for a folder, or a link to one, with or without its slash. A prune spares either.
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
