//! Keeps the copies of a volume alike. It lies below sealing, so each copy gets the same ciphertext and seal.
//!
//! A change is acknowledged once every current copy has it. To go on without one, the [`Keeper`] has the broker drop it
//! from the catalog's list, and waits until the other disks have that list in their labels.
//!
//! | File | Job |
//! |---|---|
//! | `copies` | What all threads share: each copy's link and role |
//! | `device`, `choice`, `fan_out` | One thread's requests, to one copy or to all |
//! | `repair`, `jobs` | Comparing copies, and making them agree |
//! | `keeper/` | The list of current copies, and the work that brings the others back |
//!
//! None of it does I/O of its own, so that a simulator can run it. `tests/model/mirrors.pml` is a model of its rules.

mod choice;
mod copies;
mod device;
mod fan_out;
mod jobs;
mod keeper;
mod repair;

use std::num::NonZero;
use std::time::Duration;

pub use copies::{Copies, CopyReport, Progress};
pub use device::Mirrored;
use hazel_core::{Clock, Inspect, SealedDevice};
pub use jobs::{Job, Step};
pub use keeper::{Keeper, Site};

use crate::Problem;

/// The way to one copy, which ends when this is dropped.
pub trait Link: 'static {
    /// One thread's handle on it.
    type Device: SealedDevice + Inspect + 'static;

    /// Makes a handle for the calling thread.
    fn open(&self) -> Self::Device;

    /// Why requests would wait or fail now, if so.
    fn problem(&self) -> Option<Problem>;
}

/// The thread that a [`Mirrored`] runs on.
pub trait Thread: Clock + Clone + 'static {
    /// Runs a request to its end that nobody waits for any more.
    fn detach(&self, request: impl Future<Output = ()> + 'static);
}

/// How long a volume's copies are waited for, and how fast they are brought up to date.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// A copy that answers nothing for this long, while another does, is dropped.
    pub drop_after: Duration,
    /// A copy that stays away for this long is rebuilt on another disk.
    pub rebuild_after: Duration,
    /// A request fails as unavailable after this long.
    pub time_limit: Duration,
    /// The most bytes that a resync or a check takes in a second.
    pub rate: Option<NonZero<u64>>,
}

/// A gateway reads only while every current copy has answered it within this time, which a successor waits out. All
/// gateways must have the same.
const LEASE: Duration = Duration::from_secs(2);
