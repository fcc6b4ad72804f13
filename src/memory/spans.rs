//! A checked list of spans, seen as one run of bytes.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::runtime::codes::{FERRY_MEMORY_CUDA, FERRY_MEMORY_HOST};
use crate::runtime::{Error, Result};

/// Above any address space, so a longer span is a mistake such as a negative length.
const MAX_LEN: u64 = 1 << 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Host,
    Cuda,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub address: u64,
    pub len: u64,
    pub memory: Memory,
}

#[derive(Clone, Default)]
pub struct Spans {
    /// Each with the offset of its first byte. None is empty, and neighbours in memory are merged.
    runs: SmallVec<[(u64, Span); 1]>,
    /// If the runs are repeated: a base address for each time, the first of which they are listed for.
    bases: Option<Arc<[u64]>>,
    size: u64,
    has_device: bool,
}

impl Spans {
    /// Adds a span at the end.
    ///
    /// # Safety
    /// The memory must stay valid until the request that these spans are given to is complete.
    pub unsafe fn push(&mut self, address: u64, len: u64, memory: u32) -> Result<()> {
        let memory = match memory {
            FERRY_MEMORY_HOST => Memory::Host,
            FERRY_MEMORY_CUDA => Memory::Cuda,
            other => {
                return Err(Error::invalid(format!("memory is {other}, not FERRY_MEMORY_HOST or FERRY_MEMORY_CUDA")));
            }
        };
        if len == 0 {
            return Ok(());
        }
        if address == 0 {
            return Err(Error::invalid(format!("ptr is NULL, but len is {len}")));
        }
        if len > MAX_LEN - self.size || address.checked_add(len).is_none() {
            return Err(Error::invalid(format!("len is {len}, which is more than memory can hold")));
        }
        match self.runs.last_mut() {
            Some((_, last)) if last.memory == memory && last.address + last.len == address => last.len += len,
            _ => self.runs.push((self.size, Span { address, len, memory })),
        }
        self.size += len;
        self.has_device |= memory == Memory::Cuda;
        Ok(())
    }

    /// The same spans at each base in turn, as a paged cache has them in each layer. These are at the first.
    ///
    /// # Safety
    /// As for `push`, of all of them.
    pub unsafe fn at_each(self, bases: Arc<[u64]>) -> Self {
        Self { bases: Some(bases), ..self }
    }

    fn bases(&self) -> &[u64] {
        self.bases.as_deref().unwrap_or(&[0])
    }

    pub fn size(&self) -> u64 {
        self.size * self.bases().len() as u64
    }

    pub fn has_device(&self) -> bool {
        self.has_device
    }

    /// The memory behind `range`, in order. Nothing past the end is ever given out.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = Span> + Clone {
        let (runs, bases, mut left) =
            (&self.runs[..], self.bases(), range.end.min(self.size()).saturating_sub(range.start));
        let (mut base, start) = ((range.start / self.size.max(1)) as usize, range.start % self.size.max(1));
        let mut run = runs.partition_point(|(offset, span)| offset + span.len <= start);
        let mut skipped = runs.get(run).map_or(0, |(offset, _)| start - offset);
        std::iter::from_fn(move || {
            let mut merged = None::<Span>;
            while left > 0 {
                let Span { address, len, memory } = runs[run].1;
                let (address, len) = (address - bases[0] + bases[base] + skipped, left.min(len - skipped));
                match &mut merged {
                    None => merged = Some(Span { address, len, memory }),
                    Some(last) if last.memory == memory && last.address + last.len == address => last.len += len,
                    Some(_) => break,
                }
                (left, skipped) = (left - len, 0);
                (base, run) = if run + 1 == runs.len() { (base + 1, 0) } else { (base, run + 1) };
            }
            merged
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_maps_to_the_addresses_of_its_bytes() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..500 {
            let (mut spans, mut model, mut next) = (Spans::default(), Vec::new(), 1);
            for _ in 0..random.usize(..12) {
                let (address, len) = (next + random.u64(..2) * 9, random.u64(..6));
                // SAFETY: the addresses are only compared.
                unsafe { spans.push(address, len, FERRY_MEMORY_HOST) }.unwrap();
                model.extend(address..address + len);
                next = address + len;
            }
            if random.bool() {
                let bases: Vec<_> = [0].into_iter().chain((0..3).map(|_| random.u64(..3) * (next - 1))).collect();
                model = bases.iter().flat_map(|base| model.iter().map(move |address| base + address)).collect();
                // SAFETY: as above.
                spans = unsafe { spans.at_each(bases.into()) };
            }
            let start = random.usize(..=model.len());
            let end = random.usize(start..model.len() + 5);
            let found: Vec<_> = spans.within(start as u64..end as u64).collect();
            assert!(found.windows(2).all(|pair| pair[0].address + pair[0].len != pair[1].address));
            let addresses: Vec<_> = found.iter().flat_map(|span| span.address..span.address + span.len).collect();
            assert_eq!(addresses, model[start..end.min(model.len())]);
        }
    }
}
