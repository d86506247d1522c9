//! Attaching and detaching: a tenant's permission for one gateway to have a volume's keys.

use hazel_catalog::{Attachment, Change, Name, Refusal, Volume};
pub use hazel_control::admin::Portal as Endpoint;
use hazel_control::admin::{DetachRequest, OpenResponse};
use hazel_core::VolumeId;
use hazel_hosts::{HostRule, Nqn};
use hazel_service::{Address, Failure, OrLog};

use crate::call::{WORK_TIME, answer};
use crate::{Client, Gateway, machine_name};

/// How to attach a volume. What is left out stays as it was, so that a unit can attach at every boot.
#[derive(Clone, Debug, Default)]
pub struct AttachOptions {
    /// A host to allow in the same step.
    pub host: Option<(Nqn, HostRule)>,
    /// Where the gateway is to look for the volume's disks, if not where their servers say.
    pub servers: Vec<Address>,
    /// Whether other gateways may attach it like this too. Every write is then durable at once.
    pub shared: bool,
    /// Whether this gateway is only to take over when hosts can no longer use the active one.
    pub standby: bool,
    /// Whether to replace the gateways that have it now, and fence them off.
    pub takeover: bool,
    /// Whether to serve it although its disk may have lost writes that were acknowledged but not flushed.
    pub accept_loss: bool,
}

/// A volume that is being served.
#[derive(Clone, Debug)]
pub struct Attached {
    /// What hosts connect to.
    pub nqn: Nqn,
    /// Where they do.
    pub endpoints: Vec<Endpoint>,
    /// The gateway's name.
    pub gateway: String,
    /// The kind of evidence that the gateway has shown.
    pub attestation: String,
    /// Whether unflushed writes may be gone, if it was taken from another gateway.
    pub may_have_lost_writes: Option<bool>,
    /// Who else can use it and how, for people to read.
    pub notes: Vec<String>,
}

/// How to detach a volume.
#[derive(Clone, Debug, Default)]
pub struct DetachOptions {
    /// Whether to go on even if a host is connected, or the gateway cannot flush. That may lose unflushed writes.
    pub force: bool,
    /// The gateway to detach it from, if several have it.
    pub machine: Option<Name>,
}

/// An attachment that has ended.
#[derive(Clone, Debug)]
pub struct Detached {
    /// The gateway's name.
    pub gateway: String,
    /// Whether all its writes are durable, and its keys erased there.
    pub flushed: bool,
}

/// The name that hosts know a volume by.
pub fn nqn(volume: &Volume) -> Nqn {
    Nqn::from_uuid(uuid::Uuid::from_bytes(volume.public_id().to_bytes()))
}

impl Client {
    /// Attests its gateway, and has that serve a volume.
    pub async fn attach(&mut self, id: VolumeId, options: &AttachOptions) -> Result<Attached, Failure> {
        let attested = self.attest().await?;
        let (volume, key, takeover) = (attested.client.volume_by_id(id)?, attested.key(), options.takeover);
        let present = volume.attachment_to(key);
        let shared = options.shared || present.is_some_and(|it| it.shared) && !takeover;
        let servers =
            present.filter(|_| options.servers.is_empty()).map_or(&options.servers, |it| &it.servers);
        let standby = options.standby || present.is_some_and(|it| it.standby) && !takeover;
        let attachment = Attachment { standby, ..Attachment::new(key, shared, servers.clone()) };
        let mut changes = vec![Change::Attach { volume: id, attachment: attachment.clone(), takeover }];
        changes.extend(options.host.clone().map(|(host, rule)| Change::SetHost {
            volume: id,
            host,
            rule: Some(rule),
        }));
        match present.filter(|it| it.shared != shared) {
            Some(present) => {
                if let Some(host) = attested.gateway.host_of(&volume).await? {
                    let cause = format!(
                        "host {host:?} is connected; disconnect it before the volume's sharing changes"
                    );
                    return Err(Refusal::in_use(cause).into());
                }
                attested.client.end_attachment(&attested.gateway, &volume, present, false, changes).await?;
            }
            None => attested.client.apply(changes).await?,
        }

        let took_over = takeover && volume.active_attachments().any(|it| it.machine != key);
        let opened = attested.open(&volume, options.accept_loss).await;
        if opened.is_err() && present.is_none() && !took_over {
            attested.client.end_attachment(&attested.gateway, &volume, &attachment, true, Vec::new()).await?;
        }
        let OpenResponse { portals, notes, kept_all, .. } = opened?;
        let was_durable = volume.settings.strict
            || volume.settings.read_only
            || volume.attachments.iter().all(|it| it.shared);
        Ok(Attached {
            nqn: nqn(&volume),
            endpoints: portals,
            gateway: machine_name(&attested.client.view, key),
            attestation: attested.peer.attestation(),
            may_have_lost_writes: took_over.then_some(!kept_all && !was_durable),
            notes,
        })
    }

