//! Hands out numbered units, which are cells or entries, as linked chains.
//!
//! A unit's link holds its owner and the next unit, each plus one. Every step checks the owner, so damage is found
//! before a unit can have two.

use super::{Fault, Step, Words};

/// The link of an entry that is in use and not pinned.
pub const IN_USE: u64 = 1 << 32;

/// Its part of the writers' state.
#[derive(Clone, Copy, Default)]
pub struct PoolState {
    /// The first free unit, plus one.
    pub head: u64,
    /// How many are on that list.
    pub listed: u64,
    /// The units from this one on are free too, whatever their links hold. So a new cache needs no setting up.
    pub unused_from: u64,
}

pub struct Pool<'a> {
    pub links: Words<'a>,
    pub state: PoolState,
}

/// The `count` units of `owner` that start at `first`.
pub fn chain(links: Words, first: u32, count: u64, owner: u32) -> Step<Vec<u32>> {
    let (mut units, mut next) = (Vec::new(), if count == 0 { 0 } else { first.wrapping_add(1) });
    for _ in 0..count.min(links.len() as u64) {
        let link = links.row(next.wrapping_sub(1), 1)?.get(0);
        if link >> 32 != u64::from(owner) + 1 {
            return Err(Fault::Damaged);
        }
        units.push(next - 1);
        next = link as u32;
    }
    if next == 0 && units.len() as u64 == count { Ok(units) } else { Err(Fault::Damaged) }
}

impl Pool<'_> {
    pub fn free(&self) -> u64 {
        self.state.listed + (self.links.len() as u64).saturating_sub(self.state.unused_from)
    }

    pub fn take(&mut self, count: u64, owner: u32) -> Step<Vec<u32>> {
        let (state, mut units) = (&mut self.state, Vec::with_capacity(count as usize));
        for _ in 0..count {
            let unit = if state.listed > 0 { state.head.wrapping_sub(1) } else { state.unused_from };
            let link = self.links.row(unit, 1)?;
            if state.listed == 0 {
                state.unused_from += 1;
            } else if link.get(0) >> 32 == 0 {
                (state.head, state.listed) = (link.get(0), state.listed - 1);
            } else {
                return Err(Fault::Damaged);
            }
            link.set(0, (u64::from(owner) + 1) << 32);
            units.push(unit as u32);
        }
        for pair in units.windows(2) {
            self.links.set(pair[0] as usize, (u64::from(owner) + 1) << 32 | u64::from(pair[1] + 1));
        }
        Ok(units)
    }

    pub fn give_back(&mut self, units: impl DoubleEndedIterator<Item = u32>) {
        for unit in units.rev() {
            self.links.set(unit as usize, self.state.head);
            (self.state.head, self.state.listed) = (u64::from(unit) + 1, self.state.listed + 1);
        }
    }
}
