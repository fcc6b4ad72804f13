use std::ffi::c_char;

use super::folder;
use super::tensors::{ferry_tensor, share};
use crate::checkpoint::atomic::{self, Rank};
use crate::checkpoint::tensors::{TensorSpec, parse_dtype};
use crate::ffi::fs::ferry_fs;
use crate::ffi::types::{ferry_request, ferry_status, ferry_submit};
use crate::ffi::{convert, handle, submit};

/// Starts a save of the checkpoint in the folder `path` (NULL: the root). The request's data is a fresh generation: a
/// short text that one rank gets and passes to the others. It writes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_checkpoint_begin(
    fs: *mut ferry_fs,
    path: *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { submit::submit(submit, out, |settings| atomic::begin(handle::get(fs)?, folder(path)?, settings)) }
}

/// Writes one rank's tensors as safetensors shards, in the `path` that ferry_checkpoint_begin was given. Each rank
/// calls it, with no tensors if need be; it can be repeated after a failure, and gives CONFLICT once it has succeeded.
/// A tensor is saved whole by one rank, or as slices along one dimension by several. The spans must not change until
/// completion. The request has one item. `options` includes those of ferry_checkpoint_prefix.
/// Flags: FERRY_FLAG_CUDA_STREAM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_checkpoint_save(
    fs: *mut ferry_fs,
    path: *const c_char,
    generation: *const c_char,
    rank: u32,
    world_size: u32,
    tensors: *const ferry_tensor,
    count: usize,
    options: *const *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            let tensors = super::each(tensors, count, "tensors", |tensor| {
                let shape = convert::array(tensor.shape, tensor.dim_count, "shape")?.to_vec();
                Ok((share(tensor)?, TensorSpec::new(parse_dtype(convert::text(tensor.dtype, "dtype")?)?, shape)?))
            })?;
            let (generation, rank) = (convert::text(generation, "generation")?, Rank { index: rank, world_size });
            atomic::save(
                handle::get(fs)?,
                folder(path)?,
                generation,
                rank,
                tensors,
                convert::options("save", options)?,
                settings,
            )
        })
    }
}

/// Publishes the generation, so that ferry_tensors_open sees it whole. NOT_FOUND if a rank has not finished saving,
/// INVALID if the slices do not add up, and CONFLICT if another generation was committed since this one began.
/// It can be repeated, which is how to learn the outcome after a timeout. "metadata=step=7" stores text with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_checkpoint_commit(
    fs: *mut ferry_fs,
    path: *const c_char,
    generation: *const c_char,
    options: *const *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            let generation = convert::text(generation, "generation")?;
            atomic::commit(handle::get(fs)?, folder(path)?, generation, convert::options("commit", options)?, settings)
        })
    }
}

/// Removes all but the newest `keep` committed generations, and those that can no longer be committed. It never touches
/// a save that still can. The request's entries name what was removed, or with the option `dry_run` what would be.
/// With the option `snapshots_unused_for`, `path` is instead a local directory that a model was pulled into, and its
/// snapshots that have not been used for that long are removed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_checkpoint_prune(
    fs: *mut ferry_fs,
    path: *const c_char,
    options: *const *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            atomic::prune(handle::get(fs)?, folder(path)?, convert::options("prune", options)?, settings)
        })
    }
}
