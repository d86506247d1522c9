//! The key broker's API, from both sides.

mod api;
mod client;
mod follower;
mod refusal;
pub(crate) mod server;

pub use api::{AnchorMark, AuditPage, BrokerBackend, BrokerError, Caller, LabelCheck, Occasion, Witnessed};
pub use client::{Broker, DeviceLeases};
pub use follower::Follower;
pub use refusal::{Refusal, RefusalLimit};
