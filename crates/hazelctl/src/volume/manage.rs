//! Making, changing and deleting volumes.

use hazel_catalog::{Attachment, Change, Name, Settings, Volume};
use hazel_control::{Fingerprint, Role};
use hazel_core::VolumeId;
use hazel_service::{Failure, Size, announce};

use super::{LimitOptions, Shape};
use crate::attach::{self, nqn};
use crate::services::{self, CallError, Gateway, Server, WORK_TIME, answer};
use crate::session::{Session, Target, key_here};
use crate::{report, status};

/// The disks for a new volume. With none, the broker picks one.
pub(super) async fn disks_for(
    target: &Target,
    session: &Session,
    shape: &Shape,
) -> Result<Vec<Name>, Failure> {
    if shape.disks.is_empty() {
        Ok(Vec::from_iter(emptiest_disk_here(target, session).await?))
    } else {
        session.disks(&shape.disks)
    }
}

/// Attaches a new volume to this machine's gateway, if the tenant is at home there.
pub(super) fn attachment_at_home(
    target: &Target,
    session: &Session,
    volume: VolumeId,
    shape: &Shape,
) -> Result<Option<Change>, Failure> {
    let is_served_here = session.home(target)?.is_some() && !shape.detached;
    Ok(key_here(target, Role::Local)?
        .filter(|_| is_served_here)
        .map(|gateway| attach_unasked(volume, gateway)))
}

pub(super) fn attach_unasked(volume: VolumeId, gateway: Fingerprint) -> Change {
    let attachment = Attachment { automatic: true, ..Attachment::new(gateway, false, Vec::new()) };
    Change::Attach { volume, attachment, takeover: false }
}

/// The broker knows neither which disks are down, nor that `up` reaches only those of its own machine.
async fn emptiest_disk_here(target: &Target, session: &Session) -> Result<Option<Name>, Failure> {
    let Some(server) = key_here(target, Role::Local)?.and(key_here(target, Role::Remote)?) else {
        return Ok(None);
    };
    let (view, config) = (&session.view, target.deployment()?.needed_remote()?);
    let status = async {
        Server::here(&config, &status::operator(target, Role::Remote).ok()?).ok()?.status().await.ok()
    };
    let disks = status.await.map(|status| status.disks);
    let is_online = |id: String| {
        disks.as_ref().is_none_or(|disks| disks.iter().any(|it| it.id == id && it.problem.is_none()))
    };
    let own =
        view.devices.iter().filter(|device| device.server == server && is_online(device.id.to_string()));
    Ok(own.min_by_key(|device| status::promised(view, device.id)).map(|device| device.name.clone()))
}

pub(super) async fn create(
    target: &Target,
    name: Name,
    size: Size,
    settings: Settings,
    shape: &Shape,
) -> Result<(), Failure> {
    let mut session = target.session(&[Role::Tenant]).await?;
    let (id, disks) = (VolumeId::random(), disks_for(target, &session, shape).await?);
    let mut changes =
        vec![Change::CreateVolume { id, name: name.clone(), size: size.bytes(), settings, disks }];
    changes.extend(attachment_at_home(target, &session, id, shape)?);
    session.apply(changes).await?;
    let volume = session.volume(&name)?;
    announce(format_args!("made volume {:?} of {size}, {}", volume.name, nqn(&volume)));
    match Gateway::find(target, &session.identity)?.filter(|_| !volume.attachments.is_empty()) {
        None => announce("note: `hazelctl attach` has a gateway serve it"),
        Some(gateway) => {
            let request =
                hazel_control::admin::OpenRequest { volume_id: volume.id.to_string(), accept_loss: false };
            match answer(WORK_TIME, gateway.client().open(request)).await {
                Ok(opened) => {
                    let commands = opened
                        .portals
                        .iter()
                        .map(|portal| hazel_local::connect_command(portal, &nqn(&volume)));
                    commands.for_each(|words| announce(report::command(&words)));
                    opened.notes.iter().for_each(|line| announce(report::plain(line)));
                }
                Err(CallError::NotRunning) => announce("note: it is served once hazel-local runs"),
                Err(cause) => announce(format_args!("warning: it is not served yet: {cause}")),
            }
        }
    }
    if session.broker.unsaved_volumes().await.is_ok_and(|unsaved| unsaved.contains(&volume.id)) {
        announce("note: its key is in no backup; make one with `hazelctl backup`");
    }
    Ok(())
}

