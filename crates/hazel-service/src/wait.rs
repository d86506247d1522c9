//! Taking ports and locks, which a killed predecessor may hold for a moment longer.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use crate::{Address, ResolveError, process};

const TIME_LIMIT: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
pub(crate) const BACKLOG: i32 = 4096;

/// Why a port was not opened.
#[derive(Debug, thiserror::Error)]
pub enum BindError {
    /// The address leads nowhere.
    #[error(transparent)]
    Resolve(#[from] ResolveError),
    /// The port stayed taken.
    #[error("cannot listen on {0}: the port is in use by another process")]
    InUse(Address),
    /// The system refused.
    #[error("cannot listen on {0}")]
    Io(Address, #[source] io::Error),
}

/// Why a file was not locked.
#[derive(Debug, thiserror::Error)]
pub enum LockError {
    /// The lock stayed taken.
    #[error("{0:?} is in use by another process")]
    InUse(PathBuf),
    /// The system refused.
    #[error("cannot lock {0:?}")]
    Io(PathBuf, #[source] io::Error),
}

/// Opens a blocking TCP listener. Blocks for up to 5 s while the port is taken.
pub fn bind(address: &Address) -> Result<TcpListener, BindError> {
    address.check_tcp()?;
    bind_with(address, listen)
}

/// The same for a setting that may be absent, and that only TCP can serve.
pub fn bind_optional(address: Option<&Address>) -> Result<Option<TcpListener>, crate::Failure> {
    address.map(Address::check_tcp).transpose().map_err(crate::Failure::usage)?;
    Ok(address.map(bind).transpose()?)
}

/// As [`bind`], for whatever kind of listener `listen` opens.
pub fn bind_with<T>(address: &Address, listen: impl Fn(SocketAddr) -> io::Result<T>) -> Result<T, BindError> {
    let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
    for candidate in address.resolve_blocking()? {
        outcome = retry_while(ErrorKind::AddrInUse, || listen(candidate));
        // A name may also stand for addresses that are not this machine's.
        if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrNotAvailable) {
            break;
        }
    }
    outcome.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => BindError::InUse(address.clone()),
        _ => BindError::Io(address.clone(), error),
    })
}

/// Takes an exclusive `flock` on an open file or directory, until it is closed. Blocks for up to 5 s
/// while the lock is taken. `path` names it in errors.
pub fn lock(file: &File, path: &Path) -> Result<(), LockError> {
    let attempt = || file.try_lock().map_err(io::Error::from);
    retry_while(ErrorKind::WouldBlock, attempt).map_err(|error| match error.kind() {
        ErrorKind::WouldBlock => LockError::InUse(path.into()),
        _ => LockError::Io(path.into(), error),
    })
}

pub(crate) fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() && address.ip().is_unspecified() {
        // Otherwise `[::]` would also open an IPv4 port that nobody configured.
        socket.set_only_v6(true)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

pub(crate) fn retry_while<T>(busy: ErrorKind, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + TIME_LIMIT;
    loop {
        match attempt() {
            Err(error) if error.kind() == busy && !process::abandon_start() && Instant::now() < deadline => {
                std::thread::sleep(RETRY_INTERVAL);
            }
            outcome => return outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn drop_soon(held: impl Send + 'static) {
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(100));
            drop(held);
        });
    }

    #[test]
    fn a_port_is_awaited_and_then_refused_by_name() {
        let first = bind(&"127.0.0.1:0".parse().unwrap()).unwrap();
        let address = Address::from(first.local_addr().unwrap());
        drop_soon(first);
        let _second = bind(&address).unwrap();
        let message = bind(&address).unwrap_err().to_string();
        assert_eq!(message, format!("cannot listen on {address}: the port is in use by another process"));
    }

    #[test]
    fn a_lock_is_awaited_and_then_refused_by_name() {
        let dir = tempfile::tempdir().unwrap();
        let [first, second, third] = [(); 3].map(|()| File::open(dir.path()).unwrap());
        lock(&first, dir.path()).unwrap();
        drop_soon(first);
        lock(&second, dir.path()).unwrap();
        assert!(matches!(lock(&third, dir.path()), Err(LockError::InUse(path)) if path == dir.path()));
    }
}
