//! The real catalog and real labels, under a broker that is slow, goes down, and comes back from an old backup.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use hazel_catalog::label::{self, Head};
use hazel_catalog::{Attachment, Catalog, Change, DiskCopy, Label, Limits, Recipients, Settings, Volume};
use hazel_control::{Fingerprint, Peer};
use hazel_core::{DeviceId, SECTOR_SIZE};
use hazel_link::Hello;
use hazel_service::Failure;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use crate::cluster::catalog::{DEPLOYMENT, VOLUME, name};
use crate::executor::{Owner, Sim, note};
use crate::totals::Event;

const LATENCY: Duration = Duration::from_millis(20);
const LONGEST_OUTAGE: Duration = Duration::from_secs(8);

pub(super) fn disk_id(member: usize) -> DeviceId {
    DeviceId::from_bytes([u8::try_from(member + 1).expect("there are few"); 16])
}

fn gateway(number: usize) -> &'static Peer {
    [&DEPLOYMENT.gateway, &DEPLOYMENT.standby][number]
}

pub(super) struct SimBroker {
    sim: Rc<Sim>,
    catalog: RefCell<Catalog>,
    /// Each state that it has been in.
    backups: RefCell<Vec<Catalog>>,
    labels: RefCell<BTreeMap<usize, Label>>,
    /// Each list of current copies that it has had.
    pub(super) lists: RefCell<Vec<Vec<DiskCopy>>>,
    back_at: Cell<Duration>,
    may_fail: Cell<bool>,
    /// How often it was restored. A call to the lost broker never reaches the new one.
    restores: Cell<u64>,
    on_change: Notify,
}

impl SimBroker {
    pub(super) fn new(sim: Rc<Sim>, disks: usize, (stripes, copies): (u64, u64), sectors: u64) -> Rc<Self> {
        let broker = Rc::new(Self {
            sim,
            catalog: DEPLOYMENT.empty.clone().into(),
            backups: RefCell::default(),
            labels: RefCell::default(),
            lists: RefCell::default(),
            back_at: Cell::default(),
            may_fail: true.into(),
            restores: Cell::default(),
            on_change: Notify::new(),
        });
        let add = |disk| Change::AddDevice { id: disk_id(disk), name: Some(name(disk)) };
        let attach = |number, id| Change::Attach {
            volume: VOLUME,
            attachment: Attachment {
                id,
                standby: number > 0,
                ..Attachment::new(gateway(number).key(), false, Vec::new())
            },
            takeover: false,
        };
        let create = Change::CreateVolume {
            id: VOLUME,
            name: name("volume"),
            size: sectors * SECTOR_SIZE as u64,
            settings: Settings::default(),
            disks: (0..stripes * copies).map(name).collect(),
            copies: copies.try_into().expect("there are few"),
        };
        let tenant = Change::CreateTenant {
            name: name("tenant"),
            key: DEPLOYMENT.tenant.key(),
            limits: Limits::default(),
        };
        for change in (0..disks).map(add).chain([tenant, create, attach(0, 0), attach(1, 1 << 32)]) {
            broker.change(None, &change).expect("it is allowed");
        }
        broker.backups.replace(vec![broker.catalog.borrow().clone()]);
        broker
    }

    pub(super) fn volume(&self) -> Volume {
        self.catalog.borrow().volumes.get(&VOLUME).expect("it is never deleted").clone()
    }

    /// The number of the gateway that is active.
    pub(super) fn active(&self) -> usize {
        usize::from(self.volume().is_served_by(gateway(1).key()))
    }

    /// Whether the second gateway has ever been the active one.
    pub(super) fn has_changed_hands(&self) -> bool {
        let was_active = |it: &Catalog| it.volumes.iter().any(|volume| volume.is_served_by(gateway(1).key()));
        self.backups.borrow().iter().any(was_active)
    }

    pub(super) fn attachment(volume: &Volume, number: usize) -> &Attachment {
        volume.attachment_to(gateway(number).key()).expect("it stays attached")
    }

