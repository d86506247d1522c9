//! Identifiers. Each kind is its own type, so that one cannot stand in for another.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// Bytes from the operating system's generator.
///
/// # Panics
/// If the kernel has no generator, since nothing that Hazel does is safe without one.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    fill_random(&mut bytes);
    bytes
}

pub(crate) fn fill_random(bytes: &mut [u8]) {
    getrandom::fill(bytes).expect("the kernel provides random numbers");
}

macro_rules! uuid_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Uuid);

        impl $name {
            /// A new identifier, in the form of a version 4 UUID.
            pub fn random() -> Self {
                Self(uuid::Builder::from_random_bytes(random_bytes()).into_uuid())
            }

            /// The identifier that these bytes store.
            pub const fn from_bytes(bytes: [u8; 16]) -> Self {
                Self(Uuid::from_bytes(bytes))
            }

            /// The stored form.
            pub const fn to_bytes(self) -> [u8; 16] {
                self.0.into_bytes()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = uuid::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.parse().map(Self)
            }
        }
    };
}

uuid_type!(
    /// Names a formatted disk. It is drawn at format time, since a disk can lie about its serial number.
    DeviceId
);
uuid_type!(
    /// Names a volume, and is never reused.
    VolumeId
);
uuid_type!(
    /// Names an archive of snapshots, wherever it is kept.
    ArchiveId
);
uuid_type!(
    /// Names one lease of counters.
    LeaseId
);
uuid_type!(
    /// Names one run of `hazel-local` as the writer of a volume.
    WriterId
);

uuid_type!(
    /// What a volume's keys are derived for, and its counters are leased for, wherever its sectors lie. Volumes that were
    /// made on the same disk share one.
    KeyDomain
);

impl KeyDomain {
    /// That of the volumes which are made with this as their first disk.
    pub const fn of(device: DeviceId) -> Self {
        Self::from_bytes(device.to_bytes())
    }
}

/// The first half of a [`VolumeId`], which fits a command on the link. The catalog keeps it unique among a tenant's
/// snapshots and the volumes that share data with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShortId(pub u64);

impl VolumeId {
    /// Its short form.
    pub const fn short(self) -> ShortId {
        ShortId(self.0.as_u64_pair().0)
    }
}

/// Selects one of the keys derived from a volume's key. Each start of the broker draws a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KeyId(pub u32);
