//! The broker's gRPC face, which decides what each role may ask for.

use std::io;
use std::net::TcpListener;
use std::sync::Arc;

use hazel_service::{RateLimit, Shutdown};
use tonic::{Request, Response, Status};

use crate::api::call_blocking;
use crate::wire::pb::broker_server::{Broker, BrokerServer};
use crate::wire::{self, Malformed, pb};
use crate::{BrokerBackend, BrokerError, Identity, Role, hosts, transport};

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
    transport::serve(listener, identity, CLIENTS, service(backend), shutdown).await
}

pub(crate) fn service(backend: Arc<dyn BrokerBackend>) -> BrokerServer<Gate> {
    BrokerServer::new(Gate(backend)).max_decoding_message_size(MAX_REQUEST_BYTES)
}

pub(crate) struct Gate(Arc<dyn BrokerBackend>);

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Broker for Gate {
    async fn ping(&self, request: Request<pb::PingRequest>) -> Reply<pb::PingResponse> {
        authorize(request, CLIENTS, "ping")?;
        Ok(Response::new(pb::PingResponse {}))
    }

    async fn list_volumes(&self, request: Request<pb::ListVolumesRequest>) -> Reply<pb::ListVolumesResponse> {
        authorize(request, &[Role::Local, Role::Admin], "list volumes")?;
        let volumes = call_blocking(&self.0, |backend| backend.volumes()).await?;
        Ok(Response::new(pb::ListVolumesResponse { volumes: volumes.into_iter().map(Into::into).collect() }))
    }

    async fn list_unsaved_volumes(
        &self,
        request: Request<pb::ListUnsavedVolumesRequest>,
    ) -> Reply<pb::ListUnsavedVolumesResponse> {
        authorize(request, &[Role::Local, Role::Admin], "list volumes")?;
        let unsaved = call_blocking(&self.0, |backend| backend.unsaved_volumes()).await?;
        let volume_ids = unsaved.into_iter().map(|id| id.to_bytes().into()).collect();
        Ok(Response::new(pb::ListUnsavedVolumesResponse { volume_ids }))
    }

    async fn get_volume_keys(
        &self,
        request: Request<pb::GetVolumeKeysRequest>,
    ) -> Reply<pb::GetVolumeKeysResponse> {
        let volume = wire::volume_id(&authorize(request, &[Role::Local], "get volume keys")?.volume_id)?;
        let keys = call_blocking(&self.0, move |backend| backend.volume_keys(volume)).await?;
        Ok(Response::new(keys.into()))
    }

    async fn take_lease(&self, request: Request<pb::TakeLeaseRequest>) -> Reply<pb::TakeLeaseResponse> {
        let device = wire::device_id(&authorize(request, &[Role::Local], "take leases")?.device_id)?;
        let lease = call_blocking(&self.0, move |backend| backend.lease(device)).await?;
        Ok(Response::new(pb::TakeLeaseResponse { lease: Some(lease.into()) }))
    }

    async fn return_lease(&self, request: Request<pb::ReturnLeaseRequest>) -> Reply<pb::ReturnLeaseResponse> {
        let rest = wire::lease(authorize(request, &[Role::Local], "return leases")?.rest)?;
        call_blocking(&self.0, move |backend| backend.return_lease(rest)).await?;
        Ok(Response::new(pb::ReturnLeaseResponse {}))
    }

    async fn list_hosts(&self, request: Request<pb::ListHostsRequest>) -> Reply<pb::ListHostsResponse> {
        let known = authorize(request, &[Role::Local, Role::Admin], "list hosts")?.known_revision;
        let lists = call_blocking(&self.0, move |backend| backend.hosts(known)).await?;
        Ok(Response::new(pb::ListHostsResponse { lists: lists.map(Into::into) }))
    }

    async fn set_host(&self, request: Request<pb::SetHostRequest>) -> Reply<pb::SetHostResponse> {
        let message = authorize(request, &[Role::Admin], "change hosts")?.host.ok_or(Malformed("host"))?;
        let (volume, host, rule) = hosts::host(&message)?;
        call_blocking(&self.0, move |backend| backend.set_host(volume, host, rule)).await?;
        Ok(Response::new(pb::SetHostResponse {}))
    }
}

/// Unwraps a request's message if its caller has one of the `allowed` roles.
fn authorize<T>(request: Request<T>, allowed: &[Role], action: &str) -> Result<T, Status> {
    let role = *request
        .extensions()
        .get::<Role>()
        .ok_or_else(|| Status::unauthenticated("the caller has no role"))?;
    if allowed.contains(&role) {
        return Ok(request.into_inner());
    }
    if let Some(suppressed) = DENIALS.admit() {
        tracing::warn!(%role, action, suppressed, "denied a call");
    }
    Err(Status::permission_denied(format!("the {role} role may not {action}")))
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
