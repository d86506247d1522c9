//! Runs tasks in a seeded order on virtual time, and records what happens.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use hazel_core::Clock;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::random::{Random, mix};
use crate::totals::{Event, Totals};

/// Far more than any healthy run takes.
const MAX_STEPS: u64 = 2_000_000;
/// Bounds the wait for a moment that does not come.
const AMBUSH_STEPS: u64 = 400;

/// Adds a line to the trace, if there is one.
macro_rules! note {
    ($sim:expr, $($message:tt)*) => {
        if $sim.tracing {
            println!("{:>12.6}  {}", $sim.now().as_secs_f64(), format_args!($($message)*));
        }
    };
}
pub(crate) use note;

/// Whose death ends a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    Gateway,
    /// One of the two gateways of a mirrored volume.
    Machine(usize),
    /// That of this member of a cluster.
    Server(usize),
    /// The network and the nemesis, which outlive every service.
    Nobody,
}

struct Task {
    owner: Owner,
    waker: Waker,
    future: Pin<Box<dyn Future<Output = ()>>>,
}

struct TaskWaker {
    id: u64,
    ready: Arc<Mutex<Vec<u64>>>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let mut ready = self.ready.lock();
        if !ready.contains(&self.id) {
            ready.push(self.id);
        }
    }
}

/// A point in a run that the nemesis can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Moment {
    /// Any task was polled.
    Step,
    Of(Event),
}

struct Ambush {
    moment: Moment,
    left: u64,
    steps_left: u64,
    waker: Waker,
}

pub(crate) struct Sim {
    pub(crate) random: Random,
    pub(crate) tracing: bool,
    now: Cell<Duration>,
    last_id: Cell<u64>,
    tasks: RefCell<FxHashMap<u64, Task>>,
    ready: Arc<Mutex<Vec<u64>>>,
    timers: RefCell<BTreeMap<(Duration, u64), Waker>>,
    ambush: RefCell<Option<Ambush>>,
    totals: RefCell<Totals>,
    hash: Cell<u64>,
    outcome: RefCell<Option<Result<(), String>>>,
}

impl Sim {
    pub(crate) fn new(seed: u64, tracing: bool) -> Self {
        Self {
            random: Random::new(seed),
            tracing,
            now: Cell::default(),
            last_id: Cell::default(),
            tasks: RefCell::default(),
            ready: Arc::default(),
            timers: RefCell::default(),
            ambush: RefCell::default(),
            totals: RefCell::default(),
            hash: Cell::default(),
            outcome: RefCell::default(),
        }
    }

    /// A number that is higher than any before it.
    pub(crate) fn tick(&self) -> u64 {
        self.last_id.update(|id| id + 1);
        self.last_id.get()
    }

    pub(crate) fn now(&self) -> Duration {
        self.now.get()
    }

    pub(crate) fn spawn(&self, owner: Owner, future: impl Future<Output = ()> + 'static) {
        let id = self.tick();
        let waker = Waker::from(Arc::new(TaskWaker { id, ready: self.ready.clone() }));
        waker.wake_by_ref();
        self.tasks.borrow_mut().insert(id, Task { owner, waker, future: Box::pin(future) });
    }

    /// Drops the tasks of `owner` where they stand, except the calling one.
    pub(crate) fn kill(&self, owner: Owner) {
        let doomed: BTreeMap<_, _> =
            self.tasks.borrow_mut().extract_if(|_, task| task.owner == owner).collect();
        drop(doomed);
    }

    /// Runs until the outcome is known.
    pub(crate) fn run(&self) -> Result<(), String> {
        // Some orders are likely only if tasks keep their turn, and others only if they do not.
        let disorder = self.random.pick(&[1, 1, 4, 30]);
        for _ in 0..MAX_STEPS {
            if let Some(outcome) = self.outcome.take() {
                return outcome;
            }
            match self.next_ready(disorder) {
                Some(id) => self.poll(id),
                None => self.advance()?,
            }
        }
        Err("a hang: the services are busy without end".into())
    }

    fn next_ready(&self, disorder: u64) -> Option<u64> {
        let mut ready = self.ready.lock();
        let choices = ready.len().checked_sub(1)? + 1;
        Some(ready.remove(if self.random.one_in(disorder) { self.random.index(choices) } else { 0 }))
    }

    fn poll(&self, id: u64) {
        let Some(mut task) = self.tasks.borrow_mut().remove(&id) else { return };
        self.record(id);
        if task.future.as_mut().poll(&mut Context::from_waker(&task.waker)).is_pending() {
            self.tasks.borrow_mut().insert(id, task);
        }
        self.pass(Moment::Step);
    }

    fn advance(&self) -> Result<(), String> {
        let mut timers = self.timers.borrow_mut();
        let &(deadline, _) = timers.keys().next().ok_or("a hang: every task waits for another")?;
        self.now.set(deadline);
        while let Some(timer) = timers.first_entry().filter(|timer| timer.key().0 == deadline) {
            timer.remove().wake();
        }
        Ok(())
    }

    pub(crate) async fn sleep(&self, duration: Duration) {
        struct Timer<'a>(&'a Sim, (Duration, u64));

        impl Drop for Timer<'_> {
            fn drop(&mut self) {
                self.0.timers.borrow_mut().remove(&self.1);
            }
        }

        if duration.is_zero() {
            return futures_lite::future::yield_now().await;
        }
        let timer = Timer(self, (self.now() + duration, self.tick()));
        poll_fn(|context| {
            if self.now() >= timer.1.0 {
                return Poll::Ready(());
            }
            self.timers.borrow_mut().insert(timer.1, context.waker().clone());
            Poll::Pending
        })
        .await;
    }

    /// Waits until `moment` has come `times` times. Only one task at a time may do so.
    pub(crate) async fn wait_for(&self, moment: Moment, times: u64) {
        let mut armed = false;
        poll_fn(|context| {
            if !std::mem::replace(&mut armed, true) {
                let waker = context.waker().clone();
                self.ambush.replace(Some(Ambush { moment, left: times, steps_left: AMBUSH_STEPS, waker }));
            }
            if self.ambush.borrow().is_none() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    fn pass(&self, moment: Moment) {
        let sprung = self.ambush.borrow_mut().take_if(|ambush| {
            ambush.left -= u64::from(ambush.moment == moment);
            ambush.steps_left -= u64::from(moment == Moment::Step);
            ambush.left == 0 || ambush.steps_left == 0
        });
        if let Some(ambush) = sprung {
            ambush.waker.wake();
        }
    }

    pub(crate) fn count(&self, event: Event) {
        self.totals.borrow_mut().count(event);
        self.pass(Moment::Of(event));
    }

    /// Adds a value to the hash of the run.
    pub(crate) fn record(&self, value: u64) {
        self.hash.update(|hash| mix(hash ^ value).wrapping_add(self.now().subsec_nanos().into()));
    }

    pub(crate) fn results(&self) -> (Totals, u64) {
        (self.totals.take(), self.hash.get())
    }

    /// Ends the run. The first outcome stands.
    pub(crate) fn end(&self, outcome: Result<(), String>) {
        self.outcome.borrow_mut().get_or_insert(outcome);
    }

    pub(crate) fn fail(&self, finding: String) {
        note!(self, "FAILED: {finding}");
        self.end(Err(finding));
    }
}

#[derive(Clone)]
pub(crate) struct VirtualClock(pub(crate) Rc<Sim>);

impl Clock for VirtualClock {
    fn now(&self) -> Duration {
        self.0.now()
    }

    fn sleep(&self, duration: Duration) -> impl Future<Output = ()> {
        self.0.sleep(duration)
    }
}
