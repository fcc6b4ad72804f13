//! What an engine does with its paged cache. It overwrites all that a restore announces as its own, as soon as it may.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::history::{explains, says};
use super::kv;
use super::kv::key_list;
use super::world::{Memory, TIERS_DIFFER, World};
use crate::kv::Kv;
use crate::kv::paged::{Layout, Prompt};
use crate::memory::Layering;
use crate::runtime::Status;
use crate::runtime::codes::{FERRY_FLAG_PREFIX, FERRY_MEMORY_HOST};

const KEYS: usize = 4;
const LAYERS: usize = 3;
/// Slices straddle the store's parts.
const BLOCK: usize = 29;
const COMPUTED: u8 = 0xc3;

fn chunk_len(world: &World) -> usize {
    2 * LAYERS * 2 * BLOCK * world.scale
}

fn keys(range: Range<usize>) -> Vec<String> {
    range.map(|index| format!("paged-{index}")).collect()
}

pub async fn step(world: &World) {
    let first = fastrand::usize(..KEYS);
    let keys = keys(first..fastrand::usize(first + 1..=KEYS));
    match fastrand::u8(..12) {
        0..6 => restore(world, keys).await,
        6..9 => offload(world, keys).await,
        9 => kv::get(world, &keys, chunk_len(world), FERRY_FLAG_PREFIX).await,
        10 => kv::put(world, &keys[..1], chunk_len(world)..=chunk_len(world), 0).await,
        _ => kv::delete(world, &keys[..1]).await,
    }
}

pub async fn audit(world: &World) {
    restore(world, keys(0..KEYS)).await;
}

/// The memory is by plane, layer and block, and has only the prompt's blocks.
#[derive(Clone)]
struct Cache {
    memory: Memory,
    table: Vec<u32>,
    block: usize,
}

impl Cache {
    fn new(world: &World, content: &[u8]) -> Self {
        let mut table: Vec<_> = (0..2 * (content.len() / chunk_len(world)) as u32).collect();
        fastrand::shuffle(&mut table);
        Self { memory: Memory::contiguous(content), table, block: BLOCK * world.scale }
    }

    fn prompt(&self) -> Prompt {
        let (start, count) = (self.memory.with(|bytes| bytes.as_mut_ptr() as u64), self.table.len());
        let layout = Layout {
            memory: FERRY_MEMORY_HOST,
            layering: Layering { planes: 2, layers: LAYERS, slices: None },
            dtype: None,
            bases: (0..2 * LAYERS).map(|slice| start + (slice * count * self.block) as u64).collect(),
            block_count: count as u64,
            block_tokens: 1,
            chunk_tokens: 2,
            heads: 1,
            head_bytes: self.block as u64,
            block_stride: self.block as u64,
            token_stride: 0,
            head_stride: 0,
            window_tokens: 0,
            opaque_bytes: 0,
        };
        // SAFETY: `World::request` keeps the memory until the run ends.
        unsafe { Prompt::new(layout, &self.table, count / 2) }.unwrap()
    }

    /// For each block of a chunk's layer: where it is in the chunk, and where in memory.
    fn blocks(&self, chunk: usize, layer: usize) -> impl Iterator<Item = [Range<usize>; 2]> {
        [layer, LAYERS + layer].into_iter().flat_map(move |slice| {
            [0, 1].map(|block| {
                [2 * slice + block, slice * self.table.len() + self.table[2 * chunk + block] as usize]
                    .map(|place| place * self.block..(place + 1) * self.block)
            })
        })
    }

    fn read_layer(&self, chunk: usize, layer: usize, content: &mut [u8]) {
        for [to, from] in self.blocks(chunk, layer) {
            self.memory.with(|bytes| content[to].copy_from_slice(&bytes[from]));
        }
    }

    fn compute_layer(&self, chunk: usize, layer: usize) {
        self.blocks(chunk, layer).for_each(|[_, place]| self.memory.with(|bytes| bytes[place].fill(COMPUTED)));
    }
}

