//! The storage server. It keeps ciphertext on a disk that it distrusts, proves that each sector is the latest,
//! and never holds a data key.
//!
//! [`run`] is the daemon. A process that also runs `hazel-local` opens a [`Device`] and skips the network.
//! [`Keeper`] and [`Sessions`] do no I/O of their own, so that a simulator can run them.

mod anchor_file;
mod config;
mod daemon;
mod device;
mod direct;
mod disk_file;
mod keeper;
mod link_service;
mod provision;
mod salvage;
mod sessions;

pub use config::Config;
pub use daemon::run;
pub use device::{Device, DeviceVolume, LockedDevice};
pub use direct::Direct;
pub use disk_file::DiskFile;
pub use keeper::Keeper;
pub use provision::{NewDisk, Provisioned};
pub use salvage::{Examined, read_salvages};
pub use sessions::{Arrival, Session, Sessions};
