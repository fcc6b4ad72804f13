//! A stream of our own, and copies on it.

use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
use cudarc::driver::sys::{
    CUmemLocation, CUmemLocationType, CUmemcpyAttributes, CUmemcpySrcAccessOrder, CUstream, CUstream_flags,
};

use super::context::{Context, Entered, Event};
use super::driver::call;
use crate::runtime::Result;

#[derive(Clone, Copy)]
pub enum Direction {
    ToDevice,
    ToHost,
}

/// One copy, between a slot and one allocation.
pub struct Segment {
    pub host: u64,
    pub device: u64,
    pub len: u64,
}

/// Its context must be current while it is used.
pub struct Stream {
    context: Context,
    raw: CUstream,
    event: Event,
    may_batch: bool,
}

impl Stream {
    pub fn new(entered: &Entered) -> Result<Self> {
        let (context, event, mut raw) = (entered.context, Event::new(entered)?, null_mut());
        // A batch takes the pool's addresses for the device's own. Where they differ, as in WSL, it kills the context.
        let (question, mut device, mut same_addresses) =
            (CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 0, 0);
        // SAFETY: the outputs are writable.
        unsafe {
            call!(context.driver, cuCtxGetDevice(&mut device))?;
            call!(context.driver, cuDeviceGetAttribute(&mut same_addresses, question, device))?;
        }
        // SAFETY: the output is writable. The flag keeps it from waiting for the caller's default stream.
        unsafe { call!(context.driver, cuStreamCreate(&mut raw, CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint)) }?;
        Ok(Self { context, raw, event, may_batch: same_addresses != 0 })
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

    /// Queues all the copies in one call. False if that is not worth it, or the driver cannot or will not.
    ///
    /// # Safety
    /// As for `copy`, whatever the result.
    pub unsafe fn copy_batch<'a>(&self, direction: Direction, segments: impl Iterator<Item = &'a Segment>) -> bool {
        let (mut to, (mut from, mut lens)): (Vec<_>, (Vec<_>, Vec<_>)) = segments
            .map(|&Segment { host, device, len }| match direction {
                Direction::ToDevice => (device, (host, len as usize)),
                Direction::ToHost => (host, (device, len as usize)),
            })
            .unzip();
        let no_hint = CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_INVALID, id: 0 };
        let mut how = CUmemcpyAttributes {
            srcAccessOrder: CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            srcLocHint: no_hint,
            dstLocHint: no_hint,
            flags: 0,
        };
        let (driver, count) = (self.context.driver, lens.len());
        let (to, from, lens) = (to.as_mut_ptr(), from.as_mut_ptr(), lens.as_mut_ptr());
        // SAFETY: the arrays have `count` elements, one set of attributes covers them, and the caller vouches for them.
        unsafe {
            match (driver.cuMemcpyBatchAsync_v2, driver.cuMemcpyBatchAsync) {
                _ if count < 2 || !self.may_batch => false,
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
        // SAFETY: the stream is live.
        self.context.clean_up(|driver| unsafe { (driver.cuStreamDestroy_v2)(self.raw) });
    }
}
