//! The gateway that tenants connect to. It holds the data keys, seals each sector that is written and opens
//! each one that is read, so that nothing past it sees plaintext.
//!
//! [`run`] is the daemon. A process that also runs `hazel-remote` gives [`serve`] its own way to the disks.
//!
//! A request passes [`VolumeHandle`] (limits, locks and counters), [`Sealing`] (with nonces from a [`LeasePool`]),
//! [`Striped`], [`Mirrored`], and for each disk an [`Uplink`]. None of them does I/O of its own, so that a simulator can run them.

mod admin;
mod asked;
mod attachment;
mod cipher;
mod config;
mod connector;
mod copy;
mod custody;
mod daemon;
mod import_deadline;
mod overlap;
mod policy;
mod stack;

mod export;
mod findings;
mod gateway;
mod handle;
mod keeping;
mod key_ring;
mod leases;
mod link;
mod listed_usage;
mod log_files;
mod meter;
mod metrics;
mod mirror;
mod nbd;
mod nvme;
mod patch;
mod per_thread;
mod portal;
mod ports;
mod reach;
mod reload;
mod reseal;
mod scrub;
mod sealing;
mod snapshot;
mod standby;
mod status;
mod striped;
mod uplink;
mod users;
mod volumes;

pub use config::{Config, HostName};
pub use connector::{Connected, Connector, Problem};
pub use daemon::run;
pub use gateway::serve;
pub use handle::{SharedState, VolumeHandle};
pub use key_ring::KeyRing;
pub use leases::LeasePool;
pub use log_files::reseal_logs;
pub use mirror::{Copies, CopyReport, Job, Keeper, Link, Mirrored, Progress, Site, Step, Thread, Timing};
pub use nbd::{NbdAddress, NbdAddressError};
pub use portal::connect_command;
pub use ports::Ports;
pub use sealing::{Sealing, Secrets};
pub use snapshot::{SnapshotError, take_snapshots};
pub use striped::Striped;
pub use uplink::{
    DialError, Dialed, Dialer, LogStorage, ResendBudget, Resending, Saved, Ticket, Uplink, VolumeFailure,
};

/// The name of the volume that a deployment starts with. NBD's empty name stands for it, and never for another.
pub const FIRST_VOLUME: &str = "default";

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
