//! One call to a gateway or a server, and why it may fail.

use std::error::Error;
use std::time::Duration;

use hazel_catalog::Refusal;
use hazel_control::BrokerError;
use hazel_service::{Causes, Code};

/// How long a service may take to say how it is.
pub(crate) const STATUS_TIME: Duration = Duration::from_secs(15);
/// Longer than any request of a host waits by default.
pub(crate) const WORK_TIME: Duration = Duration::from_secs(60);
/// For work that takes as long as a disk or a rate limit makes it. The service must still answer pings.
pub(crate) const WHILE_ALIVE: Duration = Duration::MAX;

/// Why a service has not done what it was asked.
#[derive(Debug, PartialEq, Eq)]
pub enum CallError {
    /// Nothing listens at its address.
    NotRunning,
    /// It has taken the call, and says nothing.
    Silent,
    /// Trying again at once may work.
    Busy(String),
    /// It has said no, or cannot be talked to.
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

/// Why a broker has not answered, in few words if it is simply not running.
pub fn explain_silence(error: &BrokerError) -> String {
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
        (None, None) if status.code() == tonic::Code::Unimplemented => CallError::Refused(Refusal::failed(
            "it runs another version of Hazel, which lacks this call; upgrade both to the same one",
        )),
        (None, None) => CallError::Refused(Refusal::failed(status.message())),
    })
}
