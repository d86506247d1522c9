//! The broker's gRPC face.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hazel_catalog::{Change, Label, Name};
use hazel_service::Shutdown;
use tokio::time::{Instant, timeout_at};
use tonic::{Request, Response, Status};

use crate::secrets::wrap::Party;
use crate::transport::Listener;
use crate::wire::pb::broker_server::{Broker, BrokerServer};
use crate::wire::{Wire, pb};
use crate::{
    AuditPage, BrokerBackend, BrokerError, Caller, Identity, LabelCheck, RefusalLimit, Role, Witnessed,
    transport,
};

const CLIENTS: &[Role] = &[Role::Local, Role::Remote, Role::Admin, Role::Tenant];
const MAX_REQUEST_BYTES: usize = 1 << 20;
/// A server shows labels, which may be as large as a view.
const MAX_SERVER_REQUEST_BYTES: usize = 64 << 20;

/// A service that waits for a change then asks again, which checks its standing and brings it the newest serial.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

pub(crate) async fn serve_on(
    listener: Listener,
    identity: &Identity,
    backend: Arc<dyn BrokerBackend>,
    shutdown: &Shutdown,
) -> io::Result<()> {
    let (served, limit) = (backend.clone(), RefusalLimit::default());
    let service = move |role| service(served.clone(), role);
    // It does not wait, so that a slow disk cannot hold up the next handshake.
    let observer = move |refusal| {
        if let Some(suppressed) = limit.admit(&refusal) {
            let backend = backend.clone();
            tokio::task::spawn_blocking(move || backend.note_refusal(refusal, suppressed));
        }
    };
    transport::serve(listener, identity, CLIENTS, service, Arc::new(observer), shutdown).await
}

pub(super) fn service(backend: Arc<dyn BrokerBackend>, caller: Role) -> BrokerServer<GrpcBroker> {
    let limit = if caller == Role::Remote { MAX_SERVER_REQUEST_BYTES } else { MAX_REQUEST_BYTES };
    BrokerServer::new(GrpcBroker(backend)).max_decoding_message_size(limit)
}

pub(super) struct GrpcBroker(Arc<dyn BrokerBackend>);

type Reply<T> = Result<Response<T>, Status>;

impl GrpcBroker {
    /// Answers on a thread that may block.
    async fn answer<Q: Send + 'static, A: Send + 'static>(
        &self,
        request: Request<Q>,
        answer: impl FnOnce(&dyn BrokerBackend, &Caller, Q) -> Result<A, Status> + Send + 'static,
    ) -> Reply<A> {
        let (backend, caller) = (self.0.clone(), crate::caller::caller(&request)?.clone());
        let answered = tokio::task::spawn_blocking(move || answer(&*backend, &caller, request.into_inner()));
        answered.await.map_err(|_| Status::unavailable("it is stopping"))?.map(Response::new)
    }
}

#[tonic::async_trait]
impl Broker for GrpcBroker {
    async fn get_view(&self, request: Request<pb::GetViewRequest>) -> Reply<pb::GetViewResponse> {
        self.answer(request, |backend, caller, request| {
            let volume: Option<Name> = Wire::receive(request.volume)?;
            Ok(pb::GetViewResponse { view: backend.view(caller, volume.as_ref())?.send() })
        })
        .await
    }

    async fn get_view_update(
        &self,
        request: Request<pb::GetViewUpdateRequest>,
    ) -> Reply<pb::GetViewUpdateResponse> {
        self.answer(request, |backend, caller, request| {
            let update = backend.view_update(caller, request.known_revision)?;
            Ok(pb::GetViewUpdateResponse { update: update.map(Wire::<pb::ViewUpdate>::send) })
        })
        .await
    }

