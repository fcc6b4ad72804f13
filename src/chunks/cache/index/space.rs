//! Hands out the arena's pages as runs, and joins a run that is freed to its free neighbours.
//!
//! A run has the same tag at its first page and its last. The link at its first page chains it to its owner's next run,
//! or, if it is free, into the list of its size class.

use smallvec::SmallVec;

use super::{Fault, Step, Words};

/// Class `c` has the runs from `2^c` pages up to twice that, and the last one all the longer runs too.
pub const CLASSES: usize = 16;
/// From this many pages on, a run is copied about as fast as any longer one.
pub const LONG_RUN: u64 = 32;
const FREE: u64 = 1 << 63;

#[derive(Clone, Copy, PartialEq)]
pub struct Run {
    pub first: u32,
    pub len: u32,
}

/// Those of one chunk.
pub type Runs = SmallVec<[Run; 2]>;

impl Run {
    pub fn end(self) -> u32 {
        self.first + self.len
    }

    fn class(self) -> usize {
        (self.len.ilog2() as usize).min(CLASSES - 1)
    }

    fn long_pages(self) -> u64 {
        Some(self.len.into()).filter(|len| *len >= LONG_RUN).unwrap_or(0)
    }
}

/// The two words that each page has.
#[derive(Clone, Copy)]
pub struct Pages<'a> {
    pub links: Words<'a>,
    pub tags: Words<'a>,
}

impl Pages<'_> {
    /// The run that starts or ends at `page`, and whether it is free.
    fn run_at(self, page: u32) -> Step<(Run, bool)> {
        let tag = self.tags.row(page, 1)?.get(0);
        let run = Run { first: ((tag & !FREE) >> 32) as u32, len: tag as u32 };
        let last = run.first.checked_add(run.len.checked_sub(1).ok_or(Fault::Damaged)?).ok_or(Fault::Damaged)?;
        let other_end = if page == run.first { last } else { run.first };
        let is_sound = [run.first, last].contains(&page) && self.tags.row(other_end, 1)?.get(0) == tag;
        if is_sound { Ok((run, tag & FREE != 0)) } else { Err(Fault::Damaged) }
    }

    /// The run that `link` leads to, which is its first page plus one, and the two halves of its own link.
    fn follow(self, link: u32, is_free: bool) -> Step<(Run, [u32; 2])> {
        let (run, state) = self.run_at(link.wrapping_sub(1))?;
        let own = self.links.get(run.first as usize);
        if (run.first + 1, state) == (link, is_free) {
            Ok((run, [(own >> 32) as u32, own as u32]))
        } else {
            Err(Fault::Damaged)
        }
    }

    pub fn set(self, run: Run, is_free: bool, link: [u32; 2]) {
        let tag = if is_free { FREE } else { 0 } | u64::from(run.first) << 32 | u64::from(run.len);
        self.tags.set(run.first as usize, tag);
        self.tags.set(run.end() as usize - 1, tag);
        self.set_link(run, link);
    }

    fn set_link(self, run: Run, [high, low]: [u32; 2]) {
        self.links.set(run.first as usize, u64::from(high) << 32 | u64::from(low));
    }

    /// The runs of `owner` from page `first` on, which must have `count` pages in all.
    pub fn chain(self, first: u32, count: u64, owner: u32) -> Step<Runs> {
        let (mut runs, mut next) = (Runs::new(), if count == 0 { 0 } else { first.wrapping_add(1) });
        let mut left = Some(count).filter(|count| *count <= self.tags.len() as u64).ok_or(Fault::Damaged)?;
        while left > 0 {
            let (run, [named, after]) = self.follow(next, false)?;
            left = left.checked_sub(run.len.into()).filter(|_| named == owner + 1).ok_or(Fault::Damaged)?;
            runs.push(run);
            next = after;
        }
        if next == 0 { Ok(runs) } else { Err(Fault::Damaged) }
    }

    /// The runs on either side of this one, each with its owner unless it is free.
    pub fn neighbours(self, run: Run) -> Step<Vec<(Run, Option<u32>)>> {
        let pages =
            run.first.checked_sub(1).into_iter().chain(Some(run.end()).filter(|end| (*end as usize) < self.tags.len()));
        let neighbour = |page| {
            let (other, is_free) = self.run_at(page)?;
            let owner = (!is_free).then(|| ((self.links.get(other.first as usize) >> 32) as u32).wrapping_sub(1));
            if other.end() == run.first || other.first == run.end() { Ok((other, owner)) } else { Err(Fault::Damaged) }
        };
        pages.map(neighbour).collect()
    }
}

