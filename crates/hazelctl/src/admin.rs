//! Reaching a running deployment.

use hazel_control::admin::{Client, GetStatusRequest, GetStatusResponse};
use hazel_control::{Identity, IdentityPaths, Role};
use hazel_service::{Causes, Failure};
use std::path::Path;
use std::time::Duration;

use crate::deployment::{Deployment, TRUSTED};

pub(crate) const NOT_RUNNING: &str = "it is not running";
const STATUS_TIME: Duration = Duration::from_secs(15);

/// The deployment's admin certificate.
pub(crate) fn identity(dir: &Path) -> Result<Identity, Failure> {
    Ok(Identity::load(&IdentityPaths::in_dir(&dir.join(TRUSTED), Role::Admin), Role::Admin)?)
}

/// A client of `hazel-local`.
pub(crate) fn client(dir: &Path, deployment: &Deployment) -> Result<Client, Failure> {
    let identity = identity(dir)?;
    let socket = deployment
        .local
        .admin_socket()
        .ok_or_else(|| Failure::new("cannot tell where hazel-local answers"))?;
    Ok(socket.dial(&identity)?)
}

/// The status, or why there is none.
pub(crate) async fn status(client: &mut Client) -> Result<GetStatusResponse, String> {
    answer(STATUS_TIME, client.get_status(GetStatusRequest {})).await
}

/// What a call returns in time, or why it does not.
pub(crate) async fn answer<T>(
    time: Duration,
    call: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>,
) -> Result<T, String> {
    match tokio::time::timeout(time, call).await {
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
    if refused { NOT_RUNNING.into() } else { cause }
}
