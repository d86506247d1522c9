//! `hazelctl volume rotate` and `reseal`, and what other commands say of keys.

use hazel_catalog::{Name, Volume};
use hazel_control::Role;
use hazel_deploy::{Session, Target};
use hazel_service::Failure;

use super::lookup::find;
use crate::output::say;
use crate::{output, report};

/// The end of a sentence, on what has become of the keys of a volume or a snapshot that was deleted.
pub(crate) fn describe_keys(session: &Session, deleted: &Volume) -> String {
    let holders = session.key_holders(deleted);
    output::set("keys_kept_by", &holders);
    match &holders[..] {
        [] => ", and destroyed its key; earlier backups of the keys still have that".into(),
        _ => format!(
            "; the keys that it shares live on in {}, and any other is destroyed",
            report::quoted(&holders)
        ),
    }
}

pub(crate) async fn warn_of_new_key(session: &Session, volume: &Volume) {
    if session.needs_backup(volume.id).await.unwrap_or(false) {
        say("warning: it has a new key, which is in no backup; make one with `hazelctl backup`");
    }
}

pub(super) async fn rotate(target: &Target, name: &Name, then_reseal: bool) -> Result<(), Failure> {
    let (mut session, volume) = find(target, &[Role::Tenant], name).await?;
    session.rotate_key(&volume).await?;
    say(format_args!(
        "volume {name:?} has a new key, which its gateways start to use once its disks have it"
    ));
    if session.needs_backup(volume.id).await.unwrap_or(false) {
        say("warning: that key is in no backup; make one with `hazelctl backup`");
    }
    target.ask_server().await;
    session.enforce().await?;
    if then_reseal { reseal(target, name).await } else { Ok(()) }
}

pub(super) async fn reseal(target: &Target, name: &Name) -> Result<(), Failure> {
    let (mut session, volume) = find(target, &[Role::Tenant], name).await?;
    let bar = report::progress(volume.name.as_str(), 0)?;
    let progress = move |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    };
    let resealed = session.reseal(volume.id, progress).await?;
    output::set("resealed", resealed.unwrap_or(0));
    let holders = session.key_holders(&volume);
    output::set("keys_kept_by", &holders);
    match resealed.map(report::bytes) {
        Some(bytes) if !holders.is_empty() => say(format_args!(
            "re-sealed {bytes} of volume {name:?}; older keys live on in {} until those are deleted or re-sealed",
            report::quoted(&holders)
        )),
        Some(bytes) => {
            say(format_args!("re-sealed {bytes} of volume {name:?}, and destroyed its older keys"))
        }
        None => say(format_args!("volume {name:?} has no older key to retire")),
    }
    Ok(())
}
