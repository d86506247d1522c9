//! Making a deployment's certificate authority and certificates.

use std::path::{Path, PathBuf};

use hazel_service::files::{self, FileError};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, date_time_ymd,
};
use zeroize::Zeroizing;

use crate::identity::CA_FILE;
use crate::{IdentityPaths, Role};

const CA_KEY_FILE: &str = "ca.key";

/// Why the certificates were not made.
#[derive(Debug, thiserror::Error)]
pub enum PkiError {
    /// Making a key or signing failed.
    #[error("cannot make a certificate")]
    Generate(#[from] rcgen::Error),
    /// The file system refused.
    #[error(transparent)]
    File(#[from] FileError),
}

/// Durably writes a new certificate authority (`ca.pem`, `ca.key`) and an identity for each role
/// (`ROLE.pem`, `ROLE.key`) into an existing directory. It replaces nothing.
pub fn create_pki(dir: &Path) -> Result<(), PkiError> {
    // A name of its own lets a foreign certificate be refused as foreign, and not as forged.
    let serial = u64::from_le_bytes(hazel_core::random_bytes());
    let mut ca = params(&format!("Hazel deployment {serial:016x}"), Vec::new())?;
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let ca_key = create_key(&dir.join(CA_KEY_FILE))?;
    files::create(&dir.join(CA_FILE), ca.self_signed(&*ca_key)?.pem().as_bytes(), 0o644)?;

    let issuer = Issuer::new(ca, &*ca_key);
    for role in Role::ALL {
        let mut leaf = params(&format!("Hazel {role}"), vec![role.dns_name()])?;
        leaf.is_ca = IsCa::ExplicitNoCa;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ClientAuth, ExtendedKeyUsagePurpose::ServerAuth];
        leaf.use_authority_key_identifier_extension = true;
        let paths = IdentityPaths::in_dir(dir, role);
        let key = create_key(&paths.key)?;
        files::create(&paths.certificate, leaf.signed_by(&*key, &issuer)?.pem().as_bytes(), 0o644)?;
    }
    Ok(())
}

/// Every file that [`create_pki`] writes into `dir`.
pub fn pki_files(dir: &Path) -> Vec<PathBuf> {
    let identities = Role::ALL.map(|role| IdentityPaths::in_dir(dir, role));
    let own = identities.into_iter().flat_map(|paths| [paths.certificate, paths.key]);
    [dir.join(CA_FILE), dir.join(CA_KEY_FILE)].into_iter().chain(own).collect()
}

/// Storage must come up on a machine whose clock is not set yet, and must not lapse unattended.
fn params(common_name: &str, dns_names: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(dns_names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = date_time_ymd(1970, 1, 1);
    params.not_after = date_time_ymd(9999, 12, 31);
    Ok(params)
}

fn create_key(path: &Path) -> Result<Zeroizing<KeyPair>, PkiError> {
    let key = Zeroizing::new(KeyPair::generate()?);
    files::create(path, Zeroizing::new(key.serialize_pem()).as_bytes(), 0o600)?;
    Ok(key)
}
