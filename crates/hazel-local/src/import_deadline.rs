//! When an import counts as abandoned by its importer.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::sleep;

use crate::copy::POLL_TIME;

/// How long a call of `KeepImport` lasts, and how long the gateway waits for the next one.
const KEEP_TIME: Duration = Duration::from_secs(20);

const SILENCE_TIME: Duration = Duration::from_secs(60);

/// The wait after a call that was cut off. An importer that has only lost its connection calls again at once.
const REDIAL_TIME: Duration = Duration::from_secs(3);

/// When an unfinished import counts as abandoned.
pub(crate) struct ImportDeadline(pub(crate) Mutex<Instant>);

impl ImportDeadline {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Instant::now() + SILENCE_TIME))
    }

    /// Waits, and keeps the import alive. Dropping the future, as the importer's death does, brings the deadline near.
    pub(crate) async fn put_off(&self) {
        struct Call<'a>(&'a ImportDeadline, Duration);
        impl Drop for Call<'_> {
            fn drop(&mut self) {
                *self.0.0.lock() = Instant::now() + self.1;
            }
        }
        let (mut call, end) = (Call(self, REDIAL_TIME), Instant::now() + KEEP_TIME);
        while Instant::now() < end {
            // Each time, since an earlier call may be dropped after this one has begun.
            *self.0.lock() = Instant::now() + SILENCE_TIME;
            sleep(POLL_TIME).await;
        }
        call.1 = SILENCE_TIME;
    }
}