pub struct Space<'a> {
    pub pages: Pages<'a>,
    pub free: u64,
    /// The free pages that are in long runs.
    pub free_in_long_runs: u64,
    /// The link to each class's first free run.
    pub heads: [u64; CLASSES],
}

impl Space<'_> {
    /// As few runs as it can: the shortest that is known to hold what is left, or else a longest.
    pub fn take(&mut self, mut count: u64, owner: u32) -> Step<Vec<Run>> {
        let mut runs = Vec::new();
        while count > 0 {
            let highest = self.heads.iter().rposition(|head| *head != 0).ok_or(Fault::Damaged)?;
            let classes = (count.ilog2() as usize).min(highest)..=highest;
            let mut found = Err(Fault::Damaged);
            for head in self.heads[classes].iter().filter(|head| **head != 0) {
                found = Ok(self.pages.follow(*head as u32, true)?.0);
                if u64::from(found?.len) >= count {
                    break;
                }
            }
            let whole = found?;
            let run = Run { len: count.min(whole.len.into()) as u32, ..whole };
            self.unlist(whole)?;
            if run != whole {
                self.list(Run { first: run.end(), len: whole.len - run.len })?;
            }
            self.pages.set(run, false, [owner + 1, 0]);
            runs.last().inspect(|last| self.pages.set_link(**last, [owner + 1, run.first + 1]));
            runs.push(run);
            count -= u64::from(run.len);
        }
        Ok(runs)
    }

    pub fn give_back(&mut self, mut run: Run) -> Step<()> {
        for (other, _) in self.pages.neighbours(run)?.into_iter().filter(|(_, owner)| owner.is_none()) {
            self.unlist(other)?;
            run = Run { first: run.first.min(other.first), len: run.len + other.len };
        }
        self.list(run)
    }

    /// The free runs that are not long, the higher classes first.
    pub fn short_runs(&self) -> impl Iterator<Item = Step<Run>> {
        self.heads[..LONG_RUN.ilog2() as usize].iter().rev().flat_map(move |head| {
            let mut next = *head as u32;
            std::iter::from_fn(move || {
                let link = Some(std::mem::take(&mut next)).filter(|link| *link != 0)?;
                Some(self.pages.follow(link, true).inspect(|(_, [_, after])| next = *after).map(|(run, _)| run))
            })
        })
    }

    /// It must have no free neighbour.
    pub fn list(&mut self, run: Run) -> Step<()> {
        let head = std::mem::replace(&mut self.heads[run.class()], u64::from(run.first) + 1) as u32;
        self.redirect(head, 0, 0, run.first + 1)?;
        self.pages.set(run, true, [0, head]);
        self.free += u64::from(run.len);
        self.free_in_long_runs += run.long_pages();
        Ok(())
    }

    fn unlist(&mut self, run: Run) -> Step<()> {
        let (own, head) = (run.first + 1, &mut self.heads[run.class()]);
        let (_, [before, after]) = self.pages.follow(own, true)?;
        if (before == 0) != (*head == u64::from(own)) {
            return Err(Fault::Damaged);
        }
        if before == 0 {
            *head = after.into();
        }
        self.redirect(before, 1, own, after)?;
        self.redirect(after, 0, own, before)?;
        self.free = self.free.checked_sub(run.len.into()).ok_or(Fault::Damaged)?;
        self.free_in_long_runs = self.free_in_long_runs.checked_sub(run.long_pages()).ok_or(Fault::Damaged)?;
        Ok(())
    }

    /// Changes a half of the link of the free run that `link` leads to, if any.
    fn redirect(&self, link: u32, half: usize, from: u32, to: u32) -> Step<()> {
        if link != 0 {
            let (run, mut halves) = self.pages.follow(link, true)?;
            if std::mem::replace(&mut halves[half], to) != from {
                return Err(Fault::Damaged);
            }
            self.pages.set_link(run, halves);
        }
        Ok(())
    }
}
