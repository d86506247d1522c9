//! `hazelctl volume rotate` and `reseal`.

use hazel_catalog::Name;
use hazel_control::Role;
use hazel_deploy::Target;
use hazel_service::Failure;

use super::manage::find;
use crate::output::say;
use crate::{output, report};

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
    match resealed.map(report::bytes) {
        Some(bytes) => {
            say(format_args!("re-sealed {bytes} of volume {name:?}, and destroyed its older keys"))
        }
        None => say(format_args!("volume {name:?} has no older key to retire")),
    }
    Ok(())
}
