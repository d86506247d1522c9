//! The generations of a volume's key.

use std::time::Duration;

use hazel_catalog::{Attachment, Change, Name, Volume};
use hazel_control::Role;
use hazel_control::admin::ResealRequest;
use hazel_service::{Failure, announce};

use crate::attach::AttestedGateway;
use crate::report;
use crate::services::{self, CallError, WHILE_ALIVE, answer};
use crate::session::Target;

/// A gateway fetches new keys in the background, and says that it is busy until it has them.
const ATTEMPTS: u32 = 100;
const RETRY: Duration = Duration::from_millis(100);

pub(super) async fn rotate(target: &Target, name: &Name, then_reseal: bool) -> Result<(), Failure> {
    let mut session = target.session(&[Role::Tenant]).await?;
    let volume = session.volume(name)?;
    session.apply([Change::RotateKey { volume: volume.id, revision: volume.keys.revision }]).await?;
    announce(format_args!(
        "volume {name:?} has a new key, which its gateways start to use once its disks have it"
    ));
    if session.broker.unsaved_volumes().await.is_ok_and(|unsaved| unsaved.contains(&volume.id)) {
        announce("warning: that key is in no backup; make one with `hazelctl backup`");
    }
    services::hasten_server(target).await;
    services::enforce(target, &session.identity).await?;
    if then_reseal { reseal(target, name).await } else { Ok(()) }
}

pub(super) async fn reseal(target: &Target, name: &Name) -> Result<(), Failure> {
    let mut gate = AttestedGateway::pass(target).await?;
    let volume = gate.session.volume(name)?;
    if volume.keys.generations.len() < 2 {
        announce(format_args!("volume {name:?} has no older key to retire"));
        return Ok(());
    }
    if volume.attachments.iter().any(|attachment| attachment.shared) {
        return Err(Failure::new(format!(
            "volume {name:?} is shared, and a re-seal must be its only writer; detach it first"
        )));
    }
    let resealed = gate.borrow(&volume, async |gate, attachment, _| {
        let volume = once_labelled(gate, &volume).await?;
        let resealed = reseal_all(gate, &volume, attachment).await;
        let resealed =
            resealed.map_err(|failure| failure.context("the re-seal has stopped, and the old keys stay"))?;
        let (revision, attachment) = (volume.keys.revision, attachment.id);
        gate.session
            .apply([Change::RetireKeys { volume: volume.id, revision, attachment }])
            .await
            .map(|()| resealed)
    });
    let resealed = report::bytes(resealed.await?);
    announce(format_args!("re-sealed {resealed} of volume {name:?}, and destroyed its older keys"));
    services::enforce(target, &gate.session.identity).await.map(drop)
}

/// The volume as it is once its newest key is the current one, and its gateway knows that.
async fn once_labelled(gate: &AttestedGateway, volume: &Volume) -> Result<Volume, Failure> {
    for _ in 0..ATTEMPTS {
        let view = gate.session.broker.view().await?;
        let volume =
            view.volume(volume.id).ok_or_else(|| Failure::new("the volume was deleted meanwhile"))?;
        if !volume.keys.is_rotating() {
            gate.gateway.refresh().await?;
            return Ok(volume.clone());
        }
        tokio::time::sleep(RETRY).await;
    }
    Err(Failure::new(
        "the new key has not reached the labels of all its disks; run `hazelctl status`, and then `volume reseal`",
    ))
}

async fn reseal_all(
    gate: &AttestedGateway,
    volume: &Volume,
    attachment: &Attachment,
) -> Result<u64, Failure> {
    let allocated = gate.gateway.status_of(volume, false).await?.map_or(0, |status| status.allocated);
    let bar = report::progress(volume.name.as_str(), allocated)?;
    let (mut next, mut resealed, mut attempts) = (Some(0), 0, 0);
    while let Some(offset) = next {
        let (volume_id, key_revision) = (volume.id.to_string(), volume.keys.revision);
        let request = ResealRequest { volume_id, offset, key_revision, attachment: attachment.id };
        match answer(WHILE_ALIVE, gate.gateway.client().reseal(request)).await {
            Err(CallError::Busy(_)) if attempts < ATTEMPTS => {
                attempts += 1;
                tokio::time::sleep(RETRY).await;
            }
            step => {
                let step = step?;
                (next, resealed) = (step.next_offset, resealed + step.resealed);
                bar.inc(step.passed);
            }
        }
    }
    Ok(resealed)
}