    pub(super) fn changed(&self) -> Notified<'_> {
        self.on_change.notified()
    }

    fn is_up(&self) -> bool {
        self.sim.now() >= self.back_at.get()
    }

    pub(super) fn stop_failing(&self) {
        self.may_fail.set(false);
    }

    pub(super) fn go_down(&self) {
        self.back_at.set(self.sim.now() + self.sim.random.duration(LONGEST_OUTAGE));
    }

    pub(super) fn restore(&self) {
        let mut old = self.sim.random.pick(&self.backups.borrow());
        note!(self.sim, "broker: is restored");
        self.sim.count(Event::CatalogRestored);
        self.restores.update(|count| count + 1);
        old.start_recovery(None);
        self.catalog.replace(old);
        self.on_change.notify_waiters();
    }

    fn now_micros(&self) -> u64 {
        (1 << 50) + self.sim.tick()
    }

    fn store(&self, new: Catalog) {
        if let Some(Volume { placement, .. }) = new.volumes.get(&VOLUME) {
            let (list, mut lists): (Vec<_>, _) = (
                placement.copies.iter().copied().filter(DiskCopy::is_current).collect(),
                self.lists.borrow_mut(),
            );
            if lists.last() != Some(&list) {
                note!(self.sim, "broker: now has {placement:?}");
                lists.push(list);
            }
        }
        self.backups.borrow_mut().push(new.clone());
        self.catalog.replace(new);
        self.on_change.notify_waiters();
    }

    /// Makes a gateway's change, or else that of whoever is to make it.
    fn change(&self, by_gateway: Option<usize>, change: &Change) -> Result<(), Failure> {
        let author = match (by_gateway, change) {
            (Some(number), _) => gateway(number),
            (_, Change::CreateTenant { .. } | Change::DrainDevice { .. } | Change::ClearDevice { .. }) => {
                &DEPLOYMENT.admin
            }
            (_, Change::AddDevice { .. } | Change::ConfirmFreed { .. }) => &DEPLOYMENT.server,
            _ => &DEPLOYMENT.tenant,
        };
        let old = self.catalog.borrow().clone();
        let mut new = old.clone();
        let outcome = new.apply(&old.admit(author)?, change);
        note!(self.sim, "broker: answers {change:?} of gateway {by_gateway:?} with {outcome:?}");
        outcome?;
        if new != old {
            new.count_change(&old, self.now_micros());
            self.store(new);
            match change {
                Change::RemoveCopy { .. } => self.sim.count(Event::CopyRemoved),
                Change::ReplaceCopy { .. } => self.sim.count(Event::CopyReplaced),
                Change::TakeOver { .. } => self.sim.count(Event::Takeover),
                _ => {}
            }
        }
        Ok(())
    }

    async fn reach(&self) -> Result<(), Failure> {
        self.sim.sleep(self.sim.random.duration(LATENCY)).await;
        self.is_up().then_some(()).ok_or_else(|| Failure::new("the broker is down"))
    }

    /// A call that fails may have landed, or may yet.
    pub(super) async fn apply(
        self: &Rc<Self>,
        by_gateway: Option<usize>,
        change: Change,
    ) -> Result<(), Failure> {
        self.reach().await?;
        if !self.may_fail.get() || !self.sim.random.one_in(8) {
            return self.change(by_gateway, &change);
        }
        let (broker, restores) = (self.clone(), self.restores.get());
        self.sim.spawn(Owner::Nobody, async move {
            broker.sim.sleep(LONGEST_OUTAGE / (1 << broker.sim.random.within(0..12))).await;
            if broker.restores.get() == restores && broker.may_fail.get() {
                drop(broker.change(by_gateway, &change));
            }
        });
        Err(Failure::new("the broker does not answer"))
    }

    /// The volume, and whether this gateway would get its keys.
    pub(super) async fn fetch(&self, number: usize) -> Result<(Volume, bool), Failure> {
        self.reach().await?;
        let catalog = self.catalog.borrow();
        Ok((self.volume(), catalog.keys_for(&catalog.admit(gateway(number))?, VOLUME).is_ok()))
    }

    /// Whom a server takes a hello to be from, if it lets that in. It asks the broker only about a new writer.
    pub(super) fn admit(&self, disk: DeviceId, hello: &mut Hello) -> Option<Fingerprint> {
        hello.hosts = hello.hosts.checked_against(self.volume().placement.is_behind_on(disk));
        let number = usize::try_from(hello.hosts.boot - 1).expect("it is small");
        let machine = Fingerprint([u8::from(number == 0); 32]);
        (hello.resume.is_some() || self.is_up() && self.active() == number).then_some(machine)
    }

    /// What a server and the broker do about a disk's label. Returns false if that has to be tried again.
    pub(super) fn show_label(&self, member: usize) -> bool {
        if !self.is_up() {
            return false;
        }
        let (device, mut labels, old) =
            (disk_id(member), self.labels.borrow_mut(), self.catalog.borrow().clone());
        let (label, key, mut new) = (labels.entry(member).or_default(), old.label_key(), old.clone());
        let head = Head::open(&key, device, &label.head);
        let news = head.as_ref().filter(|head| old.is_news(device, head.edition));
        if news.is_some() || old.awaited().any(|it| it.id == device) {
            let news = news.map(|head| (head.edition, head.open_body(&key, label).expect("it is genuine")));
            new.hear(device, &[VOLUME], news);
            new.count_merge(self.now_micros());
        } else if let Some(newer) = label::issue(&old, device, Recipients::default(), head.as_ref()) {
            *label = newer;
            // The server shows it at once, unless it dies first.
            if self.may_fail.get() && self.sim.random.one_in(8) {
                return false;
            }
            drop(labels);
            return self.show_label(member);
        } else if !old.awaiting_label(device).is_empty() {
            new.confirm_label(device, &old.awaiting_label(device));
            new.count_change(&old, self.now_micros());
        } else if old.awaited().next().is_none() && old.device(device).is_ok_and(|it| !it.vacated.is_empty())
        {
            return self.change(None, &Change::ConfirmFreed { device, volumes: vec![VOLUME] }).is_ok();
        } else {
            return true;
        }
        self.store(new);
        true
    }
}
