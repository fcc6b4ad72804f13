//! A min-heap of entries by stamp, in the shared file, from which any entry can be removed.

use super::{Fault, Step, Words};

/// So that a node's children fill one cache line's worth.
const CHILDREN: usize = 4;

/// A stamp, and an entry.
type Node = (u64, u32);

pub struct Heap<'a> {
    pub nodes: Words<'a>,
    /// By entry, where its node is.
    pub positions: Words<'a>,
    pub len: usize,
    /// No stamp is later than this. One that is would never come to the top.
    pub latest: u64,
}

impl Heap<'_> {
    pub fn node(&self, position: usize) -> Step<Node> {
        let [stamp, entry] = self.nodes.row(position as u64, 2)?.read(0);
        let is_sound = stamp <= self.latest && entry < self.positions.len() as u64;
        if is_sound { Ok((stamp, entry as u32)) } else { Err(Fault::Damaged) }
    }

    pub fn is_full(&self) -> bool {
        self.len >= self.nodes.len() / 2
    }

    fn position_of(&self, entry: u32) -> Option<usize> {
        let position = self.positions.row(entry, 1).ok()?.get(0) as usize;
        (position < self.len && self.node(position).ok()?.1 == entry).then_some(position)
    }

    pub fn contains(&self, entry: u32) -> bool {
        self.position_of(entry).is_some()
    }

    pub fn push(&mut self, stamp: u64, entry: u32) -> Step<()> {
        self.len += 1;
        self.settle(self.len - 1, (stamp.min(self.latest), entry))
    }

    pub fn remove(&mut self, entry: u32) -> Step<()> {
        let position = self.position_of(entry).ok_or(Fault::Damaged)?;
        self.len -= 1;
        if position == self.len { Ok(()) } else { self.settle(position, self.node(self.len)?) }
    }

    /// Puts `node` in the place of the one at `position`, and moves it up or down to where it belongs.
    pub fn settle(&mut self, mut position: usize, node: Node) -> Step<()> {
        while position > 0 {
            let parent = (position - 1) / CHILDREN;
            match self.node(parent)? {
                later if later.0 > node.0 => self.place(std::mem::replace(&mut position, parent), later)?,
                _ => break,
            }
        }
        loop {
            let mut earliest = (position, node);
            for child in position * CHILDREN + 1..self.len.min((position + 1) * CHILDREN + 1) {
                let candidate = self.node(child)?;
                if candidate.0 < earliest.1.0 {
                    earliest = (child, candidate);
                }
            }
            self.place(position, earliest.1)?;
            if std::mem::replace(&mut position, earliest.0) == position {
                return Ok(());
            }
        }
    }

    fn place(&self, position: usize, (stamp, entry): Node) -> Step<()> {
        self.nodes.row(position as u64, 2)?.write(0, [stamp, entry.into()]);
        self.positions.set(entry as usize, position as u64);
        Ok(())
    }
}
