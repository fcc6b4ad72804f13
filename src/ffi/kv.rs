use std::ffi::c_char;
use std::sync::Arc;

use super::handle::{self, handle};
use super::types::{ferry_item, ferry_request, ferry_runtime, ferry_status, ferry_submit};
use super::{convert, spans, submit};
use crate::kv::{Items, KeyList, Kv};
use crate::runtime::{Error, Launch, Result, Submit};
use crate::store::MAX_KEY_BYTES;

/// Chunks of KV cache under one URL, such as s3://bucket/prefix, cache:///dir or file:///dir, and in the tiers that its
/// options put in front of that. A key is 1 to 1,024 bytes of UTF-8, and is stored as given. In an object store, the
/// URL's prefix counts towards those bytes.
pub struct ferry_kv;
handle!(ferry_kv => Kv, close);

#[derive(PartialEq)]
enum Uses {
    Keys,
    KeysAndSpans,
}

pub(super) unsafe fn keys_of(items: &[ferry_item]) -> Result<Arc<KeyList>> {
    let mut keys = KeyList::with_capacity(items.len(), items.iter().map(|item| item.key_len.min(MAX_KEY_BYTES)).sum());
    for (index, item) in items.iter().enumerate() {
        // SAFETY: the header's rules.
        let bytes = unsafe { convert::bytes(item.key.cast(), item.key_len, MAX_KEY_BYTES, "key") };
        let key = bytes.and_then(|bytes| match convert::utf8(bytes, "key")? {
            "" => Err(Error::invalid("key is empty")),
            key => Ok(key),
        });
        keys.push(key.map_err(in_item(index))?);
    }
    Ok(keys.into())
}

fn in_item(index: usize) -> impl FnOnce(Error) -> Error {
    move |error| error.context(format_args!("item {index}"))
}

unsafe fn batch(
    kv: *mut ferry_kv,
    items: *const ferry_item,
    count: usize,
    uses: Uses,
    run: impl FnOnce(&Kv, Items, Submit) -> Result<Launch>,
) -> impl FnOnce(Submit) -> Result<Launch> {
    // SAFETY: the header's rules.
    move |settings| unsafe {
        let items = convert::array(items, count, "items")?;
        let (keys, with_spans) = (keys_of(items)?, if uses == Uses::Keys { &[] } else { items });
        let mut spans = Vec::with_capacity(with_spans.len());
        for (index, item) in with_spans.iter().enumerate() {
            spans.push(spans::spans(item.spans, item.span_count).map_err(in_item(index))?);
        }
        run(&*handle::get(kv)?, Items { keys, spans }, settings)
    }
}

/// Opens a KV handle. It sends nothing over the network: ferry_kv_ping tests the store. It does wait while a new
/// cache:// has its space allocated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_kv_open(
    runtime: *mut ferry_runtime,
    url: *const c_char,
    options: *const *const c_char,
    out: *mut *mut ferry_kv,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        handle::open(out, || {
            Kv::open(&*handle::get(runtime)?, convert::text(url, "url")?, convert::options("kv", options)?)
                .map(Arc::new)
        })
    }
}

/// Reads each item's object into its spans. A missing one gives NOT_FOUND, one of another size SIZE_MISMATCH, one that
/// fails its checksum CORRUPT, and one that is replaced in mid-read CONFLICT.
/// Flags: FERRY_FLAG_PREFIX, FERRY_FLAG_LOCAL, FERRY_FLAG_ALLOW_SHORT, FERRY_FLAG_CUDA_STREAM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_kv_get(
    kv: *mut ferry_kv,
    items: *const ferry_item,
    count: usize,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { submit::submit(submit, out, batch(kv, items, count, Uses::KeysAndSpans, Kv::get)) }
}

/// A get that needs no sizes: it reads into Ferry's own memory, and ignores the spans. Entry `i` of the request has key
/// `i` as its name and the chunk as its data, which is empty if the item failed. A chunk that is larger than the option
/// `max_fetch_bytes` gives SIZE_MISMATCH. Flags: FERRY_FLAG_PREFIX, FERRY_FLAG_LOCAL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_kv_fetch(
    kv: *mut ferry_kv,
    items: *const ferry_item,
    count: usize,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { submit::submit(submit, out, batch(kv, items, count, Uses::Keys, Kv::fetch)) }
}

