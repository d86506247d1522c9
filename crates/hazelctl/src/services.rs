//! Finds this machine's `hazel-local` and `hazel-remote`, or the gateway that was named.

use hazel_client::{CallError, Gateway, STATUS_TIME, WHILE_ALIVE, answer};
use hazel_control::admin::{Channel, GetStatusRequest, RescanRequest, ServerClient, ServerStatus, Socket};
use hazel_control::{Identity, Role};
use hazel_service::Failure;

use crate::session::{Target, key_here};

fn dial(socket: Option<&Socket>, identity: &Identity, service: Role) -> Result<Channel, Failure> {
    let socket = socket.ok_or_else(|| Failure::new(format!("cannot tell where hazel-{service} answers")))?;
    Ok(socket.dial(identity, service)?)
}

/// The gateway that was named, or else this machine's, if it has one.
pub(crate) fn find_gateway(target: &Target, identity: &Identity) -> Result<Option<Gateway>, Failure> {
    if let Some(address) = &target.gateway {
        return Ok(Some(Gateway::at(address, identity)));
    }
    let local = target.optional_deployment()?.map(|deployment| deployment.local()).transpose()?.flatten();
    let Some(local) = local else { return Ok(None) };
    Ok(Some(Gateway::here(
        dial(local.admin_socket(), identity, Role::Local)?,
        key_here(target, Role::Local)?,
    )))
}

/// The same, for a command that sees all the volumes of this machine's gateway.
pub(crate) fn operators_gateway(target: &Target) -> Result<Gateway, Failure> {
    find_gateway(target, &target.operator(Role::Local)?)?.ok_or_else(Gateway::missing)
}

/// Has this machine's server, if there is one to ask, apply a stored change now. It would within seconds anyway.
pub(crate) async fn hasten_server(target: &Target) {
    let server = || {
        Server::here(
            &target.optional_deployment().ok()??.remote().ok()??,
            &target.operator(Role::Remote).ok()?,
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
        answer(STATUS_TIME, self.0.get_status(GetStatusRequest { is_brief: false, volume_id: None })).await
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
