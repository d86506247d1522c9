//! The event loop of one thread.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use async_task::Task;
use slab::Slab;

use crate::StartError;
use crate::inbox::{Inbox, Job};
use crate::polling::Polling;
use crate::ring::Ring;
use crate::timers::Timers;

/// Bounds how long tasks that keep each other busy can hold up I/O, timers and other threads' wakes.
const POLLS_PER_TICK: usize = 512;

thread_local! {
    static CURRENT: RefCell<Option<Rc<Runtime>>> = const { RefCell::new(None) };
}

pub(crate) struct Runtime {
    pub(crate) ring: Rc<Ring>,
    pub(crate) timers: Rc<Timers>,
    inbox: Arc<Inbox>,
    ready: RefCell<VecDeque<Job>>,
    /// A waker for each task whose future still exists, so that shutdown can reach them all.
    tasks: RefCell<Slab<Waker>>,
    /// Those waiting in [`before_sleep`], and how many times such waiters have been released.
    lull_waiters: RefCell<Vec<Waker>>,
    lulls: Cell<u64>,
    /// Those to wake once this tick's I/O has been submitted.
    next_tick: RefCell<Vec<Waker>>,
}

pub(crate) fn try_current() -> Option<Rc<Runtime>> {
    CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
}

pub(crate) fn current() -> Rc<Runtime> {
    try_current().expect("this must run inside `block_on` or on a `Worker`")
}

/// Checks that this process may use io_uring, without running anything.
pub fn probe() -> Result<(), StartError> {
    Ring::new().map(drop)
}

/// Runs `future` on a new runtime on this thread.
///
/// Before it returns, the remaining tasks are dropped and their operations are cancelled and waited for, so
/// their buffers and descriptors are released. A panic in any task ends the runtime in the same way, and
/// then continues in the caller.
pub fn block_on<T>(future: impl Future<Output = T>) -> Result<T, StartError> {
    run(future, None)
}

/// As [`block_on`]. Without `polling`, the thread sleeps whenever it has nothing to do.
pub(crate) fn run<T>(future: impl Future<Output = T>, mut polling: Option<Polling>) -> Result<T, StartError> {
    let entered = Entered::new()?;
    let runtime = &entered.0;
    spawn(Arc::clone(&runtime.inbox).listen()).detach();

    let main = Arc::new(MainWaker { inbox: Arc::clone(&runtime.inbox), queued: AtomicBool::new(false) });
    let waker = Waker::from(Arc::clone(&main));
    let mut future = pin!(future);
    waker.wake_by_ref();
    loop {
        for job in std::iter::from_fn(|| runtime.next_job()).take(POLLS_PER_TICK) {
            match job {
                Job::Task(task) => drop(task.run()),
                Job::Main => {
                    // A swap, to see what was written before any wake that found the flag still set.
                    main.queued.swap(false, Ordering::AcqRel);
                    if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                        return Ok(output);
                    }
                }
            }
        }
        runtime.end_tick(polling.as_mut());
    }
}

/// Starts a task on this thread, behind those that are ready. Dropping the [`Task`] cancels it.
pub fn spawn<T: 'static>(future: impl Future<Output = T> + 'static) -> Task<T> {
    let runtime = current();
    let inbox = Arc::clone(&runtime.inbox);
    let key = runtime.tasks.borrow_mut().insert(Waker::noop().clone());
    let future = Listed { future, _listing: Listing { runtime: Rc::clone(&runtime), key } };
    let (runnable, task) = async_task::spawn_local(future, move |task| schedule(&inbox, Job::Task(task)));
    runtime.tasks.borrow_mut()[key] = runnable.waker();
    runtime.ready.borrow_mut().push_back(Job::Task(runnable));
    task
}

/// Resolves once no other task is ready, just before the loop submits: the moment to send a tick's replies
/// together. On a thread that never runs out of ready tasks, it resolves in the next tick.
pub async fn before_sleep() {
    let runtime = current();
    let seen = runtime.lulls.get();
    poll_fn(|cx| {
        if runtime.lulls.get() != seen {
            return Poll::Ready(());
        }
        runtime.lull_waiters.borrow_mut().push(cx.waker().clone());
        Poll::Pending
    })
    .await;
}

/// Wakes a task in the next tick, so that what it has sent or started goes out before it does more.
pub fn wake_next_tick(waker: &Waker) {
    current().next_tick.borrow_mut().push(waker.clone());
}

