//! Catching up from labels and backups.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::label::{self, Head};
use crate::sealed_keys::{Recipients, recipient};

/// A broker with its disks, on which each change is counted and labelled.
#[derive(Clone)]
struct Site {
    catalog: Catalog,
    recipients: Recipients,
    labels: BTreeMap<DeviceId, crate::Label>,
    clock: u64,
}

type Saved = (Catalog, Secret);

impl Site {
    fn new() -> Self {
        Self {
            catalog: Catalog::example(),
            recipients: Recipients::default(),
            labels: BTreeMap::new(),
            clock: 1000,
        }
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1000;
        self.clock
    }

    fn relabel(&mut self, device: DeviceId) {
        self.labels.extend(
            label::issue(&self.catalog, device, self.recipients.clone(), None).map(|it| (device, it)),
        );
    }

    fn attempt(&mut self, who: &str, change: &Change) -> Result<(), Refusal> {
        let (old, now) = (self.catalog.clone(), self.tick());
        self.catalog.change(who, change)?;
        self.catalog.count_change(&old, now);
        let awaited: Vec<_> = self.catalog.awaited().map(|device| device.id).collect();
        DISKS.into_iter().filter(|disk| !awaited.contains(disk)).for_each(|disk| self.relabel(disk));
        Ok(())
    }

    #[track_caller]
    fn must(&mut self, who: &str, change: Change) {
        assert_eq!(self.attempt(who, &change), Ok(()));
    }

    fn rotate(&mut self, who: &str, volume: VolumeId) {
        self.must(who, Change::RotateKey { volume, revision: self.catalog.volume(volume).keys.revision });
    }

    fn backup(&mut self) -> Saved {
        let key = Secret::random();
        self.recipients.all.insert(recipient(&key.0));
        (self.catalog.clone(), key)
    }

    fn lose_and_restore(&mut self, (catalog, key): &Saved) {
        let now = self.tick();
        self.catalog = catalog.clone();
        self.catalog.start_recovery(Some(key));
        self.catalog.count_merge(now);
    }

    fn merge(&mut self, (catalog, key): &Saved) {
        let now = self.tick();
        self.catalog.merge_backup(catalog, Some(key));
        self.catalog.count_merge(now);
    }

    fn show(&mut self, device: DeviceId) {
        let (key, now) = (self.catalog.label_key(), self.tick());
        let head = Head::open(&key, device, &self.labels[&device].head).unwrap();
        let body = head.open_body(&key, &self.labels[&device]).unwrap();
        let held: Vec<_> = body.records.volumes.iter().map(|volume| volume.id).collect();
        let news = self.catalog.is_news(device, head.edition).then_some((head.edition, body));
        if news.is_some() || self.catalog.awaited().any(|awaited| awaited.id == device) {
            self.catalog.hear(device, &held, news);
            self.catalog.count_merge(now);
        }
        self.relabel(device);
    }

    /// All that a restore must bring back.
    fn contents(&self) -> impl PartialEq + std::fmt::Debug + use<> {
        let volume = |volume: &Volume| (volume.id, (volume.clone(), self.catalog.keys_of(volume.id)));
        let volumes: BTreeMap<_, _> = self.catalog.volumes.iter().map(volume).collect();
        (volumes, self.catalog.tenants.clone(), self.catalog.machines.clone())
    }
}

#[test]
fn a_key_is_used_only_once_every_label_has_it() {
    let mut catalog = Catalog::example();
    catalog.must("alice", create(NEW, "wide", &["disk0", "disk1"]));
    let rotation = Change::RotateKey { volume: NEW, revision: 1 };
    catalog.apply(&catalog.admit(&PEERS["alice"]).unwrap(), &rotation).unwrap();
    for (disk, current) in DISKS.into_iter().zip([0, 1]) {
        catalog.confirm_label(disk, &catalog.awaiting_label(disk));
        assert_eq!(catalog.volume(NEW).keys.current, current);
    }
}

#[test]
fn an_old_catalog_learns_all_but_the_keys_and_carries_those_on_for_a_backup() {
    let mut site = Site::new();
    let saved = site.backup();
    site.must("alice", create(NEW, "new", &["disk0"]));
    site.must("alice", attach(NEW, "gateway1", false, false));
    let whole = site.contents();
    site.catalog = saved.0.clone();
    DISKS.into_iter().for_each(|disk| site.show(disk));
    assert_refuses(site.catalog.released_to("gateway1", NEW), "hazelctl restore");

    // Its own labels have replaced the ones that had the key.
    site.catalog = saved.0.clone();
    site.show(DISKS[0]);
    site.merge(&saved);
    site.show(DISKS[1]);
    assert_eq!(site.contents(), whole);
    assert!(site.catalog.unopened.is_empty() && !site.catalog.stores(&saved.1));
}

