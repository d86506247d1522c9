//! Where a TPM is, and how bytes get to it and back.

use std::fmt;
use std::fs::{self, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};
use zeroize::Zeroizing;

use super::driver::Driver;
use super::response::{name_timeout, read_response, time_left};
use crate::ParseError;

/// The path of a TPM 2.0, by default `/dev/tpmrm0`.
///
/// A Unix socket is taken to be that of `swtpm socket --server type=unixio`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Tpm(pub(super) PathBuf);

impl Tpm {
    /// Joins a relative path to `base_dir`.
    pub fn resolve(&self, base_dir: &Path) -> Self {
        Self(base_dir.join(&self.0))
    }
}

impl Default for Tpm {
    fn default() -> Self {
        Self("/dev/tpmrm0".into())
    }
}

impl fmt::Display for Tpm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}

impl FromStr for Tpm {
    type Err = ParseError;

    fn from_str(path: &str) -> Result<Self, ParseError> {
        if path.is_empty() {
            Err(ParseError("the TPM's path is empty".into()))
        } else {
            Ok(Self(path.into()))
        }
    }
}

impl TryFrom<String> for Tpm {
    type Error = ParseError;

    fn try_from(path: String) -> Result<Self, ParseError> {
        path.parse()
    }
}

impl From<Tpm> for String {
    fn from(tpm: Tpm) -> Self {
        tpm.to_string()
    }
}

pub(super) enum Transport {
    Device(Driver),
    Socket(Socket),
}

impl Transport {
    pub(super) fn open(path: &Path, deadline: Instant) -> io::Result<Self> {
        let file_type = fs::metadata(path)?.file_type();
        if file_type.is_char_device() {
            let device = OpenOptions::new().read(true).write(true).open(path)?;
            Driver::start(path, device, deadline).map(Self::Device)
        } else if file_type.is_socket() {
            let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
            loop {
                // This also bounds `connect`, which waits while swtpm serves others.
                socket.set_write_timeout(Some(time_left(deadline)?))?;
                match socket.connect(&SockAddr::unix(path)?) {
                    // The kernel never restarts a call that has a timeout.
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    outcome => return outcome.map(|()| Self::Socket(socket)).map_err(name_timeout),
                }
            }
        } else {
            // A command written to a file or a disk would destroy its start.
            Err(io::Error::other("it is neither a character device nor a socket, so it is not a TPM"))
        }
    }

    pub(super) fn exchange(&mut self, command: &[u8], deadline: Instant) -> io::Result<Zeroizing<Vec<u8>>> {
        match self {
            Self::Device(driver) => driver.exchange(command),
            Self::Socket(socket) => {
                socket.write_all(command).map_err(name_timeout)?;
                read_response(|buffer| {
                    socket.set_read_timeout(Some(time_left(deadline)?))?;
                    socket.read(buffer).map_err(name_timeout)
                })
            }
        }
    }
}
