//! The catalog: the records of a deployment, the [changes](Change) that it takes, and the rules for who may make and
//! see what. No I/O.
//!
//! The broker keeps the [`Catalog`], which has the secrets too. Every other program gets a [`View`] of it.

mod catalog;
pub mod label;
mod records;
mod refusal;
mod sealed_keys;
mod secret;

pub use catalog::{Catalog, CommonRecords, Edition, Member, SUSPENDED, StoredRecord};
pub use label::Label;
pub use records::hosts::authenticated;
pub use records::{
    ArchiveRecord, Attachment, BadName, Change, CopyState, Device, DiskCopy, Hosts, KeyState, Limits,
    MAX_COPIES, Machine, Name, Placement, Position, Reservation, Retention, Row, RowChange, Schedule,
    ScheduleState, Settings, Snapshot, Table, Tenant, View, ViewUpdate, Volume,
};
pub use refusal::Refusal;
pub use sealed_keys::{Recipients, recipient};
pub use secret::Secret;
