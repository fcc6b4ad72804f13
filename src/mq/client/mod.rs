//! The calling side. One thread owns the socket and also polls the calls' futures, which saves two thread hops.

mod driver;
mod link;
mod requests;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use self::driver::Driver;
use self::link::Link;
use super::budget::{Charge, Gauges, Quota};
use super::protocol::{Type, reply};
use super::transport::{Endpoint, Message, Signal};
use super::{MAX_PAYLOADS, Settings};
use crate::memory::allocate;
use crate::runtime::codes::FERRY_PRIORITY_GET;
use crate::runtime::{Error, Launch, Operation, Options, Output, Result, Scope, Status, Submit, threads};

const CALL: Operation = Operation { name: "call", flags: 0, priority: FERRY_PRIORITY_GET };

/// Takes a call's reply, or the reason that none will come.
type Answer = oneshot::Sender<Result<Message>>;

/// A call that has not been handed to the socket.
struct Unsent {
    /// The type and the payloads.
    frames: Vec<Vec<u8>>,
    charge: Option<Charge>,
    answer: Answer,
}

/// New calls, each with the future that supervises its request. `None` once the thread has ended.
type Inbox = Mutex<Option<Vec<(Unsent, BoxFuture<'static, ()>)>>>;

pub struct Client {
    scope: Arc<Scope>,
    settings: Settings,
    quota: Quota,
    inbox: Arc<Inbox>,
    signal: Arc<Signal>,
}

impl Client {
    pub fn open(runtime: &Arc<Scope>, url: &str, mut options: Options) -> Result<Self> {
        let runtime = &runtime.labelled(&mut options)?;
        let timeout = options.time_limit("timeout", Some(Duration::from_secs(60)))?;
        let connect_timeout = options.period("connect_timeout", Duration::from_secs(10))?;
        let settings = Settings::finish(options)?;
        let endpoint = Endpoint::parse(url)?;
        endpoint.check_connectable()?;

        let scope = runtime.child("mq", endpoint.to_string(), timeout)?;
        let (guard, metrics) = (scope.enter()?, &scope.runtime().metrics);
        let (inbox, signal) = (Arc::new(Mutex::new(Some(Vec::new()))), Signal::new()?);
        let gauges = Gauges::new(metrics, "client");
        let link = Link::new(endpoint, settings, settings.intake(&gauges.bytes), &signal)?;
        let driver = Driver::new(guard.clone(), link, inbox.clone(), signal.clone(), connect_timeout);
        threads::spawn("ferry-mq-client", move || driver.run(settings.spin))?;
        signal.raise_on_close(&guard);
        let quota = Quota::new(&settings, &gauges);
        Ok(Self { scope, settings, quota, inbox, signal })
    }

    pub fn call(&self, name: &str, payloads: &[&[u8]], submit: Submit) -> Result<Launch> {
        let (settings, scope) = (self.settings, self.scope.clone());
        if scope.is_closed() {
            // CLOSED comes before any other refusal.
            scope.enter()?;
        }
        let kind = settings.dialect.resolve(name)?;
        if payloads.len() > MAX_PAYLOADS {
            return Err(Error::invalid(format!("{} payloads are above the limit of {MAX_PAYLOADS}", payloads.len())));
        }
        let size = payloads.iter().map(|payload| payload.len()).sum();
        settings.check_size("the call", size)?;
        kind.check_payloads(payloads)?;
        let (slot, charge) = self.quota.admit(size)?;
        let copies = payloads.iter().map(|payload| allocate::copy_of(payload));
        let frames = [Ok(kind.id.frame())].into_iter().chain(copies).collect::<Result<_>>()?;

        let (answer, answered): (Answer, _) = oneshot::channel();
        let launch = self.scope.submit_one(CALL, submit, move |job| async move {
            let _slot = slot;
            let reply = answered.await.unwrap_or_else(|_| Err(Status::Closed.error("the client has stopped")));
            let output = reply.and_then(|reply| read_reply(&settings, &kind, &reply));
            let output = output.map_err(|error| error.context(format_args!("{kind} on {}", scope.name())))?;
            let size = output.data().map_or(0, <[u8]>::len);
            job.set_output(output);
            Ok(size as u64)
        })?;

        let unsent = Unsent { frames, charge: Some(charge), answer };
        let (inbox, signal, tokio) = (self.inbox.clone(), self.signal.clone(), self.scope.runtime().tokio().clone());
        Ok(launch.on(move |work| {
            match &mut *inbox.lock() {
                Some(calls) => calls.push((unsent, work)),
                None => drop(tokio.spawn(work)),
            }
            signal.raise();
        }))
    }

    pub fn close(&self) -> Status {
        self.scope.close()
    }
}

fn read_reply(settings: &Settings, kind: &Type, reply: &Message) -> Result<Output> {
    if reply.skipped > 0 {
        settings.check_size("the reply", reply.payload_size())?;
        return Err(Status::Corrupt.error("the reply is too large to hold"));
    }
    let Some(value) = reply::read(settings.dialect, kind, &reply.frames)? else { return Ok(Output::default()) };
    settings.check_size("the reply", value.len())?;
    Ok(Output::default().with_data(allocate::copy_of(value)?))
}
