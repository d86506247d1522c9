//! The real catalog in its real log, under a broker that dies in the middle of a change.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use hazel_catalog::{Attachment, Catalog, Change, Limits, Machine, Name, Settings, View, ViewUpdate, Volume};
use hazel_control::{Authority, Peer, PrivateKey, Role, Subject};
use hazel_core::{DeviceId, Key, Protection, SECTOR_SIZE, VolumeId, VolumeKeys};
use hazel_kbs::{CatalogLog, LogKeys};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::{LONGEST_PAUSE, STRIPE, STRIPES_PER_MEMBER};
use crate::executor::{Sim, note};
use crate::totals::Event;

pub(crate) const VOLUME: VolumeId = VolumeId::from_bytes([1; 16]);

/// The members of every simulated deployment, and its catalog before it has a disk.
pub(crate) struct Deployment {
    pub(crate) admin: Peer,
    pub(crate) server: Peer,
    pub(crate) gateway: Peer,
    pub(crate) standby: Peer,
    pub(crate) tenant: Peer,
    pub(crate) empty: Catalog,
}

pub(crate) static DEPLOYMENT: LazyLock<Deployment> = LazyLock::new(|| {
    let authority = Authority::random();
    let [admin, server, gateway, standby, tenant] =
        [Role::Admin, Role::Remote, Role::Local, Role::Local, Role::Tenant].map(|role| {
            let subject = Subject { key: PrivateKey::random().public(), role, attestation_key: None };
            let pem = authority.certify(&subject, SystemTime::now()).expect("the key is valid");
            let certificate = CertificateDer::from_pem_slice(pem.as_bytes()).expect("it was just made");
            Peer::of(&certificate, &[0; _], None).expect("it was just made")
        });
    let machine = |peer: &Peer| Machine {
        name: name(peer.key()),
        role: peer.role(),
        key: peer.key(),
        attestation_key: None,
        revoked: false,
        address: None,
    };
    let empty = Catalog::new(authority, [&admin, &server, &gateway, &standby].map(machine).into());
    Deployment { admin, server, gateway, standby, tenant, empty }
});

pub(crate) fn name(text: impl ToString) -> Name {
    text.to_string().parse().expect("it is a valid name")
}

fn author_of(change: &Change) -> &'static Peer {
    match change {
        Change::CreateTenant { .. } | Change::SetLimits { .. } => &DEPLOYMENT.admin,
        Change::AddDevice { .. } => &DEPLOYMENT.server,
        _ => &DEPLOYMENT.tenant,
    }
}

/// Absent if the catalog refuses the change. Labels are not simulated: each disk has a new key at once.
fn changed(old: &Catalog, change: &Change) -> Option<Catalog> {
    let mut new = old.clone();
    new.apply(&old.admit(author_of(change)).ok()?, change).ok()?;
    for device in old.devices.iter() {
        new.confirm_label(device.id, &new.awaiting_label(device.id));
    }
    new.count_change(old, 1 << 50);
    Some(new)
}

pub(super) struct SimCatalog {
    sim: Rc<Sim>,
    keys: LogKeys,
    stored: RefCell<Vec<u8>>,
    log: RefCell<CatalogLog>,
    /// Until when the broker is down.
    back_at: Cell<Duration>,
    may_crash: Cell<bool>,
    on_change: tokio::sync::Notify,
    /// The catalog draws its keys from the system, so a key from the seed stands in for each.
    stand_ins: RefCell<BTreeMap<[u8; 32], [u8; 32]>>,
}

impl SimCatalog {
    pub(super) fn new(sim: Rc<Sim>, disks: usize, protection: Protection) -> Self {
        let Deployment { tenant, gateway, empty, .. } = &*DEPLOYMENT;
        let add = |disk| Change::AddDevice { id: DeviceId::random(), name: Some(name(disk)) };
        let (size, settings) = (
            disks as u64 * STRIPES_PER_MEMBER * STRIPE * SECTOR_SIZE as u64,
            Settings { protection, small_sectors: true, ..Settings::default() },
        );
        let changes = (0..disks).map(add).chain([
            Change::CreateTenant { name: name("tenant"), key: tenant.key(), limits: Limits::default() },
            Change::CreateVolume {
                copies: 1,
                id: VOLUME,
                name: name("volume"),
                size,
                settings,
                disks: (0..disks).map(name).collect(),
            },
            Change::Attach {
                volume: VOLUME,
                attachment: Attachment::new(gateway.key(), false, Vec::new()),
                takeover: false,
            },
        ]);
        let catalog =
            changes.fold(empty.clone(), |old, change| changed(&old, &change).expect("it is allowed"));
        let keys = LogKeys::new(Key::from_bytes(&[7; 32]));
        let (log, stored) = CatalogLog::whole(&keys, catalog.into()).expect("a new log opens");
        Self {
            sim,
            keys,
            stored: stored.into(),
            log: log.into(),
            back_at: Cell::default(),
            may_crash: true.into(),
            on_change: Default::default(),
            stand_ins: RefCell::default(),
        }
    }

