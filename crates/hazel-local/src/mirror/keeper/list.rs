//! Keeps the catalog's list of current copies like the gateway's own.
//!
//! The gateway's is never the shorter one. A copy counts as current here before the broker is asked to list it, and until
//! the disks that stay have a list without it in their labels.

use std::collections::BTreeSet;

use futures_lite::future::or;
use hazel_catalog::{Change, Placement};
use hazel_core::DeviceId;
use hazel_service::Failure;

use super::{FIRST_RETRY, Job, Keeper, POLL_INTERVAL, Site};

pub(super) type Disks = BTreeSet<DeviceId>;

pub(super) fn listed(placement: &Placement) -> Disks {
    placement.current().collect()
}

impl<S: Site> Keeper<'_, S> {
    /// The copies that should stay current. The last of a stripe always does.
    pub(super) fn wanted(&self, placement: &Placement) -> Disks {
        let (now, mut wanted, mut troubled) = (self.site.now(), Disks::new(), self.troubled.borrow_mut());
        let before = std::mem::take(&mut *troubled);
        for stripe in 0..self.copies.stripes.len() {
            let mut current = self.copies.all();
            current.retain(|copy| copy.stripe == stripe && copy.is_current());
            let sick: Disks =
                current.iter().filter(|copy| copy.problem().is_some()).map(|copy| copy.disk).collect();
            if sick.len() < current.len() {
                troubled.extend(sick.iter().map(|disk| (*disk, before.get(disk).copied().unwrap_or(now))));
            }
            // The broker would refuse to list a copy that a new snapshot has passed by.
            let may_be_listed = |disk| {
                placement.is_current_on(disk)
                    || !self.copies.is_frozen && placement.uses(disk) && self.lacking(disk).is_empty()
            };
            let is_sound = |disk| {
                troubled.get(&disk).is_none_or(|since| now < *since + self.copies.timing.drop_after)
                    && !self.retiring.borrow().contains(&disk)
            };
            let able: Vec<_> = current.iter().filter(|copy| may_be_listed(copy.disk)).collect();
            let sound: Vec<_> =
                able.iter().copied().filter(|it| !it.is_suspected() && is_sound(it.disk)).collect();
            let best = [sound, able, current.iter().collect()].into_iter().find(|copies| !copies.is_empty());
            wanted.extend(best.into_iter().flatten().map(|copy| copy.disk));
        }
        wanted
    }

    fn is_in_order(&self, placement: &Placement, wanted: &Disks) -> bool {
        let is_recorded =
            || listed(placement) == *wanted && (self.is_writer(placement) || !placement.is_mirrored());
        *wanted == self.copies.current() && (self.copies.is_frozen || is_recorded())
    }

    pub(super) async fn keep_list(&self) -> Failure {
        loop {
            let out_of_order = || {
                let placement = self.placement()?;
                let wanted = self.wanted(&placement);
                let is_in_order = self.is_in_order(&placement, &wanted);
                if is_in_order {
                    self.copies.obstacle.lock().take();
                }
                (!is_in_order).then_some((placement, wanted))
            };
            let (placement, wanted) = self.until(Some(POLL_INTERVAL), out_of_order).await;
            if self.was_writer.get() && placement.writer.is_some() && !self.is_writer(&placement) {
                return Failure::new("another run of a gateway has opened its copies");
            }
            if let Err(failure) = self.record(&placement, &wanted).await {
                let is_dropping = wanted != self.copies.current();
                *self.copies.obstacle.lock() =
                    is_dropping.then(|| format!("it cannot go on without one of its copies yet: {failure}"));
                self.site.sleep(FIRST_RETRY).await;
            }
        }
    }

    /// Makes `wanted` the list, if the catalog still has `placement`, and lets go of the other current copies.
    ///
    /// It starts a new epoch even if the list is the same, so that no earlier attempt can still land.
    pub(super) async fn record(&self, placement: &Placement, wanted: &Disks) -> Result<(), Failure> {
        let dropped: Disks = self.copies.current().difference(wanted).copied().collect();
        let recording = async {
            // Otherwise a copy that stays could still lose what only the dropped one has.
            self.site.run(Job::Flush(wanted.clone()), None).await?;
            let (volume, epoch, writer) = (self.volume, placement.epoch, self.copies.writer);
            self.apply(Change::SetCurrent {
                volume,
                epoch,
                writer,
                current: wanted.iter().copied().collect(),
            })
            .await?;
            let anchored = || self.placement().filter(|it| it.epoch > epoch && it.unlabelled.is_empty());
            let now = self.until(Some(POLL_INTERVAL), anchored).await;
            match listed(&now) == *wanted && self.is_writer(&now) == now.is_mirrored() {
                true => Ok(()),
                false => Err(Failure::new("its copies have changed meanwhile")),
            }
        };
        let outdated = async {
            let has_changed = || {
                let now = self.wanted(&self.site.placement());
                (!wanted.is_subset(&now)).then_some(())
            };
            self.until(Some(POLL_INTERVAL), has_changed).await;
            Err(Failure::new("another of its copies has failed"))
        };
        if !self.copies.is_frozen {
            or(recording, outdated).await?;
        }
        for &disk in dropped.iter().chain(listed(placement).difference(wanted)).collect::<BTreeSet<_>>() {
            let cause = self.copies.report(disk).problem;
            match self.retiring.borrow().contains(&disk) {
                true => tracing::info!(volume = %self.volume, device = %disk, "dropped a copy"),
                false => {
                    tracing::warn!(volume = %self.volume, device = %disk, ?cause, "going on without a copy")
                }
            }
        }
        drop(self.copies.unlink(|copy| dropped.contains(&copy.disk)));
        Ok(())
    }
}
