//! What all threads share of a volume's copies.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use hazel_catalog::Volume;
use hazel_core::{DeviceId, Protection, RangeLocks, Stripes};
use parking_lot::Mutex;
use rangemap::RangeSet;
use tokio::sync::Notify;

use super::{LEASE, Link, Timing};
use crate::{Problem, Secrets};

/// What a copy is sent. Only the keeper takes the role of a current one away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Everything. The catalog may list it as current, so no change is acknowledged without it.
    Current,
    /// Changes, while it is being brought up to date.
    Joining,
    /// Only what its resync sends it.
    Idle,
    /// Nothing more. It can come back only over a new link, whose session waits until all of this one's requests are over.
    Gone,
}

/// A copy that the gateway has a link to.
pub(super) struct Linked<L> {
    pub(super) disk: DeviceId,
    pub(super) stripe: usize,
    pub(super) link: Mutex<Option<L>>,
    role: Mutex<Role>,
    /// How many requests wait for it to be dropped.
    suspicions: AtomicUsize,
    /// Counts the changes and flushes that it has made.
    pub(super) answers: AtomicU64,
    /// In milliseconds.
    confirmed_until: AtomicU64,
}

fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

impl<L: Link> Linked<L> {
    pub(super) fn role(&self) -> Role {
        *self.role.lock()
    }

    pub(super) fn is_current(&self) -> bool {
        self.role() == Role::Current
    }

    pub(super) fn is_suspected(&self) -> bool {
        self.suspicions.load(SeqCst) > 0
    }

    pub(super) fn problem(&self) -> Option<Problem> {
        self.link.lock().as_ref()?.problem()
    }

    /// Notes the answer to a request that was sent at this time, when no successor had fenced this gateway off there.
    pub(super) fn confirm(&self, sent: Duration) {
        // It changes only a few times within a lease, so that threads do not fight over its cache line.
        if !self.is_confirmed(sent + LEASE * 3 / 4) {
            self.confirmed_until.fetch_max(millis(sent + LEASE), Relaxed);
        }
    }

    pub(super) fn is_confirmed(&self, now: Duration) -> bool {
        millis(now) < self.confirmed_until.load(Relaxed)
    }
}

/// A request's wish that a current copy be dropped.
pub(super) struct Suspicion<L>(Arc<Linked<L>>);

impl<L> Drop for Suspicion<L> {
    fn drop(&mut self) {
        self.0.suspicions.fetch_sub(1, SeqCst);
    }
}

#[derive(Default)]
pub(super) struct Stripe {
    /// Keeps changes and repairs of the same sectors apart.
    pub(super) locks: RangeLocks,
    pub(super) doubts: Mutex<Doubts>,
}

/// Where the copies of a stripe may differ, after a change that has failed or a gateway that has died.
#[derive(Default)]
pub(super) struct Doubts {
    pub(super) sectors: RangeSet<u64>,
    /// How often some were added.
    pub(super) raised: u64,
    /// How many of those times a flush covers. Until then a crash may undo on one copy what has landed on all.
    pub(super) flushed: u64,
}

/// How one copy is, for people.
#[derive(Clone, Debug, Default)]
pub struct CopyReport {
    /// Why it is not in use, or is not being brought up to date.
    pub problem: Option<String>,
    /// The sectors that were damaged there, and were written again from another copy.
    pub mended: u64,
    /// Those that were written there because it lacked them.
    pub resynced: u64,
    /// Present during its resync, and during the check that lets it go.
    pub progress: Option<Progress>,
}

/// How far a pass over a stripe has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// Whether it is a check.
    pub is_check: bool,
    /// The written sectors that it has passed.
    pub done: u64,
    /// About how many there are.
    pub total: u64,
    /// How long that has taken.
    pub elapsed: Duration,
}

/// The copies of one volume, for one run of its gateway.
pub struct Copies<L> {
    /// Names that run in the catalog.
    pub(super) writer: u64,
    pub(super) timing: Timing,
    pub(super) secrets: Option<Arc<Secrets>>,
    /// Whether it is a snapshot, no copy of which can miss a write.
    pub(super) is_frozen: bool,
    /// Whether equal versions show that sectors are equal.
    pub(super) has_versions: bool,
    pub(super) layout: Stripes,
    pub(super) stripes: Vec<Stripe>,
    linked: Mutex<Vec<Arc<Linked<L>>>>,
    /// Rises with each change of `linked` or of a role, so that a request can tell without a lock.
    pub(super) edition: AtomicU64,
    /// Wakes the keeper.
    pub(super) changed: Notify,
    pub(super) is_closed: AtomicBool,
    reports: Mutex<BTreeMap<DeviceId, CopyReport>>,
    /// Why a copy that holds requests up cannot be dropped.
    pub(super) obstacle: Mutex<Option<String>>,
}

