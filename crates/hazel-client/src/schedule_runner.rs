//! Doing what a tenant's schedules ask for, round after round.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures_lite::future::or;
use hazel_catalog::Name;
use hazel_core::VolumeId;
use hazel_service::{Failure, unix_time};

use crate::Client;

/// How long it takes at most to notice a new schedule, or a snapshot to push.
const LONGEST_PAUSE: u64 = 5;
/// After a failure, a volume waits for this long, or for its interval if that is shorter.
const RETRY_SECONDS: u64 = 60;

/// What a [`ScheduleRunner`] tells of its work.
pub enum ScheduleEvent<'a> {
    /// It has taken this snapshot.
    Took(&'a Name),
    /// It has pushed this one.
    Pushed(&'a Name),
    /// A round has failed, for another cause than the one before.
    Failed(&'a Failure),
}

/// Runs the schedules of one tenant.
pub struct ScheduleRunner<C, H> {
    /// Gives a client for each round, and so can renew its credential when that is due.
    pub connect: C,
    /// Hears of each event.
    pub hear: H,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Job {
    Snapshot,
    Push,
}

/// What one job remembers from round to round.
#[derive(Default)]
struct Timing {
    /// For the volumes whose last attempt has failed.
    retry_at: BTreeMap<VolumeId, Instant>,
    /// The shortest interval of the last round's schedules.
    shortest: Option<u64>,
}

impl<C: AsyncFn() -> Result<Client, Failure>, H: Fn(ScheduleEvent)> ScheduleRunner<C, H> {
    /// Does all that is due now, and returns the first failure.
    pub async fn once(&self) -> Result<(), Failure> {
        let snapshots = self.round(Job::Snapshot, &mut Timing::default()).await;
        snapshots.and(self.round(Job::Push, &mut Timing::default()).await)
    }

    /// Goes on until it is dropped. Snapshots and pushes go side by side, so that a slow archive delays no snapshot.
    pub async fn forever(&self) -> Infallible {
        or(self.repeat(Job::Snapshot), self.repeat(Job::Push)).await
    }

    async fn repeat(&self, job: Job) -> Infallible {
        let (mut timing, mut last_cause) = (Timing::default(), None);
        loop {
            match self.round(job, &mut timing).await {
                Err(failure) if last_cause != Some(failure.to_string()) => {
                    (self.hear)(ScheduleEvent::Failed(&failure));
                    last_cause = Some(failure.to_string());
                }
                Ok(()) if timing.retry_at.is_empty() => last_cause = None,
                _ => {}
            }
            let pause = timing.shortest.unwrap_or(LONGEST_PAUSE).clamp(1, LONGEST_PAUSE);
            tokio::time::sleep(Duration::from_secs(pause - unix_time() % pause)).await;
        }
    }

    /// Does what is due for each volume, and returns the first failure.
    async fn round(&self, job: Job, Timing { retry_at, shortest }: &mut Timing) -> Result<(), Failure> {
        let mut client = (self.connect)().await?;
        retry_at.retain(|_, time| *time > Instant::now());
        let (mut volumes, mut outcome) = (client.scheduled_volumes().await?, Ok(()));
        *shortest = volumes.iter().filter_map(|it| Some(it.schedule.as_ref()?.every)).min();
        volumes.retain(|it| !retry_at.contains_key(&it.id));
        for volume in volumes {
            if let Err(failure) = self.catch_up(job, &mut client, volume.id).await {
                let wait = volume.schedule.map_or(0, |it| it.every).min(RETRY_SECONDS);
                retry_at.insert(volume.id, Instant::now() + Duration::from_secs(wait));
                outcome = outcome.and(Err(
                    failure.context(format!("the schedule of volume {:?} has failed", volume.name))
                ));
            }
        }
        outcome
    }

    /// Takes one snapshot, or pushes until the archive has those that there were at the start.
    async fn catch_up(&self, job: Job, client: &mut Client, id: VolumeId) -> Result<(), Failure> {
        let backlog = client.view.volume(id).map_or(0, |volume| client.view.snapshots_of(volume).count());
        for _ in 0..if job == Job::Push { backlog } else { 1 } {
            let Some(volume) = client.view.volume(id).cloned() else { break };
            let done = match job {
                Job::Snapshot => {
                    client.take_scheduled(&volume).await?.inspect(|it| (self.hear)(ScheduleEvent::Took(it)))
                }
                Job::Push => {
                    client.push_scheduled(&volume).await?.inspect(|it| (self.hear)(ScheduleEvent::Pushed(it)))
                }
            };
            if done.is_none() {
                break;
            }
        }
        Ok(())
    }
}
