//! Types that travel as a number, a text or bytes.

use hazel_catalog::{CopyState, Name};
use hazel_core::{ArchiveId, DeviceId, Key, KeyDomain, LeaseId, Protection, VolumeId};
use hazel_hosts::Nqn;
use hazel_service::Address;
use zeroize::Zeroizing;

use super::{Malformed, Wire, convert, pb};
use crate::{Fingerprint, Occasion, Policy, PublicKey, Role};

convert!(bool as bool, "flag", |it| it, Some);
convert!(u64 as u64, "number", |it| it, Some);
convert!(String as String, "text", |it| it, Some);
convert!(u8 as u32, "small number", u32::from, |it| it.try_into().ok());
convert!(Name as String, "name", String::from, |it| it.try_into().ok());
convert!(Nqn as String, "host name", |it| it.as_str().into(), |it| it.parse().ok());
convert!(Address as String, "address", |it| it.to_string(), |it| it.parse().ok());
convert!(Fingerprint as Vec<u8>, "fingerprint", |it| it.0.into(), |it| it.try_into().ok().map(Fingerprint));
convert!(Key as Vec<u8>, "key", |it| it.expose().into(), |it| Zeroizing::new(it)
    .as_slice()
    .try_into()
    .ok()
    .map(Key::from_bytes));
convert!(PublicKey as Vec<u8>, "public key", |it| it.to_der(), |it| PublicKey::from_der(&it));
convert!(
    Policy as String,
    "policy",
    |it| serde_json::to_string(&it).expect("a policy has a JSON form"),
    |it| serde_json::from_str(&it).ok()
);

macro_rules! ids {
    ($($type:ident $name:literal),*) => {
        $(convert!($type as Vec<u8>, $name, |it| it.to_bytes().into(), |it| it.try_into().ok().map($type::from_bytes));)*
    };
}
ids!(VolumeId "volume ID", DeviceId "device ID", KeyDomain "key domain", LeaseId "lease ID", ArchiveId "archive ID");

macro_rules! choices {
    ($($type:ident $name:literal { $($variant:ident),* })*) => {
        $(convert!(
            $type as i32,
            $name,
            |it| match it { $($type::$variant => pb::$type::$variant.into()),* },
            |it| match pb::$type::try_from(it).ok()? {
                $(pb::$type::$variant => Some($type::$variant),)*
                pb::$type::Unspecified => None,
            }
        );)*
    };
}
choices! {
    Protection "protection level" { Freshness, Integrity, None }
    CopyState "state of a copy" { Current, Stale, New }
Role "role" { Kbs, Local, Remote, Admin, Tenant }
    Occasion "occasion" { Start, Progress, Salvage }
}
