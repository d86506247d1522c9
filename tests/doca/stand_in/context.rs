//! Contexts, their tasks, and the progress engine that runs them.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};

use crate::devices::Dev;
use crate::work::{Failure, Order, Snapshot};
use crate::*;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) union Data {
    pointer: *mut c_void,
    number: u64,
}

pub(crate) type Callback = extern "C" fn(&Task, Data, Data);

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(crate) enum State {
    Idle = 0,
    Running = 2,
    Stopping = 3,
}

#[derive(Clone, Copy)]
pub(crate) struct Pool {
    /// For success and for errors.
    pub(crate) callbacks: [Callback; 2],
    pub(crate) size: u32,
    pub(crate) allocated: u32,
}

/// Its one user is the queue, while it is submitted.
pub(crate) struct Task {
    life: Life,
    context: &'static Context,
    pub(crate) order: RefCell<Order>,
    data: Cell<Data>,
    status: Cell<Status>,
}

struct Submitted {
    task: &'static Task,
    accepted: Snapshot,
    /// `None` until it is flushed.
    due: Option<Instant>,
}

/// Its users are its keys.
pub(crate) struct Context {
    pub(crate) life: Life,
    pub(crate) dev: &'static Dev,
    pub(crate) state: Cell<State>,
    pub(crate) pools: [Cell<Option<Pool>>; 2],
    engine: Cell<Option<&'static Engine>>,
    data: Cell<Data>,
    spare: RefCell<Vec<&'static Task>>,
    /// Oldest first.
    queue: RefCell<Vec<Submitted>>,
    random: RefCell<fastrand::Rng>,
    has_lost_one: Cell<bool>,
}

impl Context {
    pub(crate) fn new(dev: &'static Dev) -> Self {
        Self {
            life: Life::new(),
            dev,
            state: Cell::new(State::Idle),
            pools: Default::default(),
            engine: Cell::new(None),
            data: Cell::new(Data { number: 0 }),
            spare: RefCell::default(),
            queue: RefCell::default(),
            random: fastrand::Rng::with_seed(1).into(),
            has_lost_one: Cell::new(false),
        }
    }

    pub(crate) fn disconnect(&self) {
        if let Some(engine) = self.engine.take() {
            engine.context.set(None);
            engine.life.release();
        }
    }

    fn pool(&self, order: &Order) -> (&Cell<Option<Pool>>, Pool) {
        let cell = &self.pools[usize::from(order.decrypts)];
        (cell, cell.get().expect("a task's pool is configured"))
    }

    pub(crate) fn allocate(&'static self, order: Order, data: Data, out: Out<&'static Task>) -> Status {
        self.life.check();
        let (cell, pool) = self.pool(&order);
        if self.state.get() != State::Running {
            return BAD_STATE;
        } else if pool.allocated == pool.size {
            return NO_MEMORY;
        }
        cell.set(Some(Pool { allocated: pool.allocated + 1, ..pool }));
        let Some(task) = self.spare.borrow_mut().pop() else {
            let (order, data, status) = (order.into(), data.into(), SUCCESS.into());
            return hand_out(out, Task { life: Life::new(), context: self, order, data, status });
        };
        task.life.alive.set(true);
        task.order.replace(order);
        task.data.set(data);
        out.write(task);
        SUCCESS
    }

    fn submit(&self, task: &'static Task, flush: bool) -> Status {
        let behaviour = &self.dev.behaviour;
        rule(self.state.get() == State::Running, "tasks are submitted only while running");
        rule(task.life.users.get() == 0, "a task is not submitted twice");
        if self.queue.borrow().len() == behaviour.queue_depth || self.dev.fault() == Some(Fault::TakesNothing)
        {
            self.dev.report.borrow_mut().refused_as_full += 1;
            return if behaviour.answers.full_is_no_memory { NO_MEMORY } else { AGAIN };
        }
        task.life.hold();
        let accepted = task.order.borrow().accept(self.dev);
        if self.dev.fault() == Some(Fault::LosesOne) && !self.has_lost_one.replace(true) {
            task.order.borrow().haunt(self.dev);
            return SUCCESS;
        }
        self.queue.borrow_mut().push(Submitted { task, accepted, due: None });
        if flush {
            self.flush();
        }
        SUCCESS
    }

