//! What tiers are for. No store fails here, though a handle's link may be slow, so a cache that is merely safe fails.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join, join_all};
use tokio::time::sleep;

use super::kv::items;
use super::paged;
use super::world::{Memory, World};
use crate::kv::Kv;
use crate::runtime::Status;

/// Many times what a healthy store takes.
const DEADLINE: &str = "timeout=1s";
const SLOW_LINK: &str = "latency=250ms";

pub type Scenario = for<'a> fn(&'a World) -> futures_util::future::LocalBoxFuture<'a, ()>;

pub const SCENARIOS: [Scenario; 8] = [
    |world| Box::pin(a_lazy_batch_on_a_slow_link_holds_up_no_other_get(world)),
    |world| Box::pin(handles_that_miss_together_are_all_served(world)),
    |world| Box::pin(a_get_sees_a_put_that_was_acknowledged_before_it(world)),
    |world| Box::pin(a_put_reaches_every_store(world)),
    |world| Box::pin(offloads_reach_every_store_and_store_each_chunk_once(world)),
    |world| Box::pin(what_is_hot_in_front_stays_behind(world)),
    |world| Box::pin(the_nearest_tier_serves_a_hit(world)),
    |world| Box::pin(what_a_closed_handle_left_is_uploaded_by_another(world)),
];

fn keys(name: &str, count: usize) -> Vec<String> {
    (0..count).map(|index| format!("{name}-{index}")).collect()
}

/// A handle with all the tiers, in an order of its own.
fn stack(world: &World, more: &str) -> Kv {
    world.open_kv(&format!("{} {more}", world.tiers.options()))
}

async fn put(world: &World, kv: &Kv, keys: &[String]) -> Vec<Bytes> {
    let values: Vec<_> = keys.iter().map(|_| world.random_chunk(world.largest_chunk())).collect();
    let memory: Vec<_> = values.iter().map(|value| Memory::holding(value)).collect();
    let done = world.request(&memory, 0, |submit| kv.put(items(keys, &memory), submit)).await.unwrap();
    assert!(done.is_ok() && world.request(&[], 0, |submit| kv.flush(submit)).await.unwrap().is_ok());
    values
}

/// `None` for a miss. `World::request` fails any other status, such as that of a missed deadline.
async fn get(world: &World, kv: &Kv, keys: &[String]) -> Vec<Option<Bytes>> {
    let memory: Vec<_> = keys.iter().map(|_| Memory::empty(world.largest_chunk())).collect();
    let done = world.request(&memory, 0, |submit| kv.get(items(keys, &memory), submit)).await.unwrap();
    let content = |index: usize| (done.item(index).status == Status::Ok).then(|| done.contents[index].clone().into());
    (0..keys.len()).map(content).collect()
}

async fn expect(world: &World, kv: &Kv, keys: &[String], values: &[Bytes]) {
    let found = get(world, kv, keys).await;
    assert!(found.iter().map(Option::as_ref).eq(values.iter().map(Some)), "a get missed what had been put before it");
}

/// Lets fills and other background work end.
async fn rest() {
    sleep(Duration::from_secs(2)).await;
}

async fn expect_in_every_store(world: &World, keys: &[String]) {
    for (url, options) in world.tiers.places().into_iter().chain([(World::LAST_STORE.to_owned(), String::new())]) {
        let (kv, mut names, mut token) = (world.open_url(&url, &options), Vec::new(), None::<String>);
        loop {
            let page = world.request(&[], 0, |submit| kv.list("", token.as_deref(), submit)).await.unwrap();
            let output = page.request.output().unwrap();
            let listed =
                output.entries_as(|entries| entries.iter().map(|entry| entry.name.clone()).collect::<Vec<_>>());
            names.extend(listed.unwrap().iter().map(|name| String::from_utf8_lossy(name).into_owned()));
            let Some(next) = output.data() else { break };
            token = Some(String::from_utf8_lossy(next).into_owned());
        }
        let lacks = |key: &&String| !names.iter().any(|name| name.ends_with(&format!("{key}\0")));
        assert_eq!(keys.iter().find(lacks), None, "a healthy store lacks a chunk: {url}");
    }
}

