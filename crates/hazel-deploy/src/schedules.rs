//! Keeps `hazelctl schedule run` going beside `up`, from when a volume has a schedule.
//!
//! It is a process of its own, so that the one which serves disks never waits for an archive, and holds none of its buffers.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use hazel_control::CatalogWatcher;
use tokio::process::Command;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const RESTART_DELAY: Duration = Duration::from_secs(60);
/// They would point the child at another deployment than this one.
const TARGET_VARIABLES: [&str; 5] =
    ["HAZEL_CREDENTIAL", "HAZEL_BROKER", "HAZEL_GATEWAY", "HAZEL_POLICY", "NOTIFY_SOCKET"];

/// It never returns, and the child ends when this process does.
pub(crate) async fn supervise<T>(dir: &Path, watcher: &CatalogWatcher) -> T {
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        if watcher.view().is_some_and(|view| view.volumes.iter().any(|volume| volume.schedule.is_some())) {
            match run(dir).await {
                Ok(status) => tracing::warn!("`hazelctl schedule run` has ended: {status}"),
                Err(error) => tracing::warn!("cannot start `hazelctl schedule run`: {error}"),
            }
            tokio::time::sleep(RESTART_DELAY).await;
        }
    }
}

async fn run(dir: &Path) -> std::io::Result<std::process::ExitStatus> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("--dir").arg(dir).args(["schedule", "run", "--until-input-ends"]);
    TARGET_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
    let mut child = command.stdin(Stdio::piped()).process_group(0).spawn()?;
    let _input = child.stdin.take();
    child.wait().await
}
