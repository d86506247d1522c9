//! A server for the Network Block Device protocol, on `hazel-rt`.
//!
//! It speaks fixed newstyle, in the clear or only over TLS, with simple or structured replies and the `base:allocation` context.
//! Clients may ask for any range of bytes, over any number of connections; an [`Export`] sees only checked
//! transfers of 4096-byte blocks. The handshake and the transmission phase do no I/O: bytes go in, and bytes and
//! jobs come out.

mod channel;
mod driver;
mod error;
mod export;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod handshake;
mod latch;
mod limits;
mod offered;
mod roster;
mod server;
mod shared;
mod transmission;
mod wire;
mod witness;

pub use crate::error::ServerError;
pub use crate::export::{Allocation, BLOCK_SIZE, Blocks, Error, Export, MAX_TRANSFER};
pub use crate::limits::{Limits, Writers};
pub use crate::roster::{Client, Fence, Newcomer};
pub use crate::server::Server;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
