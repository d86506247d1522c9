//! Checking a peer: `webpki` checks its certificate against the authority, and then its role must fit.

use std::sync::Arc;
use std::time::Duration;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, PeerIncompatible,
    RootCertStore, SignatureScheme,
};

use crate::Role;

/// A deployment's certificate authority. It signs every certificate itself, with no intermediates.
#[derive(Clone, Debug)]
pub(crate) struct Root {
    roots: Arc<RootCertStore>,
    clients: Arc<dyn ClientCertVerifier>,
    algorithms: WebPkiSupportedAlgorithms,
}

/// Accepts the authority's certificates for some roles.
#[derive(Debug)]
pub(crate) struct RoleVerifier {
    root: Root,
    allowed: Vec<Role>,
}

/// rustls prints this with `Debug`, so the names are written to be read.
#[derive(Debug, thiserror::Error)]
enum RoleError {
    #[error("the certificate names no single role")]
    NoRole,
    #[error("the {0} role is not accepted here")]
    RoleNotAccepted(Role),
}

impl From<RoleError> for Error {
    fn from(error: RoleError) -> Self {
        CertificateError::Other(OtherError(Arc::new(error))).into()
    }
}

impl Root {
    pub(crate) fn new(
        certificate: CertificateDer<'static>,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        roots.add(certificate)?;
        let roots = Arc::new(roots);
        let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone())
            .build()
            .map_err(|error| OtherError(Arc::new(error)))?;
        Ok(Self { roots, clients, algorithms: provider.signature_verification_algorithms })
    }

    /// The role in a client's certificate, if this authority signed it.
    pub(crate) fn role_of(&self, certificate: &CertificateDer<'_>, now: UnixTime) -> Result<Role, Error> {
        self.clients.verify_client_cert(certificate, &[], now)?;
        Ok(Role::named_by(certificate).ok_or(RoleError::NoRole)?)
    }

    /// When a certificate of this authority ends, in seconds since 1970.
    pub(crate) fn expiry_of(&self, certificate: &CertificateDer<'_>) -> u64 {
        match self.role_of(certificate, UnixTime::since_unix_epoch(Duration::from_secs(u64::MAX))) {
            Err(Error::InvalidCertificate(CertificateError::ExpiredContext { not_after, .. })) => {
                not_after.as_secs()
            }
            _ => 0,
        }
    }

    pub(crate) fn verifier(&self, allowed: &[Role]) -> Arc<RoleVerifier> {
        Arc::new(RoleVerifier { root: self.clone(), allowed: allowed.to_vec() })
    }
}

impl RoleVerifier {
    fn admit(&self, role: Role) -> Result<(), RoleError> {
        if self.allowed.contains(&role) { Ok(()) } else { Err(RoleError::RoleNotAccepted(role)) }
    }
}

/// The methods that the two verifier traits have in common.
macro_rules! handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _message: &[u8],
            _certificate: &CertificateDer<'_>,
            _signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOfferedOrEnabled.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signature, &self.root.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.root.algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for RoleVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _dialled_name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Root { roots, algorithms, .. } = &self.root;
        let parsed = ParsedCertificate::try_from(certificate)?;
        verify_server_cert_signed_by_trust_anchor(&parsed, roots, &[], now, algorithms.all)?;
        self.admit(Role::named_by(certificate).ok_or(RoleError::NoRole)?)?;
        Ok(ServerCertVerified::assertion())
    }

    handshake_signatures!();
}

impl ClientCertVerifier for RoleVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.admit(self.root.role_of(certificate, now)?)?;
        Ok(ClientCertVerified::assertion())
    }

    handshake_signatures!();
}
