//! Making, changing and deleting volumes.

use hazel_catalog::{Name, Settings, Volume};
use hazel_client::{CallError, NewVolume, VolumeId, nqn};
use hazel_control::{Fingerprint, Role};
use hazel_deploy::{ANYONE, Session, Target, key_here};
use hazel_service::{Failure, Size};

use super::lookup::{find, identify};
use super::{LimitOptions, Shape};
use crate::output::say;
use crate::{output, report};

/// The gateway here, which is to serve a new volume if its tenant is at home on this machine.
pub(super) fn home_gateway(
    target: &Target,
    session: &Session,
    is_detached: bool,
) -> Result<Option<Fingerprint>, Failure> {
    let is_served_here = session.home(target)?.is_some() && !is_detached;
    Ok(key_here(target, Role::Local)?.filter(|_| is_served_here))
}

pub(super) async fn clear(target: &Target, name: &Name) -> Result<(), Failure> {
    let (session, volume) = find(target, ANYONE, name).await?;
    session.clear_damage(volume.id).await?;
    say(format!("volume {name:?} no longer counts as damaged; a read or a scrub reports what still is"));
    Ok(())
}

pub(super) async fn create(
    target: &Target,
    name: Name,
    size: Size,
    settings: Settings,
    shape: &Shape,
    reserve: bool,
) -> Result<(), Failure> {
    let mut session = target.session(&[Role::Tenant]).await?;
    let new =
        NewVolume { reserve, ..shape.placing.plan(target, &session, name, size.bytes(), settings).await? };
    let volume = session.create_volume(&new).await?;
    announce(&session, &volume).await
}

pub(super) async fn clone(
    target: &Target,
    snapshot: &Name,
    name: &Name,
    is_detached: bool,
) -> Result<(), Failure> {
    let mut session = target.session(&[Role::Tenant]).await?;
    let (snapshot, gateway) = (session.snapshot(snapshot)?, home_gateway(target, &session, is_detached)?);
    let volume = session.clone_snapshot(snapshot.id, VolumeId::random(), name, gateway).await?;
    announce(&session, &volume).await
}

/// Says that a volume was made, and how to reach it once it is served.
pub(crate) async fn announce(session: &Session, volume: &Volume) -> Result<(), Failure> {
    identify(volume);
    say(format_args!("made volume {:?} of {}, {}", volume.name, Size::new(volume.size), nqn(volume)));
    match session.gateway()?.filter(|_| !volume.attachments.is_empty()) {
        None => say("note: `hazelctl attach` has a gateway serve it"),
        Some(gateway) => match gateway.open(volume, false).await {
            Ok(opened) => {
                output::set("endpoints", &opened.portals);
                let commands =
                    opened.portals.iter().map(|portal| hazel_local::connect_command(portal, &nqn(volume)));
                commands.for_each(|words| say(report::command(&words)));
                opened.notes.iter().for_each(|line| say(report::plain(line)));
            }
            Err(CallError::NotRunning) => say("note: it is served once the gateway runs"),
            Err(cause) => say(format_args!("warning: it is not served yet: {cause}")),
        },
    }
    if session.needs_backup(volume.id).await.unwrap_or(false) {
        say("note: its key is in no backup; make one with `hazelctl backup`");
    }
    Ok(())
}

pub(super) async fn resize(target: &Target, name: &Name, size: Size) -> Result<(), Failure> {
    let (mut session, volume) = find(target, &[Role::Tenant], name).await?;
    session.resize_volume(volume.id, size.bytes()).await?;
    say(format_args!("volume {name:?} has {size}; connected NVMe hosts see that within seconds"));
    Ok(())
}

pub(super) async fn limit(target: &Target, name: &Name, options: &LimitOptions) -> Result<(), Failure> {
    let (mut admin, volume) = find(target, &[Role::Admin], name).await?;
    let limits = options.over(volume.limits);
    admin.limit_volume(volume.id, limits).await?;
    say(format_args!("limits of volume {name:?}: {}", report::limits(limits)));
    Ok(())
}

