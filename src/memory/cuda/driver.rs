//! The CUDA driver, loaded on first use.
//!
//! The types are cudarc's, but its loader is not used: it panics when a library or a symbol is missing, prefers the
//! toolkit's stub to the driver, and returns codes as a closed enum, which a newer driver could overrun.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction, CUmemcpyAttributes, CUmodule,
    CUpointer_attribute, CUresult, CUstream,
};

use crate::runtime::{Error, Result, Status};

const LIBRARY: &CStr = c"libcuda.so.1";

/// A `CUresult`, which may be one that cudarc does not know.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Code(c_uint);

impl Code {
    pub fn is(self, known: CUresult) -> bool {
        self.0 == known as c_uint
    }

    pub fn is_ok(self) -> bool {
        self.is(CUresult::CUDA_SUCCESS)
    }
}

macro_rules! functions {
    (required { $($name:ident($($arg:ty),*);)* } optional { $($newer:ident($($newer_arg:ty),*);)* }) => {
        #[allow(non_snake_case)]
        pub struct Driver {
            $(pub $name: unsafe extern "C" fn($($arg),*) -> Code,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_arg),*) -> Code>,)*
        }

        impl Driver {
            /// `library` must be an open CUDA driver, and stay open.
            unsafe fn resolve(library: *mut c_void) -> Result<Self, String> {
                let missing = |name| format!("it has no {name}; Ferry needs a driver for CUDA 12.0 or later");
                // SAFETY: each signature is that of cuda.h.
                unsafe {
                    Ok(Self {
                        $($name: symbol(library, concat!(stringify!($name), "\0"))
                            .ok_or_else(|| missing(stringify!($name)))?,)*
                        $($newer: symbol(library, concat!(stringify!($newer), "\0")),)*
                    })
                }
            }
        }
    };
}

// An enum that the driver writes is declared as an integer, for the same reason as `Code`.
functions! {
    required {
        cuInit(c_uint);
        cuGetErrorName(Code, *mut *const c_char);
        cuGetErrorString(Code, *mut *const c_char);
        cuThreadExchangeStreamCaptureMode(*mut c_uint);
        cuDeviceGet(*mut CUdevice, c_int);
        cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
        cuDevicePrimaryCtxGetState(CUdevice, *mut c_uint, *mut c_int);
        cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
        cuCtxGetDevice(*mut CUdevice);
        cuCtxGetId(CUcontext, *mut u64);
        cuCtxPushCurrent_v2(CUcontext);
        cuCtxPopCurrent_v2(*mut CUcontext);
        cuPointerGetAttribute(*mut c_void, CUpointer_attribute, CUdeviceptr);
        cuPointerGetAttributes(c_uint, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr);
        cuMemFreeHost(*mut c_void);
        cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        cuMemHostRegister_v2(*mut c_void, usize, c_uint);
        cuMemHostUnregister(*mut c_void);
        cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
        cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
        cuStreamCreate(*mut CUstream, c_uint);
        cuStreamDestroy_v2(CUstream);
        cuStreamGetCtx(CUstream, *mut CUcontext);
        cuStreamIsCapturing(CUstream, *mut c_uint);
        cuStreamSynchronize(CUstream);
        cuEventCreate(*mut CUevent, c_uint);
        cuEventDestroy_v2(CUevent);
        cuEventQuery(CUevent);
        cuEventRecord(CUevent, CUstream);
        cuEventSynchronize(CUevent);
        cuModuleLoadData(*mut CUmodule, *const c_void);
        cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
        cuModuleUnload(CUmodule);
        cuLaunchKernel(
            CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void,
            *mut *mut c_void
        );
    }
    optional {
        cuMemcpyBatchAsync(
            *mut CUdeviceptr, *mut CUdeviceptr, *mut usize, usize, *mut CUmemcpyAttributes, *mut usize, usize,
            *mut usize, CUstream
        );
        cuMemcpyBatchAsync_v2(
            *mut CUdeviceptr, *mut CUdeviceptr, *mut usize, usize, *mut CUmemcpyAttributes, *mut usize, usize, CUstream
        );
    }
}

/// `F` must be the function's pointer type, and `name` must end in a NUL.
unsafe fn symbol<F>(library: *mut c_void, name: &str) -> Option<F> {
    // SAFETY: the caller's promise.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr().cast());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

/// Calls the driver, and gives an error that names the function. It must be inside `unsafe`.
macro_rules! call {
    ($driver:expr, $name:ident($($arg:expr),*)) => {
        $driver.check(stringify!($name), ($driver.$name)($($arg),*))
    };
}
pub(super) use call;

impl Driver {
    /// A failure is not remembered, since the host may yet load a driver from a path of its own.
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Driver> = OnceLock::new();
        if let Some(driver) = DRIVER.get() {
            return Ok(driver);
        }
        // Outside the cell's lock, which must not be held while waiting for the dynamic loader's.
        let driver = Self::load()
            .map_err(|reason| Status::Unsupported.error(format!("cannot use the CUDA driver: {reason}")))?;
        Ok(DRIVER.get_or_init(|| driver))
    }

    fn load() -> Result<Self, String> {
        // SAFETY: the name is the driver's, which is never closed. dlerror's text is this thread's own.
        unsafe {
            let library = libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            if library.is_null() {
                return Err(text(libc::dlerror()).unwrap_or_else(|| "libcuda.so.1 did not load".to_owned()));
            }
            let driver = Self::resolve(library)?;
            call!(driver, cuInit(0)).map_err(|error| error.message)?;
            Ok(driver)
        }
    }

    pub fn check(&self, function: &str, code: Code) -> Result<()> {
        if code.is_ok() { Ok(()) } else { Err(self.error(function, code)) }
    }

    fn error(&self, function: &str, code: Code) -> Error {
        let describe = |with: unsafe extern "C" fn(Code, *mut *const c_char) -> Code| {
            let mut found = std::ptr::null();
            // SAFETY: on success the driver gives a static string.
            unsafe { with(code, &mut found).is_ok().then(|| text(found)).flatten() }
        };
        let name = describe(self.cuGetErrorName).unwrap_or_else(|| format!("CUDA error {}", code.0));
        let meaning = describe(self.cuGetErrorString).map(|meaning| format!(" ({meaning})")).unwrap_or_default();
        Status::Device.error(format!("{} gave {name}{meaning}", function.trim_end_matches("_v2")))
    }
}

/// `start` must be NULL or a C string.
unsafe fn text(start: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_string_lossy().into_owned())
}
