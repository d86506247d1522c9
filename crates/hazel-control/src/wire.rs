//! The generated messages, and the one place where they are checked and turned into Hazel's types.

use std::fmt;

use hazel_core::{CounterRange, DeviceId, Key, KeyId, Lease, LeaseId, Protection, VolumeId, VolumeKeys};
use tonic::Status;
use zeroize::Zeroize;

use crate::{BrokerError, Volume};

#[allow(unreachable_pub, reason = "generated code")]
pub(crate) mod pb {
    tonic::include_proto!("hazel.v1");
}

/// Names the part of a message that is missing or out of range.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed {0}")]
pub(crate) struct Malformed(pub(crate) &'static str);

impl From<Malformed> for Status {
    fn from(error: Malformed) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

impl From<Malformed> for BrokerError {
    fn from(error: Malformed) -> Self {
        Self::Refused(format!("its answer has a {error}"))
    }
}

pub(crate) fn volume_id(bytes: &[u8]) -> Result<VolumeId, Malformed> {
    bytes.try_into().map(VolumeId::from_bytes).map_err(|_| Malformed("volume ID"))
}

pub(crate) fn device_id(bytes: &[u8]) -> Result<DeviceId, Malformed> {
    bytes.try_into().map(DeviceId::from_bytes).map_err(|_| Malformed("device ID"))
}

pub(crate) fn lease(message: Option<pb::Lease>) -> Result<Lease, Malformed> {
    let message = message.ok_or(Malformed("lease"))?;
    Ok(Lease {
        id: message.id.try_into().map(LeaseId::from_bytes).map_err(|_| Malformed("lease ID"))?,
        key_id: KeyId(message.key_id),
        counters: CounterRange::new(message.start, message.end).ok_or(Malformed("counter range"))?,
    })
}

impl From<Lease> for pb::Lease {
    fn from(Lease { id, key_id, counters }: Lease) -> Self {
        Self { id: id.to_bytes().into(), key_id: key_id.0, start: counters.start(), end: counters.end() }
    }
}

pub(crate) fn volume(message: pb::Volume) -> Result<Volume, Malformed> {
    let protection = match message.protection() {
        pb::Protection::Freshness => Protection::Freshness,
        pb::Protection::Integrity => Protection::Integrity,
        pb::Protection::None => Protection::None,
        pb::Protection::Unspecified => return Err(Malformed("protection level")),
    };
    Ok(Volume {
        id: volume_id(&message.id)?,
        name: message.name,
        device: device_id(&message.device_id)?,
        size: message.size_bytes,
        protection,
        strict: message.strict,
    })
}

impl From<Volume> for pb::Volume {
    fn from(volume: Volume) -> Self {
        let protection = match volume.protection {
            Protection::Freshness => pb::Protection::Freshness,
            Protection::Integrity => pb::Protection::Integrity,
            Protection::None => pb::Protection::None,
        };
        Self {
            id: volume.id.to_bytes().into(),
            name: volume.name,
            device_id: volume.device.to_bytes().into(),
            size_bytes: volume.size,
            protection: protection.into(),
            strict: volume.strict,
        }
    }
}

pub(crate) fn volume_keys(message: &pb::GetVolumeKeysResponse) -> Result<VolumeKeys, Malformed> {
    let generation = |number: u32| u8::try_from(number).map_err(|_| Malformed("key generation"));
    // Each key takes locked memory, which is never given back.
    if message.keys.len() > VolumeKeys::GENERATIONS.into() {
        return Err(Malformed("list of keys"));
    }
    let keys = message.keys.iter().map(|entry| {
        let key = entry.key.as_slice().try_into().map_err(|_| Malformed("key"))?;
        Ok((generation(entry.generation)?, Key::from_bytes(key)))
    });
    VolumeKeys::new(generation(message.current_generation)?, keys.collect::<Result<_, _>>()?)
        .ok_or(Malformed("key generation"))
}

impl From<VolumeKeys> for pb::GetVolumeKeysResponse {
    fn from(keys: VolumeKeys) -> Self {
        let entry = |(number, key): &(u8, Key)| pb::GenerationKey {
            generation: (*number).into(),
            key: key.expose().to_vec(),
        };
        Self {
            current_generation: keys.current().into(),
            keys: keys.generations().iter().map(entry).collect(),
        }
    }
}

impl Drop for pb::GenerationKey {
    fn drop(&mut self) {
        self.key.zeroize();
    }
}

impl fmt::Debug for pb::GenerationKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GenerationKey").field("generation", &self.generation).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn over_the_wire<M: prost::Message + Default>(message: &M) -> M {
        M::decode(&message.encode_to_vec()[..]).unwrap()
    }

    fn keys_message() -> pb::GetVolumeKeysResponse {
        VolumeKeys::new(3, vec![(3, Key::from_bytes(&[171; 32]))]).unwrap().into()
    }

    #[test]
    fn keys_do_not_print() {
        assert!(!format!("{:?}", keys_message()).contains("171"));
    }

    #[test]
    fn malformed_keys_are_refused() {
        let mut short = keys_message();
        short.keys[0].key.pop();
        assert_eq!(volume_keys(&short), Err(Malformed("key")));
        let wrapped = pb::GetVolumeKeysResponse { current_generation: 256 + 3, ..keys_message() };
        assert_eq!(volume_keys(&wrapped), Err(Malformed("key generation")));
    }

    #[test]
    fn malformed_leases_are_refused() {
        let message = |id_len, start, end| Some(pb::Lease { id: vec![1; id_len], key_id: 1, start, end });
        assert_eq!(lease(None), Err(Malformed("lease")));
        assert_eq!(lease(message(15, 0, 1)), Err(Malformed("lease ID")));
        assert_eq!(lease(message(16, 2, 1)), Err(Malformed("counter range")));
        assert_eq!(lease(message(16, 0, u64::MAX)), Err(Malformed("counter range")));
    }

    #[test]
    fn an_unknown_protection_level_never_passes_for_a_known_one() {
        for protection in [0, 4, -1] {
            let message =
                pb::Volume { id: vec![1; 16], device_id: vec![2; 16], protection, ..Default::default() };
            assert_eq!(volume(message), Err(Malformed("protection level")));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn volumes_and_leases_round_trip(
            ids: [[u8; 16]; 2], name: String, sizes: [u64; 2], code in 1..=3u8, strict: bool, key_id: u32,
        ) {
            let (id, device) = (VolumeId::from_bytes(ids[0]), DeviceId::from_bytes(ids[1]));
            let protection = Protection::from_code(code).unwrap();
            let sent = Volume { id, name, device, size: sizes[0], protection, strict };
            prop_assert_eq!(volume(over_the_wire(&pb::Volume::from(sent.clone()))), Ok(sent));

            let [start, len] = sizes.map(|size| size >> 7);
            let counters = CounterRange::new(start, start + len).unwrap();
            let sent = || Lease { id: LeaseId::from_bytes(ids[0]), key_id: KeyId(key_id), counters };
            prop_assert_eq!(lease(Some(over_the_wire(&pb::Lease::from(sent())))), Ok(sent()));
        }

        #[test]
        fn keys_are_accepted_only_as_they_were_sent(
            current in 0..20u32,
            entries in prop::collection::vec((0..20u32, prop_oneof![9 => Just(32), 1 => 0..40usize], any::<u8>()), 0..5),
        ) {
            let entry = |&(generation, len, byte)| pb::GenerationKey { generation, key: vec![byte; len] };
            let sent = pb::GetVolumeKeysResponse { current_generation: current, keys: entries.iter().map(entry).collect() };
            match volume_keys(&over_the_wire(&sent)) {
                Ok(keys) => prop_assert_eq!(pb::GetVolumeKeysResponse::from(keys), sent),
                Err(Malformed("key")) => prop_assert!(entries.iter().any(|&(_, len, _)| len != 32)),
                Err(error) => prop_assert_eq!(error, Malformed("key generation")),
            }
        }
    }
}
