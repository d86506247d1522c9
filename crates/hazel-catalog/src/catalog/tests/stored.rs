//! The stored form, which existing deployments depend on.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// None of its strings has white space.
fn stored() -> String {
    include_str!("stored.json").split_whitespace().collect()
}

#[test]
fn the_stored_form_and_its_keys_are_fixed() {
    let catalog = Catalog::decode(stored().as_bytes()).unwrap();
    let with_domain = stored().replace(r#""size""#, &format!(r#""key_domain":"{}","size""#, DISKS[1]));
    assert_eq!(str::from_utf8(&catalog.encode()).unwrap(), with_domain);
    let key = |salt| Key::from_bytes(&[0x11; 32]).derive(&[&[2; 16]]).derive(&[&[3; 16], &[salt; 32]]);
    assert_eq!(catalog.keys_of(ALICES), VolumeKeys::new(15, vec![(15, key(0x44)), (0, key(0x55))]));
    assert_eq!(catalog.anchor_secret(DISKS[1]), Key::from_bytes(&[0x66; 32]).derive(&[&[2; 16]]));
    let rules = catalog.volume(ALICES).hosts.iter().map(|(name, rule)| (name.as_str(), rule.name()));
    assert!(rules.eq([("nqn.a", "denied"), ("nqn.b", "named"), ("nqn.c", "authenticated")]));
}

#[test]
fn keys_stay_the_same_wherever_a_volume_lies() {
    let mut catalog = Catalog::decode(stored().as_bytes()).unwrap();
    let keys = catalog.keys_of(ALICES).unwrap();
    catalog.volumes.get_mut(&ALICES).unwrap().placement = Placement::on(DISKS[0]);
    assert_eq!(Catalog::decode(&catalog.encode()).unwrap().keys_of(ALICES), Some(keys));
}

#[test]
fn a_wrong_length_or_an_unknown_field_is_refused() {
    let stored = stored();
    let is_refused = |text: &str| Catalog::decode(text.as_bytes()).is_none();
    assert!((0..stored.len()).all(|len| is_refused(&stored[..len])));
    assert!(is_refused(&format!("{stored}0")));
    for (at, _) in stored.match_indices('{') {
        assert!(
            is_refused(&format!("{}{{\"new\":1,{}", &stored[..at], &stored[at + 1..])),
            "{}",
            &stored[at..]
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn any_catalog_round_trips(called in "\\PC{5,60}", id: [u8; 16], sectors in 1..=1u64 << 38, strict: bool) {
        let (mut catalog, settings) = (Catalog::example(), Settings { strict, ..Settings::default() });
        catalog.must("alice", create_as(VolumeId::from_bytes(id), &called, sectors * 4096, settings, &[]));
        catalog.must("admin", create_tenant(&format!("{called}."), key("stranger")));
        catalog.count_change(&Catalog::example(), 1 << 50);
        prop_assert!(Catalog::decode(&catalog.encode()) == Some(catalog));
    }

    #[test]
    fn whatever_decodes_is_stored_again_with_the_same_meaning(
        changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut body = stored().into_bytes();
        changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut body) = byte);
        if let Some(catalog) = Catalog::decode(&body) {
            prop_assert!(Catalog::decode(&catalog.encode()) == Some(catalog));
        }
    }
}
