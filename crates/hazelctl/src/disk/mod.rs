//! `hazelctl disk`: the disks of this machine's storage server.

mod online;

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Subcommand;
use hazel_catalog::{Change, Name};
use hazel_control::admin::DiskStatus;
use hazel_control::{Identity, Role};
use hazel_core::DeviceId;
use hazel_remote::{DiskPaths, NewDisk};
use hazel_service::{Failure, Size};

use crate::output::say;
use crate::report;
use crate::services::Server;
use crate::session::{Session, Target};
use crate::status::Status;
use crate::{deployment, init};

const NOT_RUNNING: &str = "note: hazel-remote is not running, and will look at the disk when it starts";
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Format a file, block device or NVMe namespace that holds nothing, and serve it
    Add {
        path: PathBuf,
        /// [default: disk1, disk2 and so on]
        #[arg(long)]
        name: Option<Name>,
        /// How much a file is expected to hold, which sizes its journal
        #[arg(long, default_value = "16G")]
        size: Size,
        /// For tests: make the file emulate an SSD with 4096+64 sectors
        #[arg(long)]
        emulate_metadata: bool,
    },
    /// Show the disks
    List,
    /// Use the room that a device has gained, and try disks that have failed again
    Grow {
        /// Its name or path
        disk: String,
    },
    /// Serve a disk again that was missing, has failed or was refused
    Online {
        /// Its name or path
        disk: String,
        /// Where it is now; this is recorded once the disk there shows its ID
        #[arg(long)]
        path: Option<PathBuf>,
    },
    /// Stop serving a disk that holds no volume; what is on it stays
    Remove {
        /// Its name or path
        disk: String,
    },
}

/// This machine's storage server, with a session in its name.
pub(crate) struct Owner {
    pub(crate) config: hazel_remote::Config,
    pub(crate) session: Session,
}

impl Owner {
    pub(crate) async fn here(target: &Target) -> Result<Self, Failure> {
        let config = target.deployment()?.needed_remote()?;
        let session = target.session_as(Identity::load(&config.identity, Role::Remote)?).await?;
        Ok(Self { config, session })
    }

    /// Each place, with its device if that can be told. A sole lost anchor is that of the sole device left over.
    pub(crate) fn places(&self) -> Result<Vec<(DiskPaths, Option<DeviceId>)>, Failure> {
        let known = |place: DiskPaths| (place.clone(), place.device(&self.session.identity));
        let mut places: Vec<_> = DiskPaths::all(&self.config)?.into_iter().map(known).collect();
        let ids = self.session.view.devices.iter().map(|device| device.id);
        if let [spare] =
            ids.filter(|id| places.iter().all(|(_, device)| *device != Some(*id))).collect::<Vec<_>>()[..]
        {
            places.iter_mut().for_each(|(_, device)| *device = device.or(Some(spare)));
        }
        Ok(places)
    }

    pub(crate) fn device_named(&self, name: &str) -> Option<DeviceId> {
        let mut devices = self.session.view.devices.iter();
        devices
            .find(|device| device.name.as_str() == name || device.id.to_string() == name)
            .map(|device| device.id)
    }

    pub(crate) fn find(&self, disk: &str) -> Result<Option<(DiskPaths, Option<DeviceId>)>, Failure> {
        let (named, path) = (self.device_named(disk), whole(Path::new(disk)));
        let is_meant = |(place, id): &(DiskPaths, _)| {
            if named.is_some() { *id == named } else { whole(&place.disk) == path }
        };
        Ok(self.places()?.into_iter().find(is_meant))
    }

    /// Has the server look at its disks, and waits until it serves this one. Absent if no server is running.
    pub(crate) async fn opened(&self, id: DeviceId) -> Result<Option<DiskStatus>, Failure> {
        let Some(mut status) = self.rescan().await? else { return Ok(None) };
        loop {
            let disk = status.disks.into_iter().find(|disk| disk.id == id.to_string());
            let disk = disk.ok_or_else(|| Failure::new("hazel-remote does not list the disk"))?;
            match disk.problem {
                None => return Ok(Some(disk)),
                // Its recovery may take long.
                Some(_) if disk.is_opening => tokio::time::sleep(POLL_INTERVAL).await,
                Some(problem) => {
                    let failure = if disk.is_refused { Failure::tampering } else { Failure::new };
                    return Err(failure(problem).context("hazel-remote cannot serve the disk"));
                }
            }
            status = Server::here(&self.config, &self.session.identity)?.status().await?;
        }
    }

    pub(crate) async fn rescan(&self) -> Result<Option<hazel_control::admin::ServerStatus>, Failure> {
        Server::here(&self.config, &self.session.identity)?.rescan().await
    }
}

/// A path in the form in which two that lead to one place are equal.
pub(crate) fn whole(path: &Path) -> PathBuf {
    path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_else(|_| path.into())
}

pub(crate) fn unknown(disk: &str) -> Failure {
    Failure::usage(format!("this machine has no disk {disk:?}; `hazelctl disk list` shows them"))
}

