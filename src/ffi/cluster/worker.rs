use std::ffi::c_char;
use std::sync::Arc;

use super::store::ferry_cluster;
use crate::cluster::{Role, Worker};
use crate::ffi::handle::handle;
use crate::ffi::types::ferry_status;
use crate::ffi::{convert, guard, handle};

/// A worker that does prefill.
pub const FERRY_ROLE_CONTEXT: u32 = 0;
/// A worker that does decoding.
pub const FERRY_ROLE_GENERATION: u32 = 1;

const _: () = assert!(Role::Context as u32 == FERRY_ROLE_CONTEXT && Role::Generation as u32 == FERRY_ROLE_GENERATION);

/// A worker's place in a TensorRT-LLM cluster.
pub struct ferry_cluster_worker;
handle!(ferry_cluster_worker => Worker, close);

/// Registers `host` and `port` in the cluster called `name`, which may be empty. That and the heartbeat happen in the
/// background, and are tried until they work, also after the record is lost. Routers call a worker as soon as it
/// appears, so open this once your server accepts connections.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_worker_open(
    cluster: *mut ferry_cluster,
    name: *const c_char,
    role: u32,
    host: *const c_char,
    port: u32,
    options: *const *const c_char,
    out: *mut *mut ferry_cluster_worker,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        handle::open(out, || {
            let (name, host) = (convert::text(name, "name")?, convert::text(host, "host")?);
            let options = convert::options("cluster_worker", options)?;
            Worker::open(&*handle::get(cluster)?, name, Role::from_code(role)?, host, port, options).map(Arc::new)
        })
    }
}

/// The `worker_id` in its record.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_worker_id(
    worker: *const ferry_cluster_worker,
    buffer: *mut c_char,
    capacity: usize,
    len: *mut usize,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe { convert::write_out(handle::get(worker)?.id().as_bytes(), buffer, capacity, len) })
}

/// OK while the last heartbeat that worked is less than a TTL old. Otherwise why the latest one failed, or PENDING if
/// none has, as at the start and after a pause. It does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_worker_status(worker: *const ferry_cluster_worker) -> ferry_status {
    // SAFETY: the header's rules.
    guard::status(|| unsafe { handle::get(worker) }?.status())
}

/// Nonzero stops the heartbeat, so that the record goes when its TTL ends. Zero beats at once, registering if need be.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_worker_pause(worker: *mut ferry_cluster_worker, paused: i32) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe { handle::get(worker) }?.pause(paused != 0))
}

/// Removes the record, unless another worker has changed it. If the store does not answer within the option
/// `close_timeout`, it is left to expire.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_worker_close(worker: *mut ferry_cluster_worker) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { handle::close(worker) }
}

/// Closes it, and frees the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_worker_release(worker: *mut ferry_cluster_worker) {
    // SAFETY: the header's rules.
    unsafe { handle::release(worker) }
}
