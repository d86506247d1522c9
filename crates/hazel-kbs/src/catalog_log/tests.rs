//! What the log costs, and what it refuses.

use std::time::SystemTime;

use hazel_catalog::{Change, Limits, Machine, Settings};
use hazel_control::{Authority, Peer, PrivateKey, Role, SecretBuffer, Subject};
use hazel_core::{DeviceId, VolumeId};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::*;

/// A log in memory, with a tenant that has some volumes.
struct Example {
    keys: LogKeys,
    bytes: Vec<u8>,
    log: Log,
    tenant: Peer,
}

fn peer(authority: &Authority, role: Role) -> Peer {
    let subject = Subject { key: PrivateKey::random().public(), role, attestation_key: None };
    let certificate = authority.certify(&subject, SystemTime::now()).unwrap();
    Peer::of(&CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap(), &[0; _], None).unwrap()
}

fn id(number: u16) -> VolumeId {
    VolumeId::from_bytes((u128::from(number) + 1).to_le_bytes())
}

fn changed(old: &Catalog, author: &Peer, changes: impl IntoIterator<Item = Change>) -> Catalog {
    let (mut new, author) = (old.clone(), old.admit(author).unwrap());
    changes.into_iter().for_each(|change| new.apply(&author, &change).unwrap());
    new.count_change(old, 1 << 50);
    new
}

fn grow(number: u16, sectors: u64) -> Change {
    Change::GrowVolume { volume: id(number), size: sectors << 12 }
}

impl Example {
    fn with(volumes: u16) -> Self {
        let authority = Authority::random();
        let [admin, server, tenant] =
            [Role::Admin, Role::Remote, Role::Tenant].map(|role| peer(&authority, role));
        let machine = |peer: &Peer| Machine {
            name: peer.role().to_string().parse().unwrap(),
            role: peer.role(),
            key: peer.key(),
            attestation_key: None,
            revoked: false,
            address: None,
        };
        let catalog = Catalog::new(authority, vec![machine(&admin), machine(&server)]);
        let catalog = changed(
            &catalog,
            &admin,
            [Change::CreateTenant {
                name: "t".parse().unwrap(),
                key: tenant.key(),
                limits: Limits::default(),
            }],
        );
        let catalog = changed(&catalog, &server, [Change::AddDevice { id: DeviceId::random(), name: None }]);
        let create = |number: u16| Change::CreateVolume {
            copies: 1,
            id: id(number),
            name: number.to_string().parse().unwrap(),
            size: 4096,
            settings: Settings::default(),
            disks: Vec::new(),
        };
        let keys = LogKeys::new(Key::random());
        let (log, bytes) =
            Log::whole(&keys, changed(&catalog, &tenant, (0..volumes).map(create)).into()).unwrap();
        Self { keys, bytes, log, tenant }
    }

    /// Appends a change, and returns where its entry starts. The header stays behind.
    fn append(&mut self, change: Change) -> Option<usize> {
        let (entry, start);
        let catalog = changed(&self.log.catalog, &self.tenant, [change]);
        ((self.log, entry), start) = (self.log.followed_by(&self.keys, catalog.into())?, self.bytes.len());
        self.bytes.extend(entry);
        Some(start)
    }

    fn commit(&mut self) {
        self.bytes[..HEADER_LEN].copy_from_slice(&header(self.log.end.len));
    }

    fn open(&self, bytes: &[u8]) -> Result<Log, EnvelopeError> {
        Log::open(&self.keys, bytes, 0)
    }

    fn is_refused(&self, bytes: &[u8]) -> bool {
        self.open(bytes).is_err_and(|error| error == EnvelopeError::Damaged)
    }

    fn items(&self) -> Vec<Item<'_>> {
        parse_entries(&self.bytes[HEADER_LEN..], HEADER_LEN as u64)
            .into_iter()
            .flat_map(|entry| entry.items)
            .collect()
    }
}

fn indices(place: &Range<u64>) -> Range<usize> {
    place.start.try_into().unwrap()..place.end.try_into().unwrap()
}

#[test]
fn a_change_adds_as_much_to_a_large_catalog_as_to_a_small_one() {
    let [small, large] = [1, 500].map(|volumes| {
        let mut example = Example::with(volumes);
        let start = example.append(grow(0, 2)).unwrap();
        example.commit();
        assert!(example.open(&example.bytes).unwrap().catalog == example.log.catalog);
        example.bytes.len() - start
    });
    // Random numbers differ in their digits.
    assert!(small.abs_diff(large) < 20, "{small} and {large} bytes");
}

