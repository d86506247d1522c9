//! Takes a volume's copies over: it fences the last writer off at each that answers, and drops the others.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use futures_lite::future::or;
use futures_util::future::try_join_all;
use hazel_catalog::{DiskCopy, Placement};
use hazel_core::MAX_SECTORS;
use hazel_service::Failure;

use super::list::listed;
use super::{FIRST_RETRY, Job, Keeper, POLL_INTERVAL, Site};
use crate::Problem;
use crate::mirror::LEASE;
use crate::mirror::copies::Role;

impl<S: Site> Keeper<'_, S> {
    /// Waits until the volume may be served, and tells `waiting` why meanwhile. Once each stripe has a current copy, the
    /// others get `grace` to answer.
    pub async fn open(&self, grace: Duration, waiting: &dyn Fn(Problem)) -> Result<(), Failure> {
        loop {
            drop(self.copies.unlink(|_| true));
            let placement = self.site.placement();
            let outdated = async {
                self.until(None, || (listed(&self.site.placement()) != listed(&placement)).then_some(()))
                    .await;
                Ok(None)
            };
            let linking = async { self.link_current(&placement, grace, waiting).await.map(Some) };
            let Some(fenced_at) = or(linking, outdated).await? else { continue };
            // A server lets a gateway in to a stale copy too. Only a list from after the linking shows that no other
            // gateway has dropped this one meanwhile, and that no disk's label has outdated a restored broker's list.
            while let Err(failure) = self.site.refresh().await {
                waiting(Problem::Waiting(format!("it cannot ask which copies are current: {failure}")));
                self.site.sleep(POLL_INTERVAL).await;
            }
            let now = self.site.placement();
            if listed(&now) != listed(&placement) {
                continue;
            }
            if !now.is_mirrored() || self.copies.is_frozen {
                return Ok(());
            }
            if now.writer.is_some() {
                self.doubt_last_writer().await;
            }
            // The last writer may still read a copy at which it was not fenced off, until its lease at the others ends.
            let may_still_read = now.writer.is_some() && self.copies.current().len() < now.copies.len();
            if self.become_writer(&now, waiting).await {
                if may_still_read {
                    self.site.sleep((fenced_at + LEASE + LEASE / 8).saturating_sub(self.site.now())).await;
                }
                return Ok(());
            }
        }
    }

    /// Notes where a writer that has not closed the copies may have left them different.
    async fn doubt_last_writer(&self) {
        let asked = self.site.timeout(POLL_INTERVAL * 2, self.site.run(Job::DoubtDirty, None)).await;
        if !matches!(asked, Ok(Ok(_))) {
            (0..self.copies.stripes.len()).for_each(|stripe| self.copies.doubt(stripe, 0..MAX_SECTORS));
        }
    }

    /// Links current copies, and returns when it did so last.
    async fn link_current(
        &self,
        placement: &Placement,
        grace: Duration,
        waiting: &dyn Fn(Problem),
    ) -> Result<Duration, Failure> {
        let (began, problems, linked_at) = (self.site.now(), RefCell::new(BTreeMap::new()), Cell::default());
        let is_linked = |stripe: u8| self.copies.all().iter().any(|copy| copy.stripe == usize::from(stripe));
        let link = async |&DiskCopy { disk, stripe, .. }: &DiskCopy| {
            let note = |problem: Problem| {
                self.note_problem(disk, Some(problem.to_string()).filter(|_| placement.is_mirrored()));
                let mut problems = problems.borrow_mut();
                problems.insert(disk, (stripe, problem));
                let holding_up = problems.values().filter(|(stripe, _)| !is_linked(*stripe));
                holding_up.map(|(_, problem)| problem.clone()).max().into_iter().for_each(waiting);
            };
            // A copy that has kept all is better than one that has not, so the others get their time first.
            let is_last_resort = || {
                let has_lost = |copy: &DiskCopy| {
                    problems.borrow().get(&copy.disk).is_some_and(|it| it.1 == Problem::LostWrites)
                };
                let mut others = placement.beside(disk).filter(|copy| copy.is_current());
                others.all(has_lost) || !is_linked(stripe) && self.site.now() >= began + grace
            };
            loop {
                match self.site.connect(disk, &is_last_resort, &note).await {
                    Ok(link) => {
                        self.note_problem(disk, None);
                        self.copies.add(disk, stripe, link, Role::Current);
                        linked_at.set(self.site.now());
                        return Ok(());
                    }
                    Err(failure) if !placement.is_mirrored() => return Err(failure),
                    Err(failure) => note(Problem::Waiting(failure.to_string())),
                }
                self.site.sleep(POLL_INTERVAL).await;
            }
        };
        let all = async {
            try_join_all(placement.copies.iter().filter(|it| it.is_current()).map(link)).await.map(drop)
        };
        let enough = async {
            self.until(None, || (0..=placement.last_stripe()).all(is_linked).then_some(())).await;
            self.site.sleep(grace).await;
            Ok(())
        };
        or(all, enough).await.map(|()| linked_at.get())
    }

    /// Has the catalog name this run, and list only the copies that are linked. Returns false if someone else has changed
    /// either since `before`, or if a stripe's links have failed for good, as after a takeover that a restored broker forgot.
    async fn become_writer(&self, before: &Placement, waiting: &dyn Fn(Problem)) -> bool {
        loop {
            let now = self.site.placement();
            if !self.is_writer(&now) && (listed(&now), now.writer) != (listed(before), before.writer) {
                return false;
            }
            match self.record(&now, &self.wanted(&now)).await {
                Ok(()) => return true,
                Err(failure) => {
                    waiting(Problem::Waiting(format!("it cannot record which copies are current: {failure}")))
                }
            }
            self.site.sleep(FIRST_RETRY).await;
            if matches!(self.copies.problem(), Some(Problem::Failed(_))) {
                return false;
            }
        }
    }
}
