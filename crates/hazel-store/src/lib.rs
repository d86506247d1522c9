//! Keeps sealed sectors on a hostile disk, and proves that each one is the latest.
//!
//! A write goes to the journal, then to its place, then onto its set's pending list. A flush anchors the
//! journal. A checkpoint folds the pending lists into set sectors, whose hashes are the leaves of the tree,
//! and anchors the root. Recovery checks the disk against the anchor and replays the journal.
//!
//! On the `inline` layout each sector also carries a stamp, which often proves it fresh with no set sector.
//!
//! A [`Store`] is shared by all the threads that serve it. Requests run on the caller's thread, and reach the
//! outside only through [`Disk`], [`Anchor`] and [`hazel_core::Clock`].

// The fuzzers share the rig of the integration tests, which knows this crate by its name.
#[cfg(any(test, fuzzing))]
extern crate self as hazel_store;

mod checkpoint;
mod create;
mod error;
mod failures;
mod flush;
mod format;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod journal;
mod label;
mod maintenance;
mod media;
mod memory;
mod recovery;
mod refresher;
mod space;
mod store;
mod table;
mod volume;

pub use create::{Blueprint, create};
pub use error::{Fault, OpenError, Refusal};
pub use format::anchor::{AnchorSummary, Salvages};
pub use journal::Acknowledged;
pub use label::StoredLabel;
pub use media::{Anchor, Disk, Metadata};
pub use recovery::{LastRun, Salvage, Salvaged, Verdict, device_of};
pub use refresher::Refresh;
pub use store::{Budgets, Store};
pub use volume::{Volume, VolumeSpec};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
