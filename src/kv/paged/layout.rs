//! An engine's paged KV cache, and where a prompt's chunks are in it.

use std::sync::Arc;

use crate::chunks::Record;
use crate::memory::{Dtype, Layering, SliceLayout, Spans};
use crate::runtime::codes::FERRY_MEMORY_CUDA;
use crate::runtime::codes::FERRY_NO_BLOCK;
use crate::runtime::{Error, Result};

const MAX_LAYERS: usize = 4096;

/// As in `ferry_paged_cache`.
pub struct Layout {
    pub memory: u32,
    pub layering: Layering,
    pub dtype: Option<Dtype>,
    /// Of block 0, by plane and then by layer.
    pub bases: Arc<[u64]>,
    pub block_count: u64,
    pub block_tokens: u64,
    pub chunk_tokens: u64,
    pub heads: u64,
    pub head_bytes: u64,
    pub block_stride: u64,
    pub token_stride: u64,
    pub head_stride: u64,
    pub window_tokens: u64,
    /// The field `block_bytes`.
    pub opaque_bytes: u64,
}

/// A layout, and the blocks of one prompt.
pub struct Prompt {
    layout: Layout,
    block_bytes: u64,
    blocks: Vec<u32>,
    blocks_per_chunk: usize,
    /// How many leading blocks are left alone. In `blocks` the first of the others stands in for them.
    skipped: usize,
}

/// The first chunk that a group needs at the boundary after `chunks`.
pub fn first_needed(chunks: usize, chunk_tokens: u64, window_tokens: u64) -> usize {
    if window_tokens == 0 { 0 } else { chunks.saturating_sub(window_tokens.div_ceil(chunk_tokens) as usize) }
}

pub fn check_layering(planes: u32, layers: u32) -> Result<Layering> {
    let (planes, layers) = (planes as usize, layers as usize);
    if !(1..=2).contains(&planes) || !(1..=MAX_LAYERS).contains(&layers) {
        return Err(Error::invalid(format!(
            "planes is {planes} and layers is {layers}, but must be 1 or 2, and 1 to {MAX_LAYERS}"
        )));
    }
    Ok(Layering { planes, layers, slices: None })
}

impl Layout {
    /// Opaque blocks are counted as one token each, of one head.
    fn flatten(&mut self) {
        if self.opaque_bytes != 0 && self.block_tokens != 0 && self.chunk_tokens.is_multiple_of(self.block_tokens) {
            self.window_tokens = self.window_tokens.div_ceil(self.block_tokens);
            (self.chunk_tokens, self.block_tokens) = (self.chunk_tokens / self.block_tokens, 1);
        }
        if self.opaque_bytes != 0 {
            (self.heads, self.head_bytes) = (1, self.opaque_bytes);
        }
    }

    /// The size of a block in one plane of one layer, if the layout is one that can be served.
    fn block_bytes(&self) -> Result<u64> {
        let Self {
            block_count,
            block_tokens,
            chunk_tokens,
            heads,
            head_bytes,
            block_stride,
            token_stride,
            head_stride,
            ..
        } = *self;
        let sizes = [
            ("block_count", block_count),
            ("block_tokens", block_tokens),
            ("chunk_tokens", chunk_tokens),
            ("heads", heads),
            ("head_bytes", head_bytes),
        ];
        if let Some((name, _)) = sizes.iter().find(|(_, size)| *size == 0) {
            return Err(Error::invalid(format!("{name} is 0")));
        }
        if !chunk_tokens.is_multiple_of(block_tokens) {
            return Err(Error::invalid(format!(
                "chunk_tokens is {chunk_tokens}, which is no multiple of block_tokens, {block_tokens}"
            )));
        }
        let too_large = || Error::invalid("the sizes and strides add up to more than memory can hold");
        let block_bytes = (heads * head_bytes).checked_mul(block_tokens).ok_or_else(too_large)?;
        // The stride of a dimension that has one element means nothing.
        let has_strides = |of_token, of_head| {
            (block_tokens == 1 || token_stride == of_token) && (heads == 1 || head_stride == of_head)
        };
        if !has_strides(heads * head_bytes, head_bytes) && !has_strides(head_bytes, block_tokens * head_bytes) {
            return Err(Error::invalid(format!(
                "with token_stride {token_stride} and head_stride {head_stride}, a block's bytes for one layer are not \
                 contiguous; if K and V are interleaved inside a block, describe them as one plane with wider heads"
            )));
        }
        if block_count > 1 && block_stride < block_bytes {
            return Err(Error::invalid(format!("block_stride is {block_stride}, but a block has {block_bytes} bytes")));
        }
        let extent = block_stride.checked_mul(block_count - 1).and_then(|last| last.checked_add(block_bytes));
        let chunk = block_bytes
            .checked_mul(chunk_tokens / block_tokens)
            .and_then(|slice| slice.checked_mul(self.bases.len() as u64));
        let fits = |size: Option<u64>| size.is_some_and(|size| size <= 1 << 40);
        if fits(extent) && fits(chunk) { Ok(block_bytes) } else { Err(too_large()) }
    }
}

