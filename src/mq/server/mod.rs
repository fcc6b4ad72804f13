//! The answering side: its set-up, and starting its threads.

mod call;
mod outbox;
mod pool;
mod router;
mod server_loop;

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;

pub use self::call::MqCall;
use self::outbox::Outbox;
use self::pool::Pool;
use self::router::{Lane, Route, Router};
use self::server_loop::ServerLoop;
use super::budget::{Gauges, Quota};
use super::protocol::Type;
use super::transport::{Clients, Endpoint, Socket, inproc, new_context};
use super::{MAX_PAYLOADS, Settings};
use crate::runtime::{Error, Guard, Options, Result, Scope, Status, threads};

const MAX_POOL_THREADS: usize = 1024;

/// Answers the call before it returns, or keeps a clone and answers later.
pub type Handler = Box<dyn Fn(&Arc<MqCall>) + Send + Sync>;

struct PoolPlan {
    name: String,
    threads: usize,
    affinity: bool,
}

struct HandlerPlan {
    kind: Type<'static>,
    payload_count: usize,
    pool: Option<String>,
    handler: Handler,
}

#[derive(Default)]
struct Plan {
    pools: Vec<PoolPlan>,
    handlers: Vec<HandlerPlan>,
}

/// Where the server's thread, which holds the socket from the start, gets its orders.
enum Order {
    Start(mpsc::Sender<Result<()>>, Plan),
    Close,
}

pub struct Server {
    scope: Arc<Scope>,
    url: String,
    settings: Settings,
    /// `None` once the server has started or closed.
    plan: Arc<Mutex<Option<Plan>>>,
    orders: mpsc::Sender<Order>,
}

/// The bound socket. The name goes first, and the context last, once the socket has lingered.
struct Listener {
    _claim: Option<inproc::BoundName>,
    clients: Clients,
    _context: zmq::Context,
}

