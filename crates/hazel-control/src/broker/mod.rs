//! The key broker's API, from both sides.

mod api;
mod client;
mod health;
mod refused_call;
pub(crate) mod server;
mod watcher;

pub use api::{AnchorMark, AuditPage, BrokerBackend, BrokerError, LabelCheck, Occasion, Witnessed};
pub use client::{Broker, DomainLeases};
pub use health::{
    DamageReport, DiskHealth, Finding, HEARTBEAT_INTERVAL, Health, Heartbeat, Integrity, MachineHealth,
    SnapshotSize, VolumeHealth,
};
pub use refused_call::{RefusalLimit, RefusedCall};
pub use watcher::{CatalogWatcher, Views};

pub use crate::caller::Caller;