impl Prompt {
    /// Blocks past those of the last chunk are ignored.
    ///
    /// # Safety
    /// The layout's memory must stay valid until the request that this is given to is complete.
    pub unsafe fn new(mut layout: Layout, blocks: &[u32], chunks: usize) -> Result<Self> {
        layout.flatten();
        let (block_bytes, blocks_per_chunk) =
            (layout.block_bytes()?, (layout.chunk_tokens / layout.block_tokens) as usize);
        let needed = chunks * blocks_per_chunk;
        let short = || {
            Error::invalid(format!("{chunks} chunks need {needed} blocks, but the block table has {}", blocks.len()))
        };
        let mut blocks = blocks.get(..needed).ok_or_else(short)?.to_vec();
        let mut skipped = first_needed(chunks, layout.chunk_tokens, layout.window_tokens) * blocks_per_chunk;
        skipped += blocks[skipped..].iter().take_while(|block| **block == FERRY_NO_BLOCK).count();
        let is_outside = |(_, block): &(usize, &u32)| u64::from(**block) >= layout.block_count;
        if let Some((at, block)) = blocks.iter().enumerate().skip(skipped).find(is_outside) {
            return Err(Error::invalid(format!(
                "entry {at} of the block table is {block}, but block_count is {}",
                layout.block_count
            )));
        }
        let Layout { chunk_tokens: tokens, heads, head_bytes, dtype, .. } = layout;
        let head_tokens = if heads == 1 || layout.head_stride == head_bytes { 1 } else { layout.block_tokens };
        layout.layering.slices = Some(SliceLayout { tokens, heads, head_bytes, head_tokens, dtype });
        if let Some(&first) = blocks.get(skipped) {
            blocks[..skipped].fill(first);
        }
        Ok(Self { layout, block_bytes, blocks, blocks_per_chunk, skipped })
    }

    /// The chunks before it are not moved.
    pub fn first_chunk(&self) -> usize {
        self.skipped / self.blocks_per_chunk
    }

    /// How many bytes at the start of each of a chunk's slices must not be written.
    pub fn unwanted(&self, chunk: usize) -> u64 {
        self.skipped.saturating_sub(chunk * self.blocks_per_chunk) as u64 * self.block_bytes
    }

    /// Where two blocks share memory, a restore would write over one after it has been announced. An offload would
    /// store garbage, such as the null block that a sliding window leaves in a table.
    pub fn check_distinct(&self) -> Result<()> {
        let (mut blocks, mut bases) = (self.blocks[self.skipped..].to_vec(), self.layout.bases.to_vec());
        blocks.sort_unstable();
        if let Some(pair) = blocks.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::invalid(format!("block {} is in the block table twice", pair[0])));
        }
        bases.sort_unstable();
        match bases.windows(2).find(|pair| pair[0] != 0 && pair[1] - pair[0] < self.block_bytes) {
            Some(pair) => Err(Error::invalid(format!(
                "the bases {:#x} and {:#x} overlap: a block has {} bytes",
                pair[0], pair[1], self.block_bytes
            ))),
            None => Ok(()),
        }
    }

    pub fn layering(&self) -> Layering {
        self.layout.layering
    }

    pub fn is_on_device(&self) -> bool {
        self.layout.memory == FERRY_MEMORY_CUDA
    }

    pub fn slice_len(&self) -> u64 {
        self.block_bytes * self.blocks_per_chunk as u64
    }

    pub fn chunk_bytes(&self) -> u64 {
        self.slice_len() * self.layout.bases.len() as u64
    }

    /// `SizeMismatch` if a stored chunk cannot go into these blocks, because of its size or of its layout.
    pub fn check_fit(&self, record: &Record) -> Result<()> {
        let misfit = || Error::size_mismatch(record.size, self.chunk_bytes());
        match record.layering() {
            _ if record.size != self.chunk_bytes() => Err(misfit()),
            Some(stored) if stored.contradicts(self.layering()) => Err(Error {
                message: format!("it was stored as [{stored}], but this cache has [{}]", self.layering()),
                ..misfit()
            }),
            _ => Ok(()),
        }
    }

    /// For each plane of each layer, one span around all the blocks. It is for checking the memory, not for copying.
    pub fn bounds(&self) -> Result<Vec<Spans>> {
        let blocks = &self.blocks[self.skipped..];
        let (Some(first), Some(last)) = (blocks.iter().min(), blocks.iter().max()) else {
            return Ok(Vec::new());
        };
        let [start, end] = [first, last].map(|block| u64::from(*block) * self.layout.block_stride);
        let around = |(index, base): (usize, &u64)| {
            let mut spans = Spans::default();
            // SAFETY: promised to `new`.
            let pushed = unsafe {
                spans.push(
                    if *base == 0 { 0 } else { base.saturating_add(start) },
                    end - start + self.block_bytes,
                    self.layout.memory,
                )
            };
            pushed.map(|()| spans).map_err(|error| error.context(format_args!("bases[{index}]")))
        };
        self.layout.bases.iter().enumerate().map(around).collect()
    }

    /// Only after `bounds` has succeeded.
    pub fn spans(&self, chunk: usize) -> Spans {
        let (mut spans, Layout { memory, block_stride, bases, .. }) = (Spans::default(), &self.layout);
        // SAFETY: promised to `new`.
        unsafe {
            for block in &self.blocks[chunk * self.blocks_per_chunk..][..self.blocks_per_chunk] {
                let address = bases[0] + u64::from(*block) * block_stride;
                spans.push(address, self.block_bytes, *memory).expect("it is within the bounds");
            }
            spans.at_each(bases.clone())
        }
    }
}
