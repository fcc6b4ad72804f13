//! Just enough of the CUDA driver to name a GPU, and to lend the library its memory.

use crate::codes::{FERRY_DEVICE, FERRY_UNSUPPORTED};
use crate::error::{Error, Result};
use crate::ffi::{self, Handle, Text, functions};

functions! { Driver, "cu",
    Init(u32) -> i32;
    GetErrorName(i32, *mut Text) -> i32;
    DeviceGet(*mut i32, i32) -> i32;
    DeviceGetName(*mut u8, i32, i32) -> i32;
    DevicePrimaryCtxRetain(*mut Handle, i32) -> i32;
    CtxPushCurrent_v2(Handle) -> i32;
    MemAlloc_v2(*mut u64, usize) -> i32;
    MemFree_v2(u64) -> i32;
    MemcpyHtoD_v2(u64, *const u8, usize) -> i32;
    MemcpyDtoH_v2(*mut u8, u64, usize) -> i32;
}

/// Its context is current on the thread that opened it, and lasts until the command exits.
pub struct Gpu {
    driver: Driver,
    pub name: String,
}

pub struct DeviceBuffer {
    pub address: u64,
    pub len: usize,
    free: unsafe extern "C" fn(u64) -> i32,
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and nothing borrows it.
        unsafe { (self.free)(self.address) };
    }
}

impl Gpu {
    /// `UNSUPPORTED` if there is no driver.
    pub fn open(ordinal: u16) -> Result<Self> {
        let driver = Driver::load("libcuda.so.1").map_err(|why| Error::new(FERRY_UNSUPPORTED, why))?;
        let (gpu, mut device, mut context, mut name) =
            (Self { driver, name: String::new() }, 0, Handle::default(), [0; 256]);
        // SAFETY: each call gets outputs of the size that it is told.
        unsafe {
            gpu.check("cuInit", (gpu.driver.Init)(0))?;
            gpu.check("cuDeviceGet", (gpu.driver.DeviceGet)(&raw mut device, ordinal.into()))?;
            gpu.check("cuDeviceGetName", (gpu.driver.DeviceGetName)(name.as_mut_ptr(), 255, device))?;
            gpu.check("cuDevicePrimaryCtxRetain", (gpu.driver.DevicePrimaryCtxRetain)(&raw mut context, device))?;
            gpu.check("cuCtxPushCurrent", (gpu.driver.CtxPushCurrent_v2)(context))?;
            Ok(Self { name: ffi::text(name.as_ptr().cast()), ..gpu })
        }
    }

    pub fn upload(&self, bytes: &[u8]) -> Result<DeviceBuffer> {
        let mut address = 0;
        // SAFETY: the allocation is as long as the bytes.
        unsafe {
            self.check("cuMemAlloc", (self.driver.MemAlloc_v2)(&raw mut address, bytes.len()))?;
            self.check("cuMemcpyHtoD", (self.driver.MemcpyHtoD_v2)(address, bytes.as_ptr(), bytes.len()))?;
        }
        Ok(DeviceBuffer { address, len: bytes.len(), free: self.driver.MemFree_v2 })
    }

    pub fn download(&self, buffer: &DeviceBuffer) -> Result<Vec<u8>> {
        let mut bytes = vec![0; buffer.len];
        // SAFETY: both have that length.
        self.check("cuMemcpyDtoH", unsafe {
            (self.driver.MemcpyDtoH_v2)(bytes.as_mut_ptr(), buffer.address, buffer.len)
        })?;
        Ok(bytes)
    }

    fn check(&self, call: &str, code: i32) -> Result<()> {
        let mut name = c"an unknown error".as_ptr();
        // SAFETY: it gives a static string, unless it fails.
        let name = unsafe {
            if (self.driver.GetErrorName)(code, &raw mut name) == 0 { ffi::text(name) } else { code.to_string() }
        };
        if code == 0 { Ok(()) } else { Err(Error::new(FERRY_DEVICE, format!("{call} gave {name}"))) }
    }
}