async fn a_lazy_batch_on_a_slow_link_holds_up_no_other_get(world: &World) {
    let keys = keys("lazy", 24);
    let values = put(world, &world.open_kv(""), &keys).await;
    let (lazy, urgent) = (stack(world, &format!("{SLOW_LINK} max_connections=2")), stack(world, DEADLINE));
    let get_one = async {
        sleep(Duration::from_millis(fastrand::u64(..2000))).await;
        let index = fastrand::usize(..keys.len());
        expect(world, &urgent, &keys[index..=index], &values[index..=index]).await;
    };
    join(expect(world, &lazy, &keys, &values), get_one).await;
}

async fn handles_that_miss_together_are_all_served(world: &World) {
    let keys = keys("shared", fastrand::usize(1..8));
    let values = put(world, &world.open_kv(""), &keys).await;
    let handles: Vec<_> = (0..4).map(|_| stack(world, DEADLINE)).collect();
    join_all(handles.iter().map(|kv| expect(world, kv, &keys, &values))).await;
}

async fn a_get_sees_a_put_that_was_acknowledged_before_it(world: &World) {
    let (keys, slow, other) = (keys("late", 1), stack(world, SLOW_LINK), stack(world, DEADLINE));
    let put_and_get = async {
        sleep(Duration::from_millis(fastrand::u64(..300))).await;
        let values = put(world, &world.open_kv(""), &keys).await;
        expect(world, [&slow, &other][fastrand::usize(..2)], &keys, &values).await;
    };
    join(get(world, &slow, &keys), put_and_get).await;
}

async fn a_put_reaches_every_store(world: &World) {
    let keys = keys("put", fastrand::usize(1..8));
    put(world, &stack(world, ""), &keys).await;
    expect_in_every_store(world, &keys).await;
}

async fn offloads_reach_every_store_and_store_each_chunk_once(world: &World) {
    let (keys, kv) = (keys("offloaded", 6), stack(world, ""));
    let known = fastrand::usize(1..=keys.len());
    paged::offloaded(world, &world.open_kv(""), &keys[..known]).await;
    let stored = join_all((0..fastrand::usize(1..=4)).map(|_| paged::offloaded(world, &kv, &keys))).await;
    assert_eq!(stored.into_iter().sum::<usize>(), keys.len() - known, "a chunk was stored twice");
    rest().await;
    expect_in_every_store(world, &keys).await;
}

async fn what_is_hot_in_front_stays_behind(world: &World) {
    let (hot, kv) = (keys("hot", 3), stack(world, ""));
    let values = put(world, &kv, &hot).await;
    for turn in 0..world.tiers.pages {
        expect(world, &kv, &hot, &values).await;
        put(world, &kv, &keys(&format!("once-{turn}"), 2)).await;
    }
    expect_in_every_store(world, &hot).await;
}

async fn the_nearest_tier_serves_a_hit(world: &World) {
    let (keys, kv) = (keys("near", 3), stack(world, ""));
    let values = put(world, &kv, &keys).await;
    expect(world, &kv, &keys, &values).await;
    let (metrics, nearest) = (world.metrics(), format!(r#"tier="{}""#, world.tiers.nearest()));
    let mut hits =
        metrics.lines().filter(|line| line.starts_with(r#"ferry_kv_tier_items_total{operation="get",result="ok""#));
    assert!(hits.all(|line| line.contains(&nearest) != line.ends_with(" 0")), "a slower tier was asked first");
}

async fn what_a_closed_handle_left_is_uploaded_by_another(world: &World) {
    let (keys, heir) = (keys("left", fastrand::usize(1..8)), stack(world, ""));
    let closed = stack(world, &format!("{SLOW_LINK} write=behind max_backlog=1MiB"));
    let memory: Vec<_> = keys.iter().map(|_| Memory::holding(&world.random_chunk(world.largest_chunk()))).collect();
    assert!(world.request(&memory, 0, |submit| closed.put(items(&keys, &memory), submit)).await.unwrap().is_ok());
    sleep(Duration::from_millis(fastrand::u64(..300))).await;
    closed.close();
    drop(closed);
    rest().await;
    expect_in_every_store(world, &keys).await;
    heir.close();
}
