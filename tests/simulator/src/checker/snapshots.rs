//! What each snapshot may hold: what its volume held at one instant while it was taken, and the same ever after.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use hazel_buf::Buf;
use hazel_core::{IoError, VolumeId};

use super::plaintext::Content;
use super::sector::{Sector, Tick, Value};
use super::{Checker, Glitches};
use crate::totals::Event;

#[derive(Default)]
pub(super) struct Snapshots {
    models: BTreeMap<VolumeId, Model>,
    /// For each set of snapshots that were taken together, when their instant may have been.
    instants: Vec<Range<Tick>>,
    /// Only a snapshot's use reads the nodes of its index, so no start refuses a disk for those.
    pub(super) may_lack_nodes: bool,
}

struct Model {
    sectors: BTreeMap<u64, Frozen>,
    instant: usize,
    is_deleted: bool,
}

struct Frozen {
    /// What it may hold, each with the time for which its volume may have held that. The first read leaves one.
    possible: Vec<(Content, Range<Tick>)>,
    is_damaged: bool,
}

impl Frozen {
    fn known(&self) -> Option<Content> {
        let (first, _) = self.possible.first()?;
        self.possible.iter().all(|(content, _)| content == first).then_some(*first)
    }
}

impl Snapshots {
    pub(super) fn damage(&mut self, sectors: &Range<u64>) {
        let all = self.models.values_mut().flat_map(|model| model.sectors.range_mut(sectors.clone()));
        all.for_each(|(_, sector)| sector.is_damaged = true);
    }
}

impl Checker {
    /// Returns what to pass to [`end_take`](Self::end_take).
    pub(crate) fn begin_take(&self) -> Tick {
        let began = self.sim.tick();
        self.state.borrow_mut().reads.insert(began);
        began
    }

    /// `taken` has each volume with its new snapshot, or nothing after a failure.
    pub(crate) fn end_take(&self, began: Tick, taken: &[(usize, VolumeId)]) {
        let state = &mut *self.state.borrow_mut();
        state.reads.remove(&began);
        let instant = state.snapshots.instants.len();
        state.snapshots.instants.push(began..self.sim.tick());
        // A snapshot reads its pages from the disk, as a recovery does. A trim of what is blank has not replaced those.
        let doubtful = state.under_tampered_pages();
        for &(volume, id) in taken {
            let volume = &mut state.volumes[volume];
            let freeze = |(&number, sector): (&u64, &Sector)| {
                let is_damaged =
                    volume.is_damaged(number, began) || doubtful.iter().any(|it| it.contains(&number));
                (number, Frozen { possible: sector.spans(began).collect(), is_damaged })
            };
            let sectors = volume.sectors.iter().map(freeze).collect();
            state.snapshots.models.insert(id, Model { sectors, instant, is_deleted: false });
            // A disk from before it must be refused, as after a flush.
            volume.newest_flushed_write = volume.newest_flushed_write.max(began);
        }
    }

    pub(crate) fn snapshot_deleted(&self, id: VolumeId) {
        self.state.borrow_mut().snapshots.models.get_mut(&id).expect("it was taken").is_deleted = true;
    }

    pub(crate) fn may_refuse_clone(&self) -> bool {
        self.state.borrow().snapshots.may_lack_nodes
    }

    /// A volume that is not in use becomes a copy of a snapshot, or blank.
    pub(crate) fn volume_replaced(&self, volume: usize, origin: Option<VolumeId>) {
        let (state, now) = (&mut *self.state.borrow_mut(), self.sim.tick());
        let origin = origin.map(|id| &state.snapshots.models[&id]);
        for (number, sector) in &mut state.volumes[volume].sectors {
            *sector = origin.map_or_else(Sector::new, |origin| {
                let Frozen { possible, is_damaged } = &origin.sectors[number];
                let contents = possible.iter().map(|(content, _)| Value::Is(*content));
                Sector::holding(contents.chain(is_damaged.then_some(Value::Damaged)), now)
            });
        }
    }

    pub(crate) fn glitches(&self) -> Glitches {
        self.state.borrow().glitches
    }

    /// Judges a read of one sector that began after the glitches `before`.
    pub(crate) fn snapshot_read(
        &self,
        id: VolumeId,
        number: u64,
        before: Glitches,
        read: &Result<Buf, IoError>,
    ) {
        let state = &mut *self.state.borrow_mut();
        let Snapshots { models, instants, may_lack_nodes } = &mut state.snapshots;
        let model = models.get_mut(&id).expect("it was taken");
        let sector = model.sectors.get_mut(&number).expect("readers stay in the windows");
        let is_glitched = state.glitches.failed_reads >= before.failed_reads + 2;
        let content = match read {
            Ok(data) => Content::of(data, (0, number)),
            Err(IoError::Damaged { .. }) if sector.is_damaged || *may_lack_nodes || is_glitched => {
                return self.sim.count(Event::RefusedRead);
            }
            Err(IoError::Unavailable) => return,
            Err(IoError::VolumeFailed | IoError::OutOfRange) if model.is_deleted => return,
            Err(error) => {
                return self.sim.fail(format!("a false alarm: sector {number} of snapshot {id}: {error}"));
            }
        };
        self.sim.count(Event::SnapshotRead);
        let allowed = sector.possible.clone();
        sector.possible.retain(|(possible, _)| *possible == content);
        let spans = || sector.possible.iter().map(|(_, span)| span);
        let Some((start, end)) = spans().map(|it| it.start).min().zip(spans().map(|it| it.end).max()) else {
            return self.sim.fail(format!(
                "a wrong read: sector {number} of snapshot {id} is {content:?}, not one of {allowed:?}"
            ));
        };
        let instant = &mut instants[model.instant];
        *instant = instant.start.max(start)..instant.end.min(end);
        if instant.is_empty() {
            self.sim.fail(format!(
                "a torn snapshot: sector {number} of {id} is from another instant than the rest"
            ));
        }
    }

    /// Judges the sectors that a comparison of two snapshots has found to differ.
    pub(crate) fn snapshots_compared(&self, ids: [VolumeId; 2], reported: &BTreeSet<u64>) {
        self.sim.count(Event::SnapshotsCompared);
        let Snapshots { models, may_lack_nodes, .. } = &self.state.borrow().snapshots;
        for ((number, one), other) in models[&ids[0]].sectors.iter().zip(models[&ids[1]].sectors.values()) {
            let is_intact = !(one.is_damaged || other.is_damaged || *may_lack_nodes);
            let is_wrong = match (one.known().zip(other.known()), reported.contains(number)) {
                (Some((one, other)), false) => one != other,
                (Some((one, other)), true) => {
                    one == other && is_intact && !self.state.borrow().has_failing_disk
                }
                (None, _) => false,
            };
            if is_wrong {
                self.sim.fail(format!("a wrong comparison of sector {number} in the snapshots {ids:?}"));
            }
        }
    }
}
