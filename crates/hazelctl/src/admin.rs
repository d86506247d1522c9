//! Reaching a running deployment.

use hazel_control::admin::{Client, GetStatusRequest, GetStatusResponse};
use hazel_control::{Identity, IdentityPaths, Role};
use hazel_service::{Causes, Failure};
use std::path::Path;
use std::time::Duration;

use crate::deployment::{Deployment, TRUSTED};

const STATUS_TIME: Duration = Duration::from_secs(15);

/// A client with the deployment's admin certificate.
pub(crate) fn client(dir: &Path, deployment: &Deployment) -> Result<Client, Failure> {
    let identity = Identity::load(&IdentityPaths::in_dir(&dir.join(TRUSTED), Role::Admin), Role::Admin)?;
    let socket = deployment
        .local
        .admin_socket()
        .ok_or_else(|| Failure::new("cannot tell where hazel-local answers"))?;
    Ok(socket.dial(&identity)?)
}

/// The status, or why there is none.
pub(crate) async fn status(client: &mut Client) -> Result<GetStatusResponse, String> {
    match tokio::time::timeout(STATUS_TIME, client.get_status(GetStatusRequest {})).await {
        Ok(answer) => answer.map(tonic::Response::into_inner).map_err(|status| explain(&status)),
        Err(_) => Err("it does not answer".into()),
    }
}

pub(crate) fn explain(status: &tonic::Status) -> String {
    let mut causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    let cause = std::error::Error::source(status)
        .map_or_else(|| status.message().into(), |cause| Causes(cause).to_string());
    let refused = causes.any(|cause| {
        cause.to_string().contains(&std::io::Error::from(nix::errno::Errno::ECONNREFUSED).to_string())
    });
    if refused { "it is not running".into() } else { cause }
}
