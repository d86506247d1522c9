//! What the store knows in memory about each set, with no I/O.

mod cache;
pub(crate) mod floors;
mod page;
mod pending;
mod rank_map;
mod shards;

pub(crate) use cache::CacheClock;
pub(crate) use page::{Base, Folded, Page, StoredSet};
pub(crate) use pending::Pending;
pub(crate) use shards::Shards;
