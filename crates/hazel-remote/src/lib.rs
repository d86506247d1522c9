//! The storage server. It keeps ciphertext on a disk that it distrusts, proves that each sector is the latest,
//! and never holds a data key.
//!
//! [`run`] is the daemon. A process that also runs `hazel-local` opens a [`Shelf`] and skips the network.
//! [`Keeper`] and [`Sessions`] do no I/O of their own, so that a simulator can run them.

mod admin;
mod anchor_file;
mod bay;
mod config;
mod daemon;
mod device;
mod direct;
mod disk_file;
mod guard;
mod keeper;
mod labeller;
mod link_service;
mod outage;
mod permits;
mod place;
mod progress;
mod provision;
mod rivals;
mod salvage;
mod search;
mod seen;
mod sessions;
mod shelf;
mod witness;
mod writer;

pub use anchor_file::reseal_anchor;
pub use config::Config;
pub use daemon::run;
pub use device::DeviceVolume;
pub use direct::{Direct, DirectSession};
pub use disk_file::DiskFile;
pub use keeper::Keeper;
pub use outage::Outage;
pub use place::Place;
pub use provision::{NewDisk, Provisioned};
pub use salvage::Examined;
pub use search::stable_name;
pub use sessions::{Arrival, Session, Sessions};
pub use shelf::{Shelf, Unserved};
