//! Calls to a running `hazel-local` or `hazel-remote`.

use std::error::Error;
use std::time::Duration;

use hazel_catalog::{Refusal, Volume};
use hazel_control::admin::{
    self, Channel, GatewayClient, GatewayStatus, GetStatusRequest, RefreshRequest, RescanRequest,
    ServerClient, ServerStatus, Socket, VolumeStatus,
};
use hazel_control::{BrokerError, Identity, Peer, Role};
use hazel_service::{Causes, Code, Failure};

use crate::session::Target;

const STATUS_TIME: Duration = Duration::from_secs(15);
/// Longer than any request of a host waits by default.
pub(crate) const WORK_TIME: Duration = Duration::from_secs(60);
/// For work that takes as long as a disk or a rate limit makes it. The service must still answer pings.
pub(crate) const WHILE_ALIVE: Duration = Duration::MAX;
const MAX_RESPONSE_BYTES: usize = 64 << 20;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum CallError {
    NotRunning,
    Silent,
    /// Trying again at once may work.
    Busy(String),
    Refused(Refusal),
}

impl std::fmt::Display for CallError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::NotRunning => "it is not running",
            Self::Silent => "it does not answer",
            Self::Busy(message) | Self::Refused(Refusal { message, .. }) => message,
        })
    }
}

impl Error for CallError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(if let Self::Refused(refusal) = self { &refusal.code } else { &Code::Unavailable })
    }
}

fn is_refused_connection(cause: &str) -> bool {
    cause.contains(&std::io::Error::from(nix::errno::Errno::ECONNREFUSED).to_string())
}

pub(crate) fn explain_silence(error: &BrokerError) -> String {
    let cause = error.to_string();
    if is_refused_connection(&cause) { CallError::NotRunning.to_string() } else { cause }
}

/// What a call returns, or why it does not. `time_limit` is for a service that is alive, but sends and takes nothing.
pub(crate) async fn answer<T>(
    time_limit: Duration,
    call: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>,
) -> Result<T, CallError> {
    let status =
        match hazel_control::while_progressing(time_limit, call).await.map_err(|_| CallError::Silent)? {
            Ok(answer) => return Ok(answer.into_inner()),
            Err(status) => status,
        };
    Err(match (status.source().map(|cause| Causes(cause).to_string()), hazel_control::refusal_in(&status)) {
        (Some(cause), _) if is_refused_connection(&cause) => CallError::NotRunning,
        (Some(cause), _) => CallError::Refused(Refusal::unavailable(cause)),
        (None, Some(refusal)) => CallError::Refused(refusal),
        (None, None) if status.code() == tonic::Code::Unavailable => CallError::Busy(status.message().into()),
        (None, None) => CallError::Refused(Refusal::failed(status.message())),
    })
}

fn dial(socket: Option<&Socket>, identity: &Identity, service: Role) -> Result<Channel, Failure> {
    let socket = socket.ok_or_else(|| Failure::new(format!("cannot tell where hazel-{service} answers")))?;
    Ok(socket.dial(identity, service)?)
}

pub(crate) struct Gateway(Channel);

impl Gateway {
    /// The one that was named, or else this machine's, if it has one.
    pub(crate) fn find(target: &Target, identity: &Identity) -> Result<Option<Self>, Failure> {
        if let Some(address) = &target.gateway {
            return Ok(Some(Self(admin::dial(address, identity, Role::Local))));
        }
        let local = target.optional_deployment()?.map(|deployment| deployment.local()).transpose()?.flatten();
        local.map(|local| dial(local.admin_socket(), identity, Role::Local).map(Self)).transpose()
    }

    pub(crate) fn needed(target: &Target, identity: &Identity) -> Result<Self, Failure> {
        Self::find(target, identity)?
            .ok_or_else(|| Failure::usage("this machine has no hazel-local; name one with --gateway ADDR"))
    }

    pub(crate) fn client(&self) -> GatewayClient {
        GatewayClient::new(self.0.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub(crate) async fn status(&self, is_brief: bool) -> Result<GatewayStatus, CallError> {
        answer(STATUS_TIME, self.client().get_status(GetStatusRequest { is_brief })).await
    }

    pub(crate) async fn status_of(
        &self,
        volume: &Volume,
        is_brief: bool,
    ) -> Result<Option<VolumeStatus>, CallError> {
        let id = volume.id.to_string();
        Ok(self.status(is_brief).await?.volumes.into_iter().find(|status| status.id == id))
    }

    /// What it has proved of itself.
    pub(crate) async fn attest(&self) -> Result<Peer, CallError> {
        self.status(true).await?;
        self.0.peer().ok_or_else(|| CallError::Refused(Refusal::denied("it has proved no identity")))
    }

    /// Puts the broker's catalog into force there. Returns whether it serves hosts that have no rule.
    pub(crate) async fn refresh(&self) -> Result<bool, CallError> {
        Ok(answer(WORK_TIME, self.client().refresh(RefreshRequest {})).await?.serves_any_host)
    }
}

/// Has the gateway apply a stored change now, if there is one to ask. Others follow within seconds. If it did, this
/// returns whether it serves hosts that have no rule.
pub(crate) async fn enforce(target: &Target, identity: &Identity) -> Result<Option<bool>, Failure> {
    let Some(gateway) = Gateway::find(target, identity)? else { return Ok(None) };
    match gateway.refresh().await {
        Ok(serves_any_host) => Ok(Some(serves_any_host)),
        Err(CallError::NotRunning) => Ok(None),
        Err(cause) => {
            Err(Failure::new(cause).context("the change is stored, but hazel-local has not applied it yet"))
        }
    }
}

/// Has this machine's server, if there is one to ask, apply a stored change now. It would within seconds anyway.
pub(crate) async fn hasten_server(target: &Target) {
    let server = || {
        Server::here(
            &target.optional_deployment().ok()??.remote().ok()??,
            &crate::status::operator(target, Role::Remote).ok()?,
        )
        .ok()
    };
    if let Some(server) = server() {
        drop(server.status().await);
    }
}

/// This machine's `hazel-remote`.
pub(crate) struct Server(ServerClient);

impl Server {
    pub(crate) fn here(config: &hazel_remote::Config, identity: &Identity) -> Result<Self, Failure> {
        Ok(Self(ServerClient::new(dial(config.admin_socket(), identity, Role::Remote)?)))
    }

    pub(crate) async fn status(mut self) -> Result<ServerStatus, CallError> {
        answer(STATUS_TIME, self.0.get_status(GetStatusRequest { is_brief: false })).await
    }

    /// Absent if it is not running, and so will look at its disks when it starts.
    pub(crate) async fn rescan(mut self) -> Result<Option<ServerStatus>, Failure> {
        match answer(WHILE_ALIVE, self.0.rescan(RescanRequest {})).await {
            Err(CallError::NotRunning) => Ok(None),
            outcome => outcome
                .map(Some)
                .map_err(|cause| Failure::new(cause).context("hazel-remote cannot look at its disks")),
        }
    }
}
