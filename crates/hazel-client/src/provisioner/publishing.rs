//! Giving a volume to one host at a time, and fencing that host off again.
//!
//! A volume stays attached in between, since only a gateway can scrub and heal it.

use hazel_catalog::{Change, Refusal, Volume};
use hazel_core::VolumeId;
use hazel_hosts::{Credentials, HostRule, Nqn, Secret};
use hazel_service::Failure;

use super::Provisioner;
use crate::{AttachOptions, Attached};

/// What a host needs in order to connect.
#[derive(Clone, Debug)]
pub struct Publication {
    /// They are new each time that the volume comes to the host, so a connection from before stays fenced off.
    pub credentials: Credentials,
    /// At the active gateway, and then at the standby if there is one.
    pub paths: Vec<Attached>,
}

fn new_credentials() -> Credentials {
    Credentials::new(Secret::random(), Secret::random()).expect("random secrets differ")
}

pub(super) fn check_no_other_host(volume: &Volume, own: Option<&Nqn>) -> Result<(), Refusal> {
    match volume.hosts.iter().find(|(host, rule)| Some(*host) != own && **rule != HostRule::Denied) {
        Some((host, _)) => {
            Err(Refusal::in_use(format!("volume {:?} is published to host {host:?}", volume.name)))
        }
        None => Ok(()),
    }
}

impl Provisioner {
    /// Has a volume served to this host. It refuses one that allows any other.
    pub async fn publish(&mut self, id: VolumeId, host: &Nqn) -> Result<Publication, Failure> {
        let volume = self.volume(id)?;
        check_no_other_host(&volume, Some(host))?;
        let known = match volume.hosts.get(host) {
            Some(HostRule::Denied) => {
                return Err(Refusal::denied(format!("volume {:?} denies host {host:?}", volume.name)).into());
            }
            rule => rule.and_then(HostRule::credentials).cloned(),
        };
        let reached = self.reach().await;
        self.check_own_gateway(&volume, &reached)?;
        let (key, gateway) = reached.best_for(&volume)?;
        // A host that has the volume already may be using a gateway which only this machine cannot reach.
        let takeover = known.is_none() && volume.active_attachments().any(|it| it.machine != *key);
        let credentials = known.unwrap_or_else(new_credentials);
        let rule = HostRule::Authenticated(credentials.clone());
        let options =
            AttachOptions { host: Some((host.clone(), rule)), takeover, ..AttachOptions::default() };
        let mut paths = vec![self.client.through(gateway).attach(volume.id, &options).await?];
        if let Some((_, standby)) = reached.gateways.iter().find(|(other, _)| other != key) {
            let options = AttachOptions { standby: true, ..AttachOptions::default() };
            paths.push(self.client.through(standby).attach(volume.id, &options).await?);
        }
        Ok(Publication { credentials, paths })
    }

    /// Takes a volume from this host, or from all. Once it returns, no write of theirs can land, even if they are alive.
    pub async fn unpublish(&mut self, id: VolumeId, host: Option<&Nqn>) -> Result<(), Failure> {
        let Ok(volume) = self.volume(id) else { return Ok(()) };
        let listed = volume.hosts.iter().filter(|(name, _)| host.is_none_or(|host| host == *name));
        if listed.clone().next().is_none() {
            return Ok(());
        }
        let allowed = listed.filter(|(_, rule)| **rule != HostRule::Denied);
        let set = |rule: Option<HostRule>| {
            let change = |(host, _): (&Nqn, _)| Change::SetHost {
                volume: volume.id,
                host: host.clone(),
                rule: rule.clone(),
            };
            Vec::from_iter(allowed.clone().map(change))
        };
        // Under secrets that it does not have, a host is cut off, and still keeps others out until that is sure.
        self.apply_any(set(Some(HostRule::Authenticated(new_credentials())))).await?;
        self.enforce_rules(id)
            .await
            .map_err(|failure| failure.context("the host may not be fenced off yet"))?;
        self.apply_any(set(None)).await
    }

    async fn apply_any(&mut self, changes: Vec<Change>) -> Result<(), Failure> {
        if changes.is_empty() { Ok(()) } else { self.client.apply(changes).await }
    }

    /// Has each of a volume's gateways apply its rules. One that does not answer loses the volume.
    async fn enforce_rules(&mut self, id: VolumeId) -> Result<(), Failure> {
        let reached = self.reach().await;
        self.client.refresh().await?;
        let volume = self.volume(id)?;
        self.check_own_gateway(&volume, &reached)?;
        if volume.active_attachments().any(|it| reached.get(it.machine).is_none()) {
            let options = AttachOptions { takeover: true, ..AttachOptions::default() };
            return self
                .client
                .through(&reached.best_for(&volume)?.1)
                .attach(volume.id, &options)
                .await
                .map(drop);
        }
        for attachment in &volume.attachments {
            match reached.get(attachment.machine) {
                Some(gateway) => drop(gateway.refresh().await?),
                None => {
                    self.client
                        .apply([Change::Detach { volume: volume.id, attachment: attachment.id }])
                        .await?
                }
            }
        }
        Ok(())
    }
}
