//! Paths as text. Nothing is normalised, since `a//b` and `a/./b` are names of their own in an object store.

use crate::runtime::{Error, Result, Status};
use crate::store::Location;

/// `suffix` always lands under `base`, even if it starts with a slash.
pub fn join(base: &str, suffix: &str) -> String {
    let slash = if base.is_empty() || base.ends_with('/') { "" } else { "/" };
    [base, slash, suffix.trim_start_matches('/')].concat()
}

/// A checkpoint's id is the URL of its folder.
pub fn validate_id(id: &str) -> Result<()> {
    Location::parse(id).map(drop)
}

/// The path under `root` of `name`, which is such a path already, or a whole URL.
pub(super) fn relative(root: &Location, name: &str) -> Result<String> {
    if name.split_once("://").is_none_or(|(scheme, _)| scheme.contains('/')) {
        return Ok(name.to_owned());
    }
    let url = Location::parse(name)?;
    if (url.scheme, &url.bucket) != (root.scheme, &root.bucket) {
        return Err(Status::Unsupported
            .error(format!("{url} is not in the bucket of {root}, and a rename cannot cross buckets")));
    }
    let inside = url.path.strip_prefix(&join(&root.path, ""));
    let inside = inside.ok_or_else(|| Error::invalid(format!("{url} is not under {root}")))?;
    // Parsing drops the slashes at the end, which are part of an object's name.
    Ok([inside, &name[name.trim_end_matches('/').len()..]].concat())
}
