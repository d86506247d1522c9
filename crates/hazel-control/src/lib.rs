//! Hazel's control plane: who a program is, how programs attest and reach each other, and their gRPC APIs.

pub mod admin;
mod broker;
mod catalog;
pub mod etcd;
mod identity;
pub mod monitor;
mod secrets;
mod transport;
mod wire;

pub use broker::{
    AnchorMark, AuditPage, Broker, BrokerBackend, BrokerError, Caller, DeviceLeases, Follower, Label,
    LabelCheck, Occasion, Refusal, RefusalLimit, Witnessed,
};
pub use catalog::{
    Attachment, BadName, Change, Device, Hosts, KeyState, Limits, Machine, Name, Tenant, Traits, View, Volume,
};
pub use hazel_attest::{AttesterConfig, Kind as EvidenceKind, Pcrs, Tpm};
pub use identity::{
    Authority, Distrust, Fingerprint, Identity, IdentityConfig, IdentityError, Peer, Policy, Private,
    PrivateKey, PublicKey, Role, Side, Subject, Trust,
};
pub use secrets::{
    Envelope, EnvelopeError, KeyDirectory, KeySource, KeySourceError, Progress, Record, SecretBuffer,
    agreement, stored_key,
};
pub use transport::{Stalled, StartError, while_progressing};