    async fn await_change(&self, request: Request<pb::AwaitChangeRequest>) -> Reply<pb::AwaitChangeResponse> {
        let (deadline, (metadata, extensions, message)) =
            (Instant::now() + LONGEST_WAIT, request.into_parts());
        loop {
            let (changed, request) =
                (self.0.changed(), Request::from_parts(metadata.clone(), extensions.clone(), message));
            let has_news =
                self.answer(request, |backend, caller, it| Ok(backend.has_news(caller, it.known_revision)?));
            if has_news.await?.into_inner() || timeout_at(deadline, changed).await.is_err() {
                return Ok(Response::new(pb::AwaitChangeResponse {}));
            }
        }
    }

    async fn knows_label(&self, request: Request<pb::KnowsLabelRequest>) -> Reply<pb::KnowsLabelResponse> {
        self.answer(request, |backend, caller, pb::KnowsLabelRequest { device, head }| {
            Ok(pb::KnowsLabelResponse {
                is_known: backend.knows_label(caller, Wire::receive(device)?, &head)?,
            })
        })
        .await
    }

    async fn apply(&self, request: Request<pb::ApplyRequest>) -> Reply<pb::ApplyResponse> {
        self.answer(request, |backend, caller, request| {
            backend.apply(caller, &Vec::<Change>::receive(request.changes)?)?;
            Ok(pb::ApplyResponse {})
        })
        .await
    }

    async fn certify(&self, request: Request<pb::CertifyRequest>) -> Reply<pb::CertifyResponse> {
        self.answer(request, |backend, caller, request| {
            Ok(pb::CertifyResponse {
                certificate: backend.certify(caller, Wire::receive(request.public_key)?)?,
            })
        })
        .await
    }

    async fn list_unsaved_volumes(
        &self,
        request: Request<pb::ListUnsavedVolumesRequest>,
    ) -> Reply<pb::ListUnsavedVolumesResponse> {
        self.answer(request, |backend, caller, _| {
            Ok(pb::ListUnsavedVolumesResponse { volumes: backend.unsaved_volumes(caller)?.send() })
        })
        .await
    }

    async fn get_volume_keys(
        &self,
        request: Request<pb::GetVolumeKeysRequest>,
    ) -> Reply<pb::GetVolumeKeysResponse> {
        self.answer(request, |backend, caller, request| {
            let (state, keys) = backend.volume_keys(caller, Wire::receive(request.volume)?)?;
            let keys: Vec<_> = keys.generations().iter().map(|(_, key)| key).collect();
            Ok(pb::GetVolumeKeysResponse {
                state: state.send(),
                keys: Some(Party::new().wrap(&request.recipient, &keys)?),
            })
        })
        .await
    }

    async fn get_anchor_secret(
        &self,
        request: Request<pb::GetAnchorSecretRequest>,
    ) -> Reply<pb::GetAnchorSecretResponse> {
        self.answer(request, |backend, caller, request| {
            let secret = backend.anchor_secret(caller, Wire::receive(request.device)?)?;
            Ok(pb::GetAnchorSecretResponse {
                secret: Some(Party::new().wrap(&request.recipient, &[&secret])?),
            })
        })
        .await
    }

    async fn get_archive_keys(
        &self,
        request: Request<pb::GetArchiveKeysRequest>,
    ) -> Reply<pb::GetArchiveKeysResponse> {
        self.answer(request, |backend, caller, request| {
            let keys = backend.archive_keys(caller, Wire::receive(request.archive)?)?;
            Ok(pb::GetArchiveKeysResponse {
                keys: Some(Party::new().wrap(&request.recipient, &keys.each_ref())?),
            })
        })
        .await
    }

    async fn take_lease(&self, request: Request<pb::TakeLeaseRequest>) -> Reply<pb::TakeLeaseResponse> {
        self.answer(request, |backend, caller, request| {
            Ok(pb::TakeLeaseResponse {
                lease: backend.lease(caller, Wire::receive(request.key_domain)?)?.send(),
            })
        })
        .await
    }

    async fn return_lease(&self, request: Request<pb::ReturnLeaseRequest>) -> Reply<pb::ReturnLeaseResponse> {
        self.answer(request, |backend, caller, request| {
            backend.return_lease(caller, Wire::receive(request.rest)?)?;
            Ok(pb::ReturnLeaseResponse {})
        })
        .await
    }

