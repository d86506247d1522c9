//! Hazel's control plane: who a service is, how services reach each other, and their gRPC APIs.

pub mod admin;
mod api;
mod client;
mod hosts;
mod identity;
mod pki;
mod refusal;
mod role;
mod server;
mod transport;
mod verify;
mod wire;

pub use api::{BrokerBackend, BrokerError, Caller, Volume};
pub use client::{Broker, DeviceLeases, StartError};
pub use hosts::{HostLists, Hosts};
pub use identity::{Identity, IdentityError, IdentityPaths};
pub use pki::{PkiError, create_pki, pki_files};
pub use refusal::{Refusal, RefusalLimit};
pub use role::Role;
pub use server::serve_broker;
