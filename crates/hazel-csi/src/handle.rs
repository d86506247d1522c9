//! The ID by which Kubernetes knows a volume or a snapshot: `TENANT/ID`.

use std::fmt;
use std::str::FromStr;

use hazel_catalog::{Name, Refusal, Volume};
use hazel_client::Provisioner;
use hazel_core::VolumeId;

/// To another tenant a volume looks like one that is gone. So without the tenant's name, a call with the wrong Secret would
/// report a node as fenced off, or a volume as deleted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Handle {
    pub(crate) tenant: Name,
    pub(crate) id: VolumeId,
}

impl Handle {
    pub(crate) fn of(volume: &Volume) -> Self {
        Self { tenant: volume.tenant.clone(), id: volume.public_id() }
    }

    /// The ID, if it is this tenant's.
    pub(crate) fn within(&self, provisioner: &Provisioner) -> Result<VolumeId, Refusal> {
        let (own, other) = (&self.tenant, provisioner.tenant());
        match own == other {
            true => Ok(self.id),
            false => {
                Err(Refusal::denied(format!("it belongs to tenant {own:?}, and the credential to {other:?}")))
            }
        }
    }
}

impl FromStr for Handle {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let parse =
            |(tenant, id): (&str, &str)| Some(Self { tenant: tenant.parse().ok()?, id: id.parse().ok()? });
        let handle = text.rsplit_once('/').and_then(parse);
        handle
            .ok_or_else(|| Refusal::not_found(format!("there is no {text:?}; Hazel's handles are TENANT/ID")))
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.tenant.as_str(), self.id)
    }
}
