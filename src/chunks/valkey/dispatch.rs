//! Takes a batch's commands to their servers in pipelines, and again after a redirection or a failure.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use tokio::time::sleep;

use super::Valkey;
use super::commands::{Command, Operation, Outcome, Part, repair};
use super::connection::Connection;
use super::errors::{code, refusal};
use super::node::{Lane, Node};
use super::slots::parse_redirect;
use crate::chunks::breaker::Access;
use crate::chunks::{Record, Reporter, before_reads};
use crate::memory::FRAME;
use crate::runtime::{Error, Job, Result, Retry, Status, in_parallel};

/// A pipeline ends at this many commands or bytes, so that a more urgent one soon has its turn.
const PIPELINE_COMMANDS: usize = 1024;
const PIPELINE_BYTES: u64 = 1 << 20;
/// A pipeline that takes this long has its server probed.
const SUSPECT_AFTER: Duration = Duration::from_secs(1);
const SUSPECT_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// One request's way through the store.
#[derive(Clone)]
pub struct Dispatch {
    pub store: Arc<Valkey>,
    pub access: Access,
    pub job: Job,
    pub reporter: Reporter,
}

/// Commands that may do better on another attempt, each with why this one failed.
type Failed = Vec<(Command, Error)>;

impl Dispatch {
    /// Each server and lane has a window of its own, so that a slow one holds up no other.
    pub async fn run(self, commands: Vec<Command>) -> Result<()> {
        let window = self.store.topology.options.max_connections;
        let queues = self.route(commands).map(|(node, lane, commands)| {
            let this = self.clone();
            let run = move |pipeline| this.clone().run_pipeline(node.clone(), lane, pipeline);
            in_parallel(window, into_pipelines(commands, lane).into_iter().map(run), |()| {})
        });
        try_join_all(queues).await.map(drop)
    }

    /// Keeps the order of each server's commands.
    fn route(&self, commands: Vec<Command>) -> impl Iterator<Item = (Arc<Node>, Lane, Vec<Command>)> + use<> {
        let mut queues = BTreeMap::new();
        for command in commands {
            let node = command.asked.clone().unwrap_or_else(|| self.store.topology.owner(command.names.slot));
            let lane = if command.size <= FRAME { Lane::Small } else { Lane::Large };
            queues.entry((Arc::as_ptr(&node).addr(), lane)).or_insert((node, lane, Vec::new())).2.push(command);
        }
        queues.into_values()
    }

    async fn run_pipeline(self, node: Arc<Node>, lane: Lane, mut left: Vec<Command>) -> Result<()> {
        left.retain(|command| !self.job.is_past_cutoff(command.index));
        if left.is_empty() {
            return Ok(());
        }
        let mut attempts = self.store.retries.begin();
        let work = async {
            let mut failed = self.attempt(node.clone(), lane, std::mem::take(&mut left)).await;
            let mut is_elsewhere = false;
            while let Some((_, worst)) = failed.iter().max_by_key(|(_, error)| error.retry != Retry::Now) {
                if let Err(error) = attempts.after(worst.clone()).await {
                    failed.iter().for_each(|(command, own)| self.finish(command, Err(attempts.counted(own.clone()))));
                    // A server that has redirected them is well.
                    return if is_elsewhere { Ok(()) } else { Err(error) };
                }
                let asks_expiry = !self.store.is_tier;
                let commands = failed
                    .into_iter()
                    .map(|(command, _)| Command { is_repeat: true, asks_expiry, ..command })
                    .collect();
                let routes: Vec<_> = self.route(commands).collect();
                is_elsewhere = routes.iter().all(|route| !Arc::ptr_eq(&route.0, &node));
                let again = routes.into_iter().map(|(node, lane, commands)| self.attempt(node, lane, commands));
                failed = join_all(again).await.into_iter().flatten().collect();
            }
            Ok(())
        };
        if let Err(error) = node.breaker.watch(self.access, &self.job, work).await {
            // A replica may have taken over. `left` holds the commands only if the breaker refused them.
            self.store.topology.refresh_soon();
            left.iter().for_each(|command| self.finish(command, Err(error.clone())));
        }
        Ok(())
    }

