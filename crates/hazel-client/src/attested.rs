//! A gateway that has proved to a tenant what it runs, and so may be given that tenant's keys.

use hazel_catalog::{Attachment, Change, Refusal, Volume};
use hazel_control::admin::{ExportRequest, ExportResponse, OpenResponse};
use hazel_control::{Fingerprint, Peer};
use hazel_service::{Causes, Failure};

use crate::export::each_step;
use crate::reader::OpenSnapshot;
use crate::{Client, Gateway, machine_name};

/// A tenant's client, with a gateway that passes the deployment's policy and the tenant's.
pub struct AttestedGateway<'a> {
    /// The client.
    pub client: &'a mut Client,
    pub(crate) gateway: Gateway,
    pub(crate) peer: Peer,
}

/// Refuses a volume that holds only part of an image. An export checks this too, but a caller may want to know before it
/// prepares a place for the data.
pub fn check_exportable(volume: &Volume) -> Result<(), Refusal> {
    if volume.importing {
        return Err(Refusal::in_use(format!(
            "volume {:?} holds an import that has not finished",
            volume.name
        )));
    }
    Ok(())
}

impl Client {
    /// Checks its gateway and its broker against the policies.
    pub async fn attest(&mut self) -> Result<AttestedGateway<'_>, Failure> {
        let gateway = self.needed_gateway()?;
        let peer = gateway
            .attest()
            .await
            .map_err(|cause| Failure::new(cause).context("cannot attest the gateway"))?;
        self.refresh().await?;
        for service in self.broker.peer().iter().chain([&peer]) {
            let own = |()| self.tenant().map_or(Ok(()), |tenant| tenant.policy.admit(service));
            if let Err(cause) = self.view.trust.admit(service).and_then(own) {
                return Err(Refusal::denied(format!(
                    "refusing the {:#}: {}",
                    service.role(),
                    Causes(&cause)
                ))
                .into());
            }
        }
        Ok(AttestedGateway { client: self, gateway, peer })
    }
}

impl AttestedGateway<'_> {
    pub(crate) fn key(&self) -> Fingerprint {
        self.peer.key()
    }

    pub(crate) async fn open(&self, volume: &Volume, accept_loss: bool) -> Result<OpenResponse, Failure> {
        let context = format!("the gateway cannot serve volume {:?}", volume.name);
        self.gateway.open(volume, accept_loss).await.map_err(|cause| Failure::new(cause).context(context))
    }

    /// Does some work on a snapshot, attaching it for that long if need be.
    pub(crate) async fn with_snapshot<T>(
        &self,
        snapshot: &Volume,
        work: impl AsyncFnOnce(&OpenSnapshot) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        OpenSnapshot::during(&self.client.broker, (&self.gateway, self.key()), snapshot, work).await
    }

    /// Reads all of a snapshot, or of a volume that no host uses, and gives `take` each part in order. Parts that were never
    /// written are left out.
    pub async fn export(
        &mut self,
        volume: &Volume,
        take: impl AsyncFnMut(ExportResponse) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let name = &volume.name;
        check_exportable(volume)?;
        if volume.snapshot.is_some() {
            let export = async |open: &OpenSnapshot| {
                each_step(volume.size, async |at, end| open.export(at, end, None).await, take).await
            };
            return self.with_snapshot(volume, export).await;
        }
        let export = async |this: &mut Self, _: &Attachment, OpenResponse { visit, .. }| {
            let step = async |offset, end| {
                let request =
                    ExportRequest { volume_id: volume.id.to_string(), visit, offset, end, since: None };
                let part = this.gateway.export_step(request).await;
                part.map_err(|cause| Failure::new(cause).context(format!("cannot export volume {name:?}")))
            };
            each_step(volume.size, step, take).await
        };
        self.while_attached(volume, export).await
    }

    /// Whether somebody has attached or connected to a volume that was attached only for some work.
    async fn is_wanted_by_others(&self, volume: &Volume) -> bool {
        let view = self.client.broker.view().await.unwrap_or_default();
        let attachment = view.volume(volume.id).and_then(|it| it.attachment_to(self.key()));
        attachment.is_some_and(|it| !it.automatic)
            || matches!(self.gateway.host_of(volume).await, Ok(Some(_)))
    }

    /// Does some work on a volume that no other gateway may write to, attaching it for that long if need be.
    pub(crate) async fn while_attached<T>(
        &mut self,
        volume: &Volume,
        work: impl AsyncFnOnce(&mut Self, &Attachment, OpenResponse) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let attachment = self.attach_for_work(volume).await?;
        let outcome = match self.open(volume, false).await {
            Ok(opened) => work(self, &attachment, opened).await,
            Err(failure) => Err(failure),
        };
        let ended = self.detach_after_work(volume, &attachment, outcome.is_err()).await;
        outcome.and_then(|value| ended.map(|()| value))
    }

    pub(crate) async fn attach_for_work(&mut self, volume: &Volume) -> Result<Attachment, Failure> {
        let rival = volume.active_attachments().find(|it| it.machine != self.key());
        if let Some(rival) = rival.filter(|rival| !(volume.settings.read_only && rival.shared)) {
            let (name, machine) = (&volume.name, machine_name(&self.client.view, rival.machine));
            let cause =
                format!("volume {name:?} is attached to machine {machine:?}, which may be writing to it");
            return Err(Refusal::in_use(cause).into());
        }
        let present = volume.attachment_to(self.key());
        let new =
            || Attachment { automatic: true, ..Attachment::new(self.key(), rival.is_some(), Vec::new()) };
        let attachment = present.cloned().unwrap_or_else(new);
        if present.is_none() {
            let change =
                Change::Attach { volume: volume.id, attachment: attachment.clone(), takeover: false };
            self.client.apply([change]).await?;
        }
        Ok(attachment)
    }

    /// `volume` is as it was before it was [attached](Self::attach_for_work).
    pub(crate) async fn detach_after_work(
        &mut self,
        volume: &Volume,
        attachment: &Attachment,
        force: bool,
    ) -> Result<(), Failure> {
        if volume.attachment_to(self.key()).is_none() && !self.is_wanted_by_others(volume).await {
            self.client.end_attachment(&self.gateway, volume, attachment, force, Vec::new()).await?;
        }
        Ok(())
    }
}
