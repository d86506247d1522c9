//! When passes run, who runs them, and who is told.
//!
//! One pass runs at a time. A settle draws a ticket, and is served by the first pass that begins afterwards.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError};
use std::task::{Poll, Waker};
use std::{future, mem};

use crate::branch::Branch;
use crate::dimensions::{PAGES_PER_WAKE, ROOT_LEVEL, SUBTREES_PER_HASHER};
use crate::hash::{Hash, Keys};
use crate::pass::Pass;
use crate::sync::{AtomicU64, AtomicUsize, Condvar, Mutex, MutexGuard};

/// What a tree shares with its threads.
pub(crate) struct Hashers {
    pub(crate) root: Branch,
    pub(crate) keys: Keys,
    threads: usize,
    /// Roughly how many pages were marked since the last pass began.
    backlog: AtomicUsize,
    /// How many passes have served a ticket.
    settles: AtomicU64,
    schedule: Mutex<Schedule>,
    has_work: Condvar,
    /// Without threads, callers of `settle` take turns at being the hasher.
    inline_turn: Mutex<()>,
}

struct Schedule {
    pass_wanted: bool,
    running: Option<Running>,
    stopping: bool,
    last_drawn: u64,
    last_served: u64,
    settled_root: Hash,
    waiting: BTreeMap<u64, Waker>,
}

struct Running {
    serves_up_to: u64,
    /// Set once the pass is planned, if it is large enough to share.
    shared: Option<Arc<Pass>>,
}

enum Work {
    Begin,
    Join(Arc<Pass>),
}

impl Schedule {
    fn draw_ticket(&mut self) -> u64 {
        self.pass_wanted = true;
        self.last_drawn += 1;
        self.last_drawn
    }

    fn take_work(&mut self) -> Option<Work> {
        if let Some(running) = &self.running {
            return running.shared.clone().filter(|pass| pass.unclaimed() > 0).map(Work::Join);
        }
        mem::take(&mut self.pass_wanted).then(|| {
            self.running = Some(Running { serves_up_to: self.last_drawn, shared: None });
            Work::Begin
        })
    }
}

impl Hashers {
    pub(crate) fn new(keys: Keys, threads: usize) -> Self {
        Self {
            root: Branch::new(ROOT_LEVEL),
            keys,
            threads,
            backlog: AtomicUsize::new(0),
            settles: AtomicU64::new(0),
            schedule: Mutex::new(Schedule {
                pass_wanted: false,
                running: None,
                stopping: false,
                last_drawn: 0,
                last_served: 0,
                settled_root: Hash::EMPTY,
                waiting: BTreeMap::new(),
            }),
            has_work: Condvar::new(),
            inline_turn: Mutex::new(()),
        }
    }

    pub(crate) fn settles(&self) -> u64 {
        self.settles.load(Acquire)
    }

    /// Counts a newly marked page, and asks for a pass when that completes a batch.
    pub(crate) fn page_marked(&self) {
        if self.threads > 0 && self.backlog.fetch_add(1, Relaxed) + 1 == PAGES_PER_WAKE {
            lock(&self.schedule).pass_wanted = true;
            self.has_work.notify_one();
        }
    }

    pub(crate) async fn settle(&self) -> Hash {
        let ticket = lock(&self.schedule).draw_ticket();
        if self.threads == 0 {
            self.work_inline();
        } else {
            self.has_work.notify_one();
        }
        future::poll_fn(|context| self.poll_ticket(ticket, context.waker())).await
    }

    fn poll_ticket(&self, ticket: u64, waker: &Waker) -> Poll<Hash> {
        let mut schedule = lock(&self.schedule);
        if schedule.last_served >= ticket {
            return Poll::Ready(schedule.settled_root);
        }
        schedule.waiting.insert(ticket, waker.clone());
        Poll::Pending
    }

    fn work_inline(&self) {
        let _turn = lock(&self.inline_turn);
        // There is none if the caller with the previous turn has served this ticket too.
        let work = lock(&self.schedule).take_work();
        if let Some(work) = work {
            self.perform(work);
        }
    }

    /// The life of a hasher thread.
    pub(crate) fn work_until_stopped(&self) {
        while let Some(work) = self.wait_for_work() {
            self.perform(work);
        }
    }

    pub(crate) fn stop(&self) {
        lock(&self.schedule).stopping = true;
        self.has_work.notify_all();
    }

    fn wait_for_work(&self) -> Option<Work> {
        let mut schedule = lock(&self.schedule);
        while !schedule.stopping {
            if let Some(work) = schedule.take_work() {
                return Some(work);
            }
            schedule = self.has_work.wait(schedule).unwrap_or_else(PoisonError::into_inner);
        }
        None
    }

    fn perform(&self, work: Work) {
        let pass = match work {
            Work::Begin => self.begin_pass(),
            Work::Join(pass) => pass,
        };
        if let Some(root) = pass.work(&self.root, &self.keys) {
            self.end_pass(root);
        }
    }

    fn begin_pass(&self) -> Arc<Pass> {
        self.backlog.swap(0, Relaxed);
        let pass = Arc::new(Pass::plan(&self.root, self.threads, self.settles()));
        // A smaller pass would be over by the time that another thread had woken.
        if pass.unclaimed() > SUBTREES_PER_HASHER {
            if let Some(running) = &mut lock(&self.schedule).running {
                running.shared = Some(Arc::clone(&pass));
            }
            self.has_work.notify_all();
        }
        pass
    }

    fn end_pass(&self, root: Hash) {
        let mut schedule = lock(&self.schedule);
        let ended = schedule.running.take();
        let Some(ended) = ended.filter(|pass| pass.serves_up_to > schedule.last_served) else {
            return;
        };
        schedule.last_served = ended.serves_up_to;
        schedule.settled_root = root;
        self.settles.fetch_add(1, Release);
        let later = schedule.waiting.split_off(&(ended.serves_up_to + 1));
        let served = mem::replace(&mut schedule.waiting, later);
        // A waker may poll its future at once, which takes the lock.
        drop(schedule);
        served.into_values().for_each(Waker::wake);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
