//! The disks of this machine's server.

use std::path::{Path, PathBuf};

use hazel_catalog::{Change, Name};
use hazel_client::Server;
use hazel_control::{Identity, Role};
use hazel_core::DeviceId;
use hazel_remote::{DiskFile, DiskPaths, NewDisk};
use hazel_service::{Failure, OrLog, Size};
use serde::Serialize;

use crate::deployment::REMOTE_CONFIG;
use crate::session::{Session, Target, key_here, server_here};
use crate::{deployment, init};

const NOT_RUNNING: &str = "note: the server is not running, and will look at the disk when it starts";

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

    pub(crate) fn server(&self) -> Result<Server, Failure> {
        server_here(&self.config, &self.session.identity)
    }
}

/// A path in the form in which two that lead to one place are equal.
pub(crate) fn whole(path: &Path) -> PathBuf {
    path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_else(|_| path.into())
}

pub(crate) fn unknown(disk: &str) -> Failure {
    Failure::usage(format!("this machine has no disk {disk:?}; `hazelctl disk list` shows them"))
}

/// Formats a file, block device or NVMe namespace that holds nothing, and has it served. `size` is what a file is
/// expected to hold.
pub async fn add(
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
        listed.inspect_err(|_| _ = std::fs::remove_file(&place.anchor).or_log("remove an unfinished anchor"))
    };
    let formatted = format.await;
    if formatted.is_err() {
        session
            .broker
            .apply([Change::RemoveDevice { id }])
            .await
            .or_log("take an unfinished disk out of the catalog");
    }
    let disk = formatted?;
    let name = session.view.device(id).map_or("?", |device| device.name.as_str());
    target.messages.say(format_args!("added {path:?} as disk {name:?}"));
    disk.layout().inspect(|layout| target.messages.say(format_args!("layout: {layout}")));
    disk.keep();
    served(target, &owner, id).await.map(drop)
}

/// Has the server look at its disks, and returns the size of this one if it is a device that is served.
async fn served(target: &Target, owner: &Owner, id: DeviceId) -> Result<Option<u64>, Failure> {
    let disk = owner.server()?.open_disk(id).await?;
    if disk.is_none() {
        target.messages.say(NOT_RUNNING);
    }
    Ok(disk.and_then(|disk| disk.capacity))
}

/// Has the server use the room that a device has gained, and try disks that have failed again.
pub async fn grow(target: &Target, disk: &str) -> Result<(), Failure> {
    let owner = &Owner::here(target).await?;
    let Some((place, Some(id))) = owner.find(disk)? else { return Err(unknown(disk)) };
    match served(target, owner, id).await? {
        Some(capacity) => {
            target.messages.say(format_args!("disk {disk:?} has {}", indicatif::BinaryBytes(capacity)))
        }
        None if place.disk.is_file() => {
            target.messages.say(format_args!("disk {disk:?} is a file, which grows on demand"))
        }
        None => {}
    }
    Ok(())
}

