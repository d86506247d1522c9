//! Feeds one thread's requests to its context, and notices a device that has stopped working.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use hazel_core::{Nonce, Tag};

use crate::Error;
use crate::device::{Context, Direction, Job, SectorKey, SubmitError, Transfer};

/// How long after the last sign of life the worker polls in each tick, before it sleeps.
const SPIN: Duration = Duration::from_micros(100);
/// The longest sleep while the device has work, in case a notification never comes.
const NAP: Duration = Duration::from_millis(10);
/// The watchdog counts rounds instead of time, so that a process that was paused does not blame the device.
const ROUND: Duration = Duration::from_millis(250);
const TIME_LIMIT_ROUNDS: u64 = 8;

/// One sector of a request.
pub(crate) struct Sector {
    pub(crate) key: Rc<SectorKey>,
    pub(crate) nonce: Nonce,
    /// The tag to check, or the one that sealing gave.
    pub(crate) tag: Cell<Tag>,
    /// Whether the device has done it.
    pub(crate) done: Cell<bool>,
}

/// Only its future owns a request, so the queue forgets one that nobody waits for.
pub(crate) struct Request {
    direction: Direction,
    transfer: Rc<Transfer>,
    /// `None` for a sector that is to be skipped.
    sectors: Vec<Option<Sector>>,
    unsettled: Cell<usize>,
    waker: Cell<Option<Waker>>,
}

impl Request {
    pub(crate) fn new(direction: Direction, transfer: Transfer, sectors: Vec<Option<Sector>>) -> Rc<Self> {
        let unsettled = Cell::new(sectors.iter().flatten().count());
        Rc::new(Self { direction, transfer: Rc::new(transfer), sectors, unsettled, waker: Cell::new(None) })
    }

    /// Waits until the device has done or failed each sector, or has been given up.
    pub(crate) async fn settled(&self) {
        poll_fn(|cx| {
            if self.unsettled.get() == 0 {
                return Poll::Ready(());
            }
            self.waker.set(Some(cx.waker().clone()));
            Poll::Pending
        })
        .await;
    }

    pub(crate) fn take_apart(self: Rc<Self>) -> (Rc<Transfer>, Vec<Option<Sector>>) {
        let Self { transfer, sectors, .. } = Rc::into_inner(self).expect("the queue's references are weak");
        (transfer, sectors)
    }

    fn settle(&self, sectors: usize) {
        self.unsettled.set(self.unsettled.get().saturating_sub(sectors));
        if self.unsettled.get() == 0
            && let Some(waker) = self.waker.take()
        {
            waker.wake();
        }
    }
}

/// A sector of a request, and the watchdog's round in which it last moved.
pub(crate) struct SectorSlot {
    request: Weak<Request>,
    index: usize,
    round: u64,
}

/// What the worker does until the next turn.
enum Pause {
    UntilWork,
    OneTick,
    UntilNotified { armed: bool },
}

pub(crate) struct Queue {
    /// Once the device is given up, the reason.
    context: Result<Context<SectorSlot>, Error>,
    /// The next sector of each request that is not wholly submitted. This is the back-pressure: the front ends
    /// limit how many requests wait here.
    waiting: VecDeque<SectorSlot>,
    round: u64,
    next_round: Instant,
    /// When a sector last went to the device or came back.
    last_activity: Instant,
    /// The round in which a sector last left `waiting`.
    last_taken: u64,
    pub(crate) last_failure: Option<Error>,
    /// Requests that the CPU has had to finish since the device last did a sector.
    pub(crate) strikes: u32,
    /// Whether a request has come since the last turn, and whom to tell.
    has_news: bool,
    driver: Option<Waker>,
}

impl Queue {
    pub(crate) fn new(context: Context<SectorSlot>) -> Self {
        let now = Instant::now();
        Self {
            context: Ok(context),
            waiting: VecDeque::new(),
            round: 0,
            next_round: now,
            last_activity: now,
            last_taken: 0,
            last_failure: None,
            strikes: 0,
            has_news: false,
            driver: None,
        }
    }

    /// Why the device was given up, if it was.
    pub(crate) fn fault(&self) -> Option<&Error> {
        self.context.as_ref().err()
    }

    pub(crate) fn push(&mut self, request: &Rc<Request>) {
        if self.context.is_err() {
            return request.settle(usize::MAX);
        }
        self.waiting.push_back(SectorSlot { request: Rc::downgrade(request), index: 0, round: self.round });
        self.has_news = true;
        if let Some(driver) = self.driver.take() {
            driver.wake();
        }
    }

