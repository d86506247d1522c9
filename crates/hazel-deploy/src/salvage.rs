//! The way back for a disk that is refused. It shows first, and changes only when told to.

use std::ops::Range;
use std::path::PathBuf;

use clap::Args;
use hazel_catalog::Change;
use hazel_control::{Occasion, Role};
use hazel_core::{DeviceId, Protection, SECTOR_SIZE, SoftwareCipher, Stripes};
use hazel_kbs::Kbs;
use hazel_local::KeyRing;
use hazel_remote::{DiskFile, DiskPaths, Examined};
use hazel_service::Failure;
use hazel_store::{Salvaged, Verdict};
use serde::Serialize;

use crate::disk::Owner;
use crate::session::{Session, Target};
use crate::{deployment, disk};

const SECTOR: u64 = SECTOR_SIZE as u64;

/// What a disk holds. Sizes are in bytes.
#[derive(Serialize)]
pub struct Report {
    /// Why the disk cannot be proved fresh.
    pub problem: Option<String>,
    /// Those that have a part on it.
    pub volumes: Vec<Volume>,
    /// Their snapshots.
    pub snapshots: Vec<Snapshot>,
    /// Whether it can be served only after a salvage.
    pub needed: bool,
    /// Whether that was done.
    pub salvaged: bool,
}

/// One volume's part on the disk.
#[derive(Serialize)]
pub struct Volume {
    /// Its name.
    pub name: String,
    /// Its ID.
    pub id: String,
    /// Absent for an unprotected volume, which has nothing to check, and where the keys are on another machine.
    pub authentic: Option<u64>,
    /// What was left unchecked, since the broker lacks its key.
    pub keyless: u64,
    /// What is authentic, but may be older than the rest.
    pub rescued: Vec<Span>,
    /// What cannot be authenticated.
    pub lost: Vec<Span>,
}

/// A snapshot that the catalog lists.
#[derive(Serialize)]
pub struct Snapshot {
    /// `VOLUME@NAME`.
    pub name: String,
    /// Its ID.
    pub id: String,
    /// Whether the disk has its part. Only a scrub checks its sectors.
    pub found: bool,
}

/// Bytes of a volume.
#[derive(Serialize)]
pub struct Span {
    /// The first.
    pub offset: u64,
    /// How many.
    pub length: u64,
}

/// Which disk to salvage.
#[derive(Args)]
pub struct Salvage {
    /// The disk's name or path, if this machine has several
    #[arg(long, value_name = "DISK")]
    pub disk: Option<String>,
    /// Where the disk of that name is, if this machine has lost track of it
    #[arg(long, requires = "disk")]
    pub path: Option<PathBuf>,
    /// Confirm without being asked
    #[arg(long, short)]
    pub yes: bool,
}

/// Examines a disk, and shows `review` what it holds. That returns whether to accept this state as the latest.
pub async fn run(
    target: &Target,
    options: &Salvage,
    review: impl FnOnce(&Report) -> Result<bool, Failure>,
) -> Result<Report, Failure> {
    let dir = target.deployment()?.dir;
    // Its credential may be one that only this user can read.
    let admin = target.identity(&[Role::Admin]);
    deployment::become_owner(dir)?;
    hazel_service::harden()?;
    let mut owner = Owner::here(target).await?;
    options.adopt(&mut owner).await?;
    // A server that has other disks runs on, and has let go of one that it refuses.
    let _lock = (owner.places()?.len() < 2).then(|| deployment::lock(dir)).transpose()?;
    let admin = async { target.session_as(admin?).await }.await;
    let report = hazel_rt::block_on(options.salvage(target, &owner, admin, review))??;
    if report.salvaged {
        owner.server()?.rescan().await?;
    }
    Ok(report)
}

impl Salvage {
    /// Lists a disk that is newer than the backup which the catalog came from, if no other disk's label can.
    async fn adopt(&self, owner: &mut Owner) -> Result<(), Failure> {
        let Some((name, path)) = self.disk.as_ref().zip(self.path.as_ref()) else { return Ok(()) };
        if !owner.session.view.is_recovering || owner.device_named(name).is_some() {
            return Ok(());
        }
        let carried = hazel_rt::block_on(DiskFile::device_at(path))?;
        let carried =
            carried.map_err(|error| Failure::new(error).context(format!("cannot read {path:?}")))?;
        let id = carried.ok_or_else(|| Failure::new(format!("{path:?} is no Hazel disk")))?;
        if let Some(known) = owner.session.view.device(id) {
            return Err(Failure::usage(format!("{path:?} is disk {:?}; give that name", known.name)));
        }
        if !self.yes {
            return Err(Failure::usage(format!(
                "the restored catalog does not know {path:?}; if it is this deployment's, give --yes to add it as {name:?} and salvage it"
            )));
        }
        owner.session.apply([Change::AddDevice { id, name: Some(name.parse()?) }]).await
    }

