//! Changes to a volume's schedule. Whoever runs that reports here, so that others can tell when it fails.

use hazel_core::VolumeId;

use super::snapshots::check_supported;
use super::{Catalog, Member};
use crate::{Refusal, Schedule, ScheduleState};

const MAX_PLACE_LEN: usize = 1024;
const MAX_FAILURE_LEN: usize = 400;

fn shorten(failure: Option<&String>) -> Option<String> {
    failure.map(|text| text[..text.floor_char_boundary(MAX_FAILURE_LEN)].replace(char::is_control, " "))
}

impl Catalog {
    pub(super) fn set_schedule(
        &mut self,
        tenant: &Member,
        id: VolumeId,
        new: Option<&Schedule>,
    ) -> Result<(), Refusal> {
        let volume = self.own_volume(tenant, id)?;
        let (Some(new), old) = (new, volume.schedule.take()) else { return Ok(()) };
        check_supported(volume)?;
        if new.every == 0 || new.archive.as_ref().is_some_and(|place| place.len() > MAX_PLACE_LEN) {
            return Err(Refusal::invalid(
                "a schedule needs an interval of at least a second, and a place of at most 1024 bytes",
            ));
        }
        let fresh = ScheduleState { since: new.state.since, ..ScheduleState::default() };
        let state = match old {
            Some(old) if (old.every, &old.archive) == (new.every, &new.archive) => old.state,
            Some(old) if old.archive == new.archive => ScheduleState { since: fresh.since, ..old.state },
            Some(old) => ScheduleState { last_snapshot: old.state.last_snapshot, ..fresh },
            None => fresh,
        };
        volume.schedule = Some(Schedule { state, ..new.clone() });
        Ok(())
    }

    /// A report on a schedule that is gone changes nothing.
    fn report(
        &mut self,
        tenant: &Member,
        id: VolumeId,
        note: impl FnOnce(&mut ScheduleState),
    ) -> Result<(), Refusal> {
        if let Some(schedule) = &mut self.own_volume(tenant, id)?.schedule {
            note(&mut schedule.state);
        }
        Ok(())
    }

    pub(super) fn report_snapshot_failure(
        &mut self,
        tenant: &Member,
        id: VolumeId,
        failure: Option<&String>,
    ) -> Result<(), Refusal> {
        self.report(tenant, id, |state| state.snapshot_failure = shorten(failure))
    }

    pub(super) fn report_push(
        &mut self,
        tenant: &Member,
        id: VolumeId,
        pushed: Option<VolumeId>,
        failure: Option<&String>,
    ) -> Result<(), Refusal> {
        let time = pushed.and_then(|id| self.volumes.get(&id).filter(|it| tenant.owns(it))?.taken_at());
        self.report(tenant, id, |state| {
            state.push_failure = shorten(failure);
            if time.is_some() {
                (state.pushed, state.last_pushed) = (pushed, time);
            }
        })
    }
}
