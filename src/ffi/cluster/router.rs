use std::ffi::c_char;
use std::sync::Arc;

use super::store::ferry_cluster;
use crate::cluster::{Changes, Role, Router};
use crate::ffi::handle::handle;
use crate::ffi::sized::{self, growable};
use crate::ffi::submit::submit as submit_with;
use crate::ffi::types::{ferry_request, ferry_status, ferry_submit};
use crate::ffi::{convert, guard, handle};
use crate::runtime::{EntryKind, Status};

/// Follows the workers of a TensorRT-LLM cluster.
pub struct ferry_cluster_router;
handle!(ferry_cluster_router => Router, close);

/// A worker that joined or left. Zero it and set `struct_size`. Its strings live as long as the request.
#[repr(C)]
pub struct ferry_cluster_event {
    pub struct_size: u32,
    /// FERRY_ENTRY_PRESENT if it joined, FERRY_ENTRY_DELETED if it left.
    pub kind: u32,
    /// A FERRY_ROLE_ value.
    pub role: u32,
    pub port: u32,
    pub host: *const c_char,
    pub worker_id: *const c_char,
}
growable!(ferry_cluster_event, 32);

/// Starts following the cluster called `name`, which may be empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_router_open(
    cluster: *mut ferry_cluster,
    name: *const c_char,
    options: *const *const c_char,
    out: *mut *mut ferry_cluster_router,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe {
        handle::open(out, || {
            let (name, options) = (convert::text(name, "name")?, convert::options("cluster_router", options)?);
            Router::open(&*handle::get(cluster)?, name, options).map(Arc::new)
        })
    }
}

/// As ferry_cluster_watch_next, but the batch is of workers, and ferry_cluster_router_event reads it. Those that left
/// come first. An address has one worker at a time: when it registers anew, its old self leaves in the same batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_router_next(
    router: *mut ferry_cluster_router,
    submit: *const ferry_submit,
    out: *mut *mut ferry_request,
) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { submit_with(submit, out, |submit| handle::get(router)?.next(submit)) }
}

/// Fills in `event` with number `i` of the batch that `request` brought back. Past the last one it gives NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_router_event(
    request: *const ferry_request,
    i: usize,
    event: *mut ferry_cluster_event,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe {
        sized::update(event, "event", |event| {
            let changes = handle::get(request)?.output().and_then(|output| output.object::<Changes>());
            let Some(member) = changes.as_ref().and_then(|changes| changes.0.get(i)) else {
                return Err(Status::NotFound.error(format!("the batch has no event {i}")));
            };
            event.kind = if member.joined { EntryKind::Present } else { EntryKind::Deleted } as u32;
            (event.role, event.port) = (member.role as u32, member.port.into());
            (event.host, event.worker_id) = (member.host.as_ptr(), member.id.as_ptr());
            Ok(())
        })
    })
}

/// Nonzero if `role` has its minimum of workers (options `min_context` and `min_generation`), counting the batches that
/// have been handed out. The cluster is ready when both roles are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_router_ready(router: *const ferry_cluster_router, role: u32) -> i32 {
    // SAFETY: the header's rules.
    guard::value(false, || Ok(unsafe { handle::get(router) }?.is_ready(Role::from_code(role)?))).into()
}

/// Stops following. A request that is waiting completes with CANCELLED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_router_close(router: *mut ferry_cluster_router) -> ferry_status {
    // SAFETY: the header's rules.
    unsafe { handle::close(router) }
}

/// Closes it, and frees the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_cluster_router_release(router: *mut ferry_cluster_router) {
    // SAFETY: the header's rules.
    unsafe { handle::release(router) }
}
