//! Keeps sealed sectors on a hostile disk, and proves that each one is the latest.
//!
//! A write goes to free blocks, then to the journal, and then onto its set's pending changes. A flush anchors the
//! journal. A checkpoint folds the changes into a new Merkle tree, also in free blocks, and anchors its root. Recovery
//! checks the disk against the anchor and replays the journal.
//!
//! On the `inline` layout each sector may also carry a stamp, which proves it fresh with no set sector.
//!
//! A [`Store`] is shared by all the threads that serve it. Requests run on the caller's thread, and reach the
//! outside only through [`Disk`], [`Anchor`] and [`hazel_core::Clock`].

// The fuzzers share the rig of the integration tests, which knows this crate by its name.
#[cfg(any(test, fuzzing))]
extern crate self as hazel_store;

mod anchor_summary;
mod api;
mod census;
mod changes;
mod checkpoint;
mod counted;
mod create;
mod disk;
mod error;
mod flush;
mod format;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod gatherer;
mod health;
mod history;
mod journal;
mod label;
mod maintenance;
mod map;
mod media;
mod migration;
mod open;
mod recovery;
mod reservation;
mod scrub;
mod snapshot_queue;
mod space;
mod store;
mod table;
mod table_changes;
mod volume;
mod volume_spec;
mod write;

pub use anchor_summary::AnchorSummary;
pub use create::{Blueprint, create};
pub use disk::{Anchor, Disk, Metadata};
pub use error::{DiskMismatch, Fault, OpenError};
pub use format::anchor::Salvages;
pub use gatherer::lists::Gather;
pub use history::take::ExpectedSnapshot;
pub use journal::Acknowledged;
pub use label::StoredLabel;
pub use recovery::{Holdings, LastRun, Salvage, Salvaged, Verdict, device_of};
pub use store::{Budgets, Store};
pub use volume::{Volume, VolumeSpec};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