/// Stops serving a disk that holds no volume. What is on it stays.
pub async fn remove(target: &Target, disk: &str) -> Result<(), Failure> {
    if target.optional_deployment()?.is_some_and(|deployment| deployment.has(Role::Remote)) {
        let mut owner = Owner::here(target).await?;
        if let Some((place, id)) = owner.find(disk)? {
            owner.session.apply(Vec::from_iter(id.map(|id| Change::RemoveDevice { id }))).await?;
            place.unlist()?;
            target.messages.say(format_args!("removed disk {disk:?}; {:?} is left as it is", place.disk));
            return owner.server()?.rescan().await.map(drop);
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
    admin.remove_disk(id).await?;
    target.messages.say(format_args!(
        "removed disk {disk:?}; if its server still runs, remove it there too, by its path"
    ));
    Ok(())
}

/// A session that may drain or clear a disk, with that disk's device: an admin's if there is one, or else this server's.
pub async fn operate(target: &Target, disk: &str) -> Result<(Session, DeviceId), Failure> {
    let owner = match target.optional_deployment()?.is_some_and(|deployment| deployment.has(Role::Remote)) {
        true => Some(Owner::here(target).await?),
        false => None,
    };
    let here = owner.as_ref().map(|owner| owner.find(disk)).transpose()?.flatten().and_then(|(_, id)| id);
    let session = match (target.session(&[Role::Admin]).await, owner) {
        (Err(_), Some(owner)) if here.is_some() => owner.session,
        (admin, _) => admin?,
    };
    let named = || session.view.devices.iter().find(|device| device.name.as_str() == disk).map(|it| it.id);
    let missing = || Failure::usage(format!("there is no disk {disk:?}; `hazelctl disk list` shows them"));
    let id = here.or_else(named).ok_or_else(missing)?;
    Ok((session, id))
}

/// The device of this machine's disk at a path, if it has one there.
pub async fn device_at(target: &Target, path: &Path) -> Result<Option<DeviceId>, Failure> {
    let places = Owner::here(target).await?.places()?;
    Ok(places.into_iter().find(|(place, _)| whole(&place.disk) == whole(path)).and_then(|(_, id)| id))
}

/// A disk that was tried again.
#[derive(Serialize)]
pub struct Online {
    /// Its device's ID.
    pub id: String,
    /// Where it is.
    pub path: PathBuf,
    /// False if no server is running.
    pub served: bool,
}

/// Has a disk tried again, at a new path if it has moved.
pub async fn online(target: &Target, disk: &str, path: Option<&Path>) -> Result<Online, Failure> {
    let dir = target.deployment()?.dir;
    deployment::become_owner(dir)?;
    let owner = Owner::here(target).await?;
    let Some((mut place, Some(id))) = owner.find(disk)? else {
        return Err(match owner.device_named(disk) {
            Some(_) => Failure::new(format!(
                "this machine has no anchor for disk {disk:?}; put that back, or run `hazelctl salvage --disk NAME --path PATH`"
            )),
            None => unknown(disk),
        });
    };
    if let Some(path) = path {
        check_id(&owner, path, id)?;
        place.disk = path.into();
        if place.anchor == owner.config.anchor { set_first_disk(dir, path)? } else { place.list(dir)? }
    }
    let status = owner.server()?.open_disk(id).await?;
    let served = status.is_some();
    let online = Online { id: id.to_string(), path: status.map_or(place.disk, |it| it.path.into()), served };

    match served {
        true => target.messages.say(format_args!("disk {disk:?} is online at {:?}", online.path)),
        false => target.messages.say(NOT_RUNNING),
    }
    Ok(online)
}

fn check_id(owner: &Owner, path: &Path, id: DeviceId) -> Result<(), Failure> {
    let carried = hazel_rt::block_on(DiskFile::device_at(path))?;
    let found = match carried.map_err(|error| Failure::new(error).context(format!("cannot read {path:?}")))? {
        Some(found) if found == id => return Ok(()),
        Some(found) => match owner.session.view.device(found) {
            Some(other) => format!("disk {:?}", other.name),
            None => format!("another Hazel disk, device {found}"),
        },
        None => "no Hazel disk".into(),
    };
    Err(Failure::new(format!("{path:?} is {found}, so nothing was changed")))
}

fn set_first_disk(dir: &Path, path: &Path) -> Result<(), Failure> {
    deployment::set_paths(&dir.join(REMOTE_CONFIG), &[(&["disk"], init::stored_disk_path(path, dir)?)])
}

/// The disk that a new volume should get, if this machine has a gateway and a server.
///
/// The catalog knows neither which disks are down, nor that `up` reaches only those of its own machine.
pub async fn emptiest_here(target: &Target, session: &Session) -> Result<Option<Name>, Failure> {
    let Some(server) = key_here(target, Role::Local)?.and(key_here(target, Role::Remote)?) else {
        return Ok(None);
    };
    let (view, disks) = (&session.view, target.ask_server().await.map(|status| status.disks));
    let is_online = |id: String| {
        disks.as_ref().is_none_or(|disks| disks.iter().any(|it| it.id == id && it.problem.is_none()))
    };
    let own = view
        .devices
        .iter()
        .filter(|device| device.server == server && !device.is_draining && is_online(device.id.to_string()));
    Ok(own.min_by_key(|device| view.provisioned(device.id)).map(|device| device.name.clone()))
}