    /// Leaves the device alone from now on, and lets every request go on without it.
    pub(crate) fn give_up(&mut self, fault: Error) {
        if self.context.is_err() {
            return;
        }
        tracing::error!(%fault, "this thread gives up the DOCA device, and uses the CPU until the next start");
        let Ok(context) = std::mem::replace(&mut self.context, Err(fault)) else { return };
        for request in context.tokens().chain(&self.waiting).filter_map(|place| place.request.upgrade()) {
            request.settle(usize::MAX);
        }
        self.waiting.clear();
        context.abandon();
    }

    fn turn(&mut self, now: Instant) -> Pause {
        self.has_news = false;
        self.collect(now);
        if let Err(fault) = self.feed(now).and_then(|()| self.watch(now)) {
            self.give_up(fault);
        }
        match &self.context {
            Ok(context) if !context.is_empty() || !self.waiting.is_empty() => {
                if now < self.last_activity + SPIN {
                    Pause::OneTick
                } else {
                    Pause::UntilNotified { armed: context.arm() }
                }
            }
            _ => Pause::UntilWork,
        }
    }

    fn collect(&mut self, now: Instant) {
        let Ok(context) = &mut self.context else { return };
        while let Some((place, outcome)) = context.next_finished() {
            self.last_activity = now;
            let request = place.request.upgrade();
            let sector = request.as_ref().and_then(|request| request.sectors[place.index].as_ref());
            match outcome {
                Ok(tag) => {
                    self.strikes = 0;
                    if let Some(sector) = sector {
                        sector.tag.set(tag);
                        sector.done.set(true);
                    }
                }
                Err(failure) => self.last_failure = Some(failure),
            }
            if let Some(request) = request {
                request.settle(1);
            }
        }
    }

    /// Submits sectors in the order of their arrival, for as long as the device takes them.
    fn feed(&mut self, now: Instant) -> Result<(), Error> {
        let Ok(context) = &mut self.context else { return Ok(()) };
        if !context.resume()? {
            return Ok(());
        }
        while let Some(next) = self.waiting.front_mut() {
            let Some(request) = next.request.upgrade().filter(|request| next.index < request.sectors.len())
            else {
                self.waiting.pop_front();
                continue;
            };
            if let Some(sector) = &request.sectors[next.index] {
                let job = Job {
                    direction: request.direction,
                    transfer: &request.transfer,
                    index: next.index,
                    key: &sector.key,
                    nonce: sector.nonce,
                    tag: sector.tag.get(),
                };
                let place =
                    SectorSlot { request: next.request.clone(), index: next.index, round: self.round };
                match context.submit(&job, place) {
                    Ok(()) => {}
                    Err(SubmitError::Busy) => break,
                    Err(SubmitError::Failed(failure)) => {
                        self.last_failure = Some(failure);
                        request.settle(1);
                    }
                }
                (self.last_activity, self.last_taken) = (now, self.round);
            }
            next.index += 1;
        }
        context.flush();
        Ok(())
    }

    fn watch(&mut self, now: Instant) -> Result<(), Error> {
        let Ok(context) = &self.context else { return Ok(()) };
        if now < self.next_round {
            return Ok(());
        }
        (self.round, self.next_round) = (self.round + 1, now + ROUND);
        let is_overdue = |since: u64| self.round - since > TIME_LIMIT_ROUNDS;
        if context.tokens().any(|place| is_overdue(place.round)) {
            return Err(Error::Fault("the device has not finished a task in 2 s"));
        }
        if self.waiting.front().is_some_and(|next| is_overdue(next.round.max(self.last_taken))) {
            return Err(Error::Fault("the device has taken no task for 2 s"));
        }
        Ok(())
    }
}

/// Runs a queue for as long as it exists.
pub(crate) async fn drive(queue: Weak<RefCell<Queue>>, notifications: Arc<OwnedFd>) {
    let news = || {
        poll_fn(|cx| match queue.upgrade() {
            Some(queue) if !queue.borrow().has_news => {
                queue.borrow_mut().driver = Some(cx.waker().clone());
                Poll::Pending
            }
            _ => Poll::Ready(()),
        })
    };
    loop {
        // All the requests of this tick make one batch.
        hazel_rt::before_sleep().await;
        match queue.upgrade().map(|queue| queue.borrow_mut().turn(hazel_rt::now())) {
            None => return,
            Some(Pause::UntilWork) => news().await,
            // Unlike a yield, this lets the ring submit and reap in between.
            Some(Pause::OneTick) => news().or(hazel_rt::sleep(Duration::ZERO)).await,
            Some(Pause::UntilNotified { armed }) => {
                let notified = async {
                    if !armed || hazel_rt::readable(&notifications).await.is_err() {
                        std::future::pending::<()>().await;
                    }
                };
                news().or(notified).or(hazel_rt::sleep(NAP)).await;
            }
        }
    }
}
