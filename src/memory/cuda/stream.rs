//! A stream of our own, and copies on it.

use std::ffi::{c_uint, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
};
use cudarc::driver::sys::CUmemcpyFlags::{CU_MEMCPY_FLAG_DEFAULT, CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE};
use cudarc::driver::sys::{
    CUmemLocation, CUmemLocationType, CUmemcpyAttributes, CUmemcpySrcAccessOrder, CUstream, CUstream_flags,
};

use super::context::{Context, Entered, Event};
use super::copy_queue::Settings;
use super::driver::call;
use super::kernel::Kernel;
use super::witness::ContextWitness;
use crate::runtime::Result;
use crate::runtime::metrics::Counter;

/// Copies up to this size are asked to stay off the multiprocessors. cuDF measured that longer ones are slower so.
const LONGEST_OVERLAPPED: usize = 128 << 10;
const DEFAULT_BATCH: usize = 4096;
/// The compute capability of Blackwell, on which batches have been reported to hang.
const FIRST_UNBATCHED: i32 = 10;

#[derive(Clone, Copy)]
pub enum Direction {
    ToDevice,
    ToHost,
}

/// One copy, between pinned memory and one allocation.
pub struct Segment {
    /// An offset in its piece until it is queued, and then an address.
    pub host: u64,
    pub device: u64,
    pub len: u64,
}

/// Its context must be current while it is used.
pub struct Stream {
    context: Context,
    raw: CUstream,
    event: ManuallyDrop<Event>,
    /// 0 if it must not batch.
    max_batch: usize,
    wants_kernel: bool,
    kernel: Option<Kernel>,
    witness: Arc<ContextWitness>,
}

// SAFETY: the driver's handles may be used on any thread.
unsafe impl Send for Stream {}

impl Stream {
    pub fn new(entered: &Entered, witness: Arc<ContextWitness>, settings: Settings) -> Result<Self> {
        let (context, event, mut raw) = (entered.context, Event::new(entered)?, null_mut());
        // A batch takes registered addresses for the device's own. Where they differ, as in WSL, it kills the context.
        let same_addresses = entered.device_attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)?;
        let may_batch = entered.device_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? < FIRST_UNBATCHED;
        let has_call = context.driver.cuMemcpyBatchAsync.is_some() || context.driver.cuMemcpyBatchAsync_v2.is_some();
        let max_batch =
            settings.max_batch.or(may_batch.then_some(DEFAULT_BATCH)).filter(|_| has_call && same_addresses != 0);
        let (max_batch, wants_kernel) = (max_batch.unwrap_or(0), settings.has_kernel && same_addresses != 0);
        // SAFETY: the output is writable. The flag keeps it from waiting for the caller's default stream.
        unsafe { call!(context.driver, cuStreamCreate(&mut raw, CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint)) }?;
        Ok(Self { context, raw, event: ManuallyDrop::new(event), max_batch, wants_kernel, kernel: None, witness })
    }

    /// It may wait for all the device's work. If it fails, the copy engines do the kernel's job.
    pub fn load_kernel(&mut self, entered: &Entered, bytes: &[Counter; 2]) {
        if std::mem::take(&mut self.wants_kernel) {
            let loaded = Kernel::load(entered, &self.witness, bytes.clone());
            self.kernel = loaded.inspect_err(|error| log::warn!("no copy kernel: {error}")).ok();
        }
    }

    /// Queues a copy.
    ///
    /// # Safety
    /// Both ends must stay valid until `drain` returns.
    pub unsafe fn copy(&self, direction: Direction, &Segment { host, device, len }: &Segment) -> Result<()> {
        let (driver, host, len) = (self.context.driver, host as *mut c_void, len as usize);
        // SAFETY: the caller's promise.
        unsafe {
            match direction {
                Direction::ToDevice => call!(driver, cuMemcpyHtoDAsync_v2(device, host, len, self.raw)),
                Direction::ToHost => call!(driver, cuMemcpyDtoHAsync_v2(host, device, len, self.raw)),
            }
        }
    }

    /// Queues the small copies as a kernel, and the others in batches: even one, since the older call can synchronise
    /// the device. False if they are to be queued one by one.
    ///
    /// # Safety
    /// As for `copy`, whatever the result. Each call must be followed by `drain`.
    pub unsafe fn copy_together(&self, direction: Direction, mut segments: Vec<&Segment>) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(kernel) = &self.kernel {
                segments = kernel.copy(self.raw, direction, segments);
            }
            match self.max_batch {
                0 => self.kernel.is_some() && segments.iter().all(|one| self.copy(direction, one).is_ok()),
                most => segments.chunks(most).all(|some| self.copy_batch(direction, some)),
            }
        }
    }

    unsafe fn copy_batch(&self, direction: Direction, segments: &[&Segment]) -> bool {
        let (mut to, (mut from, mut lens)): (Vec<_>, (Vec<_>, Vec<_>)) = segments
            .iter()
            .map(|&&Segment { host, device, len }| match direction {
                Direction::ToDevice => (device, (host, len as usize)),
                Direction::ToHost => (host, (device, len as usize)),
            })
            .unzip();
        let no_hint = CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_INVALID, id: 0 };
        let are_short = lens.iter().all(|len| *len <= LONGEST_OVERLAPPED);
        let mut how = CUmemcpyAttributes {
            // The host's bytes are ready, so the device may read ahead.
            srcAccessOrder: match direction {
                Direction::ToDevice => CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_ANY,
                Direction::ToHost => CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            },
            srcLocHint: no_hint,
            dstLocHint: no_hint,
            flags: if are_short { CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE } else { CU_MEMCPY_FLAG_DEFAULT }
                as c_uint,
        };
        let (driver, count) = (self.context.driver, lens.len());
        let (to, from, lens) = (to.as_mut_ptr(), from.as_mut_ptr(), lens.as_mut_ptr());
        // SAFETY: the arrays have `count` elements, one set of attributes covers them, and the caller vouches for them.
        unsafe {
            match (driver.cuMemcpyBatchAsync_v2, driver.cuMemcpyBatchAsync) {
                (Some(batch), _) => batch(to, from, lens, count, &mut how, &mut 0, 1, self.raw).is_ok(),
                (_, Some(batch)) => batch(to, from, lens, count, &mut how, &mut 0, 1, &mut 0, self.raw).is_ok(),
                (None, None) => false,
            }
        }
    }

    /// Returns when every queued copy has ended. An error means that the context has died, and its copies with it.
    pub fn drain(&self) -> Result<()> {
        // SAFETY: the stream is live, and in the event's context.
        let fired = unsafe { self.event.record(self.raw) }.and_then(|()| self.event.wait());
        // A failed event says nothing of the copies before it.
        // SAFETY: the stream is live.
        fired.or_else(|_| unsafe { call!(self.context.driver, cuStreamSynchronize(self.raw)) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: both are live while their context is, and are not used again.
        self.witness.clean_up(|driver| unsafe {
            ManuallyDrop::drop(&mut self.event);
            (driver.cuStreamDestroy_v2)(self.raw)
        });
    }
}