    fn flush(&self) {
        let (now, latency) = (Instant::now(), self.dev.behaviour.latency_micros);
        let mut queue = self.queue.borrow_mut();
        self.dev.report.borrow_mut().doorbells += u64::from(queue.last().is_some_and(|it| it.due.is_none()));
        for submitted in queue.iter_mut().rev().take_while(|submitted| submitted.due.is_none()) {
            submitted.due =
                Some(now + Duration::from_micros(self.random.borrow_mut().u64(latency / 2..=latency)));
        }
    }

    fn has_tasks(&self) -> bool {
        self.pools.iter().filter_map(Cell::get).any(|pool| pool.allocated > 0)
    }

    /// Which task finishes next, and when.
    fn next(&self) -> Option<(usize, Instant)> {
        let queue = self.queue.borrow();
        let due = queue.iter().enumerate().filter_map(|(index, submitted)| Some((index, submitted.due?)));
        due.min_by_key(|&(_, due)| due).filter(|_| self.dev.fault() != Some(Fault::Hangs))
    }

    /// Finishes one task, or a stop.
    fn step(&self) -> bool {
        let (dev, stopping) = (self.dev, self.state.get() == State::Stopping);
        dev.report.borrow_mut().polls += 1;
        if stopping && !self.has_tasks() && dev.fault() != Some(Fault::StaysStopping) {
            self.state.set(State::Idle);
            return true;
        }
        let Some((index, _)) = self.next().filter(|&(_, due)| due <= Instant::now()) else { return false };
        let Submitted { task, accepted, .. } = self.queue.borrow_mut().remove(index);
        let (order, answers) = (task.order.borrow(), dev.behaviour.answers);
        order.let_go(dev, &accepted);
        let mismatch = if answers.names_mismatch { AUTHENTICATION } else { IO_FAILED };
        let status = if stopping {
            if answers.blames_bystanders { mismatch } else { SHUTDOWN }
        } else {
            let outcome = order.run(dev);
            let fatal = matches!(dev.fault(), Some(Fault::Dies | Fault::StaysStopping));
            if outcome.is_err() && (answers.mismatch_stops || fatal) {
                self.state.set(State::Stopping);
                self.flush();
            }
            let mut report = dev.report.borrow_mut();
            report.tasks += 1;
            report.overtakes += u64::from(index > 0);
            report.in_largest_map +=
                u64::from(order.source.is_in_largest_map(dev) && order.destination.is_in_largest_map(dev));
            outcome
                .map_or_else(|why| if why == Failure::Mismatch { mismatch } else { IO_FAILED }, |()| SUCCESS)
        };
        let callback = self.pool(&order).1.callbacks[usize::from(status != SUCCESS)];
        drop(order);
        task.status.set(status);
        task.life.release();
        callback(task, task.data.get(), self.data.get());
        true
    }
}

#[unsafe(no_mangle)]
extern "C" fn doca_task_submit(task: &'static Task) -> Status {
    task.context.submit(task, true)
}

#[unsafe(no_mangle)]
extern "C" fn doca_task_submit_ex(task: &'static Task, flags: u32) -> Status {
    task.context.submit(task, (flags & 1 == 1) != task.context.dev.behaviour.answers.flag_zero_flushes)
}

#[unsafe(no_mangle)]
extern "C" fn doca_task_get_status(task: &Task) -> Status {
    task.life.check();
    if task.life.users.get() == 0 { task.status.get() } else { IN_PROGRESS }
}

#[unsafe(no_mangle)]
extern "C" fn doca_task_free(task: &'static Task) {
    task.life.end();
    let (cell, pool) = task.context.pool(&task.order.borrow());
    cell.set(Some(Pool { allocated: pool.allocated - 1, ..pool }));
    task.context.spare.borrow_mut().push(task);
}

#[unsafe(no_mangle)]
extern "C" fn doca_ctx_flush_tasks(context: &Context) {
    context.life.check();
    rule(context.state.get() != State::Idle, "an idle context is not flushed");
    context.flush();
}

