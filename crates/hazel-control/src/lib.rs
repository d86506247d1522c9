//! Hazel's control plane: who a program is, how programs attest and reach each other, and their gRPC APIs.

pub mod admin;
mod broker;
mod caller;

pub mod etcd;
mod identity;
pub mod monitor;
mod secrets;
mod transport;
mod wire;

pub use broker::{
    AnchorMark, AuditPage, Broker, BrokerBackend, BrokerError, Caller, CatalogWatcher, DamageReport,
    DiskHealth, DomainLeases, Finding, HEARTBEAT_INTERVAL, Health, Heartbeat, Integrity, LabelCheck,
    MachineHealth, Occasion, RefusalLimit, RefusedCall, SnapshotSize, Views, VolumeHealth, Witnessed,
};
pub use hazel_attest::{AttesterConfig, Kind as EvidenceKind, Pcrs, Tpm};
pub use hazel_trust::{
    Authority, Distrust, Envelope, EnvelopeError, Fingerprint, Peer, Policy, PrivateKey, PublicKey, Role,
    SecretBuffer, Side, Subject, Trust, agreement, stored_key,
};
pub use identity::{Identity, IdentityConfig, IdentityError, Private};
pub use secrets::{KeyDirectory, KeySource, KeySourceError, Progress, Record};
pub use transport::{Stalled, StartError, while_progressing};
pub use wire::{decode_view, encode_view, refusal_in, refuse};
