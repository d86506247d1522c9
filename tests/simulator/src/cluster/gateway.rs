//! The gateway of a cluster: the daemon's own layers, kept as the catalog lists their volume.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hazel_catalog::{Change, Limits, Volume};
use hazel_local::{LeasePool, Sealing, Secrets, SharedState, Striped, VolumeHandle};

use super::catalog::VOLUME;
use super::{Cluster, LONGEST_PAUSE};
use crate::checker::RecordingCipher;
use crate::executor::{Owner, VirtualClock};
use crate::gateway::PathToStore;
use crate::totals::Event;

pub(super) type Handle = VolumeHandle<Sealing<Striped<PathToStore>, RecordingCipher, VirtualClock>>;

#[derive(Default)]
pub(super) struct Gateway {
    /// One for each worker, once the volume is served.
    pub(super) handles: OnceCell<Vec<Rc<Handle>>>,
    /// How many hosts have a request in flight or still to make.
    pub(super) busy_hosts: Cell<u64>,
    /// The tick from which the volume has been strict, if it is.
    pub(super) strict_since: Cell<Option<u64>>,
    /// The limits in force, since when, and what they have let through.
    pub(super) admitted: Cell<(Limits, Duration, Limits)>,
    key_revision: Cell<u64>,
}

impl Cluster {
    pub(super) fn start_gateway(self: &Rc<Self>) {
        if self.gateway.borrow().is_some() {
            return;
        }
        let (gateway, leases) = (Rc::<Gateway>::default(), Arc::<LeasePool>::default());
        self.gateway.replace(Some(gateway.clone()));
        let filled = leases.clone();
        self.members[0].spawn(Owner::Gateway, async move |world| {
            filled.keep_filled(&world.broker, &world.clock()).await
        });
        self.spawn(Owner::Gateway, async move |cluster| cluster.serve(&gateway, leases).await);
    }

    pub(super) fn end_gateway(&self) {
        self.members.iter().for_each(|member| member.end_gateway());
        self.gateway.take();
    }

    async fn serve(self: &Rc<Self>, gateway: &Rc<Gateway>, leases: Arc<LeasePool>) {
        let connect = async |member: &Rc<crate::world::World>| member.connect(&member.new_gateway(), 0).await;
        let paths = futures_util::future::join_all(self.members.iter().map(connect)).await;
        let mut paths: Vec<_> =
            paths.into_iter().map(|paths| paths.expect("a link always connects in the end")).collect();
        let (mut view, keys) = loop {
            if let Some(first) = self.catalog.fetch(None).await {
                break first;
            }
        };
        let volume = view.volume(VOLUME).expect("it stays attached");
        assert_eq!((volume.settings.protection, volume.sectors()), (self.protection, self.sectors()));
        let (secrets, state) =
            (Arc::new(Secrets::new(keys, leases)), Arc::new(SharedState::new(volume.name.clone(), false)));
        self.configure(gateway, &state, volume);
        let (first, plan) = (&self.members[0], self.plan());
        let handle = |_| {
            let device = Striped::new(paths.iter_mut().filter_map(Vec::pop).collect());
            let cipher = RecordingCipher(first.checker.secrecy.clone());
            let sealing = Sealing::new(device, cipher, Some(secrets.clone()), first.clock(), plan.time_limit);
            Rc::new(VolumeHandle::new(sealing, state.clone()))
        };
        let handles: Vec<_> = (0..plan.workers).map(handle).collect();
        gateway.handles.get_or_init(|| handles);
        self.start_hosts(gateway);
        loop {
            while self.catalog.volume() == *view.volume(VOLUME).expect("it stays attached") {
                self.catalog.changed().await;
            }
            self.sim.sleep(self.sim.random.duration(LONGEST_PAUSE)).await;
            let Some((next, keys)) = self.catalog.fetch(Some(&view)).await else { continue };
            view = next;
            secrets.replace(Some(keys));
            self.configure(gateway, &state, view.volume(VOLUME).expect("it stays attached"));
        }
    }

    fn configure(&self, gateway: &Gateway, state: &SharedState, volume: &Volume) {
        state.configure(volume);
        gateway.key_revision.set(volume.keys.revision);
        gateway
            .strict_since
            .update(|since| since.or(Some(self.sim.tick())).filter(|_| volume.settings.strict));
        if gateway.admitted.get().0 != volume.limits {
            gateway.admitted.set((volume.limits, self.sim.now(), Limits::default()));
        }
    }

    /// What `hazelctl volume reseal` does. Returns whether the old keys are destroyed.
    pub(super) async fn reseal(&self) -> bool {
        let (volume, gateway) = (self.catalog.volume(), self.gateway.borrow().clone());
        let handles = gateway
            .as_ref()
            .filter(|it| it.key_revision.get() == volume.keys.revision)
            .and_then(|it| it.handles.get());
        let (Some([handle, ..]), mut next) = (handles.map(Vec::as_slice), Some(0)) else { return false };
        while let Some(offset) = next {
            let Ok(step) = Box::pin(handle.reseal(offset)).await else { return false };
            next = step.next_offset;
        }
        let (revision, attachment) = (volume.keys.revision, volume.attachments[0].id);
        let is_retired =
            self.catalog.apply(Change::RetireKeys { volume: VOLUME, revision, attachment }).await;
        if is_retired && volume.keys.generations.len() > 1 {
            self.sim.count(Event::KeyRetired);
        }
        is_retired
    }
}