    async fn witness(&self, request: Request<pb::WitnessRequest>) -> Reply<pb::WitnessResponse> {
        self.answer(request, |backend, caller, pb::WitnessRequest { device, occasion, mark }| {
            let Witnessed { newest, run } = backend.witness(
                caller,
                Wire::receive(device)?,
                Wire::receive(occasion)?,
                Wire::receive(mark)?,
            )?;
            Ok(pb::WitnessResponse { newest: newest.send(), run })
        })
        .await
    }

    async fn check_label(&self, request: Request<pb::CheckLabelRequest>) -> Reply<pb::CheckLabelResponse> {
        self.answer(request, |backend, caller, pb::CheckLabelRequest { device, head, body, held }| {
            let held = Vec::receive(held)?;
            let (verdict, Label { head, body }) =
                match backend.check_label(caller, Wire::receive(device)?, &Label { head, body }, &held)? {
                    LabelCheck::Current => (pb::LabelVerdict::Current, Label::default()),
                    LabelCheck::WantsBody => (pb::LabelVerdict::WantsBody, Label::default()),
                    LabelCheck::Again => (pb::LabelVerdict::Again, Label::default()),
                    LabelCheck::Replace(label) => (pb::LabelVerdict::Replace, label),
                };
            Ok(pb::CheckLabelResponse { verdict: verdict.into(), head, body })
        })
        .await
    }

    async fn report_refusal(
        &self,
        request: Request<pb::ReportRefusalRequest>,
    ) -> Reply<pb::ReportRefusalResponse> {
        self.answer(request, |backend, caller, request| {
            backend.report_refusal(caller, request.cause)?;
            Ok(pb::ReportRefusalResponse {})
        })
        .await
    }

    async fn has_tenant(&self, request: Request<pb::HasTenantRequest>) -> Reply<pb::HasTenantResponse> {
        self.answer(request, |backend, caller, request| {
            Ok(pb::HasTenantResponse { exists: backend.has_tenant(caller, &Wire::receive(request.name)?)? })
        })
        .await
    }

    async fn send_heartbeat(
        &self,
        request: Request<pb::SendHeartbeatRequest>,
    ) -> Reply<pb::SendHeartbeatResponse> {
        self.answer(request, |backend, caller, request| {
            backend.heartbeat(caller, Wire::receive(request.heartbeat)?)?;
            Ok(pb::SendHeartbeatResponse {})
        })
        .await
    }

    async fn report_finding(
        &self,
        request: Request<pb::ReportFindingRequest>,
    ) -> Reply<pb::ReportFindingResponse> {
        self.answer(request, |backend, caller, request| {
            backend.report_finding(
                caller,
                Wire::receive(request.volume)?,
                &Wire::receive(request.finding)?,
            )?;
            Ok(pb::ReportFindingResponse {})
        })
        .await
    }

    async fn get_health(&self, request: Request<pb::GetHealthRequest>) -> Reply<pb::GetHealthResponse> {
        self.answer(request, |backend, caller, _| {
            Ok(pb::GetHealthResponse { health: backend.health(caller)?.send() })
        })
        .await
    }

    async fn read_audit(&self, request: Request<pb::ReadAuditRequest>) -> Reply<pb::ReadAuditResponse> {
        self.answer(request, |backend, caller, request| {
            let AuditPage { text, cursor } = backend.audit(caller, &request.cursor)?;
            Ok(pb::ReadAuditResponse { text, cursor })
        })
        .await
    }
}

impl From<BrokerError> for Status {
    fn from(error: BrokerError) -> Self {
        match error {
            BrokerError::Unreachable(cause) => Self::unavailable(cause),
            BrokerError::NotRecorded(cause) => Self::resource_exhausted(cause),
            BrokerError::Refused(refusal) => crate::refuse(refusal),
            BrokerError::Denied(cause) => Self::unauthenticated(cause),
        }
    }
}
