//! What a client does with the KV connector.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::history::explains;
use super::world::{Memory, World};
use crate::kv::{Items, KeyList, Kv};
use crate::runtime::Status;
use crate::runtime::codes::*;

const KEYS: usize = 12;

fn key(index: usize) -> String {
    format!("chunk-{index}")
}

pub fn key_list(keys: &[String]) -> Arc<KeyList> {
    Arc::new(keys.iter().map(String::as_str).collect())
}

pub fn items(keys: &[String], memory: &[Memory]) -> Items {
    Items { keys: key_list(keys), spans: memory.iter().map(Memory::spans).collect() }
}

pub async fn step(world: &World) {
    let keys: Vec<_> = (0..fastrand::usize(1..=4)).map(|_| key(fastrand::usize(..KEYS))).collect();
    let prefix = [0, 0, FERRY_FLAG_PREFIX][fastrand::usize(..3)];
    let put_flags = [0, 0, FERRY_FLAG_SINGLE_PUT, FERRY_FLAG_CREATE_ONLY][fastrand::usize(..4)];
    match fastrand::u8(..20) {
        0..8 => get(world, &keys, world.largest_chunk(), FERRY_FLAG_ALLOW_SHORT | prefix).await,
        8 => get(world, &keys, fastrand::usize(..world.largest_chunk()), prefix).await,
        9..13 => exists(world, &keys, [0, FERRY_FLAG_PREFETCH][fastrand::usize(..2)] | prefix).await,
        13..19 => put(world, &keys, 0..=world.largest_chunk(), put_flags).await,
        _ => delete(world, &keys).await,
    }
}

pub async fn audit(world: &World) {
    let keys: Vec<_> = (0..KEYS).map(key).collect();
    get(world, &keys, world.largest_chunk(), FERRY_FLAG_ALLOW_SHORT | FERRY_FLAG_PREFIX).await;
    get(world, &keys, world.largest_chunk(), FERRY_FLAG_ALLOW_SHORT).await;
}

pub async fn get(world: &World, keys: &[String], room: usize, flags: u32) {
    let (began, memory): (_, Vec<_>) = (world.history.now(), keys.iter().map(|_| Memory::empty(room)).collect());
    let Some(done) = world.request(&memory, flags, |submit| world.kv().get(items(keys, &memory), submit)).await else {
        return;
    };
    for (index, key) in keys.iter().enumerate() {
        world.history.check_read(key, began, |value| explains(done.item(index), Some(&done.contents[index]), value));
    }
}

async fn exists(world: &World, keys: &[String], flags: u32) {
    let began = world.history.now();
    let Some(done) = world.request(&[], flags, |submit| world.kv().exists(items(keys, &[]), submit)).await else {
        return;
    };
    for (index, key) in keys.iter().enumerate() {
        world.history.check_read(key, began, |value| explains(done.item(index), None, value));
    }
}

pub async fn put(world: &World, keys: &[String], sizes: RangeInclusive<usize>, flags: u32) {
    let values: Vec<_> = keys.iter().map(|_| world.random_chunk(fastrand::usize(sizes.clone()))).collect();
    let (memory, mut began): (Vec<_>, _) = (values.iter().map(|value| Memory::holding(value)).collect(), Vec::new());
    let (kv, failed_flushes) = (world.kv(), world.failed_flushes.get());
    let done = world.request(&memory, flags, |submit| {
        let launch = kv.put(items(keys, &memory), submit)?;
        began.extend(keys.iter().zip(&values).map(|(key, value)| world.history.begin_write(key, Some(value.clone()))));
        Ok(launch)
    });
    let Some(done) = done.await else { return };
    if !is_flushed(world, &kv, failed_flushes).await {
        return;
    }
    for index in (0..keys.len()).filter(|index| done.item(*index).status == Status::Ok) {
        // A retry takes an equal chunk for its own, and only very short ones are ever equal.
        if flags == FERRY_FLAG_CREATE_ONLY && values[index].len() > 4 {
            world.history.check_read(&keys[index], began[index], |value| value.is_none());
        }
        world.history.acknowledge(&keys[index], began[index]);
    }
}

/// A put that is written behind counts as acknowledged once it is flushed. Any client's flush may learn of its loss, so
/// this takes the count of failed flushes from before the put.
pub async fn is_flushed(world: &World, kv: &Kv, failed_flushes: u64) -> bool {
    if world.tiers.is_behind {
        let Some(flush) = world.request(&[], 0, |submit| kv.flush(submit)).await else { return false };
        world.failed_flushes.update(|count| count + u64::from(!flush.is_ok()));
        if world.failed_flushes.get() != failed_flushes {
            return false;
        }
        world.count("flushed");
    }
    true
}

pub async fn delete(world: &World, keys: &[String]) {
    let mut began = Vec::new();
    let done = world.request(&[], 0, |submit| {
        let launch = world.kv().delete(items(keys, &[]), submit)?;
        began.extend(keys.iter().map(|key| world.history.begin_write(key, None)));
        Ok(launch)
    });
    let Some(done) = done.await else { return };
    for index in (0..keys.len()).filter(|index| done.item(*index).status == Status::Ok) {
        world.history.acknowledge(&keys[index], began[index]);
    }
}