    /// Flushes a volume, and has its gateway erase its keys. Returns nothing if it was not attached.
    pub async fn detach(
        &mut self,
        id: VolumeId,
        options: &DetachOptions,
    ) -> Result<Option<Detached>, Failure> {
        self.refresh().await?;
        let (volume, gateway) = (self.volume_by_id(id)?, self.gateway()?);
        let reached = match &gateway {
            Some(gateway) => Some(gateway.attest().await.map(|peer| peer.key())),
            None => None,
        };
        let key = reached.as_ref().and_then(|it| it.as_ref().ok().copied());
        let name_of = |attachment: &Attachment| machine_name(&self.view, attachment.machine);
        let attachment = match (
            &options.machine,
            key.and_then(|key| volume.attachment_to(key)),
            &volume.attachments[..],
        ) {
            (_, _, []) => return Ok(None),
            (Some(machine), _, all) => all.iter().find(|it| name_of(it) == machine.as_str()),
            (None, Some(one), _) | (None, None, [one]) => Some(one),
            (None, None, _) => None,
        };
        let attachment = attachment.ok_or_else(|| {
            Failure::usage("say which of its gateways is meant, with --gateway or with --force and --machine")
        })?;
        let (machine, name) = (name_of(attachment), &volume.name);
        let flushed = match gateway.filter(|_| key == Some(attachment.machine)) {
            Some(gateway) => {
                self.end_attachment(&gateway, &volume, attachment, options.force, Vec::new()).await?
            }
            None if options.force => {
                self.apply([Change::Detach { volume: id, attachment: attachment.id }]).await?;
                false
            }
            None => {
                let cause =
                    reached.and_then(Result::err).map_or("it is another machine".into(), |it| it.to_string());
                return Err(Refusal::unavailable(format!(
                    "cannot ask gateway {machine:?} to flush volume {name:?}: {cause}; name it with --gateway, or give --force"
                ))
                .into());
            }
        };
        Ok(Some(Detached { gateway: machine, flushed }))
    }

    /// Flushes a volume and erases its keys at a gateway, and then ends its attachment. Returns whether it was flushed.
    ///
    /// The broker makes the changes in `then` in the same step. If it takes none, the gateway soon serves the volume again.
    pub(crate) async fn end_attachment(
        &mut self,
        gateway: &Gateway,
        volume: &Volume,
        attachment: &Attachment,
        force: bool,
        then: Vec<Change>,
    ) -> Result<bool, Failure> {
        gateway.refresh().await.or_log("refresh the gateway");
        let request = DetachRequest { volume_id: volume.id.to_string(), force, visit: None };
        let flushed = match answer(WORK_TIME, gateway.client().detach(request)).await {
            Ok(answer) => answer.flushed,
            Err(_) if force => false,
            Err(cause) => {
                return Err(Failure::new(cause)
                    .context(format!("the gateway cannot let go of volume {:?}", volume.name)));
            }
        };
        let stored = self
            .apply([vec![Change::Detach { volume: volume.id, attachment: attachment.id }], then].concat())
            .await;
        stored.map_err(|failure| {
            failure.context("the volume is paused for 10 s, and its attachment stays as it was")
        })?;
        gateway.refresh().await.or_log("refresh the gateway");
        Ok(flushed)
    }
}
