//! Gives the kernel's TPM driver a deadline.
//!
//! A write to the device waits, uninterruptibly, for every command ahead of it, and the driver allows each
//! some minutes. `O_NONBLOCK` only moves that wait to `close`. So a thread of its own holds the device.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Instant;

use zeroize::Zeroizing;

use super::response::read_response;

type Message = Zeroizing<Vec<u8>>;

/// The devices that a thread is still waiting for, although its caller has given up.
fn overdue() -> MutexGuard<'static, Vec<Weak<PathBuf>>> {
    static OVERDUE: Mutex<Vec<Weak<PathBuf>>> = Mutex::new(Vec::new());
    let mut overdue = OVERDUE.lock().unwrap_or_else(PoisonError::into_inner);
    overdue.retain(|path| path.strong_count() > 0);
    overdue
}

pub(super) struct Driver {
    commands: Sender<Message>,
    responses: Receiver<io::Result<Message>>,
    /// Lives as long as the thread.
    path: Weak<PathBuf>,
    /// Disconnects when the thread has closed the device.
    closed: Receiver<()>,
    deadline: Instant,
}

impl Driver {
    pub(super) fn start(path: &Path, mut device: File, deadline: Instant) -> io::Result<Self> {
        // Otherwise each retry would strand another thread.
        if overdue().iter().filter_map(Weak::upgrade).any(|stuck| *stuck == path) {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "it has yet to answer an earlier command"));
        }
        let (commands, inbox) = mpsc::channel::<Message>();
        let (outbox, responses) = mpsc::channel();
        let (open, closed) = mpsc::channel();
        let held = Arc::new(path.to_owned());
        let path = Arc::downgrade(&held);
        thread::Builder::new().name("hazel-tpm".into()).spawn(move || {
            for command in inbox {
                let written = device.write_all(&command);
                let _ = outbox.send(written.and_then(|()| read_response(|buffer| device.read(buffer))));
            }
            drop((device, held, open));
        })?;
        Ok(Self { commands, responses, path, closed, deadline })
    }

    pub(super) fn exchange(&mut self, command: &[u8]) -> io::Result<Message> {
        self.commands.send(Zeroizing::new(command.to_vec())).map_err(|_| io::ErrorKind::BrokenPipe)?;
        let response = self.responses.recv_timeout(self.deadline.saturating_duration_since(Instant::now()));
        response.map_err(|error| match error {
            RecvTimeoutError::Timeout => io::ErrorKind::TimedOut,
            RecvTimeoutError::Disconnected => io::ErrorKind::BrokenPipe,
        })?
    }
}

impl Drop for Driver {
    /// Waits for the device to be closed, since `/dev/tpm0` cannot be opened again until then.
    fn drop(&mut self) {
        // The thread ends when its sender is gone.
        self.commands = mpsc::channel().0;
        let left = self.deadline.saturating_duration_since(Instant::now());
        if self.closed.recv_timeout(left) == Err(RecvTimeoutError::Timeout) {
            overdue().push(self.path.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use super::*;
    use crate::testing::assert_refused;

    const LONG: Duration = Duration::from_secs(30);
    const MESSAGE: [u8; 10] = [0x80, 1, 0, 0, 0, 10, 0, 0, 0, 0];

    /// Returns the driver of a device, and the TPM's end of it.
    fn start(name: &str, time_limit: Duration) -> io::Result<(Driver, UnixStream)> {
        let (device, tpm) = UnixStream::pair()?;
        Ok((Driver::start(Path::new(name), OwnedFd::from(device).into(), Instant::now() + time_limit)?, tpm))
    }

    #[test]
    fn relays_commands_and_has_closed_the_device_once_dropped() {
        let (mut driver, mut tpm) = start("sound", LONG).unwrap();
        for _ in 0..2 {
            tpm.write_all(&MESSAGE).unwrap();
            assert_eq!(*driver.exchange(b"ask").unwrap(), MESSAGE);
        }
        let path = driver.path.clone();
        drop(driver);
        assert_eq!(path.strong_count(), 0);
        assert_eq!(io::read_to_string(tpm).unwrap(), "askask");
    }

    #[test]
    fn gives_up_on_a_hung_device_until_it_answers() {
        let (mut driver, mut tpm) = start("hung", Duration::from_millis(50)).unwrap();
        assert_refused(driver.exchange(&MESSAGE), "timed out");
        drop(driver);
        assert_refused(start("hung", LONG).map(drop), "an earlier command");
        start("another", LONG).unwrap();

        tpm.write_all(&MESSAGE).unwrap();
        let deadline = Instant::now() + LONG;
        while start("hung", LONG).is_err() {
            assert!(Instant::now() < deadline, "the device is still refused");
            thread::sleep(Duration::from_millis(5));
        }
    }
}
