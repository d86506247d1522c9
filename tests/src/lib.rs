//! Runs Hazel's programs for tests. Whatever goes wrong here panics, and so fails the test.
//!
//! ```no_run
//! use hazel_tests::{Deployment, Mode, Model};
//!
//! let (deployment, model) = (Deployment::init(&["--size", "64M"]), Model::new(1, 4096));
//! let hazel = deployment.start(Mode::Up);
//! model.exercise(&hazel.connect(), 1000);
//! hazel.stop();
//! model.check(&deployment.start(Mode::Daemons).connect());
//! ```

mod binaries;
mod client;
mod deployment;
mod disk;
mod fio;
mod isolation;
mod model;
mod port;
mod process;
mod running;

use std::time::{Duration, Instant};

pub use crate::binaries::{binaries, command, install, repository, temp_dir};
pub use crate::client::{Client, Connection, MARKER, SECTOR, Stamp, refusal, stamp_of};
pub use crate::deployment::{Deployment, Mode, Service};
pub use crate::disk::{Block, Disk, Snapshot, is_ciphertext};
pub use crate::fio::FioReport;
pub use crate::isolation::{Tmpfs, isolated};
pub use crate::model::{Load, Mix, Model};
pub use crate::port::Port;
pub use crate::process::{Exit, Process, run};
pub use crate::running::Hazel;

/// How long to wait for something that has to happen. It is generous, as the machine may be busy.
pub const TIME_LIMIT: Duration = Duration::from_secs(90);

/// Waits until `reached` holds. `what` completes "timed out waiting for".
#[track_caller]
pub fn wait_for(what: &str, mut reached: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIME_LIMIT;
    while !reached() {
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}
