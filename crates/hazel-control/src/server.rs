//! The broker's gRPC face, which decides what each role may ask for.

use std::io;
use std::net::TcpListener;
use std::sync::Arc;

use hazel_service::{RateLimit, Shutdown};
use tonic::{Request, Response, Status};

use crate::api::call_blocking;
use crate::transport::Listener;
use crate::wire::pb::broker_server::{Broker, BrokerServer};
use crate::wire::{self, Malformed, pb};
use crate::{BrokerBackend, BrokerError, Caller, Identity, Refusal, RefusalLimit, Role, hosts, transport};

const CLIENTS: &[Role] = &[Role::Local, Role::Remote, Role::Admin];
const MAX_REQUEST_BYTES: usize = 16 << 10;

static DENIALS: RateLimit = RateLimit::new();

/// Serves `backend` over gRPC on the current tokio runtime, until `shutdown`.
///
/// Only the local role gets keys and leases. It and the admin role may list volumes and hosts, and only the admin
/// role may change those. The remote role may only ping.
pub async fn serve_broker(
    listener: TcpListener,
    identity: &Identity,
    backend: Arc<dyn BrokerBackend>,
    shutdown: &Shutdown,
) -> io::Result<()> {
    serve_on(Listener::tcp(listener)?, identity, CLIENTS, backend, shutdown).await
}

pub(crate) async fn serve_on(
    listener: Listener,
    identity: &Identity,
    allowed: &[Role],
    backend: Arc<dyn BrokerBackend>,
    shutdown: &Shutdown,
) -> io::Result<()> {
    let gate = Arc::new(Gate { backend, refusals: RefusalLimit::default() });
    let service = BrokerServer::from_arc(gate.clone()).max_decoding_message_size(MAX_REQUEST_BYTES);
    let observer = Arc::new(move |refusal| gate.report(refusal));
    transport::serve(listener, identity, allowed, service, observer, shutdown).await
}

struct Gate {
    backend: Arc<dyn BrokerBackend>,
    refusals: RefusalLimit,
}

impl Gate {
    /// Does not wait, so that a slow disk cannot hold up the next handshake.
    fn report(&self, refusal: Refusal) {
        if let Some(suppressed) = self.refusals.admit(&refusal) {
            let backend = self.backend.clone();
            tokio::task::spawn_blocking(move || backend.note_refusal(refusal, suppressed));
        }
    }

    /// Unwraps a request if its caller has one of the `allowed` roles.
    fn authorize<T>(
        &self,
        request: Request<T>,
        allowed: &[Role],
        action: &'static str,
    ) -> Result<(Caller, T), Status> {
        let caller @ Caller { role, .. } =
            *request.extensions().get().ok_or_else(|| Status::unauthenticated("the caller has no role"))?;
        if allowed.contains(&role) {
            return Ok((caller, request.into_inner()));
        }
        if let Some(suppressed) = DENIALS.admit() {
            tracing::warn!(%role, action, suppressed, "denied a call");
        }
        let cause = format!("the {role} role may not {action}");
        self.report(Refusal::of(caller, action, &cause));
        Err(Status::permission_denied(cause))
    }
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Broker for Gate {
    async fn ping(&self, request: Request<pb::PingRequest>) -> Reply<pb::PingResponse> {
        self.authorize(request, CLIENTS, "ping")?;
        Ok(Response::new(pb::PingResponse {}))
    }

    async fn list_volumes(&self, request: Request<pb::ListVolumesRequest>) -> Reply<pb::ListVolumesResponse> {
        self.authorize(request, &[Role::Local, Role::Admin], "list volumes")?;
        let volumes = call_blocking(&self.backend, |backend| backend.volumes()).await?;
        Ok(Response::new(pb::ListVolumesResponse { volumes: volumes.into_iter().map(Into::into).collect() }))
    }

    async fn list_unsaved_volumes(
        &self,
        request: Request<pb::ListUnsavedVolumesRequest>,
    ) -> Reply<pb::ListUnsavedVolumesResponse> {
        self.authorize(request, &[Role::Local, Role::Admin], "list volumes")?;
        let unsaved = call_blocking(&self.backend, |backend| backend.unsaved_volumes()).await?;
        let volume_ids = unsaved.into_iter().map(|id| id.to_bytes().into()).collect();
        Ok(Response::new(pb::ListUnsavedVolumesResponse { volume_ids }))
    }

    async fn get_volume_keys(
        &self,
        request: Request<pb::GetVolumeKeysRequest>,
    ) -> Reply<pb::GetVolumeKeysResponse> {
        let (caller, request) = self.authorize(request, &[Role::Local], "get volume keys")?;
        let volume = wire::volume_id(&request.volume_id)?;
        let keys = call_blocking(&self.backend, move |backend| backend.volume_keys(caller, volume)).await?;
        Ok(Response::new(keys.into()))
    }

    async fn take_lease(&self, request: Request<pb::TakeLeaseRequest>) -> Reply<pb::TakeLeaseResponse> {
        let (caller, request) = self.authorize(request, &[Role::Local], "take leases")?;
        let device = wire::device_id(&request.device_id)?;
        let lease = call_blocking(&self.backend, move |backend| backend.lease(caller, device)).await?;
        Ok(Response::new(pb::TakeLeaseResponse { lease: Some(lease.into()) }))
    }

    async fn return_lease(&self, request: Request<pb::ReturnLeaseRequest>) -> Reply<pb::ReturnLeaseResponse> {
        let (caller, request) = self.authorize(request, &[Role::Local], "return leases")?;
        let rest = wire::lease(request.rest)?;
        call_blocking(&self.backend, move |backend| backend.return_lease(caller, rest)).await?;
        Ok(Response::new(pb::ReturnLeaseResponse {}))
    }

    async fn list_hosts(&self, request: Request<pb::ListHostsRequest>) -> Reply<pb::ListHostsResponse> {
        let (_, request) = self.authorize(request, &[Role::Local, Role::Admin], "list hosts")?;
        let lists =
            call_blocking(&self.backend, move |backend| backend.hosts(request.known_revision)).await?;
        Ok(Response::new(pb::ListHostsResponse { lists: lists.map(Into::into) }))
    }

    async fn set_host(&self, request: Request<pb::SetHostRequest>) -> Reply<pb::SetHostResponse> {
        let (caller, request) = self.authorize(request, &[Role::Admin], "change hosts")?;
        let (volume, host, rule) = hosts::host(&request.host.ok_or(Malformed("host"))?)?;
        call_blocking(&self.backend, move |backend| backend.set_host(caller, volume, host, rule)).await?;
        Ok(Response::new(pb::SetHostResponse {}))
    }
}

impl From<BrokerError> for Status {
    fn from(error: BrokerError) -> Self {
        match error {
            BrokerError::Unreachable(cause) => Self::unavailable(cause),
            BrokerError::NotRecorded(cause) => Self::resource_exhausted(cause),
            BrokerError::Refused(cause) => Self::failed_precondition(cause),
        }
    }
}