/// Copies each key's chunk to `target`. Unlike a get and a put, it keeps the layout that an offload recorded. The whole
/// batch is in memory at once, so keep it small. A chunk that is larger than the option `max_fetch_bytes` of `kv` gives
/// SIZE_MISMATCH. Spans are ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_kv_copy(
    kv: *mut ferry_kv,
    items: *const ferry_item,
    count: usize,
    target: *mut ferry_kv,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        let copy = |kv: &Kv, items, settings| kv.copy(items, &*handle::get(target)?, settings);
        submit::submit(submit, out, batch(kv, items, count, Uses::Keys, copy))
    }
}

/// Stores each item's spans as one object, with a checksum. The spans must not change until completion.
/// Flags: FERRY_FLAG_CREATE_ONLY, FERRY_FLAG_SINGLE_PUT, FERRY_FLAG_CUDA_STREAM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_kv_put(
    kv: *mut ferry_kv,
    items: *const ferry_item,
    count: usize,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { submit::submit(submit, out, batch(kv, items, count, Uses::KeysAndSpans, Kv::put)) }
}

/// Gives OK and the size for each key that exists, and NOT_FOUND for the others. Spans are ignored. An answer can be
/// as old as the options `hit_ttl` and `miss_ttl` allow. Flags: FERRY_FLAG_PREFIX, FERRY_FLAG_LOCAL,
/// FERRY_FLAG_PREFETCH.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_kv_exists(
    kv: *mut ferry_kv,
    items: *const ferry_item,
    count: usize,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { submit::submit(submit, out, batch(kv, items, count, Uses::Keys, Kv::exists)) }
}

/// Deletes each key. One that was missing gives OK too. Spans are ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_kv_delete(
    kv: *mut ferry_kv,
    items: *const ferry_item,
    count: usize,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { submit::submit(submit, out, batch(kv, items, count, Uses::Keys, Kv::delete)) }
}

/// Polls for evictions. It adds the keys, if any, to those that this handle watches. The request's entries then name
/// each watched key that is in none of the handle's cache:// stores, whichever process removed it, and Ferry stops
/// watching those. So a key that was never cached is named at once. A call looks only at the chunks that were removed
/// since the last one, or at every watched key if over 4,096 were. It does not keep a chunk from being evicted. Spans
/// are ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_kv_watch(
    kv: *mut ferry_kv,
    items: *const ferry_item,
    count: usize,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { submit::submit(submit, out, batch(kv, items, count, Uses::Keys, Kv::watch)) }
}

/// With the option write=behind, completes when every put that had completed before this call has reached the last
/// store, or has failed to. If any has failed since the last flush, it gives the first one's error, and the keys (the
/// latest 1,000) as its entries. If the first tier is a cache://, it also waits for the uploads that other handles have
/// left there. Close waits only 5 seconds for uploads, so flush first. Without write=behind it gives OK at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_kv_flush(
    kv: *mut ferry_kv,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { submit::submit(submit, out, |settings| handle::get(kv)?.flush(settings)) }
}

/// Lists up to 1,000 keys that start with `prefix` (NULL: all) as the request's entries. If more may follow, the
/// request's data is the `token` for the next page; pass NULL for the first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_kv_list(
    kv: *mut ferry_kv,
    prefix: *const c_char,
    token: *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            let prefix = convert::optional_text(prefix, "prefix")?.unwrap_or_default();
            handle::get(kv)?.list(
                prefix,
                convert::optional_text(token, "token")?.filter(|token| !token.is_empty()),
                settings,
            )
        })
    }
}

/// Gives OK if the store answers, the bucket exists and reads are allowed. It makes one attempt, even while the
/// circuit breaker is open. Also after a failure, the request's entries describe the last store, with names such as
/// "endpoint", "region" and "credentials" and text as their data; docs/kv.md lists them.
/// Flags: FERRY_FLAG_CUDA_STREAM, with which it first prepares that stream's GPU: it pins the staging pool and the
/// handle's RAM caches, and loads the copy kernel. That stalls other CUDA calls, so do it before serving.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_kv_ping(
    kv: *mut ferry_kv,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { submit::submit(submit, out, |settings| handle::get(kv)?.ping(settings)) }
}

/// Unfinished requests complete as CANCELLED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_kv_close(kv: *mut ferry_kv) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { handle::close(kv) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_kv_release(kv: *mut ferry_kv) {
    // SAFETY: the header's rules.
    unsafe { handle::release(kv) }
}