fn schedule(owner: &Arc<Inbox>, job: Job) {
    match try_current() {
        Some(runtime) if Arc::ptr_eq(&runtime.inbox, owner) => runtime.ready.borrow_mut().push_back(job),
        _ => owner.push(job),
    }
}

impl Runtime {
    fn pop_ready(&self) -> Option<Job> {
        self.ready.borrow_mut().pop_front()
    }

    fn next_job(&self) -> Option<Job> {
        self.pop_ready().or_else(|| {
            self.release_lull_waiters();
            self.pop_ready()
        })
    }

    fn release_lull_waiters(&self) {
        self.lulls.set(self.lulls.get() + 1);
        let mut waiters = self.lull_waiters.take();
        waiters.drain(..).for_each(Waker::wake);
        self.lull_waiters.replace(waiters);
    }

    /// Submits, polls or sleeps if there is nothing to do, and queues whatever became ready.
    fn end_tick(&self, mut polling: Option<&mut Polling>) {
        // Some are left only if the tick ran out of polls.
        self.release_lull_waiters();
        let is_idle = || self.ready.borrow().is_empty() && self.next_tick.borrow().is_empty();
        while is_idle()
            && polling.as_mut().is_some_and(|polling| polling.idle(Instant::now(), self.ring.awaits_disk()))
        {
            self.exchange(Some(Duration::ZERO));
            if !is_idle() {
                return polling.into_iter().for_each(|polling| polling.busy(self.timers.now()));
            }
            std::thread::yield_now();
        }
        let sleeps = is_idle() && self.inbox.try_sleep();
        self.exchange(if sleeps { self.timers.until_next() } else { Some(Duration::ZERO) });
        polling.into_iter().for_each(|polling| polling.busy(self.timers.now()));
    }

    /// Submits, waits for up to `limit`, and queues whatever became ready.
    fn exchange(&self, limit: Option<Duration>) {
        self.ring.enter(limit);
        self.inbox.collect(&mut self.ready.borrow_mut());
        self.ring.reap();
        self.timers.advance();
        self.next_tick.borrow_mut().drain(..).for_each(Waker::wake);
    }

    /// Drops every task's future here, on the only thread that may.
    fn drop_tasks(&self) {
        let wakers: Vec<_> = self.tasks.borrow().iter().map(|(_, waker)| waker.clone()).collect();
        wakers.into_iter().for_each(Waker::wake);
        while !self.tasks.borrow().is_empty() {
            self.inbox.collect(&mut self.ready.borrow_mut());
            while let Some(job) = self.pop_ready() {
                drop(job);
            }
            // Any task that is left is in the hands of another thread, halfway through waking it.
            std::thread::yield_now();
        }
    }
}

/// Makes a runtime this thread's current one, and shuts it down when dropped.
struct Entered(Rc<Runtime>);

impl Entered {
    fn new() -> Result<Self, StartError> {
        if try_current().is_some() {
            return Err(StartError::Nested);
        }
        let runtime = Rc::new(Runtime {
            ring: Rc::new(Ring::new()?),
            timers: Rc::new(Timers::new()),
            inbox: Arc::new(Inbox::new().map_err(StartError::Setup)?),
            ready: RefCell::default(),
            tasks: RefCell::default(),
            lull_waiters: RefCell::default(),
            lulls: Cell::new(0),
            next_tick: RefCell::default(),
        });
        CURRENT.set(Some(Rc::clone(&runtime)));
        Ok(Self(runtime))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.0.drop_tasks();
        self.0.ring.drain();
        CURRENT.take();
    }
}

struct MainWaker {
    inbox: Arc<Inbox>,
    queued: AtomicBool,
}

impl Wake for MainWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.queued.swap(true, Ordering::AcqRel) {
            schedule(&self.inbox, Job::Main);
        }
    }
}

/// A task's entry in [`Runtime::tasks`].
struct Listing {
    runtime: Rc<Runtime>,
    key: usize,
}

impl Drop for Listing {
    fn drop(&mut self) {
        let waker = self.runtime.tasks.borrow_mut().remove(self.key);
        drop(waker);
    }
}

pin_project_lite::pin_project! {
    /// An `async` block would do, but would hold room for the future twice.
    struct Listed<F> {
        #[pin]
        future: F,
        _listing: Listing,
    }
}

impl<F: Future> Future for Listed<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.project().future.poll(cx)
    }
}
