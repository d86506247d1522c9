//! Each of Hazel's operations as a typed call. `hazelctl` is built on this, and `docs/api.md` has an example.
//!
//! A [`Client`] acts in the name of one credential. Its calls need a tokio runtime. A call that fails, or whose answer is
//! lost, can be repeated with the same arguments. Each [`Failure`] has a [`Code`] to act on.

mod access;
mod archives;
mod attach;
mod attested;
mod call;
mod client;
mod copies;
mod export;
mod gateway;
mod health;
mod import;
mod keys;
mod members;
mod provisioner;
mod reader;
mod reservation;
mod schedule_runner;
mod schedules;
mod scrub;
mod server;
mod snapshots;
pub mod status;
mod time;
mod volumes;

pub use archives::BrokerRegistry;
pub use attach::{AttachOptions, Attached, DetachOptions, Detached, Endpoint, nqn};
pub use attested::{AttestedGateway, check_exportable};
pub use call::{CallError, explain_silence};
pub use client::{Client, machine_name};
pub use copies::CopyingProgress;
pub use gateway::Gateway;
pub use hazel_archive as archive;
pub use hazel_catalog::{Limits, Name, Retention, Schedule, Settings, Volume};
pub use hazel_control::{Health, Identity, IdentityConfig};
pub use hazel_core::VolumeId;
pub use hazel_service::{Address, Code, Failure};
pub use import::{ImportTarget, ImportWriter, Replaced};
pub use members::{Applicant, NotAdmitted};
pub use provisioner::{Provisioner, Publication, Source, Trouble, WantedVolume};
pub use schedule_runner::{ScheduleEvent, ScheduleRunner};
pub use scrub::{Damaged, ScrubReport, Scrubbed, Skipped};
pub use server::Server;
pub use snapshots::{ListedSnapshot, NewSnapshot, Taken};
pub use time::format_time;
pub use volumes::NewVolume;
