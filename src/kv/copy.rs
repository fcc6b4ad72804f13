//! Copies chunks from one handle to another, with their records.

use super::destinations::Allocated;
use super::read::{Read, Wanted};
use super::write::{Change, Write};
use super::{Item, Kv};
use crate::chunks::{PutMode, Record};
use crate::runtime::codes::FERRY_PRIORITY_BULK;
use crate::runtime::{Launch, Operation, Result, Submit};

const COPY: Operation = Operation { name: "copy", flags: 0, priority: FERRY_PRIORITY_BULK };

impl Kv {
    pub fn copy(&self, items: Vec<Item>, target: &Self, submit: Submit) -> Result<Launch> {
        let (from, to, open, limit) =
            (self.stack.clone(), target.stack.clone(), target.scope.enter()?, self.max_fetch_bytes);
        self.scope.submit(COPY, submit, items.len(), move |job| async move {
            let memory: Vec<_> = items.iter().map(|_| Allocated::passing(limit)).collect();
            let wanted = items.iter().zip(&memory).map(|(item, own)| Wanted::new(item.key.clone(), Some(own.clone())));
            let work = async {
                let mut found = Vec::new();
                let sort = |index, result: Result<Record>| match result {
                    Ok(record) => found.push((index, record.layering())),
                    Err(error) => _ = job.finish(index, Err(error)),
                };
                Read::new(from, job.clone(), wanted.collect()).run(sort).await;
                found.sort_unstable_by_key(|(index, _)| *index);
                // One put has one layering.
                while let Some(&(_, layering)) = found.first() {
                    let write = |(index, _): (usize, _)| {
                        Write::new(index, items[index].key.clone(), Some(memory[index].take_content()))
                    };
                    let writes = found.extract_if(.., |(_, own)| *own == layering).map(write).collect();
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
