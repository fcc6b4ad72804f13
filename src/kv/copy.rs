//! Copies chunks from one handle to another, with their records.

use super::destinations::Allocated;
use super::read::Read;
use super::write::{Change, Write};
use super::{Items, Kv};
use crate::chunks::{PutMode, Record};
use crate::runtime::codes::FERRY_PRIORITY_BULK;
use crate::runtime::{Launch, Operation, Result, Submit};

const COPY: Operation = Operation { name: "copy", flags: 0, priority: FERRY_PRIORITY_BULK };

impl Kv {
    pub fn copy(&self, Items { keys, .. }: Items, target: &Self, submit: Submit) -> Result<Launch> {
        let (from, to, open, limit) =
            (self.stack.clone(), target.stack.clone(), target.scope.enter()?, self.max_fetch_bytes);
        self.scope.submit(COPY, submit, keys.len(), move |job| async move {
            let memory: Vec<_> = keys.iter().map(|_| Allocated::passing(limit)).collect();
            let read =
                Read::get(from, job.clone(), keys.clone(), memory.iter().map(|own| own.clone() as _).enumerate());
            let work = async {
                let mut found = Vec::new();
                let sort = |index, result: Result<Record>| match result {
                    Ok(record) => found.push((index, record.layering())),
                    Err(error) => _ = job.finish(index, Err(error)),
                };
                read.run(sort).await;
                found.sort_unstable_by_key(|(index, _)| *index);
                // One put has one layering.
                while let Some(&(_, layering)) = found.first() {
                    let write = |(index, _): (usize, _)| {
                        Write::new(index, keys[index].to_owned(), Some(memory[index].take_content()))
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
