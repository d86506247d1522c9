//! The key broker. It decides who belongs to a deployment, derives volume keys from tenants' secrets, leases nonce
//! counters, and witnesses anchors.
//!
//! The parts of its store are kept apart, because they deserve different care:
//!
//! | Part | Holds | If it is lost |
//! |---|---|---|
//! | `catalog` | Every secret, machine, tenant and volume, under the store key. A change adds the records that it touches | The disks' labels and any one [`Backup`] bring it back. Without a backup, all data is lost |
//! | `catalog.spare` | Space for the next catalog, should the file system be full | It is made again |
//! | `witness/` | How far each device's anchor has come | Each server is believed once |
//! | `findings/` | Each volume's last scrub, and its damage | The next scrub finds it again |
//! | `audit` | What was given out, changed and refused. It is only appended to | A new one starts |
//! | `backed-up/` | The public key of each backup, and the keys that it has | The labels name those backups too |
//! | `leases/` | The open leases of this run. Each start replaces them | Nothing happens |

mod audit;
mod backup;
mod catalog_log;
mod config;
mod daemon;
mod event;
mod health;
mod kbs;
mod labelling;
mod leases;
mod metrics;
mod provision;
mod store;
mod vault;
mod views;
mod witness;

pub use backup::{Attachments, Backup, Restored};
pub use catalog_log::{Log as CatalogLog, LogKeys};
pub use config::Config;
pub use daemon::{Running, run};
pub use kbs::Kbs;
pub use leases::{BadLeaseSize, LeaseRecord, LeaseSize, LeaseStore, Leases};
pub use provision::Provisioned;
pub use store::StoreError;