async fn restore(world: &World, keys: Vec<String>) {
    let (began, count, cache) =
        (world.history.now(), keys.len(), Cache::new(world, &vec![0; keys.len() * chunk_len(world)]));
    // By layer the good chunks, and by chunk what its layers held when they were announced.
    let seen = Arc::new(Mutex::new((Vec::new(), vec![vec![0; chunk_len(world)]; count])));
    let (engine, own) = (cache.clone(), seen.clone());
    let on_layer = Box::new(move |layer, good| {
        let (goods, contents) = &mut *own.lock();
        let had = goods.last().map_or(count, |(_, good)| *good);
        goods.push((layer, good));
        for (chunk, content) in contents.iter_mut().enumerate().take(had) {
            engine.read_layer(chunk, layer, content);
            (layer..if chunk < good { layer + 1 } else { LAYERS }).for_each(|layer| engine.compute_layer(chunk, layer));
        }
    });
    let submit = |submit| world.kv().restore(key_list(&keys), cache.prompt(), Some(on_layer), submit);
    let Some(done) = world.request(std::slice::from_ref(&cache.memory), 0, submit).await else { return };

    let (announced, contents) = std::mem::take(&mut *seen.lock());
    let (layers, goods): (Vec<_>, Vec<_>) = announced.into_iter().unzip();
    assert!(layers.into_iter().eq(0..LAYERS), "not every layer was announced once, in order");
    assert!(goods.is_sorted_by(|a, b| a >= b) && goods[LAYERS - 1] == done.request.ok_prefix(), "announced {goods:?}");
    assert!(done.contents[0].iter().all(|byte| *byte == COMPUTED), "memory was written after it was announced");
    for (chunk, key) in keys.iter().enumerate() {
        let has_layer = |value: Option<&[u8]>, layer| {
            let (value, mut blocks) = (value.unwrap_or_default(), cache.blocks(chunk, layer));
            blocks.all(|[place, _]| value.get(place.clone()) == Some(&contents[chunk][place]))
        };
        // The layers of a chunk that fails in the end may come from several stores.
        for layer in (0..LAYERS).filter(|layer| chunk < goods[*layer]) {
            world.history.check_read(key, began, |value| has_layer(value, layer));
        }
        let content = (chunk < goods[LAYERS - 1]).then_some(&contents[chunk][..]);
        world.history.check_read(key, began, |value| explains(done.item(chunk), content, value));
        if world.is_calm.get() && says(done.item(chunk), TIERS_DIFFER) {
            let first = OnceCell::new();
            let is_second_content = |value: &[u8]| first.get_or_init(|| value.to_vec()) != value;
            world.history.check_read(key, began, |value| value.is_some_and(is_second_content));
        }
    }
    if goods[0] > goods[LAYERS - 1] {
        world.count("good chunks fell");
    }
}

/// For a calm world. Gives the number of chunks that it stored.
pub async fn offloaded(world: &World, kv: &Kv, keys: &[String]) -> usize {
    let cache = Cache::new(world, &world.random_chunk(keys.len() * chunk_len(world)));
    let submit = |submit| kv.offload(key_list(keys), cache.prompt(), submit);
    let done = world.request(std::slice::from_ref(&cache.memory), 0, submit).await.unwrap();
    (0..keys.len()).filter(|chunk| done.item(*chunk).bytes > 0).count()
}

async fn offload(world: &World, keys: Vec<String>) {
    let (asked, cache) = (world.history.now(), Cache::new(world, &world.random_chunk(keys.len() * chunk_len(world))));
    let value = |chunk| {
        let mut content = vec![0; chunk_len(world)];
        (0..LAYERS).for_each(|layer| cache.read_layer(chunk, layer, &mut content));
        Some(Bytes::from(content))
    };
    let (handle, failed_flushes, mut began) = (world.kv(), world.failed_flushes.get(), Vec::new());
    let done = world.request(std::slice::from_ref(&cache.memory), 0, |submit| {
        let launch = handle.offload(key_list(&keys), cache.prompt(), submit)?;
        began.extend(keys.iter().enumerate().map(|(chunk, key)| world.history.begin_write(key, value(chunk))));
        Ok(launch)
    });
    let Some(done) = done.await else { return };
    let succeeded = (0..keys.len()).filter(|chunk| done.item(*chunk).status == Status::Ok);
    let (skipped, stored): (Vec<_>, Vec<_>) = succeeded.partition(|chunk| done.item(*chunk).bytes == 0);
    for chunk in skipped {
        world.count("offload skipped");
        world.history.check_read_beside(&keys[chunk], asked, began[chunk], |value| value.is_some());
        world.history.end_fill(&keys[chunk], began[chunk]);
    }
    if kv::is_flushed(world, &handle, failed_flushes).await {
        stored.into_iter().for_each(|chunk| world.history.acknowledge(&keys[chunk], began[chunk]));
    }
}
