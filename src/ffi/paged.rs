use std::ffi::{c_char, c_void};
use std::sync::Arc;

use super::host::{self, UserData};
use super::kv::{ferry_kv, keys_of};
use super::sized::{self, growable};
use super::types::{ferry_destroy_fn, ferry_item, ferry_request, ferry_status, ferry_submit};
use super::{convert, handle, submit};
use crate::kv::KeyList;
use crate::kv::paged::{Group, Layout, OnLayer, Prompt, check_layering};
use crate::memory::Dtype;
use crate::runtime::{Error, Result};

/// An engine's paged KV cache. Zero it, set `struct_size`, fill it in once, and pass it to each restore and offload. A
/// plane is a layer's K, its V or its latent. In each, a block's bytes must be contiguous: tokens outside heads, or
/// heads outside tokens. A chunk is stored as every layer's K and then every layer's V, with each block's bytes as they
/// are. That is LMCache's order only with tokens outside heads. A chunk records its layout, and a restore into a layout
/// that would read its bytes differently is a miss.
#[repr(C)]
pub struct ferry_paged_cache {
    pub struct_size: u32,
    /// FERRY_MEMORY_HOST or FERRY_MEMORY_CUDA.
    pub memory: u32,
    /// 1 to 4,096.
    pub layers: u32,
    /// 2 for K and V, or 1 for a latent, or for K and V that are interleaved inside a block.
    pub planes: u32,
    /// `planes * layers` addresses: of block 0 in each layer's K, and then in each layer's V.
    pub bases: *const *mut c_void,
    /// The blocks in the whole cache.
    pub block_count: u32,
    pub block_tokens: u32,
    /// The tokens that one key covers: a multiple of `block_tokens`.
    pub chunk_tokens: u32,
    pub heads: u32,
    /// The bytes of one token in one head.
    pub head_bytes: u32,
    /// Must be 0.
    pub reserved: u32,
    /// In bytes, from one block, token and head to the next.
    pub block_stride: u64,
    pub token_stride: u64,
    pub head_stride: u64,
    /// The type of the values, such as "bfloat16": 1 to 23 letters, digits or underscores, or NULL. A chunk that was
    /// stored with another name is a miss.
    pub dtype: *const c_char,
    /// An optional check. Set it to ferry_keys_tokens(keys, 1), the keys' `chunk_size`, and a call gives INVALID if
    /// that is not `chunk_tokens`. 0 skips the check. Keys that have several for each chunk are never valid here, and
    /// UINT32_MAX stands for them.
    pub key_tokens: u64,
    /// How many tokens before a boundary these layers need: 0 for all of them, the size of a sliding window, or 1 for a
    /// recurrent state. Only the chunks that hold those, counted back from the last key, are restored and offloaded.
    pub window_tokens: u32,
    /// The size of a block that is not laid out by token, such as a recurrent state, or 0. If it is set, `heads`,
    /// `head_bytes` and their strides are ignored.
    pub block_bytes: u32,
}
growable!(ferry_paged_cache, 72);

/// For ferry_kv_match: a prompt's keys in one group of a model's layers. The two sizes are those of that group's
/// ferry_paged_cache.
#[repr(C)]
pub struct ferry_paged_group {
    pub keys: *const ferry_item,
    pub count: usize,
    pub chunk_tokens: u32,
    pub window_tokens: u32,
}

/// Says that `layer` is in place and verified in the first `good_chunks` chunks. Called on a callback thread, once for
/// each layer, in order, and never twice at once.
pub type ferry_layer_fn = Option<unsafe extern "C-unwind" fn(user: *mut c_void, layer: u32, good_chunks: usize)>;

unsafe fn prompt(
    cache: *const ferry_paged_cache,
    keys: *const ferry_item,
    count: usize,
    blocks: *const u32,
    table_len: usize,
) -> Result<(Arc<KeyList>, Prompt)> {
    // SAFETY: the header's rules.
    unsafe {
        let cache = convert::required(sized::read(cache)?, "cache")?;
        convert::zero(cache.reserved)?;
        if cache.key_tokens == u64::from(u32::MAX) {
            return Err(Error::invalid("a chunk has one key here, but these were made with layers or worker_id=all"));
        }
        if ![0, cache.chunk_tokens.into()].contains(&cache.key_tokens) {
            return Err(Error::invalid(format!(
                "chunk_tokens is {}, but the keys were made with chunk_size={}",
                cache.chunk_tokens, cache.key_tokens
            )));
        }
        let layering = check_layering(cache.planes, cache.layers)?;
        let bases = convert::array(cache.bases, layering.planes * layering.layers, "bases")?;
        let layout = Layout {
            memory: cache.memory,
            layering,
            dtype: convert::optional_text(cache.dtype, "dtype")?.map(Dtype::parse).transpose()?,
            bases: bases.iter().map(|base| *base as u64).collect(),
            block_count: cache.block_count.into(),
            block_tokens: cache.block_tokens.into(),
            chunk_tokens: cache.chunk_tokens.into(),
            heads: cache.heads.into(),
            head_bytes: cache.head_bytes.into(),
            block_stride: cache.block_stride,
            token_stride: cache.token_stride,
            head_stride: cache.head_stride,
            window_tokens: cache.window_tokens.into(),
            opaque_bytes: cache.block_bytes.into(),
        };
        Ok((
            keys_of(convert::array(keys, count, "keys")?)?,
            Prompt::new(layout, convert::array(blocks, table_len, "blocks")?, count)?,
        ))
    }
}

