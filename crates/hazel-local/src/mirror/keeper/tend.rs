//! What is done for each copy that is not as it should be.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::future::pending;
use std::time::Duration;

use futures_lite::future::or;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hazel_catalog::{Change, CopyState, DiskCopy, Placement};
use hazel_core::{DeviceId, SECTOR_SIZE};
use hazel_service::Failure;

use super::{FIRST_RETRY, Finally, Job, Keeper, LAST_RETRY, POLL_INTERVAL, Site};
use crate::mirror::copies::Role;

/// The deletion of a snapshot can change what a copy needs, and wakes nobody.
const REVIEW_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Nothing,
    /// To be linked, and brought up to date.
    Resync,
    /// To be dropped by choice: it is leaving, or it lacks a snapshot and can get that only while it is not current.
    Drop,
    /// To be taken out of the catalog.
    Removal,
}

impl<S: Site> Keeper<'_, S> {
    pub(super) async fn tend_all<T>(&self) -> T {
        let (mut tasks, mut tended) = (FuturesUnordered::new(), BTreeSet::new());
        loop {
            let untended = || {
                let placement = self.placement().filter(Placement::is_mirrored)?;
                placement.copies.into_iter().find(|copy| !tended.contains(&copy.disk)).map(Ok)
            };
            let finished = async {
                match tasks.next().await {
                    Some(disk) => Err(disk),
                    None => pending().await,
                }
            };
            match or(finished, self.until(None, untended)).await {
                Ok(copy) => {
                    tended.insert(copy.disk);
                    tasks.push(self.tend(copy.disk));
                }
                Err(disk) => _ = tended.remove(&disk),
            }
        }
    }

    /// Absent once the volume has no copy on that disk, or no other.
    fn need(&self, disk: DeviceId) -> Option<(Need, DiskCopy)> {
        let placement = self.site.placement();
        let (copy, current) =
            (*placement.copy_on(disk).filter(|_| placement.is_mirrored())?, self.copies.current());
        let others_are_ready = || {
            let mut staying = placement.beside(disk).filter(|other| !other.is_leaving).peekable();
            staying.peek().is_some()
                && staying.all(|it| {
                    it.is_current() && current.contains(&it.disk) && self.lacking(it.disk).is_empty()
                })
        };
        let need = match current.contains(&disk) {
            _ if self.placement().is_none() => Need::Nothing,
            is_linked if self.copies.is_frozen => {
                if copy.is_current() && !is_linked {
                    Need::Resync
                } else {
                    Need::Nothing
                }
            }
            true if (copy.is_leaving || !self.lacking(disk).is_empty()) && others_are_ready() => Need::Drop,
            false if !copy.is_leaving => Need::Resync,
            false if copy.state == CopyState::New || others_are_ready() => Need::Removal,
            _ => Need::Nothing,
        };
        Some((need, copy))
    }

    async fn tend(&self, disk: DeviceId) -> DeviceId {
        let is_checked = Cell::new(false);
        while let Some((need, copy)) = self.need(disk) {
            is_checked.update(|was| was && need == Need::Removal);
            let check = async || {
                if !is_checked.get() && copy.state != CopyState::New {
                    self.persist(disk, async || self.check(&copy).await).await;
                    is_checked.set(true);
                }
            };
            let work = async {
                match need {
                    Need::Nothing => {}
                    Need::Resync => self.bring_back(&copy).await,
                    Need::Drop => {
                        check().await;
                        self.retiring.borrow_mut().insert(disk);
                        let _done = Finally(|| _ = self.retiring.borrow_mut().remove(&disk));
                        self.copies.changed.notify_waiters();
                        pending::<()>().await;
                    }
                    Need::Removal => {
                        check().await;
                        // A broker that is restored may undo this before the gateway has seen it done.
                        loop {
                            self.persist(disk, async || self.remove(disk).await).await;
                            self.site.sleep(REVIEW_INTERVAL).await;
                        }
                    }
                }
                pending().await
            };
            let has_changed = || (self.need(disk).map(|(need, _)| need) != Some(need)).then_some(());
            or(self.until(Some(REVIEW_INTERVAL), has_changed), work).await;
        }
        disk
    }

    /// The list, once this run is its writer and the disks have it in their labels.
    async fn anchored_without(&self, disk: DeviceId) -> Placement {
        let is_anchored =
            |it: &Placement| self.is_writer(it) && it.unlabelled.is_empty() && !it.is_current_on(disk);
        self.until(None, || self.placement().filter(is_anchored)).await
    }

    async fn remove(&self, disk: DeviceId) -> Result<(), Failure> {
        let epoch = self.anchored_without(disk).await.epoch;
        self.apply(Change::RemoveCopy { volume: self.volume, epoch, device: disk }).await
    }

    async fn link(&self, disk: DeviceId) -> S::Link {
        let note = |problem: crate::Problem| self.note_problem(disk, Some(problem.to_string()));
        // A copy that is behind needs no leave of the tenant's, and an earlier one must not cover a copy that only seems so.
        self.persist(disk, async || self.site.connect(disk, &|| false, &note).await).await
    }

    /// Has the broker move a copy to another disk, as soon as one has room.
    async fn replace<T>(&self, DiskCopy { disk, stripe, .. }: DiskCopy) -> T {
        let replace = async || {
            let sectors = self.site.run(Job::Measure { stripe: stripe.into() }, None).await?.passed;
            let bytes = sectors.saturating_mul(SECTOR_SIZE as u64);
            self.apply(Change::ReplaceCopy { volume: self.volume, device: disk, bytes }).await
        };
        // Success ends this from outside, unless a restored broker undoes it first. A refusal is audited, so it is not asked for often.
        loop {
            if let Err(failure) = replace().await {
                tracing::warn!(volume = %self.volume, device = %disk, "cannot rebuild a copy elsewhere: {failure}");
            }
            self.site.sleep(self.copies.timing.rebuild_after.max(POLL_INTERVAL)).await;
        }
    }

    async fn bring_back(&self, copy: &DiskCopy) {
        let (disk, mut pause, mut failing_since) = (copy.disk, FIRST_RETRY, self.site.now());
        if self.copies.is_frozen {
            let link = self.link(disk).await;
            return drop(self.copies.add(disk, copy.stripe, link, Role::Current));
        }
        loop {
            self.anchored_without(disk).await;
            let overdue = async {
                let deadline = failing_since.saturating_add(self.copies.timing.rebuild_after);
                self.site.sleep(deadline.saturating_sub(self.site.now())).await;
                self.replace(*copy).await
            };
            let link = self.copies.add(disk, copy.stripe, or(overdue, self.link(disk)).await, Role::Idle);
            let _unless_current = Finally(|| _ = self.copies.shift(&link, Role::Gone));
            let before = self.copies.report(disk).resynced;
            match self.resync(&link).await {
                Ok(()) => {
                    return tracing::info!(volume = %self.volume, device = %disk, "a copy is up to date");
                }
                Err(failure) => self.note_problem(disk, Some(failure.to_string())),
            }
            // Only a disk that gets no further by its own fault, as when it is full, is given up.
            if link.role() != Role::Gone || self.copies.report(disk).resynced > before {
                failing_since = self.site.now();
            }
            self.copies.shift(&link, Role::Gone);
            self.site.sleep(pause).await;
            pause = LAST_RETRY.min(pause * 2);
        }
    }
}