    /// Reports the commands that end, and gives back the others.
    async fn attempt(&self, node: Arc<Node>, lane: Lane, commands: Vec<Command>) -> Failed {
        let slot = commands[0].asked.is_none().then_some(commands[0].names.slot);
        let (mut waiting, mut failed) = (VecDeque::from(commands), Failed::new());
        let exchange = async {
            node.breaker.check(self.access)?;
            for command in waiting.iter().filter(|command| command.is_repeat) {
                if let Operation::Get(destination) = &command.operation {
                    destination.settled().await;
                }
            }
            let _permit = node.lanes[lane as usize].acquire(self.job.priority(), 1).await;
            self.before_reads(&mut waiting).await;
            if waiting.is_empty() {
                return Ok(());
            }
            let talk =
                async |connection: &mut Connection| self.exchange(&node, connection, &mut waiting, &mut failed).await;
            node.pool.with_connection(talk).await
        };
        let result = tokio::select! {
            biased;
            result = exchange => result,
            error = self.lost(&node, slot) => Err(error),
        };
        let error = match result {
            Ok(()) => Error::transient("a command before it broke the connection").with_retry(Retry::Now),
            Err(error) => {
                self.store.topology.refresh_soon();
                error.context(node.address())
            }
        };
        for command in waiting {
            self.fail(Command { asked: None, ..command }, error.clone(), &mut failed);
        }
        failed
    }

    /// Ends the gets whose destinations no longer want them.
    async fn before_reads(&self, waiting: &mut VecDeque<Command>) {
        let gets = waiting.iter().filter_map(|command| match &command.operation {
            Operation::Get(destination) => Some((command.index, &**destination)),
            _ => None,
        });
        let ended = before_reads(gets).await;
        waiting.retain(|command| {
            ended.get(&command.index).map(|error| self.finish(command, Err(error.clone()))).is_none()
        });
    }

    /// Resolves when there is no more point in waiting for `node`: it answers no probe, or has lost `slot`.
    async fn lost(&self, node: &Arc<Node>, slot: Option<usize>) -> Error {
        loop {
            sleep(SUSPECT_AFTER).await;
            node.breaker.suspect();
            self.store.topology.refresh_soon();
            for _ in 0..4 {
                sleep(SUSPECT_CHECK_INTERVAL).await;
                if slot.is_some_and(|slot| !Arc::ptr_eq(&self.store.topology.owner(slot), node)) {
                    return Error::transient("its slots have moved").with_retry(Retry::Now);
                }
                if let Err(error) = node.breaker.check(Access::Read) {
                    return error;
                }
            }
        }
    }

    /// Sends all, and then reads the replies: a server holds them meanwhile. Takes from `waiting` each that it settles.
    async fn exchange(
        &self,
        node: &Node,
        connection: &mut Connection,
        waiting: &mut VecDeque<Command>,
        failed: &mut Failed,
    ) -> Result<()> {
        self.store.round_trips.inc();
        if self.store.marks_expiry() && matches!(waiting[0].operation, Operation::Put(..)) {
            connection.learn_clock(&waiting[0].names.chunk).await?;
        }
        let sent = async {
            for (position, command) in waiting.iter_mut().enumerate() {
                if let Some(outcome) = self.store.send(connection, command).await? {
                    return Ok(Some((position, outcome)));
                }
            }
            connection.send().await.map(|()| None)
        };
        match sent.await {
            Ok(None) => {}
            Ok(Some((position, outcome))) => {
                self.settle(node, waiting.remove(position).expect("it was just sent"), outcome, failed);
                return Ok(());
            }
            // The server may have said why before it hung up.
            Err(error) if error.retry == Retry::Now => connection.abandon(),
            Err(error) => return Err(error),
        }
        // Mismatches stay at the front until every reply has been read.
        let mut mismatches = Vec::new();
        while let Some(command) = waiting.get_mut(mismatches.len()) {
            match self.store.receive(connection, command).await.map_err(|error| with_size_hint(error, command))? {
                Outcome::Mismatch(record, error) if command.part == Part::Both => mismatches.push((record, error)),
                outcome => {
                    self.settle(node, waiting.remove(mismatches.len()).expect("it was just read"), outcome, failed)
                }
            }
        }
        for (record, error) in mismatches {
            let outcome = repair(connection, &waiting[0], record, error).await?;
            self.settle(node, waiting.pop_front().expect("each mismatch has its command"), outcome, failed);
        }
        if failed.iter().any(|(_, error)| error.status == Status::Unavailable && error.retry == Retry::Backoff) {
            // After a failover, the same name may lead to another server.
            connection.abandon();
            node.pool.close_idle();
            self.store.topology.refresh_soon();
        }
        Ok(())
    }

