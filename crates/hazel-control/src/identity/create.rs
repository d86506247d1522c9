//! Writes a new identity's files.

use hazel_service::files;
use hazel_trust::{PrivateKey, Role, Trust};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::files::{IdentityConfig, IdentityError, Private, Vault, read};
use super::trust_file::TrustFile;
use crate::KeySource;

impl IdentityConfig {
    /// Durably writes a service's files. The authority's and the machine key may be there already.
    pub fn create(
        &self,
        key: &PrivateKey,
        certificate: &str,
        ca: &str,
        trust: &Trust,
    ) -> Result<(), IdentityError> {
        if !self.ca.exists() {
            files::create(&self.ca, ca.as_bytes(), 0o644)?;
        }
        self.machine_key.as_ref().map(KeySource::create_if_missing).transpose()?;
        let vault = Vault::open(self, &read(&self.ca)?)?;
        files::create(&self.key, &vault.seal(Private::Key, key.to_pem().as_bytes()), 0o600)?;
        // A person's would be empty, and could be put in the place of a service's.
        let role =
            CertificateDer::from_pem_slice(certificate.as_bytes()).ok().and_then(|it| Role::named_by(&it));
        if let Some(role) = role.filter(|role| role.is_service()) {
            TrustFile::of(self, &vault, role).write(&vault, trust)?;
        }
        Ok(files::create(&self.certificate, certificate.as_bytes(), 0o644)?)
    }
}