#[unsafe(no_mangle)]
extern "C" fn doca_ctx_set_user_data(context: &Context, data: Data) -> Status {
    context.life.check();
    context.data.set(data);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn doca_ctx_start(context: &Context) -> Status {
    context.life.check();
    rule(context.state.get() == State::Idle, "only an idle context is started");
    rule(context.engine.get().is_some(), "a context is connected before it starts");
    if context.dev.fault() == Some(Fault::Dies) {
        return DRIVER;
    }
    context.dev.report.borrow_mut().starts += 1;
    context.state.set(State::Running);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn doca_ctx_stop(context: &Context) -> Status {
    context.life.check();
    rule(context.state.get() == State::Running, "only a running context is stopped");
    context.state.set(State::Stopping);
    context.flush();
    IN_PROGRESS
}

#[unsafe(no_mangle)]
extern "C" fn doca_ctx_get_state(context: &Context, state: Out<State>) -> Status {
    context.life.check();
    state.write(context.state.get());
    SUCCESS
}

pub(crate) struct Engine {
    life: Life,
    context: Cell<Option<&'static Context>>,
    /// The notification descriptor: a timer for the moment at which the next task is due.
    timer: c_int,
    armed: Cell<bool>,
    progressing: Cell<bool>,
}

impl Engine {
    /// Zero stops the timer.
    fn set_timer(&self, wait: Duration) {
        // SAFETY: the descriptor is open, and the structure is only integers.
        unsafe {
            let mut time: libc::itimerspec = std::mem::zeroed();
            time.it_value.tv_sec = wait.as_secs().cast_signed();
            time.it_value.tv_nsec = wait.subsec_nanos().into();
            libc::timerfd_settime(self.timer, 0, &raw const time, std::ptr::null_mut());
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn doca_pe_create(engine: Out<&'static Engine>) -> Status {
    // SAFETY: it takes no pointers.
    let timer =
        unsafe { libc::timerfd_create(libc::CLOCK_MONOTONIC, libc::TFD_NONBLOCK | libc::TFD_CLOEXEC) };
    let (context, armed, progressing) = Default::default();
    hand_out(engine, Engine { life: Life::new(), context, timer, armed, progressing })
}

#[unsafe(no_mangle)]
extern "C" fn doca_pe_connect_ctx(engine: &'static Engine, context: &'static Context) -> Status {
    context.life.check();
    engine.life.hold();
    rule(context.state.get() == State::Idle, "a context is connected while idle");
    rule(context.engine.replace(Some(engine)).is_none(), "a context has one engine for life");
    rule(engine.context.replace(Some(context)).is_none(), "the stand-in's engines have one context");
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn doca_pe_progress(engine: &Engine) -> u8 {
    engine.life.check();
    rule(!engine.armed.get(), "a notification is cleared before the engine progresses");
    rule(!engine.progressing.replace(true), "a callback does not call doca_pe_progress");
    let advanced = engine.context.get().is_some_and(Context::step);
    engine.progressing.set(false);
    advanced.into()
}

#[unsafe(no_mangle)]
extern "C" fn doca_pe_get_notification_handle(engine: &Engine, handle: Out<c_int>) -> Status {
    engine.life.check();
    handle.write(engine.timer);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn doca_pe_request_notification(engine: &Engine) -> Status {
    engine.life.check();
    engine.armed.set(true);
    let context = engine.context.get().filter(|context| context.dev.fault() != Some(Fault::NeverNotifies));
    if let Some((_, due)) = context.and_then(Context::next) {
        engine.set_timer(due.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1)));
    }
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn doca_pe_clear_notification(engine: &Engine, handle: c_int) -> Status {
    engine.life.check();
    rule(handle == engine.timer, "a notification is cleared with the engine's own handle");
    let mut expiries = 0_u64;
    // SAFETY: the buffer has the 8 bytes that are asked for.
    unsafe { libc::read(engine.timer, (&raw mut expiries).cast(), 8) };
    engine.context.get().inspect(|context| context.dev.report.borrow_mut().notifications += expiries);
    engine.set_timer(Duration::ZERO);
    engine.armed.set(false);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn doca_pe_destroy(engine: &Engine) -> Status {
    let status = engine.life.end();
    // SAFETY: the descriptor is the engine's, which has just ended.
    unsafe { libc::close(engine.timer) };
    status
}