    fn settle(&self, node: &Node, mut command: Command, outcome: Outcome, failed: &mut Failed) {
        command.asked = None;
        let error = match outcome {
            Outcome::Done(result) => return self.finish(&command, result),
            // A put may have come between its two parts.
            Outcome::Mismatch(_, error) => {
                command.split();
                error.with_retry(Retry::Backoff)
            }
            Outcome::Then(part) => {
                command.part = part;
                Status::Busy.error("its slot is being moved").with_retry(Retry::Now)
            }
            Outcome::Again => Status::Conflict.error("it kept changing").with_retry(Retry::Now),
            Outcome::Refused(reply) => self.redirect(node, &mut command, &reply).context(node.address()),
        };
        self.fail(command, error, failed);
    }

    /// Acts on `reply` if it is a redirection. Gives the error for the command, in case this was its last attempt.
    fn redirect(&self, node: &Node, command: &mut Command, reply: &str) -> Error {
        let is_moved = code(reply) == "MOVED";
        if command.part == Part::Both && matches!(code(reply), "ASK" | "TRYAGAIN") {
            command.split();
            return refusal(reply).with_retry(Retry::Now);
        }
        let Some(address) = parse_redirect(reply, node.address()).filter(|_| is_moved || code(reply) == "ASK") else {
            return refusal(reply);
        };
        self.store.redirects[usize::from(is_moved)].inc();
        match self.store.topology.redirected(&address, is_moved.then_some(command.names.slot)) {
            Ok(target) => command.asked = (!is_moved).then_some(target),
            Err(error) => return error,
        }
        refusal(reply).with_retry(Retry::Now)
    }

    fn fail(&self, command: Command, error: Error, failed: &mut Failed) {
        if error.retry == Retry::Never { self.finish(&command, Err(error)) } else { failed.push((command, error)) }
    }

    fn finish(&self, command: &Command, result: Result<Record>) {
        let (operation, url) = (command.operation.name(), self.store.topology.options.scope.name());
        let named = |error: Error| error.context(format_args!("{operation} {url}/{}", command.names.chunk));
        self.reporter.report([(command.index, result.map_err(named))]);
    }
}

/// A large command goes alone, and so does one that needs a reply before it is whole.
fn into_pipelines(commands: Vec<Command>, lane: Lane) -> Vec<Vec<Command>> {
    let (mut pipelines, mut bytes) = (Vec::<Vec<Command>>::new(), 0);
    for command in commands {
        let is_alone = lane == Lane::Large || matches!(command.operation, Operation::Put(_, mode) if mode.create_only);
        bytes += command.size;
        match pipelines.last_mut() {
            Some(last) if !is_alone && last.len() < PIPELINE_COMMANDS && bytes <= PIPELINE_BYTES => last.push(command),
            _ => {
                bytes = command.size;
                pipelines.push(vec![command]);
            }
        }
    }
    pipelines
}

/// A server hangs up without a word on a client whose command is over this limit, which is at least 1 MiB.
fn with_size_hint(mut error: Error, command: &Command) -> Error {
    let is_large_put = matches!(&command.operation, Operation::Put(source, _) if source.size() > FRAME);
    if is_large_put && error.retry == Retry::Now {
        error.message += " (if the server is up, its client-query-buffer-limit may be below the chunk's size)";
    }
    error
}
