//! NVMe over Fabrics: a [`target`] that stock hosts can use, and a [`host`].
//!
//! Both run on `hazel-rt`, and speak NVMe/TCP, with or without TLS, and, with the `rdma` feature, NVMe/RDMA. The wire formats, the
//! controller and each end's handling of messages do no I/O: bytes and time go in, and bytes and deadlines come
//! out. Neither end trusts the other.

mod dhchap;
mod endpoint;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
pub mod host;
mod payload;
#[cfg(feature = "rdma")]
mod rdma;
mod spec;
pub mod target;
mod tcp;
mod tls;

pub use hazel_hosts::{Credentials, Nqn, NqnError, Secret, SecretError};
pub use uuid::Uuid;

pub use crate::endpoint::{Endpoint, Transport};
pub use crate::payload::Payload;
pub use crate::spec::command::Command;
pub use crate::spec::opcode;
pub use crate::spec::status::{RetryDelay, Status};
pub use crate::tcp::pdu::{Digests, ProtocolError};
pub use crate::tls::{BadPsk, Psk, TlsKey};
