//! Copies chunks from one handle to another, with their records.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::destinations::Allocated;
use super::read::{Read, Wanted};
use super::write::{Change, Write};
use super::{Item, Kv};
use crate::chunks::{Destination, IsIntact, PutMode, Record};
use crate::memory::{Layering, Sink};
use crate::runtime::codes::FERRY_PRIORITY_BULK;
use crate::runtime::{Launch, Operation, Result, Submit};

const COPY: Operation = Operation { name: "copy", flags: 0, priority: FERRY_PRIORITY_BULK };

struct Held {
    memory: Arc<Allocated>,
    layering: Mutex<Option<Layering>>,
}

impl Destination for Held {
    fn room(&self) -> u64 {
        self.memory.room()
    }

    fn likely_size(&self) -> u64 {
        self.memory.likely_size()
    }

    fn accept(&self, record: &Record, is_intact: Option<IsIntact>) -> Result<Arc<dyn Sink>> {
        *self.layering.lock() = record.layering();
        self.memory.accept(record, is_intact)
    }
}

impl Kv {
    pub fn copy(&self, items: Vec<Item>, target: &Self, submit: Submit) -> Result<Launch> {
        let (from, to, open, limit) =
            (self.stack.clone(), target.stack.clone(), target.scope.enter()?, self.max_fetch_bytes);
        self.scope.submit(COPY, submit, items.len(), move |job| async move {
            let held = |_| Arc::new(Held { memory: Allocated::new(limit), layering: Mutex::default() });
            let held: Vec<_> = items.iter().map(held).collect();
            let wanted = items.iter().zip(&held).map(|(item, held)| Wanted::new(item.key.clone(), Some(held.clone())));
            let work = async {
                let mut found = Vec::new();
                let sort = |index, result: Result<u64>| match result {
                    Ok(_) => found.push(index),
                    Err(error) => _ = job.finish(index, Err(error)),
                };
                Read::new(from, job.clone(), wanted.collect()).run(sort).await;
                found.sort_unstable();
                // One put has one layering.
                while let Some(layering) = found.first().map(|index| *held[*index].layering.lock()) {
                    let write = |index: usize| {
                        Write::new(
                            index,
                            items[index].key.clone(),
                            Some(Arc::new(Bytes::from(held[index].memory.take()))),
                        )
                    };
                    let writes =
                        found.extract_if(.., |index| *held[*index].layering.lock() == layering).map(write).collect();
                    let put = Some(PutMode { layering, ..PutMode::default() });
                    let change = Change { request: to.next_request(), job: job.clone(), put };
                    to.write(&change, writes, &|write| _ = job.finish(write.index, write.result)).await;
                }
                Ok(())
            };
            open.scope().unless_closed(work).await
        })
    }
}
