//! Shared memory that devices copy to and from directly, with no staging.
//!
//! An address can be registered only once, and in one context. So each context maps the arena again, a block at a time
//! as its copies reach it, and registers that. No request then waits for more pinning than its own bytes need. Pinning
//! stalls the host's other CUDA calls, so it is paced, and copies are staged meanwhile. Or it is all done before serving.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use tokio_util::sync::CancellationToken;

use super::copy_queue::CopyQueue;
use super::pinned::{Mapping, Pinned};
use crate::memory::buffer::Lease;
use crate::runtime::fork::PerProcess;
use crate::runtime::units::MIB;
use crate::runtime::{Result, Scope};

const LEAST_BLOCK: u64 = 32 * MIB;
/// Each block is a mapping, and a process may have some 65,000 of those.
const MAX_BLOCKS: u64 = 2048;
/// Pinning takes one part in so many of the time, once it has had a burst of `BURST`.
const PACE: u32 = 10;
const BURST: Duration = Duration::from_millis(100);

/// Bytes are recognised by their address, so they stay direct through any wrapper of a source or a writer.
static ARENAS: PerProcess<RwLock<Vec<Arc<Blocks>>>> = PerProcess::new(RwLock::default);

/// While it lives, a mapping may be registered with the CUDA driver. That costs nothing until a device copy needs it.
pub struct Arena(Arc<Blocks>);

struct Blocks {
    range: Range<u64>,
    /// By context id and the block's address. A dead one was refused, or has been unpinned.
    pinned: Mutex<BTreeMap<(u64, u64), Weak<Pinned>>>,
    /// When the time that pinning has taken will have been made up for.
    rested: Mutex<Instant>,
    dropped: CancellationToken,
    warning: Once,
}

impl Blocks {
    fn is_to_pin(&self, key: (u64, u64), pace: u32) -> bool {
        !self.pinned.lock().contains_key(&key) && (pace == 0 || *self.rested.lock() < Instant::now() + BURST * pace)
    }
}

impl Arena {
    /// # Safety
    /// It must be the whole of a shared, writable mapping, which outlives the result.
    pub unsafe fn new(start: u64, len: u64) -> Self {
        let (range, (pinned, dropped)) = (start..start + len, Default::default());
        let blocks = Arc::new(Blocks { range, pinned, rested: Instant::now().into(), dropped, warning: Once::new() });
        ARENAS.write().push(blocks.clone());
        Self(blocks)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        ARENAS.write().retain(|other| !Arc::ptr_eq(other, &self.0));
        self.0.dropped.cancel();
    }
}

/// A byte of an arena, and the block around it.
pub struct ArenaAddress {
    blocks: Arc<Blocks>,
    block: Range<u64>,
    address: u64,
}

impl ArenaAddress {
    pub fn find(address: u64) -> Option<Self> {
        let blocks = ARENAS.read().iter().find(|blocks| blocks.range.contains(&address))?.clone();
        let Range { start, end } = blocks.range;
        let size = (end - start).div_ceil(MAX_BLOCKS).next_multiple_of(LEAST_BLOCK);
        let first = address - (address - start) % size;
        Some(Self { blocks, block: first..end.min(first + size), address })
    }

    /// The most that one copy from here may move.
    pub fn room(&self) -> u64 {
        self.block.end - self.address
    }

    /// This byte's address for the copies of `queue`, and what they must hold. `None` if they must be staged.
    ///
    /// # Safety
    /// `owner` must keep the arena mapped.
    pub async unsafe fn pin(
        &self,
        queue: &Arc<CopyQueue>,
        lease: &Lease,
        owner: &(impl Clone + Send + Sync + 'static),
    ) -> Result<Option<(u64, Arc<Pinned>)>> {
        let key = (queue.context.id, self.block.start);
        if self.blocks.is_to_pin(key, PACE) {
            self.register(queue, lease, owner.clone(), PACE).await?;
        }
        let pinned = self.blocks.pinned.lock().get(&key).and_then(Weak::upgrade);
        Ok(pinned.map(|pinned| (pinned.start + (self.address - self.block.start), pinned)))
    }

    /// A `pace` of 0 sets no limit.
    async fn register(
        &self,
        queue: &Arc<CopyQueue>,
        lease: &Lease,
        owner: impl Send + 'static,
        pace: u32,
    ) -> Result<()> {
        let (blocks, Range { start, end }, own) = (self.blocks.clone(), self.block.clone(), queue.clone());
        let (key, guard) = ((queue.context.id, start), lease.job().expect("it is a caller's request").guard().clone());
        let register = move |entered: &_, witness: &_| {
            let _owner = owner;
            if !blocks.is_to_pin(key, pace) {
                return Ok(());
            }
            let began = Instant::now();
            // SAFETY: the block is part of an arena, which `owner` keeps mapped.
            let alias = unsafe { Mapping::alias(start, end - start) };
            let pinned = alias.and_then(|alias| Pinned::register(entered, witness, alias)).map(Arc::new);
            let rested = began.max(*blocks.rested.lock());
            *blocks.rested.lock() = rested + began.elapsed() * pace;
            blocks.pinned.lock().insert(key, pinned.as_ref().map(Arc::downgrade).unwrap_or_default());
            match pinned {
                Ok(pinned) => {
                    let scope = guard.scope().clone();
                    guard.spawn(keep_pinned(pinned, blocks.dropped.clone(), scope, own));
                }
                Err(error) => blocks.warning.call_once(|| log::warn!("copies with a RAM cache are staged: {error}")),
            }
            Ok(())
        };
        queue.pin(lease, register).await
    }
}

/// Pins all of `memory` that is in an arena, as fast as the driver can.
pub async fn pin_all(memory: &Lease, queue: &Arc<CopyQueue>, lease: &Lease) -> Result<()> {
    for span in memory.spans.within(0..memory.spans.size()) {
        let mut address = span.address;
        while let Some(place) = ArenaAddress::find(address).filter(|_| address < span.address + span.len) {
            place.register(queue, lease, memory.clone(), 0).await?;
            address += place.room();
        }
    }
    Ok(())
}

/// Owns a block until its arena has gone or its handle closes. A close waits for this, so the context may go after it.
async fn keep_pinned(mut pinned: Arc<Pinned>, dropped: CancellationToken, scope: Arc<Scope>, queue: Arc<CopyQueue>) {
    dropped.run_until_cancelled(scope.closing()).await;
    loop {
        match Arc::try_unwrap(pinned) {
            Ok(last) => return queue.unpin(last).await,
            Err(in_use) => pinned = in_use,
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
