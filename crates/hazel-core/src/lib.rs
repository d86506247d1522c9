//! What Hazel's services agree on: sector formats, ciphers, keys, link authentication, and the traits that
//! the data path is stacked from. Nothing here does I/O.

mod cipher;
mod clock;
mod comparison;
mod device;
mod id;
mod inspect;
mod key;
mod layout;
mod lease;
pub mod link;
mod protection;
mod range_lock;
mod sector;

mod stripes;

pub use cipher::{Cipher, OpenJob, SoftwareCipher, SoftwareKey};
pub use clock::{Clock, TimedOut};
pub use comparison::{CHUNK_SECTORS, Digest, Digests, DirtyRanges, Versions, WINDOW_SECTORS};
pub use device::{Asker, BlockDevice, FailFast, FlushMark, IoError, SealedDevice};
pub use id::{ArchiveId, DeviceId, KeyDomain, KeyId, LeaseId, ShortId, VolumeId, WriterId, random_bytes};
pub use inspect::{Inspect, Query, Relative, SealSource, SetReport, SnapshotAnswer, SnapshotStep, Usage};
pub use key::{Key, VolumeKeys};
pub use layout::Layout;
pub use lease::{COUNTER_LIMIT, CounterRange, Lease, LeaseError, LeaseSource};
pub use protection::{Protection, UnknownProtection};
pub use range_lock::{Access, RangeGuard, RangeLocks};
pub use sector::{
    Damage, MAX_SECTORS, MAX_TRANSFER, Nonce, SECTOR_SIZE, Seal, SealState, Tag, Untagged, Version,
};

pub use stripes::Stripes;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