    fn choose(&self, owner: &Owner) -> Result<(DiskPaths, DeviceId), Failure> {
        let found = match (&self.disk, &owner.places()?[..]) {
            (Some(disk), _) => match (owner.find(disk)?, owner.device_named(disk).zip(self.path.as_ref())) {
                (None, Some((id, path))) => (DiskPaths::in_pool(&owner.config, id, path)?, Some(id)),
                (Some(_), Some(_)) => {
                    return Err(Failure::usage(format!(
                        "this machine knows where disk {disk:?} is; leave --path out"
                    )));
                }
                (found, _) => found.ok_or_else(|| disk::unknown(disk))?,
            },
            (None, [only]) => only.clone(),
            (None, _) => {
                return Err(Failure::usage("say which disk with --disk; `hazelctl disk list` shows them"));
            }
        };
        match found {
            (place, Some(id)) if owner.session.view.device(id).is_some() => Ok((place, id)),
            (place, Some(_)) => Err(Failure::new(format!(
                "the anchor {:?} is that of another disk than the broker lists",
                place.anchor
            ))),
            _ => Err(Failure::new(
                "cannot tell which disk that is; first salvage the others, with --disk NAME --path PATH",
            )),
        }
    }

    async fn salvage(
        &self,
        target: &Target,
        owner: &Owner,
        admin: Result<Session, Failure>,
        review: impl FnOnce(&Report) -> Result<bool, Failure>,
    ) -> Result<Report, Failure> {
        let (Owner { config, session }, (place, device)) = (owner, self.choose(owner)?);
        let secret = session.broker.anchor_secret(device).await?;
        let mut examined =
            Examined::examine(config, session.identity.clone(), place.clone(), device, secret).await?;
        let store = target.deployment()?.kbs()?.map(|kbs| Kbs::open_for_tool(&kbs)).transpose()?;
        let (mut volumes, mut snapshots) = (Vec::new(), Vec::new());
        for volume in session.view.volumes.iter() {
            let Some(member) = volume.placement.copy_on(device).map(|copy| usize::from(copy.stripe)) else {
                continue;
            };
            if volume.snapshot.is_some() {
                let (name, id, found) = (
                    volume.name.as_str().into(),
                    volume.id.to_string(),
                    examined.salvage.has_snapshot(volume.id),
                );
                snapshots.extend(volume.taken_at().map(|_| Snapshot { name, id, found }));
                continue;
            }
            let (stripes, mut found) = (volume.placement.stripes(), None);
            let keyless = std::cell::Cell::new(0);
            let store = store.as_ref().filter(|_| volume.settings.protection != Protection::None);
            if let Some(keys) = store.and_then(|store| store.owners_keys(volume.id)) {
                let ring = KeyRing::new(SoftwareCipher::default(), keys);
                let opens = async |sector, seal: &_, data: &_| {
                    // It may be whole, and a later backup may have its key.
                    let is_keyless = ring.lacks_key_of(seal);
                    keyless.set(keyless.get() + u64::from(is_keyless) * SECTOR);
                    is_keyless || ring.opens(stripes.in_volume(member, sector), seal, data).await
                };
                found = examined.salvage.check_volume(volume.id, opens).await;
            }
            volumes.push(Volume::new(volume, found, keyless.get(), member));
        }
        let mark = examined.mark();
        let went_back = examined.went_back()
            || session.broker.witness(device, Occasion::Progress, mark).await?.newest > mark;
        let problem = match examined.salvage.verdict() {
            Verdict::Fresh => went_back.then(|| "it was restored together with its anchor".into()),
            Verdict::Refused(refusal) => Some(refusal.to_string()),
            Verdict::AnchorIsOlder => Some("its anchor is an older copy".into()),
            Verdict::AnchorIsLost => Some("its anchor is missing or damaged".into()),
        };
        let mut report = Report {
            problem,
            volumes,
            snapshots,
            needed: went_back || examined.salvage.is_needed(),
            salvaged: false,
        };
        if review(&report)? && report.needed {
            let run = admin?.broker.witness(device, Occasion::Salvage, mark).await?.run;
            examined.commit(run, hazel_service::unix_time()).await?;
            self.path.as_ref().map(|_| place.list(target.dir()?)).transpose()?;
            report.salvaged = true;
        }
        Ok(report)
    }
}

impl Volume {
    fn new(volume: &hazel_catalog::Volume, found: Option<Salvaged>, keyless: u64, member: usize) -> Self {
        let spans = |ranges: Vec<Range<u64>>| in_volume(ranges, volume.placement.stripes(), member);
        let authentic = found.as_ref().map(|found| (found.authentic * SECTOR).saturating_sub(keyless));
        let Salvaged { rescued, lost, .. } = found.unwrap_or_default();
        Self {
            name: volume.name.as_str().into(),
            id: volume.id.to_string(),
            authentic,
            keyless,
            rescued: spans(rescued),
            lost: spans(lost),
        }
    }
}

/// Where these sectors of one member are in its volume.
fn in_volume(ranges: Vec<Range<u64>>, stripes: Stripes, member: usize) -> Vec<Span> {
    let mut spans = Vec::<Span>::new();
    for offset in ranges.into_iter().flatten().map(|sector| stripes.in_volume(member, sector) * SECTOR) {
        match spans.last_mut() {
            Some(last) if last.offset + last.length == offset => last.length += SECTOR,
            _ => spans.push(Span { offset, length: SECTOR }),
        }
    }
    spans
}
