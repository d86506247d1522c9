//! Letting in tenants and machines, by their public keys.

use hazel_catalog::{Change, Limits, Machine, Name};
use hazel_control::{BrokerError, Fingerprint, PublicKey, Role};
use hazel_service::Failure;

use crate::Client;

/// Whom a key is to stand for.
#[derive(Clone, Debug)]
pub enum Applicant {
    /// A new tenant, with the limits that its volumes get. This is for admins.
    Tenant(Name, Limits),
    /// A tenant that has lost its key. This is for the owner of the broker's store.
    RecoveredTenant(Name),
    /// A service or an admin, with the key of its TPM if it has one.
    Machine(Name, Role, Option<Fingerprint>),
}

impl Applicant {
    /// What it is called.
    pub fn name(&self) -> &Name {
        let (Self::Tenant(name, _) | Self::RecoveredTenant(name) | Self::Machine(name, ..)) = self;
        name
    }

    fn change(&self, key: Fingerprint) -> Change {
        match self.clone() {
            Self::Tenant(name, limits) => Change::CreateTenant { name, key, limits },
            Self::RecoveredTenant(name) => Change::RecoverTenant { name, key },
            Self::Machine(name, role, attestation_key) => Change::Enrol {
                machine: Machine { name, role, key, attestation_key, revoked: false, address: None },
            },
        }
    }
}

/// Why a key has no certificate, and whether its private half must be kept.
#[derive(Debug)]
pub enum NotAdmitted {
    /// The broker does not know the key.
    Refused(BrokerError),
    /// It has refused this request, but knows the key from an earlier one.
    KeyInUse(BrokerError),
    /// It may know the key. The same call finishes the work.
    Unfinished(BrokerError),
}

impl From<NotAdmitted> for Failure {
    fn from(
        (NotAdmitted::Refused(error) | NotAdmitted::KeyInUse(error) | NotAdmitted::Unfinished(error)): NotAdmitted,
    ) -> Self {
        error.into()
    }
}

impl Client {
    /// Has the broker take a key, and returns its certificate in PEM form.
    pub async fn admit(&self, applicant: &Applicant, key: &PublicKey) -> Result<String, NotAdmitted> {
        if let Err(error) = self.broker.apply([applicant.change(key.fingerprint())]).await {
            match self.has_taken(key.fingerprint(), &error).await {
                Some(true) if matches!(error, BrokerError::Unreachable(_)) => {}
                Some(true) => return Err(NotAdmitted::KeyInUse(error)),
                Some(false) => return Err(NotAdmitted::Refused(error)),
                None => return Err(NotAdmitted::Unfinished(error)),
            }
        }
        self.broker.certify(key).await.map_err(NotAdmitted::Unfinished)
    }

    /// Whether the broker knows a key after a change has failed, if that can be told.
    async fn has_taken(&self, key: Fingerprint, error: &BrokerError) -> Option<bool> {
        let mut view = self.view.clone();
        if matches!(error, BrokerError::Unreachable(_)) {
            if self.broker.peer().is_some() {
                // The change may still be under way there, and an empty one waits its turn behind it.
                self.broker.apply([]).await.ok()?;
            }
            view = self.broker.view().await.ok()?;
        }
        Some(
            view.machine(key).is_some()
                || view.tenants.iter().any(|tenant| tenant.key == key && !tenant.revoked),
        )
    }
}