impl<L: Link> Copies<L> {
    /// None is linked yet. `writer` must be random.
    pub fn new(volume: &Volume, secrets: Option<Arc<Secrets>>, timing: Timing, writer: u64) -> Self {
        Self {
            writer,
            timing,
            secrets,
            is_frozen: volume.snapshot.is_some(),
            has_versions: volume.settings.protection == Protection::Freshness,
            layout: volume.placement.stripes(),
            stripes: (0..=volume.placement.last_stripe()).map(|_| Stripe::default()).collect(),
            linked: Mutex::default(),
            edition: 0.into(),
            changed: Notify::new(),
            is_closed: false.into(),
            reports: Mutex::default(),
            obstacle: Mutex::default(),
        }
    }

    pub(super) fn all(&self) -> Vec<Arc<Linked<L>>> {
        self.linked.lock().clone()
    }

    pub(super) fn current(&self) -> BTreeSet<DeviceId> {
        self.linked.lock().iter().filter(|copy| copy.is_current()).map(|copy| copy.disk).collect()
    }

    fn announce(&self) {
        self.edition.fetch_add(1, SeqCst);
        self.changed.notify_waiters();
    }

    pub(super) fn add(&self, disk: DeviceId, stripe: u8, link: L, role: Role) -> Arc<Linked<L>> {
        let copy = Arc::new(Linked {
            disk,
            stripe: stripe.into(),
            link: Some(link).into(),
            role: role.into(),
            suspicions: 0.into(),
            answers: 0.into(),
            confirmed_until: 0.into(),
        });
        self.linked.lock().push(copy.clone());
        self.announce();
        copy
    }

    /// Gives a copy that is joining or idle another role, and returns whether it was.
    pub(super) fn shift(&self, copy: &Linked<L>, new: Role) -> bool {
        let mut role = copy.role.lock();
        let may = matches!(*role, Role::Joining | Role::Idle);
        if may {
            *role = new;
        }
        drop(role);
        match new {
            Role::Gone if may => drop(self.unlink(|other| std::ptr::eq(other, copy))),
            _ => self.announce(),
        }
        may
    }

    /// Takes these copies out of use, whatever their roles, and returns their links.
    pub(super) fn unlink(&self, is_meant: impl Fn(&Linked<L>) -> bool) -> Vec<L> {
        let removed: Vec<_> = self.linked.lock().extract_if(.., |copy| is_meant(copy)).collect();
        removed.iter().for_each(|copy| *copy.role.lock() = Role::Gone);
        self.announce();
        removed.iter().filter_map(|copy| copy.link.lock().take()).collect()
    }

    /// Fails every request from now on, and returns the links.
    pub fn disconnect(&self) -> Vec<L> {
        self.is_closed.store(true, SeqCst);
        self.unlink(|_| true)
    }

    /// Gives up on a copy: at once if it is not current, and otherwise as soon as the keeper can.
    pub(super) fn suspect(&self, copy: &Arc<Linked<L>>) -> Option<Suspicion<L>> {
        (!self.shift(copy, Role::Gone) && copy.is_current()).then(|| {
            copy.suspicions.fetch_add(1, SeqCst);
            self.changed.notify_waiters();
            Suspicion(copy.clone())
        })
    }

    /// Notes that the copies of a stripe may differ in these sectors.
    pub(super) fn doubt(&self, stripe: usize, sectors: Range<u64>) {
        if !sectors.is_empty() {
            let mut doubts = self.stripes[stripe].doubts.lock();
            doubts.sectors.insert(sectors);
            doubts.raised += 1;
        }
        self.changed.notify_waiters();
    }

    /// Whether the current copies are known to be alike.
    pub fn are_settled(&self) -> bool {
        self.stripes.iter().all(|stripe| stripe.doubts.lock().sectors.is_empty())
    }

    /// Whether every link passes a test.
    pub fn all_links(&self, test: impl Fn(&L) -> bool) -> bool {
        self.all().iter().all(|copy| copy.link.lock().as_ref().is_none_or(&test))
    }

    /// Why requests would wait or fail now, if so: the gravest problem of any stripe's best copy.
    pub fn problem(&self) -> Option<Problem> {
        let current: Vec<_> = self.all().into_iter().filter(|copy| copy.is_current()).collect();
        let of_stripe =
            |stripe| current.iter().filter(|copy| copy.stripe == stripe).map(|copy| copy.problem()).min()?;
        let obstacle = || self.obstacle.lock().clone().map(Problem::Waiting);
        (0..self.stripes.len()).filter_map(of_stripe).max().or_else(obstacle)
    }

    /// How the copy on a disk is.
    pub fn report(&self, disk: DeviceId) -> CopyReport {
        let report = self.reports.lock().get(&disk).cloned().unwrap_or_default();
        let of_link = self.all().iter().find(|copy| copy.disk == disk).and_then(|copy| copy.problem());
        CopyReport { problem: of_link.map(|problem| problem.to_string()).or(report.problem), ..report }
    }

    pub(super) fn note<T>(&self, disk: DeviceId, change: impl FnOnce(&mut CopyReport) -> T) -> T {
        change(self.reports.lock().entry(disk).or_default())
    }
}
