//! A kernel that copies small pages. The copy engines take about as long for each as for 30 KiB.

use std::ffi::c_void;
use std::ptr::{from_mut, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUmodule, CUstream};

use super::context::Entered;
use super::driver::{Driver, call};
use super::pinned::Pinned;
use super::stream::{Direction, Segment};
use super::witness::ContextWitness;
use crate::runtime::Result;
use crate::runtime::metrics::Counter;

const PTX: &str = concat!(include_str!("copy.ptx"), "\0");
/// From here on, vLLM measured the copy engines to be as fast.
const LONGEST: u64 = 28 << 10;
/// Enough to fill the bus, and few enough to leave the multiprocessors to the model.
const MOST_BLOCKS: u64 = 12;
const WARPS_PER_BLOCK: u64 = 32;
const MOST_ROWS: usize = 16384;

/// The source, the destination and the length.
type Row = [u64; 3];

pub struct Kernel {
    driver: &'static Driver,
    module: CUmodule,
    function: CUfunction,
    table: Pinned,
    /// By direction.
    bytes: [Counter; 2],
    witness: Arc<ContextWitness>,
}

impl Kernel {
    /// The device must see pinned memory at the host's addresses.
    pub fn load(entered: &Entered, witness: &Arc<ContextWitness>, bytes: [Counter; 2]) -> Result<Self> {
        let table = Pinned::allocate(entered, witness, (MOST_ROWS * size_of::<Row>()) as u64)?;
        let (driver, mut module) = (entered.context.driver, null_mut());
        // SAFETY: the texts end in a NUL, and the outputs are writable.
        unsafe {
            call!(driver, cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
            let mut kernel = Self { driver, module, function: null_mut(), table, bytes, witness: witness.clone() };
            call!(driver, cuModuleGetFunction(&mut kernel.function, module, c"copy_pages".as_ptr()))?;
            Ok(kernel)
        }
    }

    /// Queues the segments that suit it, and gives the others: all of them, if the driver refuses.
    ///
    /// # Safety
    /// Both ends of each must stay valid until `stream` has been drained, which must be before the next call.
    pub unsafe fn copy<'a>(&self, stream: CUstream, direction: Direction, all: Vec<&'a Segment>) -> Vec<&'a Segment> {
        let (mut others, mut rows, mut bytes) = (Vec::new(), 0, 0);
        for segment @ &&Segment { host, device, len } in &all {
            if len >= LONGEST || (host | device | len) % 16 != 0 || rows == MOST_ROWS as u64 {
                others.push(*segment);
                continue;
            }
            let row = match direction {
                Direction::ToDevice => [host, device, len],
                Direction::ToHost => [device, host, len],
            };
            // SAFETY: the table has that many rows, and no launch is reading it.
            unsafe { (self.table.start as *mut Row).add(rows as usize).write(row) };
            rows += 1;
            bytes += len;
        }
        let (blocks, threads) = (rows.div_ceil(WARPS_PER_BLOCK).min(MOST_BLOCKS), 32 * WARPS_PER_BLOCK as u32);
        let mut values = [self.table.start, rows, blocks * WARPS_PER_BLOCK];
        let mut arguments = values.each_mut().map(|value| from_mut(value).cast::<c_void>());
        let (launch, arguments) = (self.driver.cuLaunchKernel, arguments.as_mut_ptr());
        // SAFETY: the arguments are the kernel's, and the caller vouches for the rows.
        let is_queued = rows > 0
            && unsafe { launch(self.function, blocks as u32, 1, 1, threads, 1, 1, 0, stream, arguments, null_mut()) }
                .is_ok();
        if !is_queued {
            return all;
        }
        self.bytes[direction as usize].inc_by(bytes);
        others
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: it is loaded while its context lives, and no launch is under way.
        self.witness.clean_up(|driver| unsafe { (driver.cuModuleUnload)(self.module) });
    }
}
