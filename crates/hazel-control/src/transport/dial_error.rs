//! Why a connection was not made.

use std::io;

use hazel_service::ResolveError;

use crate::{Distrust, IdentityError};

#[derive(Debug, thiserror::Error)]
pub(crate) enum DialError {
    #[error(transparent)]
    Resolve(#[from] ResolveError),
    #[error(transparent)]
    Connect(io::Error),
    #[error("the TLS handshake failed")]
    Handshake(#[source] io::Error),
    #[error(transparent)]
    Http(#[from] hyper::Error),
    #[error(transparent)]
    Own(#[from] IdentityError),
    #[error("its certificate is not one of this deployment's for that role")]
    Foreign(#[source] io::Error),
    #[error(transparent)]
    Distrusted(#[from] Distrust),
    #[error("it does not accept this program's certificate")]
    Rejected(#[source] io::Error),
    #[error("it says of this program: {0}")]
    EvidenceRejected(String),
}

impl DialError {
    /// Whether one end has turned the other down, so that trying again is unlikely to help.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self, Self::Foreign(_) | Self::Distrusted(_) | Self::Rejected(_) | Self::EvidenceRejected(_))
    }
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) => Self::Foreign(error),
            Some(rustls::Error::AlertReceived(_)) => Self::Rejected(error),
            _ => Self::Handshake(error),
        }
    }
}