pub(super) async fn resize(target: &Target, name: &Name, size: Size) -> Result<(), Failure> {
    let mut session = target.session(&[Role::Tenant]).await?;
    session.apply([Change::GrowVolume { volume: session.volume(name)?.id, size: size.bytes() }]).await?;
    announce(format_args!("volume {name:?} has {size}; connected NVMe hosts see that within seconds"));
    services::enforce(target, &session.identity).await.map(drop)
}

pub(super) async fn limit(target: &Target, name: &Name, options: &LimitOptions) -> Result<(), Failure> {
    let mut admin = target.session(&[Role::Admin]).await?;
    let volume = admin.volume(name)?;
    let limits = options.over(volume.limits);
    admin.apply([Change::SetLimits { volume: volume.id, limits }]).await?;
    announce(format_args!("limits of volume {name:?}: {}", report::limits(limits)));
    services::enforce(target, &admin.identity).await.map(drop)
}

/// An attachment that nobody has asked for and no host uses, with its gateway if that runs.
struct Idle(Attachment, Option<Gateway>);

/// Refuses a volume that is attached in any other way.
async fn check_unused(target: &Target, session: &Session, volume: &Volume) -> Result<Option<Idle>, Failure> {
    let (name, here) = (&volume.name, key_here(target, Role::Local)?.filter(|_| target.gateway.is_none()));
    if let Some(other) = volume.attachments.iter().find(|it| !it.automatic || Some(it.machine) != here) {
        let machine = session.machine_name(other.machine);
        return Err(Failure::new(format!(
            "volume {name:?} is attached to machine {machine:?}; run `hazelctl detach` first"
        )));
    }
    let Some(attachment) = volume.attachments.first().cloned() else { return Ok(None) };
    let gateway = Gateway::needed(target, &session.identity)?;
    match gateway
        .status_of(volume, true)
        .await
        .map(|status| status.and_then(|it| it.hosts.into_iter().next()))
    {
        Ok(None) => Ok(Some(Idle(attachment, Some(gateway)))),
        Ok(Some(host)) => Err(Failure::new(format!(
            "volume {name:?} is attached, and in use by host {host:?}; disconnect that first"
        ))),
        Err(CallError::NotRunning) => Ok(Some(Idle(attachment, None))),
        Err(cause) => Err(Failure::new(cause)
            .context(format!("volume {name:?} is attached, and hazel-local cannot be asked about it"))),
    }
}

impl Idle {
    async fn end(
        &self,
        session: &mut Session,
        volume: &Volume,
        force: bool,
        then: Vec<Change>,
    ) -> Result<(), Failure> {
        match &self.1 {
            Some(gateway) => attach::end(session, gateway, volume, &self.0, force, then).await.map(drop),
            None => {
                session
                    .apply([vec![Change::Detach { volume: volume.id, attachment: self.0.id }], then].concat())
                    .await
            }
        }
    }
}

pub(super) async fn set(
    target: &Target,
    name: &Name,
    strict: Option<bool>,
    read_only: Option<bool>,
) -> Result<(), Failure> {
    let mut session = target.session(&[Role::Tenant]).await?;
    let volume = session.volume(name)?;
    let (strict, read_only) =
        (strict.unwrap_or(volume.settings.strict), read_only.unwrap_or(volume.settings.read_only));
    let change = Change::SetSettings { volume: volume.id, strict, read_only };
    match check_unused(target, &session, &volume).await? {
        Some(idle) => {
            idle.end(&mut session, &volume, false, vec![change, attach_unasked(volume.id, idle.0.machine)])
                .await?
        }
        None => session.apply([change]).await?,
    }
    let word = |is_on| if is_on { "on" } else { "off" };
    announce(format_args!("volume {name:?}: strict {}, read-only {}", word(strict), word(read_only)));
    services::enforce(target, &session.identity).await.map(drop)
}

pub(super) async fn delete(target: &Target, name: &Name, yes: bool) -> Result<(), Failure> {
    let mut session = target.session(&[Role::Tenant, Role::Admin]).await?;
    let volume = session.volume(name)?;
    let mut idle = check_unused(target, &session, &volume).await?;
    if !yes {
        if !report::confirm(format_args!("destroy volume {:?} and all that it holds", volume.name))? {
            return Err(Failure::new("nothing was deleted; to confirm without being asked, give --yes"));
        }
        idle = check_unused(target, &session, &volume).await?;
    }
    let change = Change::DeleteVolume { volume: volume.id };
    match idle {
        Some(idle) => idle.end(&mut session, &volume, true, vec![change]).await?,
        None => session.apply([change]).await?,
    }
    announce(format_args!(
        "deleted volume {:?}, and destroyed its key; earlier backups of the keys still have that",
        volume.name
    ));
    Ok(())
}
