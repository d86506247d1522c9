//! Tells a disk that asks to be tried again from one that has failed, and logs the errors of both.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::ring::ops::Issue;
use crate::sleep;

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// A command may itself be what hangs a controller. Linux gives its own six attempts of 30 s each.
const INTERRUPTED_LIMIT: Duration = Duration::from_secs(180);
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// What an error says of sending the same request again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// The kernel has no room for it now.
    Busy,
    /// A signal or a reset of the controller has ended it.
    Interrupted,
    Failed,
}

impl Verdict {
    pub(super) fn of(error: &io::Error) -> Self {
        match error.raw_os_error() {
            // io_uring cancels a request for which it cannot start a kernel thread.
            Some(libc::EAGAIN | libc::ENOMEM | libc::ECANCELED) => Self::Busy,
            Some(libc::EINTR) => Self::Interrupted,
            _ => Self::Failed,
        }
    }

    /// Linux reports a failed write-back only once, and with any errno, so a second flush could wrongly succeed.
    pub(super) fn of_flush(error: &io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EAGAIN | libc::ENOMEM) => Self::Failed,
            _ => Self::of(error),
        }
    }
}

/// The attempts at one request.
#[derive(Default)]
pub(super) struct Retry {
    setbacks: u32,
    first_interrupted: Option<Instant>,
}

impl Retry {
    /// A striped device refuses a request that must not wait if any of its parts would, and may do so every time.
    pub(super) fn issue(&self) -> Issue {
        if self.setbacks == 0 { Issue::AtOnce } else { Issue::MayWait }
    }

    /// Waits until the request should be sent again, or returns the error if it should not.
    pub(super) async fn after(
        &mut self,
        file: &File,
        operation: &'static str,
        error: io::Error,
        judge: impl FnOnce(&io::Error) -> Verdict,
    ) -> io::Result<()> {
        let pause = self.pause(judge(&error), Instant::now());
        log(file, operation, &error, pause.is_some());
        let pause = pause.ok_or(error)?;
        if !pause.is_zero() {
            // Boxed, or every request would carry room for a timer.
            Box::pin(sleep(pause)).await;
        }
        Ok(())
    }

    fn pause(&mut self, verdict: Verdict, now: Instant) -> Option<Duration> {
        match verdict {
            Verdict::Busy => {}
            Verdict::Interrupted if now < *self.first_interrupted.get_or_insert(now) + INTERRUPTED_LIMIT => {}
            Verdict::Interrupted | Verdict::Failed => return None,
        }
        let pause = self.setbacks.checked_sub(1).map(|doublings| FIRST_PAUSE * (1 << doublings.min(16)));
        self.setbacks = self.setbacks.saturating_add(1);
        Some(pause.unwrap_or_default().min(LONGEST_PAUSE))
    }
}

/// Each errno of each operation on each file gets a line of its own, but only one in [`LOG_INTERVAL`].
fn log(file: &File, operation: &'static str, error: &io::Error, is_retried: bool) {
    type Kind = (i32, &'static str, Option<i32>, bool);
    static LAST_LINES: Mutex<BTreeMap<Kind, (Option<Instant>, u64)>> = Mutex::new(BTreeMap::new());

    let (descriptor, errno, mut lines) = (file.as_raw_fd(), error.raw_os_error(), LAST_LINES.lock());
    let (time, left_out) = lines.entry((descriptor, operation, errno, is_retried)).or_default();
    if time.is_some_and(|time| time.elapsed() < LOG_INTERVAL) {
        return *left_out += 1;
    }
    let suppressed = Some(std::mem::take(left_out)).filter(|&count| count > 0);
    *time = Some(Instant::now());
    drop(lines);
    let path = std::fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap_or_default();
    if is_retried {
        tracing::info!(?path, errno, suppressed, "a {operation} is sent again: {error}");
    } else {
        tracing::warn!(?path, errno, suppressed, "a {operation} has failed: {error}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_disk_is_waited_for_without_end_and_a_command_that_is_always_interrupted_is_not() {
        let (start, of) = (Instant::now(), |errno| Verdict::of(&io::Error::from_raw_os_error(errno)));
        let pauses = |errno| {
            let mut retry = Retry::default();
            (0..1000)
                .map_while(|second| retry.pause(of(errno), start + Duration::from_secs(second)))
                .collect::<Vec<_>>()
        };
        let busy = pauses(libc::EAGAIN);
        assert_eq!((busy[0], busy[1], busy[999]), (Duration::ZERO, FIRST_PAUSE, LONGEST_PAUSE));
        assert_eq!([libc::EINTR, libc::EIO, libc::ENOSPC].map(|errno| pauses(errno).len()), [180, 0, 0]);
        assert_eq!(Verdict::of_flush(&io::Error::from_raw_os_error(libc::ENOMEM)), Verdict::Failed);
    }
}
