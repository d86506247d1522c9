//! The key broker's API in Rust's terms. `broker.proto` says who may make each call.

use std::collections::BTreeSet;
use std::pin::Pin;

use hazel_catalog::{Change, KeyState, Label, Name, Refusal, View, ViewUpdate};
use hazel_core::ArchiveId;
use hazel_core::{DeviceId, Key, KeyDomain, Lease, LeaseError, VolumeId, VolumeKeys};
use hazel_service::Code;

use crate::caller::Caller;
use crate::{Finding, Health, Heartbeat, PublicKey, RefusedCall};

/// Why a call to the broker failed. The texts are safe to log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BrokerError {
    /// No answer came, or the broker cannot reach its store. Trying again may work.
    Unreachable(String),
    /// The broker cannot write to its store, as on a full file system. Trying again may work.
    NotRecorded(String),
    /// The answer was no, or made no sense, or one side does not accept the other's certificate.
    Refused(Refusal),
    /// A trusted broker says that the caller is not enrolled, is revoked or fails the policy.
    Denied(String),
}

impl BrokerError {
    /// For a caller that the catalog does not admit.
    pub fn denied(refusal: Refusal) -> Self {
        Self::Denied(refusal.message)
    }
}

impl std::fmt::Display for BrokerError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Unreachable(cause) => write!(f, "the key broker is unreachable: {cause}"),
            Self::NotRecorded(cause) => write!(f, "the key broker cannot record a lease: {cause}"),
            Self::Refused(refusal) => write!(f, "the key broker refused: {refusal}"),
            Self::Denied(cause) => write!(f, "the key broker does not accept this identity: {cause}"),
        }
    }
}

impl std::error::Error for BrokerError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(match self {
            Self::Unreachable(_) => &Code::Unavailable,
            Self::NotRecorded(_) => &Code::NoSpace,
            Self::Refused(refusal) => &refusal.code,
            Self::Denied(_) => &Code::Denied,
        })
    }
}

impl From<Refusal> for BrokerError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<BrokerError> for LeaseError {
    fn from(error: BrokerError) -> Self {
        match error {
            BrokerError::Unreachable(cause) => Self::Unreachable(cause),
            BrokerError::NotRecorded(cause) => Self::NotRecorded(cause),
            BrokerError::Refused(Refusal { message: cause, .. }) | BrokerError::Denied(cause) => {
                Self::Refused(cause)
            }
        }
    }
}

/// How far a device's anchor has come. It never falls, unless its server was restored whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct AnchorMark {
    /// The broker numbers the starts of a device, so that two copies of it never share a history.
    pub run: u64,
    /// The store's epoch.
    pub epoch: u64,
    /// The journal position of its last flush.
    pub position: u64,
}

impl std::fmt::Display for AnchorMark {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "run {}, epoch {}, position {}", self.run, self.epoch, self.position)
    }
}

/// Why the broker is shown a mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// The device's server asks for a new run.
    Start,
    /// It says how far its run has come.
    Progress,
    /// An admin gives up the device's history, and asks for a run that follows all others.
    Salvage,
}

/// What the broker knows of a device's anchor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Witnessed {
    /// If this is later than a server's own mark, the server has gone back.
    pub newest: AnchorMark,
    /// The one run whose progress counts.
    pub run: u64,
}

/// What the broker makes of a label.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LabelCheck {
    /// It says what the catalog does.
    Current,
    /// It is ahead of the catalog, so all of it should be shown.
    WantsBody,
    /// It has changed the catalog, so it should be shown once more.
    Again,
    /// This one should take its place.
    Replace(Label),
}

/// A part of the audit trail.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AuditPage {
    /// Lines of JSON, the last of which may go on in the next part. It is empty at the end.
    pub text: Vec<u8>,
    /// Where the next part starts.
    pub cursor: Vec<u8>,
}

