//! NVMe over Fabrics: a [`target`] that stock hosts can use, and a [`host`].
//!
//! Both run on `hazel-rt` and speak NVMe/TCP. The wire formats, the controller and each end's handling of PDUs
//! do no I/O: bytes and time go in, and bytes and deadlines come out. Neither end trusts the other.

#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
pub mod host;
mod payload;
mod spec;
pub mod target;
mod tcp;

pub use uuid::Uuid;

pub use crate::payload::Payload;
pub use crate::spec::command::Command;
pub use crate::spec::nqn::{Nqn, NqnError};
pub use crate::spec::opcode;
pub use crate::spec::status::{RetryDelay, Status};
pub use crate::tcp::pdu::{Digests, ProtocolError};
