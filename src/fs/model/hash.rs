//! The text that names a snapshot: a store's `hash` object, or a cache's `refs/main`.

use std::path::Path;

use crate::disk::check_relative;
use crate::disk::{read_regular, unless_missing};
use crate::fs::Extent;
use crate::fs::tree::{Files, Transfer};
use crate::runtime::{Error, Result, Status, decode};
use crate::store::Meta;

pub const NAME: &str = "hash";
/// Where Ray's S3 uploader puts it by mistake.
pub const MISPLACED: &str = "hash/main";

pub const MAX_BYTES: u64 = 4096;

pub fn is_object(name: &str) -> bool {
    name == NAME || name == MISPLACED
}

/// Takes the hash objects out of a listing, and returns the one that was written last.
pub fn take_object(files: &mut Files) -> Option<(String, Meta)> {
    [MISPLACED, NAME].into_iter().filter_map(|name| files.remove_entry(name)).max_by_key(|(_, meta)| meta.modified_ms)
}

/// The hash that `take_object`'s result holds, read without the disk.
pub async fn in_store(transfer: &Transfer, object: Option<&(String, Meta)>) -> Result<Option<String>> {
    let Some((name, meta)) = object else { return Ok(None) };
    let named = |error: Error| error.context(format_args!("{}{name}", transfer.url()));
    check_size(meta.size).map_err(named)?;
    parse(&transfer.fs.bytes_of(&transfer.object(name)?, Extent::whole(meta.size.max(1))).await?)
        .map(Some)
        .map_err(named)
}

pub fn check_size(size: u64) -> Result<()> {
    if size > MAX_BYTES {
        Err(Status::Corrupt.error(format!("it has {size} bytes, too many for a hash")))
    } else {
        Ok(())
    }
}

/// `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<String>> {
    let Some(file) = unless_missing(path, path.metadata())?.filter(|file| !file.is_dir()) else { return Ok(None) };
    let named = |error: Error| error.context(path.display());
    check_size(file.len()).map_err(named)?;
    parse(&read_regular(path, MAX_BYTES)?).map(Some).map_err(named)
}

/// The result is safe as the name of one folder.
pub fn parse(bytes: &[u8]) -> Result<String> {
    let text = decode(bytes);
    if text.contains(char::REPLACEMENT_CHARACTER) {
        return Err(Status::Corrupt.error("the hash is not UTF-8 text"));
    }
    let hash = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{200b}');
    if hash.contains(|c: char| c.is_control() || c.is_whitespace() || "/\\".contains(c))
        || check_relative(hash).is_err()
    {
        let shown: String = hash.chars().take(80).collect();
        return Err(Status::Corrupt.error(format!("the hash {shown:?} is not one word that could name a folder")));
    }
    Ok(hash.to_owned())
}

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    #[test]
    fn any_accepted_text_is_one_folder_name() {
        let mut random = fastrand::Rng::with_seed(4);
        let pieces: [&[u8]; 11] =
            [b".", b"..", b"/", b"a", b" ", b"\r\n", b"\0", b"\xef\xbb\xbf", b"\xff\xfe", b"\\", b""];
        let texts = (0..20_000).map(|_| [(); 4].map(|()| random.choice(pieces).unwrap()).concat());
        let hashes: Vec<_> = texts.filter_map(|text| super::parse(&text).ok()).collect();
        assert!(hashes.len() > 100);
        for hash in hashes {
            assert_eq!(Path::new(&hash).components().collect::<Vec<_>>(), [Component::Normal(hash.as_ref())]);
        }
    }
}
