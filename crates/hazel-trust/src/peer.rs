//! The other end of a TLS session, once its certificate and its evidence have passed.

use std::fmt;
use std::time::SystemTime;

use hazel_attest::{Binding, Claims, Kind};
use rustls::ConnectionCommon;
use rustls::client::verify_server_name;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;

use super::authority::enrolled_name;
use super::{Distrust, Fingerprint, PublicKey, Role};

/// An end of a session. Each has a binding of its own, so that evidence cannot be sent back to where it came from.
#[derive(Clone, Copy, Debug)]
pub enum Side {
    /// The one that connected.
    Client,
    /// The one that accepted.
    Server,
}

impl Side {
    /// The value that this end's evidence must be bound to. It fails until the handshake is over.
    pub fn binding<T>(self, session: &ConnectionCommon<T>) -> Result<Binding, Distrust> {
        let context: &[u8] = match self {
            Self::Client => b"client",
            Self::Server => b"server",
        };
        let binding = session.export_keying_material([0; _], b"EXPORTER-hazel-attestation", Some(context));
        binding.ok().filter(|_| !session.is_handshaking()).ok_or(Distrust::NoIdentity)
    }
}

/// A program that has proved its key, its role and its claims. Whether it is trusted is for a
/// [`Trust`](crate::Trust) to say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    role: Role,
    key: Fingerprint,
    claims: Claims,
}

impl Peer {
    /// The end at `side` of a session whose handshake has verified its certificate, given the evidence that it
    /// sent there, if any.
    pub fn verify<T>(
        session: &ConnectionCommon<T>,
        side: Side,
        evidence: Option<&[u8]>,
    ) -> Result<Self, Distrust> {
        let certificate = session.peer_certificates().and_then(<[_]>::first).ok_or(Distrust::NoIdentity)?;
        Self::of(certificate, &side.binding(session)?, evidence)
    }

    /// The holder of a certificate that the caller has verified, given its evidence for `binding`, if any.
    pub fn of(
        certificate: &CertificateDer<'_>,
        binding: &Binding,
        evidence: Option<&[u8]>,
    ) -> Result<Self, Distrust> {
        let role = Role::named_by(certificate).ok_or(Distrust::NoIdentity)?;
        let key = PublicKey::in_certificate(certificate).ok_or(Distrust::NoIdentity)?.fingerprint();
        let verified = evidence.map(|evidence| hazel_attest::verify(evidence, binding, SystemTime::now()));
        let claims = verified.transpose().map_err(Distrust::Evidence)?.unwrap_or_else(Claims::unattested);
        match claims.attestation_key().map(Fingerprint) {
            Some(quoting) if !enrols(certificate, quoting) => Err(Distrust::OtherTpm(quoting)),
            _ => Ok(Self { role, key, claims }),
        }
    }

    /// What its certificate says that it is.
    pub fn role(&self) -> Role {
        self.role
    }

    /// Who it is.
    pub fn key(&self) -> Fingerprint {
        self.key
    }

    /// What its evidence shows.
    pub fn claims(&self) -> &Claims {
        &self.claims
    }

    /// The kind of its evidence, as people are told.
    pub fn attestation(&self) -> String {
        Self::describe(self.claims.kind())
    }

    /// A kind of evidence, as people are told.
    pub fn describe(kind: Kind) -> String {
        if kind == Kind::Certificate { "unattested".into() } else { kind.to_string() }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:.16}", self.role, self.key)
    }
}

fn enrols(certificate: &CertificateDer<'_>, key: Fingerprint) -> bool {
    let parsed =
        ParsedCertificate::try_from(certificate).ok().zip(ServerName::try_from(enrolled_name(key)).ok());
    parsed.is_some_and(|(certificate, name)| verify_server_name(&certificate, &name).is_ok())
}
