//! Encrypted, incremental copies of snapshots, in a place that is not trusted. `docs/format.md` has the format.
//!
//! A manifest lists the snapshots. Each has a root, which names an index for each of its segments. An index says which pack
//! holds each sector. Every object is sealed under a key that follows from its name, so none can pass for another, and a
//! [`Registry`] remembers the newest manifest, so that no older one can pass for it.

mod archive;
mod buffers;
mod manifest;
mod objects;
mod place;
mod prune;
mod push;
mod read;
mod s3;
mod segment;

pub use archive::{Archive, BackupKeys, Intent, Registry};
pub use manifest::{Entry, Snapshot};
pub use place::Place;
pub use push::{Changes, Pushed, Source};
pub use read::{Damage, Verified};
pub use segment::Run;

/// How many segments are worked on at once. Each takes up to three times its size in memory.
const SEGMENTS_AT_ONCE: usize = 3;
