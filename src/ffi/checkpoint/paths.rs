use std::ffi::c_char;

use crate::checkpoint::{paths, prefix, rename};
use crate::ffi::fs::ferry_fs;
use crate::ffi::types::{ferry_request, ferry_status, ferry_submit};
use crate::ffi::{convert, guard, handle, submit};

/// Copies a file inside the store, replacing `to`, and then deletes `from`. Each is a path, or a whole URL under the
/// filesystem's; another bucket gives UNSUPPORTED. A rename onto itself changes nothing.
/// The request has two items. Once item 0 is OK, `to` is in place; item 1 says whether `from` is gone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fs_rename(
    fs: *mut ferry_fs,
    from: *const c_char,
    to: *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            rename::rename(handle::get(fs)?, convert::text(from, "from")?, convert::text(to, "to")?, settings)
        })
    }
}

/// Joins a path or URL and a suffix with one slash. A suffix that starts with a slash stays under `base` too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_path_join(
    base: *const c_char,
    suffix: *const c_char,
    buffer: *mut c_char,
    capacity: usize,
    len: *mut usize,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe {
        let joined = paths::join(convert::text(base, "base")?, convert::text(suffix, "suffix")?);
        convert::write_out(joined.as_bytes(), buffer, capacity, len)
    })
}

/// OK if `id` is a URL at which a checkpoint could be, and otherwise INVALID. It makes no request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_checkpoint_validate_id(id: *const c_char) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| paths::validate_id(unsafe { convert::text(id, "id") }?))
}

/// What the names of a rank's files start with, under the prefix strategy that `options` choose: "strategy=binary"
/// gives "1100000000/__3_" for rank 3 of 4. The results are those of s3torchconnector.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_checkpoint_prefix(
    rank: u32,
    world_size: u32,
    options: *const *const c_char,
    buffer: *mut c_char,
    capacity: usize,
    len: *mut usize,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe {
        let mut options = convert::options("prefix", options)?;
        let prefix = prefix::for_rank(rank, world_size, &mut options)?;
        options.finish()?;
        convert::write_out(prefix.as_bytes(), buffer, capacity, len)
    })
}
