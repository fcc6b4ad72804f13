//! Text as people's editors and shells save it. The `ferry` command compiles this module too.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, ErrorKind, Read};

const MAX_SETTINGS: u64 = 4 << 20;

/// UTF-8, unless a byte order mark says otherwise. What is malformed becomes U+FFFD.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// A file of settings, certificates or a token, which may be a pipe. It blocks.
pub fn read_settings(path: &str) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_SETTINGS + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_SETTINGS {
        Err(ErrorKind::FileTooLarge.into())
    } else {
        Ok(decode(&bytes).into_owned())
    }
}

/// A password or a token in a file of its own, without the space around it. It blocks.
pub fn read_secret(path: &str) -> io::Result<String> {
    let secret = read_settings(path)?.trim().to_owned();
    if secret.is_empty() { Err(io::Error::new(ErrorKind::InvalidData, "the file is empty")) } else { Ok(secret) }
}