pub(super) async fn set(
    target: &Target,
    name: &Name,
    strict: Option<bool>,
    read_only: Option<bool>,
) -> Result<(), Failure> {
    let (mut session, Volume { id, settings, .. }) = find(target, &[Role::Tenant], name).await?;
    let (strict, read_only) = (strict.unwrap_or(settings.strict), read_only.unwrap_or(settings.read_only));
    session.configure_volume(id, strict, read_only).await?;
    let word = |is_on| if is_on { "on" } else { "off" };
    say(format_args!("volume {name:?}: strict {}, read-only {}", word(strict), word(read_only)));
    Ok(())
}

pub(super) async fn set_copies(
    target: &Target,
    name: &Name,
    copies: u8,
    disks: &[String],
) -> Result<(), Failure> {
    let (mut session, volume) = find(target, &[Role::Tenant], name).await?;
    let disks = if disks.is_empty() { Vec::new() } else { session.disks(disks)? };
    session.set_copies(volume.id, copies, disks, crate::copies::progress(name.as_str())?).await?;
    let placement = session.volume(name)?.placement;
    let disks: Vec<_> = placement.devices().filter_map(|id| Some(&session.view.device(id)?.name)).collect();
    output::set("copies", copies);
    output::set("disks", &disks);
    say(format_args!(
        "volume {name:?} has {copies} current copies of each sector, on {}",
        report::quoted(disks)
    ));
    Ok(())
}

pub(super) async fn promote(target: &Target, name: &Name, disk: &Name, yes: bool) -> Result<(), Failure> {
    let (mut session, volume) = find(target, &[Role::Tenant], name).await?;
    let device =
        session.view.devices.iter().find(|device| device.name == *disk && volume.placement.uses(device.id));
    let device =
        device.ok_or_else(|| Failure::usage(format!("volume {name:?} has no copy on a disk {disk:?}")))?.id;
    let purpose = format_args!(
        "serve volume {name:?} from disk {disk:?}, cut its hosts off, and lose for good every write that this copy lacks"
    );
    report::require_consent(yes, purpose, "nothing was changed")?;
    session.promote_copy(volume.id, device).await?;
    say(format_args!(
        "volume {name:?} is served from disk {disk:?}; check its file systems before they are used"
    ));
    Ok(())
}

pub(super) async fn rename(target: &Target, old: &Name, new: &Name) -> Result<(), Failure> {
    let (mut session, volume) = find(target, &[Role::Tenant], old).await?;
    session.rename_volume(volume.id, new).await?;
    output::set("name", new);
    say(format_args!("volume {:?} is now called {new:?}; its NQN stays the same", volume.name));
    Ok(())
}

pub(super) async fn delete(
    target: &Target,
    name: &Name,
    with_snapshots: bool,
    yes: bool,
) -> Result<(), Failure> {
    let (mut session, volume) = find(target, &[Role::Tenant, Role::Admin], name).await?;
    if volume.snapshot.is_some() {
        return Err(Failure::usage(format!("{name:?} is a snapshot; use `hazelctl snapshot delete`")));
    }
    session.check_deletable(&volume, with_snapshots)?;
    let snapshots = match session.view.snapshots_of(&volume).count() {
        count @ 1.. if with_snapshots => format!(" with its {count} snapshot(s)"),
        _ => String::new(),
    };
    if !yes {
        session.check_unused(&volume).await?;
    }
    let purpose = format_args!("destroy volume {:?}{snapshots} and all that it holds", volume.name);
    report::require_consent(yes, purpose, "nothing was deleted")?;
    match with_snapshots {
        true => session.delete_with_snapshots(volume.id).await?,
        false => session.delete_volume(volume.id).await?,
    }
    say(format_args!(
        "deleted volume {:?}{snapshots}{}",
        volume.name,
        super::describe_keys(&session, &volume)
    ));
    Ok(())
}