    pub(super) fn stop_failing(&self) {
        self.may_crash.set(false);
    }

    /// As the broker has it now, which no gateway may know yet.
    pub(super) fn volume(&self) -> Volume {
        self.log.borrow().catalog.volumes.get(&VOLUME).expect("it is never deleted").clone()
    }

    /// Waits for the next attempt to change it.
    pub(super) async fn changed(&self) {
        self.on_change.notified().await;
    }

    async fn reach(&self) -> Option<Arc<Catalog>> {
        self.sim.sleep(self.sim.random.duration(LONGEST_PAUSE / 100)).await;
        (self.sim.now() >= self.back_at.get()).then(|| self.log.borrow().catalog.clone())
    }

    /// Returns whether the broker has acknowledged the change.
    pub(super) async fn apply(&self, change: Change) -> bool {
        let Some(old) = self.reach().await else { return false };
        let Some(new) = changed(&old, &change).map(Arc::new) else { return false };
        let (log, entry) = self.log.borrow().followed_by(&self.keys, new.clone()).expect("the log is short");
        let (random, mut stored) = (&self.sim.random, self.stored.borrow_mut());
        let (crashes, start) = (self.may_crash.get() && random.one_in(4), stored.len());
        // The steps are: append the entry, count it in the header, and erase the keys that it has destroyed.
        let is_torn = crashes && random.one_in(2);
        stored.extend(&entry);
        if is_torn {
            let tear = start + entry.len() * random.index(8) / 8;
            if random.one_in(2) { stored.truncate(tear) } else { stored[tear..].fill(0) }
        } else {
            if !crashes || random.one_in(2) {
                stored[..log.header().len()].copy_from_slice(&log.header());
            }
            for place in log.unerased.iter().filter(|_| !crashes || random.one_in(2)) {
                stored[usize::try_from(place.start).expect("it is in memory")..][..place.clone().count()]
                    .fill(0);
            }
        }
        drop(stored);
        self.on_change.notify_waiters();
        note!(self.sim, "broker: a change of the catalog, with (crash, tear) {:?}", (crashes, is_torn));
        if crashes {
            self.sim.count(Event::CatalogCrash);
            self.restart(if is_torn { &old } else { &new });
        } else {
            self.sim.count(Event::CatalogChange);
            self.log.replace(log.erased());
        }
        !crashes
    }

    fn restart(&self, expected: &Catalog) {
        let log = CatalogLog::open(&self.keys, &self.stored.borrow(), 0);
        let Some(log) = log.ok().filter(|log| *log.catalog == *expected) else {
            return self
                .sim
                .fail("a lost catalog: the log does not open as its last whole change left it".into());
        };
        if log.needs_rewrite || !log.unerased.is_empty() {
            let (log, stored) = CatalogLog::whole(&self.keys, log.catalog).expect("a new log opens");
            self.stored.replace(stored);
            self.log.replace(log);
        } else {
            self.log.replace(log);
        }
        self.back_at.set(self.sim.now() + self.sim.random.duration(LONGEST_PAUSE));
    }

    /// The gateway's next view, made from `known` and an update, with its volume's keys. Absent while the broker is down.
    pub(super) async fn fetch(&self, known: Option<&View>) -> Option<(View, VolumeKeys)> {
        let catalog = self.reach().await?;
        let gateway = catalog.admit(&DEPLOYMENT.gateway).expect("it is never revoked");
        let next = known.map_or_else(|| catalog.view(&gateway), |known| catalog.view_after(&gateway, known));
        let view =
            ViewUpdate::between(known, &next).apply_to(known).filter(|view| *view == catalog.view(&gateway));
        if view.is_none() {
            self.sim.fail("a wrong view: an update has not led to what the catalog shows".into());
        }
        let (_, keys) = catalog.keys_for(&gateway, VOLUME).expect("it stays attached");
        let stand_in = |(generation, key): &(u8, Key)| {
            let mut stand_ins = self.stand_ins.borrow_mut();
            (
                *generation,
                Key::from_bytes(stand_ins.entry(*key.expose()).or_insert_with(|| self.sim.random.bytes())),
            )
        };
        Some((view?, VolumeKeys::new(keys.current(), keys.generations().iter().map(stand_in).collect())?))
    }
}
