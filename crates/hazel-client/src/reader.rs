//! Reading a volume or a snapshot through a gateway, a step at a time.

use hazel_catalog::{Attachment, Change, Refusal, Volume};
use hazel_control::admin::{ExportRequest, ExportResponse};
use hazel_control::{Broker, Fingerprint};
use hazel_core::VolumeId;
use hazel_service::{Failure, OrLog};

use crate::call::CallError;
use crate::{Gateway, machine_name};

/// How often a step may find that another command has ended the snapshot's attachment.
const ATTEMPTS: u32 = 5;

/// A snapshot that is attached to a gateway for a command's own work. Commands share such an attachment, and the first that is
/// done ends it, so each step of the others attaches it again if need be.
pub(crate) struct OpenSnapshot {
    broker: Broker,
    pub(crate) gateway: Gateway,
    machine: Fingerprint,
    pub(crate) snapshot: Volume,
    /// Steps that run side by side miss the attachment together, and only one may make it.
    attaching: tokio::sync::Mutex<()>,
}

impl OpenSnapshot {
    /// Does some work on a snapshot through the gateway whose key is `machine`.
    pub(crate) async fn during<T>(
        broker: &Broker,
        (gateway, machine): (&Gateway, Fingerprint),
        snapshot: &Volume,
        work: impl AsyncFnOnce(&Self) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (broker, attaching) = (broker.clone(), tokio::sync::Mutex::default());
        let open = Self { broker, gateway: gateway.clone(), machine, snapshot: snapshot.clone(), attaching };
        let outcome = match open.retrying(async || gateway.open(snapshot, false).await).await {
            Ok(_) => work(&open).await,
            Err(failure) => {
                Err(failure.context(format!("the gateway cannot serve snapshot {:?}", snapshot.name)))
            }
        };
        // Deleting the snapshot, or detaching its volume, ends an attachment that is left behind.
        open.detach().await.or_log("detach a snapshot");
        outcome
    }

    /// The catalog as far as it has this snapshot, with that.
    async fn listed(&self) -> Result<(hazel_catalog::View, Volume), Failure> {
        let (id, name) = (self.snapshot.id, &self.snapshot.name);
        let view = self.broker.view_of(Some(&id.to_string().parse()?)).await?;
        let listed = view.volume(id).cloned();
        Ok((
            view,
            listed.ok_or_else(|| Refusal::conflict(format!("snapshot {name:?} was deleted meanwhile")))?,
        ))
    }

    /// Returns the attachment's ID.
    async fn attach(&self) -> Result<u64, Failure> {
        let _alone = self.attaching.lock().await;
        let (view, listed) = self.listed().await?;
        match (listed.attachment_to(self.machine), listed.attachments.iter().find(|it| !it.shared)) {
            (Some(present), _) => return Ok(present.id),
            (None, Some(other)) => {
                let (name, machine) = (&listed.name, machine_name(&view, other.machine));
                return Err(
                    Refusal::in_use(format!("snapshot {name:?} is attached to machine {machine:?}")).into()
                );
            }
            (None, None) => {}
        }
        let is_shared = !listed.attachments.is_empty();
        let attachment =
            Attachment { automatic: true, ..Attachment::new(self.machine, is_shared, Vec::new()) };
        self.broker.apply([Change::Attach { volume: listed.id, attachment, takeover: false }]).await?;
        Ok(self.listed().await?.1.attachment_to(self.machine).map_or(0, |it| it.id))
    }

    async fn detach(&self) -> Result<(), Failure> {
        if let Some(own) = self.listed().await?.1.attachment_to(self.machine).filter(|it| it.automatic) {
            self.broker.apply([Change::Detach { volume: self.snapshot.id, attachment: own.id }]).await?;
            self.gateway.refresh().await?;
        }
        Ok(())
    }

    /// Makes a call on the snapshot, and again for as long as that may have failed for want of an attachment.
    pub(crate) async fn retrying<T>(
        &self,
        call: impl AsyncFn() -> Result<T, CallError>,
    ) -> Result<T, Failure> {
        let (mut attempts, mut known) = (0, None);
        loop {
            let error = match call().await {
                Err(error @ (CallError::Refused(_) | CallError::Busy(_))) if attempts < ATTEMPTS => error,
                outcome => return Ok(outcome?),
            };
            let attachment = self.attach().await?;
            if known.replace(attachment) == Some(attachment) {
                return Err(error.into());
            }
            // The call fails in its turn if this does.
            self.gateway.open(&self.snapshot, false).await.ok();
            attempts += 1;
        }
    }

    /// One step of an export from `offset` on, and at most to `end`.
    pub(crate) async fn export(
        &self,
        offset: u64,
        end: Option<u64>,
        since: Option<VolumeId>,
    ) -> Result<ExportResponse, Failure> {
        let (volume_id, since) = (self.snapshot.id.to_string(), since.map(|id| id.to_string()));
        let request = ExportRequest { volume_id, visit: 0, offset, end, since };
        let step = self.retrying(async || self.gateway.export_step(request.clone()).await).await;
        step.map_err(|failure| failure.context(format!("cannot read snapshot {:?}", self.snapshot.name)))
    }
}
