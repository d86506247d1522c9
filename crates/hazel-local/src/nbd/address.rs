//! Where NBD clients connect.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, io};

use hazel_service::{Address, AddressError, config};
use serde::{Deserialize, Serialize};

const UNIX_PREFIX: &str = "unix:";

/// `HOST:PORT` or `unix:PATH`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct NbdAddress(pub(super) Kind);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Tcp(Address),
    Unix(PathBuf),
}

/// Why a text is not an [`NbdAddress`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NbdAddressError {
    /// It is a URI or a bare path, or has nothing after `unix:`.
    #[error("{0:?} is neither HOST:PORT nor unix:PATH")]
    UnknownForm(String),
    /// It is an RDMA address.
    #[error("NBD cannot run over RDMA; write HOST:PORT or unix:PATH")]
    Rdma,
    /// The host or the port is wrong.
    #[error(transparent)]
    Tcp(#[from] AddressError),
}

impl NbdAddress {
    /// The address, unless it is a Unix socket's.
    pub fn tcp(&self) -> Option<&Address> {
        match &self.0 {
            Kind::Tcp(address) => Some(address),
            Kind::Unix(_) => None,
        }
    }

    /// The same address, for use from any working directory.
    pub fn absolute(self) -> io::Result<Self> {
        let Kind::Unix(path) = &self.0 else { return Ok(self) };
        let path = std::path::absolute(path)?;
        match path.to_str() {
            Some(_) => Ok(Self(Kind::Unix(path))),
            None => Err(io::Error::other(format!("{path:?} is not UTF-8, so local.toml could not hold it"))),
        }
    }

    /// A relative path starts at the directory of the file that it was written in.
    pub(crate) fn resolve(self, config_file: &Path) -> Self {
        match &self.0 {
            Kind::Unix(path) => Self(Kind::Unix(config::resolve(config_file, path))),
            Kind::Tcp(_) => self,
        }
    }

    /// Whether only this machine can reach it.
    pub(crate) fn is_local(&self) -> bool {
        self.tcp().is_none_or(Address::is_loopback)
    }
}

impl FromStr for NbdAddress {
    type Err = NbdAddressError;

    fn from_str(text: &str) -> Result<Self, NbdAddressError> {
        match text.strip_prefix(UNIX_PREFIX) {
            Some(path) if !path.is_empty() && !path.contains('\0') => Ok(Self(Kind::Unix(path.into()))),
            None if !text.contains('/') => Ok(Self(Kind::Tcp(text.parse()?))),
            None if text.parse().is_ok_and(|address: Address| address.is_rdma()) => {
                Err(NbdAddressError::Rdma)
            }
            _ => Err(NbdAddressError::UnknownForm(text.into())),
        }
    }
}

impl fmt::Display for NbdAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Tcp(address) => address.fmt(f),
            Kind::Unix(path) => write!(f, "{UNIX_PREFIX}{}", path.display()),
        }
    }
}

impl TryFrom<String> for NbdAddress {
    type Error = NbdAddressError;

    fn try_from(text: String) -> Result<Self, NbdAddressError> {
        text.parse()
    }
}

impl From<NbdAddress> for String {
    fn from(address: NbdAddress) -> Self {
        address.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_two_forms_are_taken() {
        for (text, is_local) in
            [("unix:a b", true), ("[::1]:1", true), ("localhost:0", true), ("0.0.0.0:1", false)]
        {
            let address: NbdAddress = text.parse().unwrap();
            assert_eq!((address.to_string(), address.is_local()), (text.into(), is_local));
        }
        for text in ["unix:", "unix:\0name", "/run/socket", "nbd://127.0.0.1:1"] {
            assert_eq!(text.parse::<NbdAddress>(), Err(NbdAddressError::UnknownForm(text.into())));
        }
        assert_eq!("rdma://192.0.2.1:1".parse::<NbdAddress>(), Err(NbdAddressError::Rdma));
    }
}
