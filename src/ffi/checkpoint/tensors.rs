use std::ffi::{c_char, c_void};

use crate::checkpoint::tensors::{OnReady, Slice, TensorBuffer, Tensors};
use crate::ffi::fs::ferry_fs;
use crate::ffi::handle::{self, handle};
use crate::ffi::host::{self, UserData};
use crate::ffi::sized::{self, growable};
use crate::ffi::types::{ferry_destroy_fn, ferry_request, ferry_span, ferry_status, ferry_submit};
use crate::ffi::{convert, guard, spans, submit};
use crate::runtime::{Error, Result};

/// The tensors of a safetensors file, a folder of shards or a checkpoint, as they were when it was opened.
/// It has its filesystem's timeout, and closes with it.
pub struct ferry_tensors;
handle!(ferry_tensors => Tensors, close);

/// Positions `start` up to, but not including, `stop` along dimension `dim`. All zeros mean the whole tensor.
#[repr(C)]
pub struct ferry_slice {
    /// 1 for a slice, and 0 for the whole tensor.
    pub is_set: u32,
    pub dim: u32,
    pub start: u64,
    pub stop: u64,
}

/// A tensor or a slice of it, and the spans that hold exactly its elements, in row-major order.
#[repr(C)]
pub struct ferry_tensor {
    pub name: *const c_char,
    pub slice: ferry_slice,
    pub spans: *const ferry_span,
    pub span_count: usize,
    /// A safetensors type, such as "BF16". This and the shape are for a save; a load ignores them.
    pub dtype: *const c_char,
    /// Of the whole tensor, also if this is a slice. It has at most 64 dimensions.
    pub shape: *const u64,
    pub dim_count: usize,
}

/// Zero it and set `struct_size`. What it points at lives until its ferry_tensors is released.
#[repr(C)]
pub struct ferry_tensor_info {
    pub struct_size: u32,
    /// Bits for each element.
    pub dtype_bits: u32,
    pub name: *const c_char,
    /// A safetensors type, such as "BF16".
    pub dtype: *const c_char,
    pub shape: *const u64,
    pub dim_count: usize,
    /// In bytes.
    pub size: u64,
}
growable!(ferry_tensor_info, 48);

/// Says that item `index` of a load has succeeded, and that Ferry is done with its spans.
/// It runs on the callback threads, perhaps on several at once, under the rules of a completion callback.
pub type ferry_ready_fn = Option<unsafe extern "C-unwind" fn(user: *mut c_void, index: usize)>;

pub(super) unsafe fn share(tensor: &ferry_tensor) -> Result<TensorBuffer> {
    let slice = match tensor.slice {
        ferry_slice { is_set: 0, dim: 0, start: 0, stop: 0 } => None,
        ferry_slice { is_set: 1, dim, start, stop } => Some(Slice { dim: dim as usize, start, stop }),
        _ => return Err(Error::invalid("slice.is_set must be 1, or else the whole slice must be zeros")),
    };
    // SAFETY: passed on from the caller.
    unsafe {
        let name = convert::text(tensor.name, "name")?.to_owned();
        Ok(TensorBuffer { name, slice, spans: spans::spans(tensor.spans, tensor.span_count)? })
    }
}

/// Reads and checks the headers at `path`; ferry_tensors_take then gives the handle. A path that ends in .safetensors is
/// one file, and one that ends in .json an index. Any other, or NULL for the root, is a folder: its checkpoint if it has
/// one, else the files that its index names, else all its .safetensors files. A damaged header gives CORRUPT.
/// The item's bytes are the size of all tensors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_tensors_open(
    fs: *mut ferry_fs,
    path: *const c_char,
    options: *const *const c_char,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        submit::submit(submit, out, |settings| {
            Tensors::open(handle::get(fs)?, super::folder(path)?, convert::options("tensors", options)?, settings)
        })
    }
}

/// Takes the handle out of a ferry_tensors_open that succeeded. It works once, and the handle outlives the request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_tensors_take(request: *mut ferry_request, out: *mut *mut ferry_tensors) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { super::take(request, out) }
}

/// How many tensors there are. They are numbered from 0, in the byte order of their names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_tensors_count(tensors: *const ferry_tensors) -> usize {
    // SAFETY: the header's rules.
    guard::value(0, || Ok(unsafe { handle::get(tensors) }?.list().len()))
}

/// Writes the number of the tensor with this name to `*index`, unless that is NULL, or gives NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_tensors_find(
    tensors: *const ferry_tensors,
    name: *const c_char,
    index: *mut usize,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe {
        handle::get(tensors)?.find(convert::text(name, "name")?).map(|found| convert::write_optional(index, found))
    })
}

/// Describes tensor number `index`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_tensors_info(
    tensors: *const ferry_tensors,
    index: usize,
    info: *mut ferry_tensor_info,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe {
        sized::update(info, "info", |info| {
            let tensors = handle::get(tensors)?;
            let absent = || Error::invalid(format!("no tensor {index}: there are {}", tensors.list().len()));
            let tensor = tensors.list().get(index).ok_or_else(absent)?;
            *info = ferry_tensor_info {
                struct_size: info.struct_size,
                dtype_bits: tensor.form.dtype().bitsize() as u32,
                name: tensor.name.as_ptr(),
                dtype: tensor.dtype_name.as_ptr(),
                shape: tensor.form.shape().as_ptr(),
                dim_count: tensor.form.shape().len(),
                size: tensor.form.size(),
            };
            Ok(())
        })
    })
}

/// A value from the files' __metadata__, or from a checkpoint's commit; NOT_FOUND if there is none.
/// A checkpoint also has "ferry.generation".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_tensors_metadata(
    tensors: *const ferry_tensors,
    name: *const c_char,
    buffer: *mut c_char,
    capacity: usize,
    len: *mut usize,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe {
        let tensors = handle::get(tensors)?;
        convert::write_out(tensors.metadata(convert::text(name, "name")?)?.as_bytes(), buffer, capacity, len)
    })
}

/// Loads each item into its spans, earlier items first. An unknown name gives NOT_FOUND, spans of the wrong size
/// SIZE_MISMATCH, a failed checksum CORRUPT, and a file that has been replaced since the open CONFLICT. `on_ready` may
/// be NULL. It is called once for each item that succeeds, and every call has returned by the time the request
/// completes. A checkpoint is verified block by block. Any other file has one checksum, which is verified by the load
/// that reads the last of its tensors, and that load announces the file's items only afterwards.
/// Flags: FERRY_FLAG_CUDA_STREAM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_tensors_load(
    tensors: *mut ferry_tensors,
    items: *const ferry_tensor,
    count: usize,
    on_ready: ferry_ready_fn,
    user: *mut c_void,
    destroy: ferry_destroy_fn,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        let user = UserData::new(user, destroy);
        let on_ready =
            on_ready.map(|on_ready| Box::new(move |index| host::call(|| on_ready(user.get(), index))) as OnReady);
        submit::submit(submit, out, |settings| {
            handle::get(tensors)?.load(super::each(items, count, "items", |item| share(item))?, on_ready, settings)
        })
    }
}

/// Unfinished loads complete as CANCELLED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_tensors_close(tensors: *mut ferry_tensors) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { handle::close(tensors) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_tensors_release(tensors: *mut ferry_tensors) {
    // SAFETY: the header's rules.
    unsafe { handle::release(tensors) }
}
