//! Reads into Ferry's own memory: headers, manifests, read-ahead and listings.

use std::ops::Range;
use std::sync::Arc;

use super::corrupt;
use crate::fs::Owned;
use crate::runtime::units::format_size;
use crate::runtime::{Error, Result};
use crate::store::{List, Meta, clip};
use crate::transfer::{Engine, Object, Read};

/// The most that a header or a manifest holds by default. It is the limit of the safetensors format.
pub const MAX_HEADER: u64 = 100_000_000;
const PAGE_SIZE: usize = 1000;

/// The part of `range` that the object has.
pub async fn range(object: &Object, range: Range<u64>, pinned: Option<&Meta>) -> Result<(Vec<u8>, Meta)> {
    fetch(object, Read { range, pinned: pinned.cloned(), verify: false }, u64::MAX).await
}

/// A whole object, checked against its stored checksum.
pub async fn document(object: &Object, limit: u64) -> Result<(Vec<u8>, Meta)> {
    fetch(object, Read { range: 0..u64::MAX, pinned: None, verify: true }, limit).await
}

async fn fetch(object: &Object, read: Read, limit: u64) -> Result<(Vec<u8>, Meta)> {
    let (mut owned, range) = (Owned::default(), read.range.clone());
    let accept = |meta: &Meta| {
        let Range { start, end } = clip(&range, meta.size);
        if end - start > limit {
            return Err(too_large("it has", end - start, limit));
        }
        owned = Owned::zeroed(end - start);
        Ok(Arc::new(owned.clone()) as _)
    };
    let meta = object.read(read, accept).await?.meta;
    Ok((owned.take(), meta))
}

pub fn too_large(what: &str, size: u64, limit: u64) -> Error {
    corrupt(format!("{what} {size} bytes, above the limit of {} (option max_header_size)", format_size(limit)))
}

/// What `keep` makes of each name that starts with `prefix`. A folder's name ends in a slash.
pub async fn list<T>(
    engine: &Engine,
    prefix: String,
    recursive: bool,
    priority: u32,
    mut keep: impl FnMut(String) -> Option<T>,
) -> Result<Vec<T>> {
    let (mut list, mut kept) = (List { prefix, recursive, token: None, limit: PAGE_SIZE }, Vec::new());
    loop {
        let page = engine.list(&list, priority).await?;
        kept.extend(page.entries.into_iter().filter_map(|(name, _)| keep(name)));
        list.token = page.next;
        if list.token.is_none() {
            return Ok(kept);
        }
    }
}
