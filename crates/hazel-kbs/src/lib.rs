//! The key broker: it derives volume keys from tenants' secrets, and leases nonce counters.
//!
//! Its store is a directory with two parts, kept apart because they deserve opposite care:
//!
//! | Part | Holds | If it is lost |
//! |---|---|---|
//! | `catalog` | Tenants' secrets, their volumes, and the hosts of those. A change replaces it whole | All data is lost |
//! | `leases/` | The open leases of this run, in `sled`. Each start replaces it | Nothing happens |

mod catalog;
mod catalog_file;
mod config;
mod daemon;
mod kbs;
mod leases;
mod sled_store;

pub use catalog::CatalogError;
pub use catalog_file::{CatalogFile, Snapshot, StoreError, provision};
pub use config::Config;
pub use daemon::run;
pub use kbs::{Kbs, operators_socket};
pub use leases::{BadLeaseSize, LeaseRecord, LeaseSize, LeaseStore, Leases};
