//! Decides which copies are current, and brings the others back. A volume has one keeper for each run of its gateway.

mod list;
mod open;
mod passes;
mod tend;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_lite::future::or;
use hazel_catalog::{Change, Placement};
use hazel_core::{Clock, DeviceId, VolumeId};
use hazel_service::{Failure, OrLog};

use super::{Copies, Job, Link, Step};
use crate::Problem;

/// How often it looks at what it cannot be woken for, such as the health of a link.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(30);

/// What a keeper needs of its gateway.
pub trait Site: Clock {
    /// The way to one copy.
    type Link: Link;

    /// The volume's copies, as the broker has last listed them.
    fn placement(&self) -> Placement;

    /// Resolves once those differ from `known`.
    async fn placement_changed(&self, known: &Placement);

    /// Its finished snapshots with their copies, oldest first.
    fn snapshots(&self) -> Vec<(VolumeId, Placement)>;

    /// Asks the broker for its newest list.
    async fn refresh(&self) -> Result<(), Failure>;

    /// Changes the catalog. After an error, the change may still be made at any time.
    async fn apply(&self, change: Change) -> Result<(), Failure>;

    /// Waits until the copy on a disk is served, and tells `waiting` why meanwhile. A tenant's leave to go on after a loss
    /// counts for a current copy only while `is_last_resort`.
    async fn connect(
        &self,
        disk: DeviceId,
        is_last_resort: &dyn Fn() -> bool,
        waiting: &dyn Fn(Problem),
    ) -> Result<Self::Link, Failure>;

    /// Has a worker [run](crate::VolumeHandle::run) a job to its end, with this snapshot opened for it if need be.
    async fn run(&self, job: Job, snapshot: Option<VolumeId>) -> Result<Step, Failure>;

    /// Lets go of a snapshot that was opened for jobs.
    async fn release(&self, snapshot: VolumeId);
}

/// Keeps one volume's copies.
pub struct Keeper<'a, S: Site> {
    volume: VolumeId,
    site: &'a S,
    copies: &'a Copies<S::Link>,
    /// The highest that it has seen. A broker with a lower one was restored, and has yet to read the labels.
    epoch: Cell<u64>,
    /// Whether the catalog has named this run as the writer.
    was_writer: Cell<bool>,
    /// Since when each current copy's link has had a problem that another of its stripe has not.
    troubled: RefCell<BTreeMap<DeviceId, Duration>>,
    /// The current copies that are to be dropped by choice.
    retiring: RefCell<BTreeSet<DeviceId>>,
}

impl<'a, S: Site> Keeper<'a, S> {
    /// It does nothing until it has [opened](Self::open) the copies.
    pub fn new(volume: VolumeId, site: &'a S, copies: &'a Copies<S::Link>) -> Self {
        let (epoch, was_writer, troubled, retiring) = Default::default();
        Self { volume, site, copies, epoch, was_writer, troubled, retiring }
    }

    /// Runs for as long as the volume is served, and returns only if another run has taken its place.
    pub async fn keep(&self) -> Failure {
        or(or(self.keep_list(), self.tend_all()), or(self.keep_settled(), self.keep_rounds())).await
    }

    /// Takes no more changes. If the current copies are alike, it says so, and the next run need not compare them.
    pub async fn close(&self) -> Result<(), Failure> {
        if !self.is_writer(&self.site.placement()) {
            return Ok(());
        }
        self.site.run(Job::Close, None).await?;
        match self.copies.are_settled() {
            true => {
                self.site.apply(Change::CloseCopies { volume: self.volume, writer: self.copies.writer }).await
            }
            false => Ok(()),
        }
    }

    /// The volume's copies, unless the broker has gone back to an older list.
    fn placement(&self) -> Option<Placement> {
        let is_as_served = |it: &Placement| !it.is_mirrored() && list::listed(it) == self.copies.current();
        let placement =
            Some(self.site.placement()).filter(|it| it.epoch >= self.epoch.get() || is_as_served(it))?;
        self.epoch.set(placement.epoch);
        self.was_writer.update(|was| was || self.is_writer(&placement));
        Some(placement)
    }

    fn is_writer(&self, placement: &Placement) -> bool {
        placement.writer == Some(self.copies.writer)
    }

    /// The snapshots that have yet to be brought to a disk, oldest first.
    fn lacking(&self, disk: DeviceId) -> Vec<VolumeId> {
        let snapshots = self.site.snapshots().into_iter();
        snapshots.filter(|(_, placement)| placement.is_behind_on(disk)).map(|(id, _)| id).collect()
    }

    /// Tries `ready` at each change of the copies, and at any `interval` while the volume has several.
    async fn until<T>(&self, interval: Option<Duration>, mut ready: impl FnMut() -> Option<T>) -> T {
        loop {
            let (changed, known) = (self.copies.changed.notified(), self.site.placement());
            if let Some(found) = ready() {
                return found;
            }
            let due = async {
                match interval.filter(|_| known.is_mirrored()) {
                    Some(interval) => self.site.sleep(interval).await,
                    None => std::future::pending().await,
                }
            };
            or(changed, or(self.site.placement_changed(&known), due)).await;
        }
    }

    async fn apply(&self, change: Change) -> Result<(), Failure> {
        let outcome = self.site.apply(change).await;
        self.site.refresh().await.or_log("fetch the list of copies");
        outcome
    }

    fn note_problem(&self, disk: DeviceId, problem: Option<String>) {
        let old = self.copies.note(disk, |report| std::mem::replace(&mut report.problem, problem.clone()));
        if let Some(cause) = problem.filter(|new| old.as_ref() != Some(new)) {
            tracing::info!(volume = %self.volume, device = %disk, ?cause, "a copy has to wait");
        }
    }

    /// Repeats some work for a disk until it succeeds, with longer and longer pauses.
    async fn persist<T>(&self, disk: DeviceId, mut work: impl AsyncFnMut() -> Result<T, Failure>) -> T {
        let mut pause = FIRST_RETRY;
        loop {
            match work().await {
                Ok(done) => return done,
                Err(failure) => self.note_problem(disk, Some(failure.to_string())),
            }
            self.site.sleep(pause).await;
            pause = LAST_RETRY.min(pause * 2);
        }
    }
}

/// Runs its closure when it is dropped, as when the work that holds it is cancelled.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}
