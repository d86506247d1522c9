//! A deployment's certificate authority, which the key broker keeps.

use std::time::SystemTime;

use hazel_core::random_bytes;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, date_time_ymd,
};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::{Fingerprint, PrivateKey, PublicKey, Role};

/// What a certificate says.
pub struct Subject {
    /// Whose it is.
    pub key: PublicKey,
    /// What its holder may be.
    pub role: Role,
    /// The only TPM key whose quotes count for its holder.
    pub attestation_key: Option<Fingerprint>,
}

/// The key and the certificate that all others go back to.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Authority {
    name: String,
    key: Zeroizing<String>,
    certificate: String,
}

impl Authority {
    /// A new one, which never expires.
    pub fn random() -> Self {
        // A name of its own lets a foreign certificate be refused as foreign, and not as forged.
        let name = format!("Hazel deployment {:016x}", u64::from_le_bytes(random_bytes()));
        let key = PrivateKey::random();
        let certificate = own_params(&name).self_signed(&*key.0).expect("these are valid parameters").pem();
        Self { name, key: key.to_pem(), certificate }
    }

    /// The machine key of a broker's machine. It follows from this, so that any backup brings it back.
    pub fn machine_key(&self) -> hazel_core::Key {
        hazel_core::Key::from_bytes(&Zeroizing::new(blake3::derive_key(
            "hazel machine key",
            self.key.as_bytes(),
        )))
    }

    /// Its own certificate, in PEM form.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// A certificate that holds `until` then, in PEM form.
    pub fn certify(&self, subject: &Subject, until: SystemTime) -> Result<String, rcgen::Error> {
        let names =
            std::iter::once(subject.role.dns_name()).chain(subject.attestation_key.map(enrolled_name));
        let mut leaf = params(&format!("Hazel {}", subject.role), names.collect())?;
        leaf.not_after = leaf.not_after.min(until.into());
        leaf.is_ca = IsCa::ExplicitNoCa;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ClientAuth, ExtendedKeyUsagePurpose::ServerAuth];
        leaf.use_authority_key_identifier_extension = true;
        let key = Zeroizing::new(KeyPair::from_pem(&self.key)?);
        Ok(leaf.signed_by(&subject.key, &Issuer::new(own_params(&self.name), &*key))?.pem())
    }
}

/// The name by which a certificate enrols an attestation key. Nothing ever looks it up.
pub(super) fn enrolled_name(key: Fingerprint) -> String {
    let digits = key.to_string();
    format!("{}.{}.tpm.hazel.invalid", &digits[..32], &digits[32..])
}

fn own_params(name: &str) -> CertificateParams {
    let mut own = params(name, Vec::new()).expect("it has no DNS name to be wrong");
    own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    own.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    own
}

fn params(common_name: &str, dns_names: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(dns_names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.serial_number = Some(u64::from_le_bytes(random_bytes()).into());
    // Storage must come up on a machine whose clock is not set yet.
    params.not_before = date_time_ymd(1970, 1, 1);
    params.not_after = date_time_ymd(9999, 12, 31);
    Ok(params)
}
