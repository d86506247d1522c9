//! An authority, and a directory with an identity for each role.

use std::time::{Duration, SystemTime};

use hazel_control::{Authority, Identity, IdentityConfig, PrivateKey, Role, Subject, Trust};
use tempfile::TempDir;

pub(crate) const ROLES: [Role; 5] = [Role::Kbs, Role::Local, Role::Remote, Role::Admin, Role::Tenant];
pub(crate) const DAY: Duration = Duration::from_secs(86_400);

pub(crate) struct Deployment {
    pub(crate) dir: TempDir,
    pub(crate) authority: Authority,
}

impl Deployment {
    pub(crate) fn new() -> Self {
        let this = Self { dir: tempfile::tempdir().unwrap(), authority: Authority::random() };
        for role in ROLES {
            let key = PrivateKey::random();
            let subject = Subject { key: key.public(), role, attestation_key: None };
            let certificate = this.authority.certify(&subject, SystemTime::now() + DAY).unwrap();
            this.files(role)
                .create(&key, &certificate, this.authority.certificate(), &Trust::default())
                .unwrap();
        }
        this
    }

    pub(crate) fn files(&self, role: Role) -> IdentityConfig {
        IdentityConfig::in_dir(self.dir.path(), role)
    }

    pub(crate) fn identity(&self, role: Role) -> Identity {
        Identity::load(&self.files(role), role).unwrap()
    }
}
