//! Contexts and events, and guards that leave a thread's CUDA state as they found it.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::ptr::null_mut;

use cudarc::driver::sys::{
    CUcontext, CUdevice_attribute, CUevent, CUevent_flags, CUresult, CUstream, CUstreamCaptureMode,
};
use parking_lot::Mutex;

use super::driver::{Driver, call};
use crate::runtime::Result;
use crate::runtime::fork::PerProcess;

/// While it lives, this thread's calls cannot invalidate a graph capture on another thread.
pub struct RelaxedCaptureMode {
    driver: &'static Driver,
    previous: c_uint,
}

impl RelaxedCaptureMode {
    pub fn enter(driver: &'static Driver) -> Result<Self> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;
        // SAFETY: `mode` is writable.
        unsafe { call!(driver, cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Self { driver, previous: mode })
    }
}

impl Drop for RelaxedCaptureMode {
    fn drop(&mut self) {
        // SAFETY: as above.
        let _ = unsafe { (self.driver.cuThreadExchangeStreamCaptureMode)(&mut self.previous) };
    }
}

/// One of the caller's contexts. It may be used only under the lease of a request in it, or by a `ContextWitness`.
#[derive(Clone, Copy)]
pub struct Context {
    pub driver: &'static Driver,
    raw: CUcontext,
    /// Unlike the handle, never used again for a later context.
    pub id: u64,
}

// SAFETY: the driver's handles may be used on any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// `raw` must come from the driver.
    pub unsafe fn new(driver: &'static Driver, raw: CUcontext) -> Result<Self> {
        let mut id = 0;
        // SAFETY: the caller's promise.
        unsafe { call!(driver, cuCtxGetId(raw, &mut id)) }?;
        Ok(Self { driver, raw, id })
    }

    /// It is retained for good, because releasing the last reference would destroy the caller's state.
    pub fn primary(driver: &'static Driver, ordinal: c_int) -> Result<Self> {
        static RETAINED: PerProcess<Mutex<BTreeMap<c_int, usize>>> = PerProcess::new(Mutex::default);
        let known = RETAINED.lock().get(&ordinal).copied();
        let (mut device, mut is_active, mut raw) = (0, 0, known.unwrap_or(0) as CUcontext);
        // SAFETY: the outputs are writable, and the context is the driver's.
        unsafe {
            call!(driver, cuDeviceGet(&mut device, ordinal))?;
            call!(driver, cuDevicePrimaryCtxGetState(device, &mut 0, &mut is_active))?;
            // Pools and VMM outlive a reset, after which the context is unusable until it is retained again.
            if raw.is_null() || is_active == 0 {
                call!(driver, cuDevicePrimaryCtxRetain(&mut raw, device))?;
                RETAINED.lock().insert(ordinal, raw as usize);
            }
            Self::new(driver, raw)
        }
    }

    /// Makes it this thread's current context for as long as the result lives.
    pub fn enter(self) -> Result<Entered> {
        let relaxed = RelaxedCaptureMode::enter(self.driver)?;
        // SAFETY: the caller keeps a context for as long as it has requests in it.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.raw)) }?;
        Ok(Entered { context: self, _relaxed: relaxed })
    }
}

pub struct Entered {
    pub context: Context,
    _relaxed: RelaxedCaptureMode,
}

impl Entered {
    pub fn device_attribute(&self, name: CUdevice_attribute) -> Result<c_int> {
        let (driver, mut device, mut value) = (self.context.driver, 0, 0);
        // SAFETY: the outputs are writable.
        unsafe {
            call!(driver, cuCtxGetDevice(&mut device))?;
            call!(driver, cuDeviceGetAttribute(&mut value, name, device))?;
        }
        Ok(value)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: the output is writable.
        let _ = unsafe { (self.context.driver.cuCtxPopCurrent_v2)(&mut null_mut()) };
    }
}

/// It must be dropped while its context exists, or else forgotten.
pub struct Event {
    pub context: Context,
    raw: CUevent,
}

// SAFETY: the driver's handles may be used on any thread.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub fn new(&Entered { context, .. }: &Entered) -> Result<Self> {
        // Without the first flag, a wait spins.
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC as c_uint | CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint;
        let mut raw = null_mut();
        // SAFETY: the output is writable.
        unsafe { call!(context.driver, cuEventCreate(&mut raw, flags)) }?;
        Ok(Self { context, raw })
    }

    /// `stream` must be a live stream of the event's context, which must be current.
    pub unsafe fn record(&self, stream: CUstream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.context.driver, cuEventRecord(self.raw, stream)) }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { call!(self.context.driver, cuEventSynchronize(self.raw)) }
    }

    pub fn has_fired(&self) -> Result<bool> {
        let (driver, _entered) = (self.context.driver, self.context.enter()?);
        // SAFETY: the event is live.
        let code = unsafe { (driver.cuEventQuery)(self.raw) };
        if code.is(CUresult::CUDA_ERROR_NOT_READY) {
            Ok(false)
        } else {
            driver.check("cuEventQuery", code).map(|()| true)
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the event is live, and may be destroyed before it fires.
            let _ = unsafe { (self.context.driver.cuEventDestroy_v2)(self.raw) };
        }
    }
}
