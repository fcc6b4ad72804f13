//! What the driver knows about an address.

use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;
use std::ptr::{from_mut, null_mut};

use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::{CUcontext, CUmemorytype};

use super::context::Context;
use super::driver::{Driver, call};
use crate::runtime::{Error, Result};

/// Device memory that one copy may cross, and the context that can reach it.
pub struct Allocation {
    pub range: Range<u64>,
    pub context: Context,
}

impl Allocation {
    /// The allocation that holds the first byte of `wanted`. `None` if that is not device memory.
    pub fn find(driver: &'static Driver, wanted: &Range<u64>) -> Result<Option<Self>> {
        let (mut kind, mut managed, mut ordinal): (c_uint, c_uint, c_int) = (0, 0, 0);
        let (mut owner, mut start, mut len): (CUcontext, u64, u64) = (null_mut(), 0, 0);
        let (mut names, mut outputs): (Vec<_>, Vec<*mut c_void>) = [
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, from_mut(&mut kind).cast::<c_void>()),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, from_mut(&mut managed).cast()),
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, from_mut(&mut ordinal).cast()),
            (CU_POINTER_ATTRIBUTE_CONTEXT, from_mut(&mut owner).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, from_mut(&mut start).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, from_mut(&mut len).cast()),
        ]
        .into_iter()
        .unzip();
        let (count, address) = (names.len() as c_uint, wanted.start);
        // SAFETY: each output has its attribute's type. An address that the driver does not know gives zeros.
        unsafe { call!(driver, cuPointerGetAttributes(count, names.as_mut_ptr(), outputs.as_mut_ptr(), address)) }?;
        if kind != CUmemorytype::CU_MEMORYTYPE_DEVICE as c_uint && managed == 0 {
            return Ok(None);
        }
        let range = around(address, start, len).unwrap_or(wanted.clone());
        if !owner.is_null() {
            // SAFETY: the context is the driver's answer.
            return Ok(Some(Self { range, context: unsafe { Context::new(driver, owner) }? }));
        }
        // Pools and VMM have no context. A VMM range may also have holes, and mappings on several devices.
        let mapping = mapping(driver, address).unwrap_or(range.clone());
        let range = range.start.max(mapping.start)..range.end.min(mapping.end);
        Ok(Some(Self { range, context: Context::primary(driver, ordinal)? }))
    }
}

fn mapping(driver: &Driver, address: u64) -> Option<Range<u64>> {
    let attribute = |name| {
        let mut value = 0u64;
        // SAFETY: both attributes are 64 bits wide.
        unsafe { (driver.cuPointerGetAttribute)(from_mut(&mut value).cast(), name, address) }.is_ok().then_some(value)
    };
    around(address, attribute(CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR)?, attribute(CU_POINTER_ATTRIBUTE_MAPPING_SIZE)?)
}

fn around(address: u64, start: u64, len: u64) -> Option<Range<u64>> {
    Some(start..start.saturating_add(len)).filter(|range| range.contains(&address))
}

/// The error for a span whose device memory ends at `address`.
pub fn not_on_device(span: &Range<u64>, address: u64) -> Error {
    let (start, len) = (span.start, span.end - span.start);
    Error::invalid(match address - start {
        0 => format!("a span is marked FERRY_MEMORY_CUDA, but {start:#x} is not device memory"),
        good => format!("FERRY_MEMORY_CUDA spans cover {len} bytes at {start:#x}, but only {good} are device memory"),
    })
}
