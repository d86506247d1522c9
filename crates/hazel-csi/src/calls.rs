//! What all calls share: one at a time for each volume, run to its end, with the status that CSI gives its failure.

use std::collections::BTreeSet;
use std::sync::Arc;

use hazel_catalog::Refusal;
use hazel_control::refuse;
use hazel_service::{Code, Failure};
use parking_lot::Mutex;
use tonic::{Response, Status};

use crate::csi::{VolumeHealth, VolumeHealthErrorType, VolumeHealthResponse, volume_health};

pub(crate) type Reply<T> = Result<Response<T>, Status>;

/// The volumes and names that calls are at work on.
#[derive(Clone, Default)]
pub(crate) struct Calls(Arc<Mutex<BTreeSet<String>>>);

impl Calls {
    /// Runs `work` on a thread of its own, and goes on even if the caller gives up. Until it ends, other calls for any of its
    /// `subjects` are told to come again.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        action: &'static str,
        subjects: Vec<String>,
        work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Reply<T> {
        {
            let mut busy = self.0.lock();
            if let Some(subject) = subjects.iter().find(|it| busy.contains(*it)) {
                return Err(Status::aborted(format!("another call is at work on {subject:?}")));
            }
            busy.extend(subjects.iter().cloned());
        }
        let busy = self.0.clone();
        let run = move || {
            let outcome = work();
            busy.lock().retain(|it| !subjects.contains(it));
            match &outcome {
                Ok(_) if subjects.is_empty() => {}
                Ok(_) => tracing::info!(action, ?subjects, "done"),
                Err(failure) => tracing::warn!(action, ?subjects, "{failure}"),
            }
            outcome
        };
        let outcome =
            tokio::task::spawn_blocking(run).await.map_err(|_| Status::unavailable("it is stopping"))?;
        outcome.map(Response::new).map_err(|failure| status(&failure))
    }
}

fn status(failure: &Failure) -> Status {
    match failure.code() {
        Code::Failed => Status::internal(failure.to_string()),
        code => refuse(Refusal { code, message: failure.to_string() }),
    }
}

/// Refuses a field that is empty.
pub(crate) fn required<'a>(value: &'a str, field: &str) -> Result<&'a str, Status> {
    if value.is_empty() { Err(missing(field)) } else { Ok(value) }
}

pub(crate) fn missing(field: &str) -> Status {
    Status::invalid_argument(format!("the {field} is missing"))
}

/// CSI's sizes are signed. No volume comes near their limit.
pub(crate) fn signed(bytes: u64) -> i64 {
    bytes.try_into().unwrap_or(i64::MAX)
}

/// Each trouble has its kind, one word for programs, and a message for people.
pub(crate) fn health(
    volume_id: String,
    troubles: impl IntoIterator<Item = (VolumeHealthErrorType, &'static str, String)>,
) -> VolumeHealthResponse {
    let entry = |(status, reason, message): (VolumeHealthErrorType, &str, _)| volume_health::Entry {
        status: status.into(),
        reason: reason.into(),
        message,
    };
    let health_statuses = troubles.into_iter().map(entry).collect();
    VolumeHealthResponse { volume_health: Some(VolumeHealth { volume_id, health_statuses }) }
}
