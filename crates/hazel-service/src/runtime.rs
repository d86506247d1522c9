//! The threads and the clock of the data path.

use std::num::NonZero;
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use hazel_core::Clock;
use hazel_rt::Workers;
use serde::{Deserialize, Serialize};

use crate::Failure;

/// The seconds since 1970, by this machine's clock.
pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// The clock of whichever worker thread asks.
#[derive(Clone, Copy, Debug)]
pub struct WorkerClock;

impl Clock for WorkerClock {
    fn now(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        hazel_rt::now().saturating_duration_since(*START)
    }

    fn instant(&self) -> Instant {
        hazel_rt::now()
    }

    fn sleep(&self, duration: Duration) -> impl Future<Output = ()> {
        hazel_rt::sleep(duration)
    }
}

/// How many threads serve I/O. The default is one for each core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "usize")]
pub struct WorkerCount(usize);

impl WorkerCount {
    /// The most that a service runs.
    pub const MAX: usize = 128;

    /// The most threads of a gateway that send commands to a server: its workers, and the one that resends.
    pub fn link_threads() -> u16 {
        u16::try_from(Self::MAX + 1).expect("it is small")
    }

    /// Starts the threads, or says what to do where io_uring is blocked.
    pub fn start(self) -> Result<Workers, Failure> {
        Ok(Workers::start("hazel-io", self.0)?)
    }
}

impl Default for WorkerCount {
    fn default() -> Self {
        Self(std::thread::available_parallelism().map_or(1, NonZero::get).min(Self::MAX))
    }
}

impl TryFrom<usize> for WorkerCount {
    type Error = String;

    fn try_from(count: usize) -> Result<Self, String> {
        let valid = (1..=Self::MAX).contains(&count);
        valid
            .then_some(Self(count))
            .ok_or_else(|| format!("there must be 1 to {} workers, not {count}", Self::MAX))
    }
}
