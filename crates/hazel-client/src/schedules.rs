//! Setting schedules, and doing what they ask for. The outcome of each step is stored in the catalog, where `status` and the
//! broker's metrics find it.

use hazel_archive::{Entry, Intent, Place};
use hazel_catalog::{Change, Name, Schedule, ScheduleState, Volume};
use hazel_core::VolumeId;
use hazel_service::{Failure, OrLog, unix_time};

use crate::{Client, NewSnapshot, format_time};

fn is_scheduled(snapshot: &&Volume) -> bool {
    snapshot.snapshot.is_some_and(|it| it.is_scheduled && it.time.is_some())
}

/// Whether the schedule has yet to push this snapshot.
fn awaits_push(schedule: &Schedule, snapshot: &Volume) -> bool {
    schedule.archive.is_some() && snapshot.taken_at() > schedule.state.last_pushed
}

impl Client {
    /// Gives a volume a schedule, or takes that away. Its snapshots stay.
    pub async fn set_schedule(
        &mut self,
        volume: VolumeId,
        schedule: Option<Schedule>,
    ) -> Result<(), Failure> {
        let state = ScheduleState { since: unix_time(), ..ScheduleState::default() };
        self.apply([Change::SetSchedule { volume, schedule: schedule.map(|it| Schedule { state, ..it }) }])
            .await
    }

    /// The volumes with a schedule that this client's gateway can take snapshots of: its own, and those that are detached.
    pub(crate) async fn scheduled_volumes(&self) -> Result<Vec<Volume>, Failure> {
        let scheduled = self.view.volumes.iter().filter(|volume| volume.schedule.is_some());
        if scheduled.clone().next().is_none() {
            return Ok(Vec::new());
        }
        let key = self.needed_gateway()?.attest().await?.key();
        Ok(scheduled.filter(|it| it.attachments.is_empty() || it.is_served_by(key)).cloned().collect())
    }

    /// Takes a volume's next snapshot if that is due, and deletes those that have expired. Returns the new one's name.
    pub(crate) async fn take_scheduled(&mut self, volume: &Volume) -> Result<Option<Name>, Failure> {
        let now = unix_time();
        let Some(schedule) = volume.schedule.as_ref().filter(|it| it.is_due(now)) else { return Ok(None) };
        let new = NewSnapshot {
            volume: volume.id,
            name: format!("auto-{}", format_time(now).replace(':', "")).parse()?,
        };
        let taking = async { self.attest().await?.take(&[new], true).await };
        let outcome = taking.await.map(|taken| taken.snapshots.into_iter().next().map(|it| it.name));
        // A disk that is full may take the next snapshot once these are gone.
        let outcome = self.delete_expired(volume.id).await.and(outcome);
        let failure = outcome.as_ref().err().map(Failure::to_string);
        if failure.is_some() && failure != schedule.state.snapshot_failure {
            self.apply([Change::ReportSnapshotFailure { volume: volume.id, failure }])
                .await
                .or_log("report a failure");
        }
        outcome
    }

    async fn delete_expired(&mut self, id: VolumeId) -> Result<(), Failure> {
        let volume = self.volume_by_id(id)?;
        let Some(schedule) = &volume.schedule else { return Ok(()) };
        let own = self.view.snapshots_of(&volume).filter(is_scheduled).collect();
        let is_in_use =
            |it: &Volume| !it.is_private() || !it.attachments.is_empty() && awaits_push(schedule, it);
        let expired = schedule.keep.expired(own, |it| it.taken_at().unwrap_or(0)).into_iter();
        let doomed = expired.filter(|it| !is_in_use(it) && schedule.state.pushed != Some(it.id));
        match Vec::from_iter(doomed.map(|it| Change::DeleteVolume { volume: it.id })) {
            changes if changes.is_empty() => Ok(()),
            changes => self.apply(changes).await,
        }
    }

    /// Pushes the oldest snapshot that a volume's schedule has yet to push, and forgets those in the archive that have expired.
    /// Returns its name, if there was one.
    pub(crate) async fn push_scheduled(&mut self, volume: &Volume) -> Result<Option<Name>, Failure> {
        let Some((schedule, place)) =
            volume.schedule.as_ref().and_then(|it| Some((it, it.archive.as_ref()?)))
        else {
            return Ok(None);
        };
        let next = self.view.snapshots_of(volume).filter(is_scheduled).find(|it| awaits_push(schedule, it));
        let (Some(snapshot), mut pushed) = (next.cloned(), None) else { return Ok(None) };
        let pushing = async {
            let place: Place = place.parse().map_err(Failure::usage)?;
            let gateway = self.attest().await?;
            let mut archive =
                gateway.client.open_archive(&place, Intent { create: true, accept_older: false }).await?;
            gateway.push(&snapshot, &mut archive, false, drop).await?;
            pushed = Some(snapshot.id);
            let own = archive
                .entries()
                .iter()
                .filter(|it| it.snapshot.is_scheduled && it.snapshot.of == volume.public_id());
            let (finished, mut expired): (Vec<Entry>, Vec<_>) = own.cloned().partition(Entry::is_finished);
            expired.append(&mut schedule.keep.expired(finished, |entry| entry.snapshot.time));
            if !expired.is_empty() || schedule.state.push_failure.is_some() {
                archive.forget(&expired).await?;
                archive.prune().await?;
            }
            Ok(Some(snapshot.name.clone()))
        };
        let outcome: Result<_, Failure> = pushing.await;
        let failure = outcome.as_ref().err().map(Failure::to_string);
        if pushed.is_some() || failure != schedule.state.push_failure {
            let reported = self.apply([Change::ReportPush { volume: volume.id, pushed, failure }]).await;
            return outcome.and_then(|name| reported.map(|()| name));
        }
        outcome
    }
}
