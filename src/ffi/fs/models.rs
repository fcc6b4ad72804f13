use std::ffi::c_char;

use super::ferry_fs;
use crate::ffi::types::{ferry_request, ferry_status, ferry_submit};
use crate::ffi::{convert, guard, handle, submit};
use crate::fs::model::{ExtraFolder, adapters, resolve};
use crate::runtime::Result;

/// Files that go with a model: `folder` (NULL: the top) of any filesystem, and the local directory that gets them, in
/// which a leading ~, $NAME and ${NAME} are expanded.
#[repr(C)]
pub struct ferry_extra_files {
    pub fs: *mut ferry_fs,
    pub folder: *const c_char,
    pub directory: *const c_char,
}

/// Downloads the model under `folder` (NULL: the top) into the local `directory`, which gets refs/main and
/// snapshots/HASH/ as in a Hugging Face cache. It holds the old model or the new one at every moment, and any number of
/// processes may ask at once. The request's data is the snapshot's path, and its entries name the directories of the
/// extra files. It reports progress. With the option `identity=true`, a last entry names the snapshot, and its data is
/// the model's identity: text for KV keys, which changes whenever the model does. Other options: `mode` (full,
/// no_weights or tokenizer), `include`, `exclude`, `offline_after`, `prune_after` and `durable`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fs_pull_model(
    fs: *mut ferry_fs,
    folder: *const c_char,
    directory: *const c_char,
    extras: *const ferry_extra_files,
    extra_count: usize,
    options: *const *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            let extra = |extra: &ferry_extra_files| {
                let directory = convert::text(extra.directory, "an extra directory")?;
                ExtraFolder::new(handle::get(extra.fs)?, super::folder(extra.folder)?, directory)
            };
            let extras = convert::array(extras, extra_count, "extras")?.iter().map(extra).collect::<Result<_>>()?;
            let (folder, directory) = (super::folder(folder)?, convert::text(directory, "directory")?);
            handle::get(fs)?.pull(folder, directory, extras, convert::options("pull", options)?, settings)
        })
    }
}

/// Downloads the LoRA adapter `lora_id`, which is base:adapter, from the folder of that name at the top. The request's
/// data is its directory, as ferry_lora_folder gives it. Of the base model's adapters, only the `max_adapters` that were
/// pulled last are kept, so pull before each load. It reports progress. Other options: `cache`, `durable`, and
/// `identity` as for ferry_fs_pull_model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fs_pull_lora(
    fs: *mut ferry_fs,
    lora_id: *const c_char,
    options: *const *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            let (id, options) = (convert::text(lora_id, "lora_id")?, convert::options("pull_lora", options)?);
            handle::get(fs)?.pull_lora(id, options, settings)
        })
    }
}

/// Uploads a model into `folder` (NULL: the top): the snapshot that refs/main names, if `directory` has one, or else
/// all of `directory`. Until it has finished, a pull gives CONFLICT. The push itself gives CONFLICT if `folder` holds
/// files that the model lacks, unless the option `prune` is set. Options, entries and progress are as for
/// ferry_fs_upload.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fs_push_model(
    fs: *mut ferry_fs,
    directory: *const c_char,
    folder: *const c_char,
    options: *const *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            let (directory, folder) = (convert::text(directory, "directory")?, super::folder(folder)?);
            handle::get(fs)?.push(directory, folder, convert::options("tree", options)?, settings)
        })
    }
}

/// Identifies the model or adapter at `path` (NULL: the top): a folder, or a file, which stands for all its shards. The
/// request's data is 32 hex digits for the option `model` of ferry_keys_new. They change with any byte of the files,
/// but not when the folder moves. Local files are read once, and their digests kept in $XDG_CACHE_HOME/ferry. It
/// reports progress. Options: `include` and `exclude`, and a `setting` for each other thing that changes the engine's
/// KV, such as its dtype.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fs_model_identity(
    fs: *mut ferry_fs,
    path: *const c_char,
    options: *const *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            handle::get(fs)?.model_identity(
                super::folder(path)?,
                convert::options("model_identity", options)?,
                settings,
            )
        })
    }
}

/// The directory to pull a model into: `model_id` if that is an existing path, or else its folder in the cache that the
/// HF_* variables name. With the option `snapshot=true` it gives the folder to load from, or NOT_FOUND. The option
/// `cache` stands in for the variables. It looks at the local disk, on the caller's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_model_folder(
    model_id: *const c_char,
    options: *const *const c_char,
    buffer: *mut c_char,
    capacity: usize,
    len: *mut usize,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe {
        let (id, options) = (convert::text(model_id, "model_id")?, convert::options("model_folder", options)?);
        convert::write_out(resolve::model_folder(id, options)?.as_os_str().as_encoded_bytes(), buffer, capacity, len)
    })
}

/// The directory of a LoRA adapter, inside the same cache. `lora_id` is base:adapter, and `url` holds a folder for
/// each adapter. With the option `remote=true` it gives that folder's path under `url`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_lora_folder(
    url: *const c_char,
    lora_id: *const c_char,
    options: *const *const c_char,
    buffer: *mut c_char,
    capacity: usize,
    len: *mut usize,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe {
        let (url, id) = (convert::text(url, "url")?, convert::text(lora_id, "lora_id")?);
        let folder = adapters::lora_folder(url, id, convert::options("lora_folder", options)?)?;
        convert::write_out(folder.as_os_str().as_encoded_bytes(), buffer, capacity, len)
    })
}
