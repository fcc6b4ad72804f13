//! How a get with `FERRY_FLAG_PREFIX` uses a link, in virtual time.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::sync::{Mutex, oneshot};
use tokio::time::{Instant, sleep};

use super::kv::items;
use super::world::{Memory, options};
use crate::kv::Kv;
use crate::runtime::codes::FERRY_FLAG_PREFIX;
use crate::runtime::{Delivery, Result, Runtime, Setup, Submit, threads};
use crate::store::{Body, Capabilities, List, Meta, Opener, Page, Payload, Put, Reply, Store, Upload};
use crate::transfer;

const CHUNKS: usize = 32;
const FRAMES: usize = 16;
const FRAME: &[u8] = &[0; 64];
const FRAME_TIME: Duration = Duration::from_millis(3);
const LATENCY: Duration = Duration::from_millis(4);
const DEADLINE: Duration = Duration::from_secs(1);
/// How many chunks a shared link carries by the deadline.
const POSSIBLE: usize = (DEADLINE.as_millis() / FRAME_TIME.as_millis()) as usize / FRAMES;

/// It has every key. Each connection carries a frame in `FRAME_TIME`, or else they all take turns.
#[derive(Clone, Default)]
struct Origin {
    is_shared: Arc<AtomicBool>,
    link: Arc<Mutex<()>>,
}

#[async_trait]
impl Store for Origin {
    fn capabilities(&self) -> Capabilities {
        Capabilities { is_remote: true, ..Capabilities::default() }
    }

    async fn get(&self, _: &str, _: Range<u64>, _: Option<&str>) -> Result<Reply> {
        sleep(LATENCY).await;
        let frame = |origin: Self| async move {
            let _turn = if origin.is_shared.load(Relaxed) { Some(origin.link.lock().await) } else { None };
            sleep(FRAME_TIME).await;
            Ok(Bytes::from_static(FRAME))
        };
        let (size, body) = ((FRAMES * FRAME.len()) as u64, stream::repeat(self.clone()).take(FRAMES).then(frame));
        Ok(Reply { meta: Meta { size, ..Meta::default() }, range: 0..size, body: Body::new(body) })
    }

    async fn head(&self, _: &str) -> Result<Meta> {
        unreachable!()
    }

    async fn put(&self, _: &str, _: Payload, _: &Put) -> Result<String> {
        unreachable!()
    }

    async fn begin_upload(&self, _: &str, _: &Put) -> Result<Arc<dyn Upload>> {
        unreachable!()
    }

    async fn copy(&self, _: &str, _: &Meta, _: &str) -> Result<()> {
        unreachable!()
    }

    async fn delete(&self, _: &str, _: Option<&str>) -> Result<()> {
        unreachable!()
    }

    async fn list(&self, _: &List) -> Result<Page> {
        unreachable!()
    }
}

/// Gets a prompt that it has not seen. Gives the usable chunks, and how long it took.
async fn get(kv: &Kv, flags: u32) -> (usize, Duration) {
    let memory: Vec<_> = (0..CHUNKS).map(|_| Memory::empty(FRAMES * FRAME.len())).collect();
    let keys: Vec<_> = memory.iter().map(|_| fastrand::u64(..).to_string()).collect();
    let ((sender, done), began) = (oneshot::channel(), Instant::now());
    let delivery = Delivery::Callback(Box::new(move |request| _ = sender.send(request.ok_prefix())));
    kv.get(items(&keys, &memory), Submit { flags, timeout: Some(Some(DEADLINE)), delivery, ..Submit::default() })
        .unwrap()
        .start();
    (done.await.unwrap(), began.elapsed())
}

/// One handle, on a link that is shared or not in each phase. A phase has this many batches to learn from, too.
fn check(phases: &[(bool, usize)]) {
    let executor = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let run = async {
        let (layers, origin): ([Setup; 1], _) = ([transfer::set_up], Origin::default());
        let (runtime, own) = (Runtime::on(executor.handle().clone(), options(""), &layers).unwrap(), origin.clone());
        let opener = Opener(Box::new(move |_, _, _| Ok((Arc::new(own.clone()), String::new()))));
        runtime.scope().runtime().attachment(|| opener);
        let kv = Kv::open(&runtime, "mem://origin", options("")).unwrap();
        for &(is_shared, lessons) in phases {
            origin.is_shared.store(is_shared, Relaxed);
            let mut results = Vec::new();
            for _ in 0..lessons + 5 {
                results.push(get(&kv, FERRY_FLAG_PREFIX).await);
            }
            let all_at_once = LATENCY + FRAME_TIME * FRAMES as u32;
            let is_good = |&(usable, took): &(usize, Duration)| {
                if is_shared { usable * 4 >= POSSIBLE * 3 } else { usable == CHUNKS && took <= all_at_once + LATENCY }
            };
            assert!(results[lessons..].iter().all(is_good), "shared: {is_shared}, {results:?}");
        }
    };
    threads::non_blocking(|| executor.block_on(run));
}

#[test]
fn on_a_shared_link_leading_chunks_arrive_by_the_deadline() {
    check(&[(true, 1)]);
}

#[test]
fn where_each_connection_is_capped_all_chunks_go_together() {
    check(&[(false, 0)]);
}

#[test]
fn a_link_that_changes_is_learnt_again() {
    check(&[(false, 0), (true, 1), (false, 3), (true, 1)]);
}