impl Server {
    pub fn open(runtime: &Arc<Scope>, url: &str, mut options: Options) -> Result<Self> {
        let runtime = &runtime.labelled(&mut options)?;
        let linger = options.duration("linger", Duration::from_secs(1))?;
        let max_clients = options.count("max_clients", 4096, 1..=1 << 20)?;
        let max_unread = options.count("max_unread", 65536, 16..=1 << 24)?;
        let may_be_exposed = options.flag("allow_unauthenticated", false)?;
        let settings = Settings::finish(options)?;
        let endpoint = Endpoint::parse(url)?;
        let _open = runtime.enter()?;
        let context = new_context()?;
        let mut socket = Socket::server(&context, settings.dead_after, linger)?;
        let (url, claim) = endpoint
            .bind(&mut socket, &context, may_be_exposed)
            .map_err(|error| error.context(format_args!("binding {endpoint}")))?;
        let gauges = Gauges::new(&runtime.runtime().metrics, "server");
        let clients = Clients::new(socket, settings, settings.intake(&gauges.bytes), max_clients, max_unread);
        let listener = Listener { _claim: claim, clients, _context: context };

        let scope = runtime.child("mq", url.clone(), None)?;
        let (guard, plan) = (scope.enter()?, Arc::new(Mutex::new(Some(Plan::default()))));
        let (orders, ordered) = mpsc::channel();
        let (own_guard, unstarted) = (guard.clone(), plan.clone());
        threads::spawn("ferry-mq-server", move || {
            threads::non_blocking(|| {
                if let Ok(Order::Start(started, plan)) = ordered.recv() {
                    return start(&own_guard, settings, &gauges, listener, plan, started);
                }
                drop(ordered);
                // The handlers' destructors run before close returns, and outside the lock.
                let plan = unstarted.lock().take();
                drop((plan, listener));
            })
        })?;
        let (closing, close) = (scope.clone(), orders.clone());
        guard.spawn(async move {
            closing.closing().await;
            let _ = close.send(Order::Close);
        });
        Ok(Self { scope, url, settings, plan, orders })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn add_pool(&self, name: &str, threads: usize, affinity: bool) -> Result<()> {
        if !(1..=MAX_POOL_THREADS).contains(&threads) {
            return Err(Error::invalid(format!("a pool has 1 to {MAX_POOL_THREADS} threads, not {threads}")));
        }
        self.amend(|plan| {
            if plan.pools.iter().any(|pool| pool.name == name) {
                return Err(Status::Conflict.error(format!("there already is a pool '{name}'")));
            }
            plan.pools.push(PoolPlan { name: name.to_owned(), threads, affinity });
            Ok(())
        })
    }

    pub fn add_handler(&self, name: &str, payload_count: usize, pool: Option<&str>, handler: Handler) -> Result<()> {
        let kind = self.settings.dialect.resolve(name)?;
        if payload_count > MAX_PAYLOADS {
            return Err(Error::invalid(format!("{payload_count} payloads are above the limit of {MAX_PAYLOADS}")));
        }
        kind.check_count(payload_count)?;
        // A handler that is refused is destroyed outside the lock.
        let mut new = Some(HandlerPlan { kind: kind.clone(), payload_count, pool: pool.map(str::to_owned), handler });
        self.amend(|plan| {
            if plan.handlers.iter().any(|other| other.kind.id == kind.id) {
                return Err(Status::Conflict.error(format!("{kind} already has a handler")));
            }
            plan.handlers.extend(new.take());
            Ok(())
        })
    }

    /// A set-up that is refused can be amended and tried again.
    pub fn start(&self) -> Result<()> {
        let (started, outcome) = mpsc::channel();
        let _open = self.scope.enter()?;
        let plan = {
            let mut plan = self.plan.lock();
            plan.as_ref().ok_or_else(|| self.too_late())?.validate()?;
            plan.take().unwrap_or_default()
        };
        let _ = self.orders.send(Order::Start(started, plan));
        outcome.recv().unwrap_or_else(|_| Err(self.too_late()))
    }

    pub fn close(&self) -> Status {
        self.scope.close()
    }

    fn amend(&self, change: impl FnOnce(&mut Plan) -> Result<()>) -> Result<()> {
        let _open = self.scope.enter()?;
        change(self.plan.lock().as_mut().ok_or_else(|| self.too_late())?)
    }

    fn too_late(&self) -> Error {
        self.scope.enter().err().unwrap_or_else(|| Error::invalid("the server has already started"))
    }
}

impl Plan {
    fn validate(&self) -> Result<()> {
        if self.handlers.is_empty() {
            return Err(Error::invalid("the server has no handlers"));
        }
        let lacks_pool = |handler: &&HandlerPlan| handler.pool.is_some() && self.pool_of(handler).is_none();
        match self.handlers.iter().find(lacks_pool) {
            Some(HandlerPlan { kind, pool: Some(pool), .. }) => {
                Err(Error::invalid(format!("the handler of {kind} needs pool '{pool}', which was not added")))
            }
            _ => Ok(()),
        }
    }

    fn pool_of(&self, handler: &HandlerPlan) -> Option<usize> {
        self.pools.iter().position(|pool| Some(&pool.name) == handler.pool.as_ref())
    }
}

/// Starts the other threads, reports how that went, and serves until the scope closes.
fn start(
    guard: &Guard,
    settings: Settings,
    gauges: &Gauges,
    listener: Listener,
    mut plan: Plan,
    started: mpsc::Sender<Result<()>>,
) {
    let prepare = || {
        let outbox = Outbox::new(guard, settings)?;
        let start_pool = |pool: &PoolPlan| {
            Pool::start(guard, pool.threads, pool.affinity, || Quota::new(&settings, gauges), &outbox)
        };
        let pools = plan.pools.iter().map(start_pool).collect::<Result<Vec<_>>>()?;
        let mut routes = HashMap::new();
        for handler in std::mem::take(&mut plan.handlers) {
            let lane = plan.pool_of(&handler).map_or_else(|| Lane::Inline(Quota::new(&settings, gauges)), Lane::Pool);
            let HandlerPlan { kind, payload_count, handler, .. } = handler;
            routes.insert(kind.id.clone(), Arc::new(Route { kind, payload_count, lane, handler }));
        }
        ServerLoop::new(Router::new(listener, routes, pools, outbox.clone(), gauges.bytes.clone()), outbox)
    };
    match prepare() {
        Ok(server_loop) => {
            let _ = started.send(Ok(()));
            server_loop.serve();
        }
        Err(error) => {
            guard.scope().begin_close();
            let _ = started.send(Err(error));
        }
    }
}
