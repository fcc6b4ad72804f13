//! Restores and offloads a prompt in an engine's paged cache, by its keys and its block table.

mod announce;
mod boundary;
mod layout;
mod offload;
mod restore;
mod verify;

use std::sync::Arc;

pub use self::announce::OnLayer;
use self::announce::{Announcements, Announcer};
pub use self::boundary::Group;
pub use self::layout::{Layout, Prompt, check_layering};
pub use self::offload::ToRewrite;
use self::restore::Restore;
use self::verify::LayeredChunk;
use super::read::Read;
use super::{EXISTS, GET, KeyList, Kv, LIST, MOST_QUICK_KEYS, PUT, READ_FLAGS};
use crate::memory::PendingBuffers;
use crate::runtime::codes::*;
use crate::runtime::{Error, Launch, Operation, Request, Result, Status, Submit};

const RESTORE: Operation = Operation { name: "restore", flags: FERRY_FLAG_CUDA_STREAM | READ_FLAGS, ..GET };
const OFFLOAD: Operation = Operation { name: "offload", flags: FERRY_FLAG_CUDA_STREAM, ..PUT };
const MATCH: Operation = Operation { name: "match", flags: FERRY_FLAG_LOCAL | FERRY_FLAG_PREFETCH, ..EXISTS };
const AWAIT_LAYER: Operation = Operation { name: "await_layer", ..LIST };

impl Kv {
    pub fn find_boundary(&self, groups: Vec<Group>, submit: Submit) -> Result<Launch> {
        let (stack, keys) = (self.stack.clone(), groups.iter().map(|group| group.keys.len()).sum::<usize>());
        let launch = self.scope.submit(MATCH, submit, 2, move |job| async move {
            boundary::find(&stack, &job, &groups).await;
            Ok(())
        })?;
        Ok(if keys <= MOST_QUICK_KEYS { self.ram_first(launch) } else { launch })
    }

    pub fn restore(
        &self,
        keys: Arc<KeyList>,
        prompt: Prompt,
        on_layer: Option<OnLayer>,
        mut submit: Submit,
    ) -> Result<Launch> {
        prompt.check_distinct()?;
        submit.flags |= FERRY_FLAG_PREFIX;
        let (pending, announcements) = (
            PendingBuffers::new(&self.scope, &submit, &prompt.bounds()?)?,
            Announcements::new(prompt.layering().layers),
        );
        let (stack, to_rewrite, announced) = (self.stack.clone(), self.to_rewrite.clone(), announcements.clone());
        let launch = self.scope.submit(RESTORE, submit, keys.len(), move |job| {
            // Out here, so that a request which is stopped before it starts still announces its layers.
            let restore = Restore::new(prompt, keys.len(), Announcer::new(announced, on_layer, job.clone()));
            async move {
                restore.begin(pending.ready(&job).await?);
                let first = restore.prompt.first_chunk();
                let chunks =
                    (first..keys.len()).map(|index| (index, Arc::new(LayeredChunk::new(restore.clone(), index)) as _));
                let read = Read::get(stack, job.clone(), keys.clone(), chunks);
                let on_result = |index: usize, mut result: Result<u64>| {
                    match &mut result {
                        Err(error) if error.status == Status::Corrupt => {
                            to_rewrite.lock().insert(keys[index].to_owned(), (), 0, None)
                        }
                        // It has the right size and another layout, which to an engine is a miss.
                        Err(error)
                            if error.status == Status::SizeMismatch && error.size == restore.prompt.chunk_bytes() =>
                        {
                            (error.status, error.size) = (Status::NotFound, 0)
                        }
                        _ => {}
                    }
                    restore.record(index, result.is_ok());
                    job.finish(index, result);
                };
                (0..first).for_each(|index| on_result(index, Ok(0)));
                tokio::select! {
                    biased;
                    () = read.run(|index, result| on_result(index, result.map(|record| record.size))) => Ok(()),
                    never = restore.give_up_failures() => never,
                }
            }
        })?;
        launch.request.attach(announcements);
        Ok(launch)
    }

    pub fn await_layer(&self, restore: &Request, layer: usize, submit: Submit) -> Result<Launch> {
        let announcements =
            restore.attachment::<Announcements>().ok_or_else(|| Error::invalid("the request is not a restore"))?;
        if layer >= announcements.layers {
            return Err(Error::invalid(format!("there is no layer {layer}: the cache has {}", announcements.layers)));
        }
        self.scope.submit_one(
            AWAIT_LAYER,
            submit,
            move |_| async move { Ok(announcements.wait_for(layer).await as u64) },
        )
    }

    pub fn offload(&self, keys: Arc<KeyList>, prompt: Prompt, submit: Submit) -> Result<Launch> {
        prompt.check_distinct()?;
        if prompt.unwanted(prompt.first_chunk()) != 0 {
            return Err(Error::invalid(format!("chunk {} lacks some of its blocks", prompt.first_chunk())));
        }
        let pending = PendingBuffers::new(&self.scope, &submit, &prompt.bounds()?)?;
        let (stack, to_rewrite) = (self.stack.clone(), self.to_rewrite.clone());
        self.scope.submit(OFFLOAD, submit, keys.len(), move |job| async move {
            (0..prompt.first_chunk()).for_each(|index| _ = job.finish(index, Ok(0)));
            offload::offload(&stack, &job, &keys, &prompt, pending, &to_rewrite).await
        })
    }
}
