//! The key broker: it derives volume keys from tenants' secrets, and leases nonce counters.
//!
//! The parts of its store are kept apart, because they deserve different care:
//!
//! | Part | Holds | If it is lost |
//! |---|---|---|
//! | `catalog` | Tenants' secrets, their volumes, and the hosts of those, under the store key. A change replaces it whole | Without a [`Backup`], all data is lost |
//! | `audit` | What was given out, changed and refused. It is only appended to | A new one starts |
//! | `backed-up/` | Which keys are in a backup | Hazel asks for another |
//! | `leases/` | The open leases of this run, in `sled`. Each start replaces it | Nothing happens |

mod audit;
mod backup;
mod catalog;
mod catalog_file;
mod codec;
mod config;
mod daemon;
mod envelope;
mod kbs;
mod leases;
mod receipts;
mod sled_store;
mod store_key;

pub use audit::audit_path;
pub use backup::{Attachments, Backup, Restored};
pub use catalog::CatalogError;
pub use catalog_file::{CatalogFile, Snapshot, StoreError, provision};
pub use config::Config;
pub use daemon::run;
pub use envelope::EnvelopeError;
pub use kbs::{Kbs, operators_socket};
pub use leases::{BadLeaseSize, LeaseRecord, LeaseSize, LeaseStore, Leases};
pub use store_key::StoreKey;
