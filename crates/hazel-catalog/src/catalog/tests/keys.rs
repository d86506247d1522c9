//! Rotating, retiring and destroying keys.

use super::*;

fn rotate(catalog: &Catalog, volume: VolumeId) -> Change {
    Change::RotateKey { volume, revision: catalog.volume(volume).keys.revision }
}

fn retire(catalog: &Catalog) -> Change {
    let (revision, attachment) = (catalog.volume(BOBS).keys.revision, catalog.attachment(BOBS, "gateway2"));
    Change::RetireKeys { volume: BOBS, revision, attachment }
}

fn generations(catalog: &Catalog, volume: VolumeId) -> Vec<(u8, Key)> {
    catalog.keys_of(volume).unwrap().generations().into()
}

#[test]
fn rotation_keeps_the_old_key_and_retirement_destroys_it() {
    let mut catalog = Catalog::example();
    let (old, salt) = (generations(&catalog, BOBS), catalog.salts[&BOBS][0].clone());
    catalog.must("bob", rotate(&catalog, BOBS));
    let both = generations(&catalog, BOBS);
    assert!(both.len() == 2 && both[0] == old[0] && both[1].1 != old[0].1);
    assert_eq!(catalog.volume(BOBS).keys.current, 1);
    assert!(catalog.stores(&salt));
    catalog.must("bob", retire(&catalog));
    assert_eq!(generations(&catalog, BOBS), both[1..]);
    assert!(!catalog.stores(&salt));
}

#[test]
fn a_generation_number_comes_back_only_after_retirement_and_with_a_new_key() {
    let mut catalog = Catalog::example();
    let first = generations(&catalog, BOBS).remove(0);
    (1..VolumeKeys::GENERATIONS).for_each(|_| catalog.must("bob", rotate(&catalog, BOBS)));
    catalog.must_not("bob", rotate(&catalog, BOBS), "re-seal it first");
    catalog.must("bob", retire(&catalog));
    catalog.must("bob", rotate(&catalog, BOBS));
    assert!(matches!(&generations(&catalog, BOBS)[..], [(15, _), (0, key)] if *key != first.1));
}

#[test]
fn a_shared_volume_writes_under_a_new_key_only_once_every_gateway_has_it() {
    let mut catalog = Catalog::example();
    let confirm = |revision| Change::ConfirmKeys { volume: ALICES, revision };
    catalog.must("alice", attach(ALICES, "gateway1", true, false));
    catalog.must("alice", rotate(&catalog, ALICES));
    let attachment = Attachment { keys_held: 2, ..Attachment::new(key("gateway2"), true, Vec::new()) };
    catalog.must("alice", Change::Attach { volume: ALICES, attachment, takeover: false });
    catalog.must("gateway1", confirm(2));
    [1, 3].into_iter().for_each(|revision| catalog.must("gateway2", confirm(revision)));
    assert_eq!(
        catalog.volume(ALICES).keys,
        KeyState { revision: 2, generations: vec![0, 1], ..KeyState::default() }
    );
    catalog.must_not("alice", rotate(&catalog, ALICES), "has yet to fetch");

    let detach = Change::Detach { volume: ALICES, attachment: catalog.attachment(ALICES, "gateway2") };
    for (who, change) in
        [("gateway2", confirm(2)), ("alice", detach), ("alice", attach(ALICES, "gateway1", true, true))]
    {
        let mut catalog = catalog.clone();
        catalog.must(who, change);
        assert_eq!(
            catalog.volume(ALICES).keys,
            KeyState { revision: 3, generations: vec![0, 1], current: 1, ..KeyState::default() }
        );
    }
}

#[test]
fn old_keys_stay_if_anyone_else_may_have_written_during_the_reseal() {
    let mut catalog = Catalog::example();
    catalog.must("bob", rotate(&catalog, BOBS));
    let planned = retire(&catalog);
    let away_and_back = vec![attach(BOBS, "gateway1", false, true), attach(BOBS, "gateway2", false, true)];
    for meanwhile in
        [vec![rotate(&catalog, BOBS)], vec![attach(BOBS, "gateway2", true, false)], away_and_back]
    {
        let mut catalog = catalog.clone();
        meanwhile.into_iter().for_each(|change| catalog.must("bob", change));
        catalog.must_not("bob", planned.clone(), "meanwhile");
    }
    catalog.must("bob", attach(BOBS, "gateway2", true, false));
    catalog.must_not("bob", retire(&catalog), "its old keys stay");
}

#[test]
fn deletion_destroys_every_generation_and_the_same_id_never_brings_one_back() {
    let mut catalog = Catalog::example();
    catalog.must("alice", rotate(&catalog, ALICES));
    let (old, salts, bobs) =
        (generations(&catalog, ALICES), catalog.salts[&ALICES].clone(), catalog.keys_of(BOBS));
    catalog.must("alice", Change::DeleteVolume { volume: ALICES });
    assert_eq!([ALICES, BOBS].map(|id| catalog.keys_of(id)), [None, bobs]);
    assert!(!salts.iter().any(|salt| catalog.stores(salt)));
    catalog.must("server1", Change::ConfirmFreed { device: DISKS[0], volumes: vec![ALICES] });
    catalog.must("alice", create(ALICES, "data", &["disk0"]));
    assert_ne!(generations(&catalog, ALICES)[0], old[0]);
}

#[test]
fn a_volume_is_unsaved_while_any_key_that_it_needs_is() {
    let mut catalog = Catalog::example();
    let unsaved = |catalog: &Catalog, saved| catalog.unsaved(saved).map(|it| it.id).collect::<Vec<_>>();
    let (nothing, saved) = (BTreeSet::new(), catalog.fingerprints().map(|(_, name)| name).collect());
    catalog.must(
        "alice",
        create_as(NEW, "new", 4096, Settings { protection: Protection::None, ..Settings::default() }, &[]),
    );
    catalog.must_not("alice", rotate(&catalog, NEW), "no protection");
    assert_eq!([unsaved(&catalog, &nothing), unsaved(&catalog, &saved)], [vec![ALICES, BOBS], vec![]]);
    catalog.must("bob", rotate(&catalog, BOBS));
    assert_eq!(unsaved(&catalog, &saved), [BOBS]);
}

#[test]
fn every_catalog_and_tenant_has_secrets_of_its_own() {
    let catalogs = [Catalog::example(), Catalog::example()];
    let secrets = catalogs.iter().flat_map(|it| {
        let others = it.tenant_secrets.values().chain([&it.anchor_secret]).cloned().map(KeySource::Salt);
        others.chain(it.salts.values().flatten().cloned())
    });
    assert_eq!(
        secrets.map(|secret| serde_json::to_string(&secret).unwrap()).collect::<BTreeSet<_>>().len(),
        10
    );
}