/// Finds how much of a prompt can be restored in a hybrid model, whose layers form several groups. Every group's keys
/// start at the same token, and a boundary is a position at which a chunk of each group ends. The request has two
/// items, and ferry_request_item_bytes gives a number of tokens for each. Item 0 is the last boundary at which all the
/// groups can be restored, or 0. Item 1 is how far the full-attention groups alone are stored. If that is further, the
/// prompt branches there from a stored one, so offload its windows and states at that point.
///
/// A store that fails counts as a miss. The items then have its error, but their numbers are still valid. In the last
/// quarter of the timeout only this machine's caches are asked. Flags: FERRY_FLAG_LOCAL, FERRY_FLAG_PREFETCH.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_kv_match(
    kv: *mut ferry_kv,
    groups: *const ferry_paged_group,
    count: usize,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        let group = |(index, group): (usize, &ferry_paged_group)| {
            convert::array(group.keys, group.count, "keys")
                .and_then(|keys| keys_of(keys))
                .and_then(|keys| Group::new(keys, group.chunk_tokens, group.window_tokens))
                .map_err(|error| error.context(format_args!("group {index}")))
        };
        submit::submit(submit, out, |settings| {
            let groups = convert::array(groups, count, "groups")?.iter().enumerate().map(group);
            handle::get(kv)?.find_boundary(groups.collect::<Result<_>>()?, settings)
        })
    }
}

/// Reads a prompt's chunks into its blocks, as ferry_kv_get does with FERRY_FLAG_PREFIX. The spans of `keys` are
/// ignored. `blocks` is the prompt's block table, of `table_len` entries from the first token of the first key, with no
/// block twice. Leading entries may be FERRY_NO_BLOCK, and may end in the middle of a chunk. A chunk that has only
/// those, or lies before `window_tokens`, gives OK with 0 bytes. One that was stored in another layout gives NOT_FOUND,
/// and its error names both layouts.
///
/// Every layer is announced before the request completes, whatever its outcome: to `on_layer`, which may be NULL, and
/// to ferry_kv_await_layer. From then on, Ferry writes neither to that layer nor to any layer of the chunks that are
/// not good. `good_chunks` never rises, and for the last layer it is the request's ferry_request_ok_prefix. If it
/// falls, a later layer of a chunk was damaged or late: discard what was computed from that chunk's tokens on, in all
/// layers, and prefill them from layer 0. Flags: FERRY_FLAG_CUDA_STREAM, FERRY_FLAG_LOCAL, and FERRY_FLAG_PREFIX, which
/// is implied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_kv_restore(
    kv: *mut ferry_kv,
    cache: *const ferry_paged_cache,
    keys: *const ferry_item,
    count: usize,
    blocks: *const u32,
    table_len: usize,
    on_layer: ferry_layer_fn,
    user: *mut c_void,
    destroy: ferry_destroy_fn,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        let user = UserData::new(user, destroy);
        let on_layer = on_layer.map(|on_layer| {
            Box::new(move |layer: usize, good| host::call(|| on_layer(user.get(), layer as u32, good))) as OnLayer
        });
        submit::submit(submit, out, |settings| {
            let (keys, prompt) = prompt(cache, keys, count, blocks, table_len)?;
            handle::get(kv)?.restore(keys, prompt, on_layer, settings)
        })
    }
}

/// Completes when `restore` has announced `layer`, with the number of good chunks as its item's bytes. It suits an
/// event loop, or a forward pass that waits before each layer. Several that wait at once may complete in any order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_kv_await_layer(
    kv: *mut ferry_kv,
    restore: *const ferry_request,
    layer: u32,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            handle::get(kv)?.await_layer(&*handle::get(restore)?, layer as usize, settings)
        })
    }
}

/// Stores a prompt's chunks from its blocks, with their layout and a checksum for each layer. The arguments are as for
/// ferry_kv_restore. A chunk that is stored already gives OK with 0 bytes, and is written only to the tiers that lack
/// it. It is replaced if it has another size or layout, or if a restore on this handle has found it damaged. The blocks
/// must not change until completion. Here, FERRY_NO_BLOCK entries must end where a chunk ends.
/// Flags: FERRY_FLAG_CUDA_STREAM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_kv_offload(
    kv: *mut ferry_kv,
    cache: *const ferry_paged_cache,
    keys: *const ferry_item,
    count: usize,
    blocks: *const u32,
    table_len: usize,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            let (keys, prompt) = prompt(cache, keys, count, blocks, table_len)?;
            handle::get(kv)?.offload(keys, prompt, settings)
        })
    }
}
