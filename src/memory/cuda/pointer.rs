//! What the driver knows about an address.

use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;
use std::ptr::from_mut;

use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::{CUcontext, CUmemorytype, CUpointer_attribute};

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
        let address = wanted.start;
        let names = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_CONTEXT,
        ];
        let [kind, managed, ordinal, owner] = attributes(driver, address, names)?;
        if kind != CUmemorytype::CU_MEMORYTYPE_DEVICE as u64 && managed == 0 {
            return Ok(None);
        }
        // Pools and VMM have no context.
        let context = match owner {
            0 => Context::primary(driver, ordinal as c_int)?,
            // SAFETY: the context is the driver's answer.
            _ => unsafe { Context::new(driver, owner as CUcontext) }?,
        };
        // The caller's thread may have no context, and questions about a range can need one.
        let _entered = context.enter()?;
        let names =
            [CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_MAPPED];
        let [start, len, mapped] = attributes(driver, address, names)?;
        let range = around(address, start, len).unwrap_or(wanted.clone());
        if owner != 0 || managed != 0 {
            return Ok(Some(Self { range, context }));
        }
        // A VMM range is all that was reserved. It may have holes, and mappings on several devices.
        let mapping = mapping(driver, address).unwrap_or(range.clone());
        Ok((mapped != 0).then(|| Self { range: range.start.max(mapping.start)..range.end.min(mapping.end), context }))
    }
}

/// An address that the driver does not know gives zeros.
fn attributes<const N: usize>(driver: &Driver, address: u64, mut names: [CUpointer_attribute; N]) -> Result<[u64; N]> {
    let mut values = [0u64; N];
    let mut outputs = values.each_mut().map(|value| from_mut(value).cast::<c_void>());
    // SAFETY: no attribute that we ask for is wider than 64 bits. A narrower one fills the low end of its value.
    unsafe { call!(driver, cuPointerGetAttributes(N as c_uint, names.as_mut_ptr(), outputs.as_mut_ptr(), address)) }?;
    Ok(values)
}

/// These two are not among the attributes that can be asked for together.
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
