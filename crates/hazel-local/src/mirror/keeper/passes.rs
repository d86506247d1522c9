//! The passes over a stripe: those that bring a copy up to date, that check the copies, and that make them agree.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hazel_catalog::{Change, DiskCopy};
use hazel_core::{DeviceId, SECTOR_SIZE, VolumeId};
use hazel_service::{Failure, OrLog};

use super::{FIRST_RETRY, Finally, Job, Keeper, LAST_RETRY, Site, Step};
use crate::mirror::Progress;
use crate::mirror::copies::{Linked, Role};

/// While hosts use the volume, a pass rests this many times as long as it works.
const REST_FACTOR: u32 = 3;
const ROUND: Duration = Duration::from_secs(1);
/// A volume that is not written to starts only one in so many rounds, for the sake of a server that has restarted.
const IDLE_ROUNDS: u64 = 60;
const FREEZE_RETRY: Duration = Duration::from_millis(20);

impl<S: Site> Keeper<'_, S> {
    /// Runs a job from sector 0 until it is finished, and shows each step to `seen`.
    async fn pass(
        &self,
        job: impl Fn(u64) -> Job,
        snapshot: Option<VolumeId>,
        mut seen: impl FnMut(Step) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut next = Some(0);
        while let Some(from) = next {
            let began = self.site.now();
            let step = self.site.run(job(from), snapshot).await?;
            seen(step)?;
            let taken = self.site.now().saturating_sub(began);
            let allowed = |rate| {
                Duration::from_micros((step.moved * SECTOR_SIZE as u64).saturating_mul(1_000_000) / rate)
            };
            let for_rate = self.copies.timing.rate.map(allowed).unwrap_or_default().saturating_sub(taken);
            let rest = for_rate.max(if step.was_busy {
                (taken * REST_FACTOR).min(LAST_RETRY)
            } else {
                Duration::ZERO
            });
            if !rest.is_zero() {
                self.site.sleep(rest).await;
            }
            next = step.next;
        }
        Ok(())
    }

    /// The same on behalf of one copy, whose report shows how far it is. It stops once `link` is given up, and returns how
    /// many sectors open nowhere.
    async fn pass_for(
        &self,
        (disk, stripe, link): (DeviceId, usize, Option<&Linked<S::Link>>),
        job: impl Fn(u64) -> Job,
        snapshot: Option<VolumeId>,
    ) -> Result<u64, Failure> {
        let (began, mut damaged) = (self.site.now(), 0);
        let total = self.site.run(Job::Measure { stripe }, snapshot).await?.passed;
        let mut progress = Progress { is_check: link.is_none(), done: 0, total, elapsed: Duration::ZERO };
        self.copies.note(disk, |report| (report.progress, report.problem) = (Some(progress), None));
        let _done = Finally(|| self.copies.note(disk, |report| report.progress = None));
        let seen = |step: Step| {
            (progress.done, progress.elapsed) =
                (progress.done + step.passed, self.site.now().saturating_sub(began));
            damaged += step.damaged;
            self.copies.note(disk, |report| report.progress = Some(progress));
            link.map_or(Ok(()), |link| self.check_linked(link))
        };
        self.pass(job, snapshot, seen).await.map(|()| damaged)
    }

    fn check_linked(&self, link: &Linked<S::Link>) -> Result<(), Failure> {
        match link.role() {
            Role::Gone => Err(Failure::new(
                self.copies.report(link.disk).problem.unwrap_or("it does not answer".into()),
            )),
            _ => Ok(()),
        }
    }

    /// Gives a copy a role, and returns once every change knows of that.
    async fn shift(&self, link: &Linked<S::Link>, role: Role) -> Result<(), Failure> {
        self.copies.shift(link, role);
        self.site.run(Job::Drain, None).await?;
        self.check_linked(link)
    }

    /// Brings an idle copy up to date, and makes it current.
    ///
    /// A disk can take a snapshot only of what the volume holds there. So the copy is made like each snapshot that it lacks
    /// in turn, which also lets them share their data.
    pub(super) async fn resync(&self, link: &Linked<S::Link>) -> Result<(), Failure> {
        let (disk, stripe) = (link.disk, link.stripe);
        loop {
            while let Some(&snapshot) = self.lacking(disk).first() {
                let brought = self.bring(link, snapshot).await;
                self.site.release(snapshot).await;
                if self.lacking(disk).contains(&snapshot) {
                    brought?;
                    self.site.sleep(FIRST_RETRY).await;
                }
            }
            self.shift(link, Role::Joining).await?;
            self.pass_for((disk, stripe, Some(link)), |from| Job::Reconcile { stripe, from }, None).await?;
            if self.lacking(disk).is_empty() {
                self.note_problem(disk, None);
                self.copies.shift(link, Role::Current);
                return self.check_linked(link);
            }
            self.shift(link, Role::Idle).await?;
        }
    }

    async fn bring(&self, link: &Linked<S::Link>, snapshot: VolumeId) -> Result<(), Failure> {
        let disk = link.disk;
        self.pass_for((disk, link.stripe, Some(link)), |from| Job::Bring { disk, from }, Some(snapshot))
            .await?;
        let deadline = self.site.now() + self.copies.timing.time_limit;
        while self.site.run(Job::Freeze { disk, snapshot }, None).await?.next.is_some() {
            if self.site.now() >= deadline || !self.lacking(disk).contains(&snapshot) {
                return Err(Failure::new("its server does not take a snapshot"));
            }
            self.site.sleep(FREEZE_RETRY).await;
        }
        self.apply(Change::ConfirmCopy { snapshot, device: disk }).await
    }

    /// Reads all that a stripe's current copies hold, and mends them, before `leaving` goes. Equal versions hide rot.
    pub(super) async fn check(&self, leaving: &DiskCopy) -> Result<(), Failure> {
        let (disk, stripe) = (leaving.disk, usize::from(leaving.stripe));
        let snapshots = self.site.snapshots().into_iter().map(|(id, _)| Some(id));
        for snapshot in snapshots.chain([None]) {
            let damaged =
                self.pass_for((disk, stripe, None), |from| Job::Check { stripe, from }, snapshot).await;
            if let Some(snapshot) = snapshot {
                self.site.release(snapshot).await;
            }
            let damaged =
                damaged.map_err(|failure| failure.context("cannot check and mend the copies that stay"))?;
            if damaged > 0 && !self.copies.current().contains(&disk) {
                return Err(Failure::new(format!(
                    "it is kept, since {damaged} sector(s) are damaged in every other copy; `hazelctl scrub` lists them"
                )));
            }
        }
        Ok(())
    }

    /// Lets the servers forget the changes that all copies have, for ever. A successor compares only the rest.
    pub(super) async fn keep_rounds<T>(&self) -> T {
        let answers = || self.copies.all().iter().map(|copy| copy.answers.load(Relaxed)).sum::<u64>();
        let (mut round, mut seen, mut idle) = (self.copies.writer, 0, 0_u64);
        loop {
            let has_several = || self.copies.current().len() > self.copies.stripes.len();
            self.until(None, || (!self.copies.is_frozen && has_several()).then_some(())).await;
            idle = if answers() == seen { idle + 1 } else { 0 };
            if idle <= 2 || idle % IDLE_ROUNDS == 0 {
                let step = self.site.run(Job::StartRound(round), None).await;
                round = step.ok().and_then(|step| step.next).unwrap_or(round);
            }
            seen = answers();
            self.site.sleep(ROUND).await;
        }
    }

    /// Makes the current copies agree wherever they may differ, for ever. Reads do not wait for that, but settle their own
    /// sectors.
    pub(super) async fn keep_settled<T>(&self) -> T {
        let mut pause = FIRST_RETRY;
        loop {
            if self.copies.are_settled() {
                pause = FIRST_RETRY;
                self.until(None, || (!self.copies.are_settled()).then_some(())).await;
            }
            for stripe in 0..self.copies.stripes.len() {
                self.pass(|from| Job::Settle { stripe, from }, None, |_| Ok(()))
                    .await
                    .or_log("make the copies agree");
            }
            self.site.sleep(pause).await;
            pause = LAST_RETRY.min(pause * 2);
        }
    }
}
