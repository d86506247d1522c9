//! The storage server. It keeps ciphertext on a disk that it distrusts, proves that each sector is the latest,
//! and never holds a data key.
//!
//! [`run`] is the daemon. A process that also runs `hazel-local` opens a [`DiskPool`] and skips the network.
//! [`Supervisor`] and [`Sessions`] do no I/O of their own, so that a simulator can run them.

mod admin;
mod anchor_file;
mod authorizer;
mod config;
mod daemon;
mod device;
mod direct;
mod disk_file;
mod disk_paths;
mod disk_task;
mod file_identity;
mod labeller;
mod link_service;
mod outage;
mod permits;
mod pool;
mod progress;
mod provision;
mod rivals;
mod salvage;
mod search;
mod sessions;
mod supervisor;
mod take_back;
mod witness;
mod writer;

pub use anchor_file::reseal_anchor;
pub use config::Config;
pub use daemon::run;
pub use device::DeviceVolume;
pub use direct::{Direct, DirectSession};
pub use disk_file::DiskFile;
pub use disk_paths::DiskPaths;
pub use outage::Outage;
pub use pool::{DiskPool, Unserved};
pub use provision::{NewDisk, Provisioned};
pub use salvage::Examined;
pub use search::stable_name;
pub use sessions::{Arrival, Session, Sessions};
pub use supervisor::Supervisor;
