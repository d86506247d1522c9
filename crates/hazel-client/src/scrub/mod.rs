//! Verifying every written sector of volumes and their snapshots, and their disks' metadata, while they are served.

mod check;

use std::num::NonZero;

use hazel_catalog::{Name, Refusal, Volume};
use hazel_control::admin::VolumeStatus;
use hazel_service::{Code, Failure};
use serde::Serialize;

use self::check::Scrub;
pub use self::check::{Damaged, Scrubbed};
use crate::{Client, Gateway};

/// What a scrub has found.
#[derive(Debug)]
pub struct ScrubReport {
    /// Each volume and snapshot that was checked to its end, or has damage.
    pub volumes: Vec<Scrubbed>,
    /// Those that could not be checked to their end.
    pub skipped: Vec<Skipped>,
    /// Whether the gateway refuses to serve one of them, because it was tampered with.
    pub is_refused: bool,
}

/// A volume or a snapshot that could not be checked to its end.
#[derive(Debug, Serialize)]
pub struct Skipped {
    /// Its name.
    pub name: String,
    /// Its ID.
    pub id: String,
    /// Why.
    pub problem: String,
}

/// What is to be checked of one of a gateway's volumes.
struct Selection<'a> {
    volume: &'a VolumeStatus,
    /// Whether the volume itself is, and not only some of its snapshots.
    is_whole: bool,
    listed: Option<&'a Volume>,
    /// Newest first, so that each differs little from what was checked before it.
    snapshots: Vec<&'a Volume>,
}

impl<'a> Selection<'a> {
    fn of(volume: &'a VolumeStatus, client: Option<&'a Client>, only: Option<&Name>) -> Option<Self> {
        let is_meant = |tenant: &str, name: &str, id: &str| {
            only.is_none_or(|only| [name, id, &format!("{tenant}/{name}")].contains(&only.as_str()))
        };
        let is_whole = is_meant(&volume.tenant, &volume.name, &volume.id);
        let listed = client.and_then(|it| it.view.volume(volume.id.parse().ok()?));
        let snapshots: Vec<_> = (client.zip(listed).into_iter())
            .flat_map(|(client, listed)| client.view.snapshots_of(listed).rev())
            .filter(|it| it.taken_at().is_some())
            .filter(|it| is_whole || is_meant(it.tenant.as_str(), it.name.as_str(), &it.id.to_string()))
            .collect();
        (is_whole || !snapshots.is_empty()).then_some(Self { volume, is_whole, listed, snapshots })
    }
}

impl Gateway {
    /// Scrubs the volumes that it serves, with their snapshots, or `only` one volume or snapshot, at up to `rate` bytes a second.
    ///
    /// Only the broker knows of snapshots, so none is checked without a `client`, which may be an admin's, the tenant's or the
    /// gateway's own. `begin` gets each name with its volume's allocated bytes, and returns what hears of those that are done.
    pub async fn scrub<P: FnMut(u64)>(
        &self,
        client: Option<&Client>,
        only: Option<&Name>,
        rate: NonZero<u64>,
        begin: impl Fn(&str, u64) -> Result<P, Failure>,
    ) -> Result<ScrubReport, Failure> {
        let status = self.status(false).await.map_err(|problem| {
            Refusal::unavailable(format!(
                "a scrub needs the gateway, but {problem}; start the deployment first"
            ))
        })?;
        let served = status.volumes.iter().filter(|volume| !volume.is_snapshot);
        let work = Vec::from_iter(served.filter_map(|volume| Selection::of(volume, client, only)));
        if work.is_empty() {
            let which = only.map(|name| format!(" {name:?}")).unwrap_or_default();
            return Err(Refusal::not_found(format!(
                "the gateway has no volume{which} to scrub; only attached ones, and their snapshots, can be"
            ))
            .into());
        }
        let (mut scrub, mut skipped) = (Scrub::new(self, rate), Vec::new());
        let is_refused = work.iter().any(|it| it.volume.is_refused);
        let mut note = |name: &str, id: String, outcome: Result<(), Failure>| {
            skipped.extend(outcome.err().map(|it| Skipped {
                name: name.into(),
                id,
                problem: it.to_string(),
            }));
        };
        for Selection { volume, is_whole, listed, snapshots } in work {
            if is_whole {
                let outcome = scrub.volume(volume, listed, begin(&volume.name, volume.allocated)?).await;
                note(&volume.name, volume.id.clone(), outcome);
            }
            let Some(client) = client.filter(|_| volume.problem.is_none() || !is_whole) else { continue };
            for snapshot in snapshots {
                let name = snapshot.name.as_str();
                match scrub.snapshot(client, snapshot, begin(name, volume.allocated)?).await {
                    // It was deleted meanwhile, as a schedule does.
                    Err(failure) if failure.code() == Code::Conflict => {}
                    outcome => note(name, snapshot.id.to_string(), outcome),
                }
            }
        }
        Ok(ScrubReport { volumes: scrub.finish(), skipped, is_refused })
    }
}
