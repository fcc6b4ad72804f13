use std::ffi::c_char;
use std::ptr::null;
use std::sync::Arc;

use super::handle::{self, handle};
use super::types::{ferry_item, ferry_status};
use super::{convert, guard};
use crate::kv::tokens::Keys;

/// The keys of a prompt's chunks, in order. They never change, and need no runtime.
pub struct ferry_keys;
handle!(ferry_keys => KeyItems);

pub struct KeyItems {
    keys: Keys,
    items: Vec<ferry_item>,
}

// SAFETY: the pointers in `items` lead into the heap memory of `keys`, which is owned and never changed.
unsafe impl Send for KeyItems {}
// SAFETY: as above.
unsafe impl Sync for KeyItems {}

impl KeyItems {
    fn new(keys: Keys) -> Arc<Self> {
        let item =
            |key: &str| ferry_item { key: key.as_ptr().cast(), key_len: key.len(), spans: null(), span_count: 0 };
        let items = keys.iter().map(item).collect();
        Arc::new(Self { keys, items })
    }
}

/// Names each whole chunk of a prompt by a hash of all the tokens up to its end. A shorter tail gets no key. The options
/// choose the hash and the form of the names, and `model` is required; docs/keys.md describes them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_keys_new(
    tokens: *const u32,
    count: usize,
    options: *const *const c_char,
    out: *mut *mut ferry_keys,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        handle::open(out, || {
            Keys::new(convert::array(tokens, count, "tokens")?, convert::options("keys", options)?).map(KeyItems::new)
        })
    }
}

/// New keys, for the prompt of `keys` followed by `tokens`. They are those that ferry_keys_new gives for the whole, but
/// no chunk is hashed again. The only option is `image`, whose position counts from the start of the whole prompt.
/// `keys` is unchanged, and the two may be released in any order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_keys_extend(
    keys: *const ferry_keys,
    tokens: *const u32,
    count: usize,
    options: *const *const c_char,
    out: *mut *mut ferry_keys,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        handle::open(out, || {
            let (before, tokens) = (handle::get(keys)?, convert::array(tokens, count, "tokens")?);
            before.keys.extended(tokens, convert::options("keys", options)?).map(KeyItems::new)
        })
    }
}

/// How many keys there are: one for each chunk, unless the options `layers` or `worker_id` ask for more.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_keys_count(keys: *const ferry_keys) -> usize {
    // SAFETY: the header's rules.
    guard::value(0, || Ok(unsafe { handle::get(keys) }?.items.len()))
}

/// The keys as items without spans, ready for ferry_kv_exists. For a get or a put, copy them and add spans. A NUL
/// follows each key. They live until `keys` is released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_keys_items(keys: *const ferry_keys) -> *const ferry_item {
    // SAFETY: the header's rules.
    guard::value(null(), || Ok(unsafe { handle::get(keys) }?.items.as_ptr()))
}

/// The tokens in the chunks whose keys are all among the first `key_count`. Given ferry_request_ok_prefix of a request
/// for the items, that is the number of cached tokens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_keys_tokens(keys: *const ferry_keys, key_count: usize) -> usize {
    // SAFETY: the header's rules.
    guard::value(0, || Ok(unsafe { handle::get(keys) }?.keys.tokens(key_count)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_keys_release(keys: *mut ferry_keys) {
    // SAFETY: the header's rules.
    unsafe { handle::release(keys) }
}
