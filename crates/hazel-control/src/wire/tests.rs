use hazel_catalog::{Attachment, KeyState, Limits, Settings, View, Volume};
use hazel_core::{DeviceId, Lease, Protection, VolumeId};
use hazel_hosts::{Credentials, HostRule, Secret};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use prost::Message;

use super::{Malformed, Wire, pb};
use crate::Fingerprint;

fn authenticated() -> HostRule {
    HostRule::Authenticated(Credentials::new(Secret::random(), Secret::random()).unwrap())
}

#[test]
fn secrets_do_not_print() {
    assert!(!format!("{:?}", Wire::<pb::HostRule>::send(authenticated())).contains("DHHC"));
}

#[test]
fn a_damaged_rule_never_passes_for_a_laxer_one() {
    let damaged = |change: &dyn Fn(&mut pb::HostRule)| {
        let mut message: pb::HostRule = authenticated().send();
        change(&mut message);
        HostRule::receive(message).unwrap_err()
    };
    for admission in [0, 1, 2, 4, -1] {
        assert_eq!(damaged(&|it| it.admission = admission), Malformed("host rule"));
    }
    assert_eq!(damaged(&|it| it.secrets = None), Malformed("host rule"));
    assert_eq!(damaged(&|it| it.secrets = Some(pb::HostSecrets::default())), Malformed("host secret"));
}

#[test]
fn malformed_leases_and_unknown_protection_levels_are_refused() {
    let message = |id_len, start, end| Some(pb::Lease { id: vec![1; id_len], key_id: 1, start, end });
    Lease::receive(message(16, 0, 1)).unwrap();
    for message in [None, message(15, 0, 1), message(16, 2, 1), message(16, 0, u64::MAX)] {
        Lease::receive(message).unwrap_err();
    }
    for level in [0, 4, -1] {
        assert_eq!(Protection::receive(level), Err(Malformed("protection level")));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn a_view_round_trips_and_a_damaged_one_is_refused_or_means_one_thing(
        ids: [[u8; 16]; 2], name in "\\PC{1,60}", numbers: [u64; 3], code in 1..=3u8, flags: [bool; 4],
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let ([strict, read_only, small_sectors, shared], [size, iops, revision]) = (flags, numbers);
        let volume = Volume {
            id: VolumeId::from_bytes(ids[0]),
            name: name.parse().unwrap(),
            tenant: name.parse().unwrap(),
            placement: hazel_catalog::Placement::on(DeviceId::from_bytes(ids[1])),
key_domain: hazel_core::KeyDomain::from_bytes(ids[0]),
            size,
            settings: Settings { protection: Protection::from_code(code).unwrap(), strict, read_only, small_sectors },
            limits: Limits { iops, bandwidth: 0 },
            keys: KeyState { revision, generations: vec![code], current: code, missing: vec![code], ..KeyState::default() },
            attachments: vec![Attachment::new(Fingerprint([code; 32]), shared, vec!["[::1]:9".parse().unwrap()])],
            hosts: [("nqn.a".parse().unwrap(), authenticated())].into(),
            importing: strict,
            resumable: strict,
            reservation: shared.then(|| hazel_catalog::Reservation { size: 4096, awaited: vec![DeviceId::from_bytes(ids[0])], refused: vec![DeviceId::from_bytes(ids[1])] }),
known_as: shared.then_some(VolumeId::from_bytes(ids[1])),
            snapshot: strict.then_some(hazel_catalog::Snapshot { of: VolumeId::from_bytes(ids[1]), source: VolumeId::from_bytes(ids[0]), time: shared.then_some(size), is_scheduled: read_only }),
            origin: read_only.then_some(VolumeId::from_bytes(ids[1])),
            schedule: shared.then(|| hazel_catalog::Schedule { every: iops, keep: Default::default(), archive: Some(name.clone()), state: Default::default() }),
        };
        let sent = View { revision, volumes: [volume].into_iter().collect(), ..View::default() };
        let encode = |view: &View| Wire::<pb::View>::send(view.clone()).encode_to_vec();
        let decode = |bytes: &[u8]| View::receive(pb::View::decode(bytes).ok()?).ok();
        let mut bytes = encode(&sent);
        prop_assert_eq!(decode(&bytes), Some(sent));
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        if let Some(view) = decode(&bytes) {
            prop_assert_eq!(decode(&encode(&view)), Some(view));
        }
    }
}
