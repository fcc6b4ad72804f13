//! Images and other media in a prompt. Their placeholder tokens are the same whatever they show, so keys need more.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::runtime::{Error, Options, Result};

/// Digests, by the position in the prompt of each image's first token.
pub type Images = BTreeMap<usize, String>;

/// Takes each `image=POSITION:DIGEST`. `tokens` has the positions of the tokens that came with the options.
pub fn take(options: &mut Options, tokens: Range<usize>) -> Result<Images> {
    let mut images = Images::new();
    for image in options.list("image") {
        let parts = image.split_once(':').filter(|(_, digest)| !digest.is_empty());
        let parsed = parts.and_then(|(position, digest)| Some((position.trim().parse().ok()?, digest)));
        let (position, digest) =
            parsed.ok_or_else(|| Error::option("image", format!("is '{image:.80}', but must be POSITION:DIGEST")))?;
        if !tokens.contains(&position) {
            let (count, first) = (tokens.len(), tokens.start);
            return Err(Error::invalid(format!(
                "an image is at token {position}, outside the {count} tokens from {first} that it was given with"
            )));
        }
        if images.insert(position, digest.to_owned()).is_some() {
            return Err(Error::invalid(format!("two images are at token {position}")));
        }
    }
    Ok(images)
}
