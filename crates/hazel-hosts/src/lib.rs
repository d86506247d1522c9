//! The names and secrets of NVMe hosts, in the forms that `nvme-cli` uses. No I/O.
//!
//! The catalog keeps them and the NVMe target checks them, and neither needs the other for that.

mod hash;
pub mod key_text;
mod nqn;
mod secret;
mod secret_error;

pub use hash::Hash;
pub use nqn::{Nqn, NqnError};
pub use secret::{Credentials, Secret};
pub use secret_error::SecretError;

/// What becomes of a host with a certain name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HostRule {
    /// It is refused.
    Denied,
    /// Its name is enough.
    Named,
    /// Each of its queues must pass DH-HMAC-CHAP, or use TLS with [their key](Credentials::tls_secret).
    Authenticated(Credentials),
}

impl HostRule {
    /// `denied`, `named` or `authenticated`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Denied => "denied",
            Self::Named => "named",
            Self::Authenticated(_) => "authenticated",
        }
    }

    /// The secrets, if the rule has any.
    pub fn credentials(&self) -> Option<&Credentials> {
        if let Self::Authenticated(credentials) = self { Some(credentials) } else { None }
    }

    /// Whether it admits a host that has proved these secrets, or none.
    pub fn is_met_by(&self, proof: Option<&Credentials>) -> bool {
        match self {
            Self::Denied => false,
            Self::Named => true,
            Self::Authenticated(credentials) => proof == Some(credentials),
        }
    }
}