#[test]
fn an_old_record_cannot_take_the_place_of_a_newer_one() {
    let mut example = Example::with(2);
    for sectors in [3, 4] {
        example.append(grow(0, sectors)).unwrap();
    }
    example.commit();
    let (items, mut tried) = (example.items(), 0);
    for (index, newest) in
        items.iter().enumerate().filter(|(at, item)| items[at + 1..].iter().all(|it| it.id != item.id))
    {
        for old in items[..index].iter().filter(|old| old.id == newest.id) {
            let mut bytes = example.bytes.clone();
            let place = indices(&newest.place);
            let len = u32::try_from(old.sealed.len()).unwrap().to_le_bytes();
            bytes.splice(place.start - 4..place.end, [&len[..], old.sealed].concat());
            let committed = header(bytes.len() as u64);
            bytes[..HEADER_LEN].copy_from_slice(&committed);
            assert!(example.is_refused(&bytes));
            tried += 1;
        }
    }
    assert_eq!(tried, 6, "the volume, its age and the edition each have two older records");
}

#[test]
fn only_an_entry_that_was_not_committed_may_be_torn() {
    let mut example = Example::with(1);
    let (before, start) = (example.log.catalog.clone(), example.append(grow(0, 2)).unwrap());
    let uncommitted = example.bytes.clone();
    example.commit();
    for at in (start..uncommitted.len()).step_by(7) {
        let torn = |bytes: &[u8]| [bytes[..at].to_vec(), [&bytes[..at], &vec![0; bytes.len() - at]].concat()];
        for bytes in torn(&uncommitted).iter().filter(|bytes| **bytes != uncommitted) {
            let log = example.open(bytes).unwrap();
            assert!(log.catalog == before && log.needs_rewrite == (bytes.len() > start), "at {at}");
        }
        assert!(
            torn(&example.bytes).iter().all(|bytes| *bytes == example.bytes || example.is_refused(bytes)),
            "at {at}"
        );
    }
    let whole = example.open(&uncommitted).unwrap();
    assert!(whole.catalog == example.log.catalog && whole.needs_rewrite);
}

#[test]
fn no_altered_byte_changes_the_catalog() {
    let mut example = Example::with(1);
    example.append(grow(0, 2)).unwrap();
    example.commit();
    for at in (0..example.bytes.len()).step_by(3) {
        let mut bytes = example.bytes.clone();
        bytes[at] ^= 1 << (at % 8);
        assert!(example.open(&bytes).ok().is_none_or(|log| log.catalog == example.log.catalog), "at {at}");
    }
}

#[test]
fn a_destroyed_key_is_listed_for_erasing_until_it_is_gone() {
    let mut example = Example::with(2);
    example.append(Change::DeleteVolume { volume: id(0) }).unwrap();
    example.commit();
    let has_key = |example: &Example| {
        let name = |item: &Item| example.keys.for_records().open(item.sealed, StoredRecord::decode).ok();
        example
            .items()
            .iter()
            .filter_map(name)
            .any(|record| record.holds_keys() && record.name() == format!("keys {}", id(0)))
    };
    assert!(has_key(&example));
    assert_eq!(example.open(&example.bytes).unwrap().unerased, example.log.unerased);
    for place in &example.log.unerased {
        example.bytes[indices(place)].fill(0);
    }
    let log = example.open(&example.bytes).unwrap();
    assert!(!has_key(&example) && log.unerased.is_empty() && log.catalog == example.log.catalog);
}

#[test]
fn a_log_asks_to_be_rewritten_before_it_is_mostly_old_records() {
    let mut example = Example::with(1);
    let first_len = example.log.end.len;
    assert!((2..1000).any(|sectors| example.append(grow(0, sectors)).is_none()));
    assert!((SLACK..4 * first_len + SLACK).contains(&example.log.end.len));
}

#[test]
fn format_1_opens_and_takes_no_entry() {
    let Example { keys, log: Log { catalog, .. }, .. } = Example::with(3);
    let old = Log::open(&keys, &keys.envelope(MAGIC).seal(&SecretBuffer::json(&*catalog)), 0).unwrap();
    assert!(old.catalog == catalog && old.followed_by(&keys, catalog).is_none());
}

#[test]
fn another_key_is_told_from_damage() {
    let opened = Log::open(&LogKeys::new(Key::random()), &Example::with(1).bytes, 0);
    assert_eq!(opened.err(), Some(EnvelopeError::WrongSecret("store key")));
}