/// The broker itself, which decides what each caller may do. Its methods may block.
pub trait BrokerBackend: Send + Sync + 'static {
    /// What the caller may see: of all volumes, or of those that a name may mean.
    fn view(&self, caller: &Caller, volume: Option<&Name>) -> Result<View, BrokerError>;

    /// What has changed in a service's view, unless that still has the revision that it knows.
    fn view_update(
        &self,
        caller: &Caller,
        known_revision: Option<u64>,
    ) -> Result<Option<ViewUpdate>, BrokerError>;

    /// Whether a change since that revision concerns the caller.
    fn has_news(&self, caller: &Caller, known_revision: u64) -> Result<bool, BrokerError>;

    /// Resolves once the catalog may have changed after this call. It does not block.
    fn changed(&self) -> Pin<Box<dyn Future<Output = ()> + Send>>;

    /// Durably makes all of some changes, or none.
    fn apply(&self, caller: &Caller, changes: &[Change]) -> Result<(), BrokerError>;

    /// A new certificate for an enrolled key, in PEM form.
    fn certify(&self, caller: &Caller, key: PublicKey) -> Result<String, BrokerError>;

    /// The volumes that need a key which is in no backup.
    fn unsaved_volumes(&self, caller: &Caller) -> Result<BTreeSet<VolumeId>, BrokerError>;

    /// The keys of one volume, in the order of their generations.
    fn volume_keys(&self, caller: &Caller, volume: VolumeId) -> Result<(KeyState, VolumeKeys), BrokerError>;

    /// The secret in a device's anchor. No data key follows from it, and it lets a disk outlive its anchor.
    fn anchor_secret(&self, caller: &Caller, device: DeviceId) -> Result<Key, BrokerError>;

    /// What a tenant's archive shows as its owner, and its key.
    fn archive_keys(&self, caller: &Caller, archive: ArchiveId) -> Result<[Key; 2], BrokerError>;

    /// Counters of `domain` that nobody has used.
    fn lease(&self, caller: &Caller, domain: KeyDomain) -> Result<Lease, BrokerError>;

    /// Ends a lease and frees its unused `rest`. One that is unknown, ended or another's is ignored.
    fn return_lease(&self, caller: &Caller, rest: Lease) -> Result<(), BrokerError>;

    /// Takes note of a device's mark, and says what it knows after that.
    fn witness(
        &self,
        caller: &Caller,
        device: DeviceId,
        occasion: Occasion,
        mark: AnchorMark,
    ) -> Result<Witnessed, BrokerError>;

    /// Compares the label of a device, which holds the volumes `held`, with the catalog.
    fn check_label(
        &self,
        caller: &Caller,
        device: DeviceId,
        label: &Label,
        held: &[VolumeId],
    ) -> Result<LabelCheck, BrokerError>;

    /// Whether the catalog has nothing to learn from the label with this head.
    fn knows_label(&self, caller: &Caller, device: DeviceId, head: &[u8]) -> Result<bool, BrokerError>;

    /// Records something that the caller has refused.
    fn report_refusal(&self, caller: &Caller, cause: String) -> Result<(), BrokerError>;

    /// The audit trail from `cursor` on, which is empty at first.
    fn audit(&self, caller: &Caller, cursor: &[u8]) -> Result<AuditPage, BrokerError>;

    /// Whether there is a tenant of this name.
    fn has_tenant(&self, caller: &Caller, name: &Name) -> Result<bool, BrokerError>;

    /// Takes note of what a gateway or a server says of itself.
    fn heartbeat(&self, caller: &Caller, heartbeat: Heartbeat) -> Result<(), BrokerError>;

    /// Durably takes note of news of a volume's integrity.
    fn report_finding(&self, caller: &Caller, volume: VolumeId, finding: &Finding)
    -> Result<(), BrokerError>;

    /// As much of the deployment's health as the caller may see.
    fn health(&self, caller: &Caller) -> Result<Health, BrokerError>;

    /// Hears of a connection that was turned away, as far as a [`RefusalLimit`](crate::RefusalLimit) lets it.
    fn note_refusal(&self, refusal: RefusedCall, suppressed: u64);
}