pub(crate) async fn run(target: &Target, command: Command) -> Result<(), Failure> {
    match command {
        Command::Add { path, name, size, emulate_metadata } => {
            add(target, &path, name, size, emulate_metadata).await
        }
        Command::List => list(target).await,
        Command::Grow { disk } => grow(&Owner::here(target).await?, &disk).await,
        Command::Online { disk, path } => online::run(target, &disk, path.as_deref()).await,
        Command::Remove { disk } => remove(target, &disk).await,
    }
}

async fn add(
    target: &Target,
    path: &Path,
    name: Option<Name>,
    size: Size,
    emulate_metadata: bool,
) -> Result<(), Failure> {
    let dir = target.deployment()?.dir;
    deployment::become_owner(dir)?;
    hazel_service::harden()?;
    init::stored_disk_path(path, dir)?;
    let (mut owner, id) = (Owner::here(target).await?, DeviceId::random());
    if owner.places()?.iter().any(|(place, _)| whole(&place.disk) == whole(path)) {
        return Err(Failure::new(format!("{path:?} is one of this machine's disks already")));
    }
    let disk = NewDisk::claim(path, emulate_metadata)?;
    // An add that was interrupted has left its name behind.
    let (named, places) = (name.as_ref().and_then(|name| owner.device_named(name.as_str())), owner.places()?);
    let leftover = named
        .filter(|named| places.iter().all(|(_, id)| *id != Some(*named)))
        .map(|id| Change::RemoveDevice { id });
    owner
        .session
        .apply(leftover.into_iter().chain([Change::AddDevice { id, name }]).collect::<Vec<_>>())
        .await?;
    let Owner { config, session } = &owner;
    let format = async {
        let (place, secret) =
            (DiskPaths::in_pool(config, id, path)?, session.broker.anchor_secret(id).await?);
        let formatted = disk.provision(&place.anchor, &session.identity, id, secret, size.bytes());
        let listed = formatted.and_then(|disk| place.list(dir).map(|()| disk));
        listed.inspect_err(|_| drop(std::fs::remove_file(&place.anchor)))
    };
    let formatted = format.await;
    if formatted.is_err() {
        drop(session.broker.apply([Change::RemoveDevice { id }]).await);
    }
    let disk = formatted?;
    let name = session.view.device(id).map_or("?", |device| device.name.as_str());
    say(format_args!("added {path:?} as disk {name:?}\nlayout: {}", disk.layout()));
    disk.keep();
    served(&owner, id).await.map(drop)
}

/// Has the server look at its disks, and returns the size of this one if it is a device that is served.
async fn served(owner: &Owner, id: DeviceId) -> Result<Option<u64>, Failure> {
    let disk = owner.opened(id).await?;
    if disk.is_none() {
        say(NOT_RUNNING);
    }
    Ok(disk.and_then(|disk| disk.capacity))
}

async fn grow(owner: &Owner, disk: &str) -> Result<(), Failure> {
    let Some((place, Some(id))) = owner.find(disk)? else { return Err(unknown(disk)) };
    match served(owner, id).await? {
        Some(capacity) => say(format_args!("disk {disk:?} has {}", report::bytes(capacity))),
        None if place.disk.is_file() => say(format_args!("disk {disk:?} is a file, which grows on demand")),
        None => {}
    }
    Ok(())
}

async fn remove(target: &Target, disk: &str) -> Result<(), Failure> {
    if target.optional_deployment()?.is_some_and(|deployment| deployment.has(Role::Remote)) {
        let mut owner = Owner::here(target).await?;
        if let Some((place, id)) = owner.find(disk)? {
            owner.session.apply(Vec::from_iter(id.map(|id| Change::RemoveDevice { id }))).await?;
            place.unlist()?;
            say(format_args!("removed disk {disk:?}; {:?} is left as it is", place.disk));
            return owner.rescan().await.map(drop);
        }
    }
    let mut admin =
        target.session(&[Role::Admin]).await.map_err(|failure| failure.context(unknown(disk).to_string()))?;
    let id = admin
        .view
        .devices
        .iter()
        .find(|device| device.name.as_str() == disk)
        .ok_or_else(|| unknown(disk))?
        .id;
    admin.apply([Change::RemoveDevice { id }]).await?;
    say(format_args!("removed disk {disk:?}; if its server still runs, remove it there too, by its path"));
    Ok(())
}

async fn list(target: &Target) -> Result<(), Failure> {
    let status = Status::of(target, &Status::session(target).await?).await?;
    let headings = ["NAME", "MACHINE", "PATH", "SIZE", "USED", "PROMISED", "STATE"];
    report::list("disks", &status.disks, headings, |it| {
        [
            it.name.clone(),
            it.machine.clone(),
            report::or_dash(it.path.as_ref()),
            report::or_dash(it.capacity.map(report::bytes)),
            report::or_dash(it.used.map(report::bytes)),
            report::bytes(it.promised).to_string(),
            it.state.to_string(),
        ]
    })
}