#[test]
fn nothing_is_given_or_changed_before_a_label_has_shown_who_is_revoked() {
    let mut site = Site::new();
    let saved = site.backup();
    site.must("admin", Change::RevokeTenant { name: name("alice") });
    site.lose_and_restore(&saved);
    site.catalog.must_not("alice", Change::DeleteVolume { volume: ALICES }, "waits for a disk's label");
    site.show(DISKS[0]);
    site.catalog.must_not("alice", Change::DeleteVolume { volume: ALICES }, "revoked");
    assert_refuses(site.catalog.released_to("gateway2", BOBS), "waits for the label of disk \"disk1\"");
    site.show(DISKS[1]);
    site.catalog.released_to("gateway2", BOBS).unwrap();
}

#[test]
fn a_change_after_a_restore_undoes_no_denial_growth_or_rotation_that_a_late_disk_shows() {
    let mut site = Site::new();
    let saved = site.backup();
    site.must("bob", set_host(BOBS, 0, Some(HostRule::Denied)));
    site.must("bob", Change::GrowVolume { volume: BOBS, size: 2 << 30 });
    site.rotate("bob", BOBS);
    let keys = site.catalog.keys_of(BOBS);
    site.lose_and_restore(&saved);
    site.show(DISKS[0]);
    site.must("bob", set_host(BOBS, 1, Some(HostRule::Named)));
    site.show(DISKS[1]);
    let volume = site.catalog.volume(BOBS);
    assert_eq!(Vec::from_iter(volume.hosts.values().map(HostRule::name)), ["denied", "named"]);
    assert_eq!((volume.size, site.catalog.keys_of(BOBS)), (2 << 30, keys));
}

#[test]
fn only_a_backup_from_before_a_label_that_is_not_retired_opens_its_keys() {
    let mut site = Site::new();
    let (retired, _) = (site.backup(), site.recipients.retired.clone_from(&site.recipients.all));
    let good = site.backup();
    site.must("alice", create(NEW, "new", &["disk0"]));
    let (label, key) = (site.labels[&DISKS[0]].clone(), site.catalog.label_key());
    let body = Head::open(&key, DISKS[0], &label.head).unwrap().open_body(&key, &label).unwrap();
    let opened =
        [retired, good, site.backup()].map(|(_, key)| body.keys[0].open(&key).map(|keys| keys.len()));
    assert_eq!(opened, [None, Some(2), None]);

    assert!(Head::open(&key, DISKS[1], &label.head).is_none(), "it passes for another disk's");
    assert!(Head::open(&site.catalog.anchor_secret(DISKS[0]), DISKS[0], &label.head).is_none());
    let forged = site.recipients.receipts(&site.catalog.anchor_secret(DISKS[0]));
    assert_eq!(Recipients::from_receipts(&key, &forged), Recipients::default());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn the_labels_and_any_backups_in_any_order_bring_everything_back(
        steps in prop::collection::vec((0..8u8, 0..3u8), 1..24),
        restores in prop::collection::vec(any::<prop::sample::Index>(), 1..4),
        second_disk_first: bool,
    ) {
        let mut site = Site::new();
        let mut backups = vec![site.backup()];
        site.must("bob", set_host(BOBS, 9, authenticated()));
        for (number, (kind, which)) in (10..).zip(steps) {
            let called = format!("volume{which}");
            let found = site.catalog.volumes.iter().find(|it| it.name == name(&called)).cloned();
            let disks: [&[_]; 3] = [&["disk0"], &["disk1"], &["disk1", "disk0"]];
            let change = match (kind, found) {
                (0, _) => {
                    backups.push(site.backup());
                    continue;
                }
                (_, None) => create(VolumeId::from_bytes([number; 16]), &called, disks[usize::from(kind % 3)]),
                (1 | 2, Some(it)) => Change::DeleteVolume { volume: it.id },
                (3 | 4, Some(it)) => Change::RotateKey { volume: it.id, revision: it.keys.revision },
                (5, Some(it)) => Change::GrowVolume { volume: it.id, size: 2 * it.size },
                (_, Some(it)) => set_host(it.id, number.into(), Some(HostRule::Denied)),
            };
            site.attempt("alice", &change).ok();
            if kind == 1 {
                for (server, device) in ["server1", "server2"].into_iter().zip(DISKS) {
                    let volumes = site.catalog.device(device).unwrap().deleted.clone();
                    site.must(server, Change::ConfirmFreed { device, volumes });
                }
            }
        }
        let whole = site.contents();
        site.lose_and_restore(restores[0].get(&backups));
        restores[1..].iter().for_each(|index| site.merge(index.get(&backups)));
        let order = if second_disk_first { [1, 0] } else { [0, 1] };
        order.into_iter().for_each(|index| site.show(DISKS[index]));
        prop_assert!(site.contents() == whole, "{:#?}\n{whole:#?}", site.contents());
        prop_assert!(!site.catalog.is_recovering());

        backups.iter().for_each(|saved| site.merge(saved));
        prop_assert!(site.contents() == whole && !site.catalog.is_recovering());
    }
}
