//! The simulator: the real services on one thread, in virtual time, against a faulty store.
//!
//! Tokio's paused clock is the only clock and `fastrand`'s generator the only chance, so a seed replays a run exactly.
//! `FERRY_SIM_SEED` runs one seed, and `FERRY_SIM_REQUESTS` runs seeds until that many requests have been made.

mod bandwidth;
mod checkpoint;
mod files;
mod history;
mod kv;
mod paged;
mod races;
mod store;
mod tiers;
mod usefulness;
mod world;

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::panic::{catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use self::world::World;
use crate::runtime::threads;

const DEFAULT_RUN: Duration = Duration::from_secs(30);
/// In virtual time, far above what all retries and timeouts add up to.
const HANG: Duration = Duration::from_secs(36_000);
const STEPS_PER_CLIENT: usize = 60;
const CALM_SEEDS: u64 = 240;

/// A run in which one of these never happened has not tested what it claims to.
const MUST_OCCUR: &[&str] = &[
    "status OK",
    "status CANCELLED",
    "status TIMEOUT",
    "status CORRUPT",
    "status CONFLICT",
    "status UNAVAILABLE",
    "refused BUSY",
    "breaker open",
    "checkpoint loaded",
    "write raced a rename",
    "write raced a create",
    "flushed",
    "cut off",
    "good chunks fell",
    "offload skipped",
    "compressed",
    "ferry_cache_evictions_total",
    "ferry_cache_repairs_total",
    "ferry_kv_backlog_lost_total",
    "ferry_store_retries_total",
    "ferry_store_hedges_won_total",
    "ferry_store_throttled_total",
    "ferry_store_bulk_pauses_total",
];

#[derive(Debug, Default, PartialEq)]
struct Report {
    /// A digest of every result, and of when it came.
    trace: u64,
    counts: BTreeMap<String, u64>,
}

fn simulate(seed: u64, is_calm: bool, clients: impl AsyncFnOnce(&World)) -> Report {
    fastrand::seed(seed);
    let executor = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    // After a failure, releasing the runtime would wait for tasks that nothing runs any more.
    let world = ManuallyDrop::new(executor.block_on(async { World::new(is_calm, seed.is_multiple_of(3)) }));
    let whole_run = async {
        clients(&world).await;
        world.close().await
    };
    let report = threads::non_blocking(|| executor.block_on(async { timeout(HANG, whole_run).await }));
    report.inspect(|_| drop(ManuallyDrop::into_inner(world))).expect("a request never completed")
}

async fn client(world: &World) {
    for _ in 0..STEPS_PER_CLIENT {
        match fastrand::u8(..100) {
            0 => world.reopen(),
            1 => world.tiers.damage(),
            2..48 => kv::step(world).await,
            48..66 => paged::step(world).await,
            66..89 => files::step(world).await,
            89..93 => _ = races::step(world).await,
            _ => checkpoint::step(world).await,
        }
        if fastrand::bool() {
            sleep(Duration::from_millis(fastrand::u64(..20))).await;
        }
    }
}

fn run(seed: u64) -> Report {
    simulate(seed, false, async |world| {
        join_all((0..fastrand::usize(1..=8)).map(|_| client(world))).await;
        world.calm_down().await;
        kv::audit(world).await;
        paged::audit(world).await;
        files::audit(world).await;
        checkpoint::audit(world).await;
    })
}

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[test]
fn the_services_keep_their_promises_under_faults() {
    if let Some(seed) = variable("FERRY_SIM_SEED") {
        return println!("{:#?}", run(seed));
    }
    let (wanted, began, mut counts) = (variable("FERRY_SIM_REQUESTS"), Instant::now(), BTreeMap::new());
    for (before, seed) in (variable("FERRY_SIM_FIRST_SEED").unwrap_or(0)..).enumerate() {
        let report = catch_unwind(|| run(seed)).unwrap_or_else(|panic| {
            eprintln!("replay this failure with `make sim SEED={seed}`");
            resume_unwind(panic)
        });
        report.counts.into_iter().for_each(|(name, count)| *counts.entry(name).or_default() += count);
        let missing: Vec<_> = MUST_OCCUR.iter().filter(|name| counts.get(**name).is_none_or(|n| *n == 0)).collect();
        assert!(missing.is_empty() || before < 500, "these never occurred: {missing:?}");
        let (requests, took): (u64, _) = (counts["requests"], began.elapsed());
        if missing.is_empty() && wanted.map_or(took >= DEFAULT_RUN, |wanted| requests >= wanted) {
            let rate = requests as f64 / took.as_secs_f64();
            return println!("{counts:#?}\n{requests} requests from {} seeds, {rate:.0} a second", before + 1);
        }
    }
}

#[test]
fn healthy_tiers_serve_what_they_hold() {
    let scenarios = usefulness::SCENARIOS;
    let seeds = variable("FERRY_SIM_SEED").map_or(0..CALM_SEEDS, |seed| seed..seed + 1);
    for seed in seeds {
        let scenario = scenarios[seed as usize % scenarios.len()];
        catch_unwind(|| simulate(seed, true, async |world| scenario(world).await)).unwrap_or_else(|panic| {
            eprintln!("replay this failure with `FERRY_SIM_SEED={seed} cargo test --lib healthy_tiers`");
            resume_unwind(panic)
        });
    }
}

#[test]
fn a_seed_replays_exactly() {
    let reports: Vec<_> = (0..10).map(run).collect();
    // On another thread, so that nothing carries over from the first runs.
    assert_eq!(std::thread::spawn(|| (0..10).map(run).collect::<Vec<_>>()).join().unwrap(), reports);
    assert_ne!(reports[0].trace, reports[1].trace);
}
