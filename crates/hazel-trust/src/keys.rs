//! The keys that programs prove themselves with. A key stays the same when its certificate is renewed.

use std::fmt;

use aws_lc_rs::digest::{SHA256, digest};
use rcgen::{KeyPair, PublicKeyData, SignatureAlgorithm};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer};
use rustls::server::ParsedCertificate;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

/// What the SubjectPublicKeyInfo of every uncompressed P-256 key starts with.
const P256_HEAD: &[u8] =
    b"\x30\x59\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07\x03\x42\x00";

/// The SHA-256 that names a public key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Fingerprint(pub [u8; 32]);

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&base16ct::lower::encode_string(&self.0))
    }
}

impl From<Fingerprint> for String {
    fn from(fingerprint: Fingerprint) -> Self {
        fingerprint.to_string()
    }
}

impl TryFrom<String> for Fingerprint {
    type Error = &'static str;

    fn try_from(digits: String) -> Result<Self, Self::Error> {
        let bytes = base16ct::mixed::decode_vec(digits).ok().and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or("a fingerprint has 64 hexadecimal digits")
    }
}

/// A P-256 public key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey([u8; 65]);

impl PublicKey {
    /// The key in a `PUBLIC KEY` section, or else in the first certificate.
    pub fn from_pem(text: &[u8]) -> Option<Self> {
        match SubjectPublicKeyInfoDer::from_pem_slice(text) {
            Ok(der) => Self::from_der(&der),
            Err(_) => Self::in_certificate(&CertificateDer::from_pem_slice(text).ok()?),
        }
    }

    /// The key in a SubjectPublicKeyInfo.
    pub fn from_der(der: &[u8]) -> Option<Self> {
        der.strip_prefix(P256_HEAD)?.try_into().ok().map(Self)
    }

    /// The key that a certificate is for.
    pub fn in_certificate(certificate: &CertificateDer<'_>) -> Option<Self> {
        Self::from_der(&ParsedCertificate::try_from(certificate).ok()?.subject_public_key_info())
    }

    /// Its SubjectPublicKeyInfo.
    pub fn to_der(&self) -> Vec<u8> {
        [P256_HEAD, &self.0].concat()
    }

    /// Its name.
    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint(digest(&SHA256, &self.to_der()).as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }
}

impl PublicKeyData for PublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

/// A new key pair.
pub struct PrivateKey(pub(super) Zeroizing<KeyPair>);

impl PrivateKey {
    /// Draws one.
    pub fn random() -> Self {
        let pair = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256);
        Self(Zeroizing::new(pair.expect("there are random numbers")))
    }

    /// The P-256 key in a `PRIVATE KEY` section.
    pub fn from_pem(text: &str) -> Option<Self> {
        let pair = Zeroizing::new(KeyPair::from_pem(text).ok()?);
        pair.is_compatible(&rcgen::PKCS_ECDSA_P256_SHA256).then_some(Self(pair))
    }

    /// Its public half.
    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.public_key_raw().try_into().expect("it is a P-256 key"))
    }

    /// Its stored form.
    pub fn to_pem(&self) -> Zeroizing<String> {
        self.0.serialize_pem().into()
    }
}
