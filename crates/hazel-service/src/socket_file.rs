//! A listening Unix socket with a name in the file system.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use socket2::{Domain, SockAddr, Socket, Type};

use crate::wait::{BACKLOG, retry_while};

/// Why a Unix socket was not opened.
#[derive(Debug, thiserror::Error)]
pub enum SocketFileError {
    /// Something kept listening there.
    #[error("cannot listen on {0:?}: the socket is in use by another process")]
    InUse(PathBuf),
    /// Another kind of file is there.
    #[error("cannot listen on {0:?}: it exists, and is not a socket")]
    NotASocket(PathBuf),
    /// The system refused.
    #[error("cannot listen on {0:?}")]
    Io(PathBuf, #[source] io::Error),
}

/// The file of a socket. Dropping this removes it, unless another has taken its place.
#[derive(Debug)]
pub struct SocketFile {
    path: PathBuf,
    identity: (u64, u64),
    /// Keeps the file from looking stale to a successor, and its inode from being reused, until it is removed.
    _socket: OwnedFd,
}

impl SocketFile {
    /// Opens a blocking listener that only this user can reach. Blocks for up to 5 s while the socket is in use.
    ///
    /// A socket that nothing listens on is replaced. No other file ever is.
    pub fn bind(path: &Path) -> Result<(Self, UnixListener), SocketFileError> {
        retry_while(ErrorKind::AddrInUse, || Self::try_bind(path)).map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => SocketFileError::InUse(path.into()),
            ErrorKind::AlreadyExists => SocketFileError::NotASocket(path.into()),
            _ => SocketFileError::Io(path.into(), error),
        })
    }

    fn try_bind(path: &Path) -> io::Result<(Self, UnixListener)> {
        let address = SockAddr::unix(path)?;
        if let Ok(found) = path.symlink_metadata() {
            if !found.file_type().is_socket() {
                return Err(ErrorKind::AlreadyExists.into());
            }
            if is_abandoned(&address)? {
                remove_if_still(path, identity(&found))?;
            }
        }
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        let held = File::from(socket.as_fd().try_clone_to_owned()?);
        // Linux gives the file the socket's own mode, so there is no moment at which others could connect.
        held.set_permissions(Permissions::from_mode(0o600))?;
        socket.bind(&address)?;
        let file =
            Self { path: path.into(), identity: identity(&path.symlink_metadata()?), _socket: held.into() };
        socket.listen(BACKLOG)?;
        Ok((file, socket.into()))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if let Err(error) = remove_if_still(&self.path, self.identity) {
            tracing::warn!(path = ?self.path, %error, "cannot remove a socket");
        }
    }
}

/// A datagram is refused only if no socket is bound at all. A stream would also be refused by one that is about
/// to listen, and would disturb one that does.
fn is_abandoned(address: &SockAddr) -> io::Result<bool> {
    match Socket::new(Domain::UNIX, Type::DGRAM, None)?.connect(address) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(error),
        outcome => Ok(outcome.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)),
    }
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

fn remove_if_still(path: &Path, expected: (u64, u64)) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if identity(&found) == expected => fs::remove_file(path),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_stale_socket_is_replaced_by_a_private_one_that_cleans_up() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("socket");
        drop(UnixListener::bind(&path).unwrap());
        let (file, _listener) = SocketFile::bind(&path).unwrap();
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
        UnixStream::connect(&path).unwrap();
        drop(file);
        assert!(!path.exists());
    }

    #[test]
    fn nothing_else_is_removed() {
        let dir = tempfile::tempdir().unwrap();
        let [live, stale, link, file] = ["live", "stale", "link", "file"].map(|name| dir.path().join(name));
        let _listener = UnixListener::bind(&live).unwrap();
        assert!(matches!(SocketFile::bind(&live), Err(SocketFileError::InUse(_))));
        UnixStream::connect(&live).unwrap();

        drop(UnixListener::bind(&stale).unwrap());
        std::os::unix::fs::symlink(&stale, &link).unwrap();
        let replaced = SocketFile::bind(&file).unwrap();
        fs::remove_file(&file).unwrap();
        fs::write(&file, "kept").unwrap();
        drop(replaced);
        for path in [&link, &file, dir.path()] {
            assert!(matches!(SocketFile::bind(path), Err(SocketFileError::NotASocket(_))));
        }
        assert_eq!(fs::read(&file).unwrap(), b"kept");
    }
}
