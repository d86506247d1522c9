//! The roles that a certificate can name.

use std::fmt;

use rustls::client::verify_server_name;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;
use serde::{Deserialize, Serialize};

/// What a program is to the others in its deployment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// The key broker.
    Kbs,
    /// `hazel-local`, the only role that gets data keys.
    Local,
    /// `hazel-remote`.
    Remote,
    /// An operator's `hazelctl`.
    Admin,
    /// A tenant's `hazelctl`.
    Tenant,
}

impl Role {
    pub(crate) const ALL: [Self; 5] = [Self::Kbs, Self::Local, Self::Remote, Self::Admin, Self::Tenant];

    /// Whether it is a daemon's, and not a person's.
    pub fn is_service(self) -> bool {
        matches!(self, Self::Kbs | Self::Local | Self::Remote)
    }

    /// The name that stands for this role in certificates. Nothing ever looks it up.
    pub fn server_name(self) -> ServerName<'static> {
        ServerName::try_from(self.dns_name()).expect("role names are valid DNS labels")
    }

    /// The one role that a certificate claims, whoever signed it.
    pub fn named_by(certificate: &CertificateDer<'_>) -> Option<Self> {
        let parsed = ParsedCertificate::try_from(certificate).ok()?;
        let mut named =
            Self::ALL.into_iter().filter(|role| verify_server_name(&parsed, &role.server_name()).is_ok());
        named.next().filter(|_| named.next().is_none())
    }

    pub(crate) fn dns_name(self) -> String {
        format!("{self}.hazel.invalid")
    }
}

/// As in `hazel-local` and in files, or with `{:#}` as in prose.
impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Kbs if f.alternate() => "broker",
            Self::Local if f.alternate() => "gateway",
            Self::Remote if f.alternate() => "server",
            Self::Kbs => "kbs",
            Self::Local => "local",
            Self::Remote => "remote",
            Self::Admin => "admin",
            Self::Tenant => "tenant",
        })
    }
}
