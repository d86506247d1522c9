//! `hazel-local` as a process: for each volume and worker, the stack that tenants use.

use std::cell::{Cell, OnceCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hazel_buf::{Buf, SharedBuf};
use hazel_control::Fingerprint;
use hazel_core::{Clock, FlushMark, IoError, Key, Protection, Seal, SealedDevice, VolumeKeys, WriterId};
use hazel_link::{Refusal, VolumeFacts};
use hazel_local::{LeasePool, Resending, Sealing, Secrets, Uplink, VolumeFailure};
use hazel_remote::Direct;

use crate::anchor::SimAnchor;
use crate::checker::RecordingCipher;
use crate::disk::SimDisk;
use crate::executor::{Owner, VirtualClock, note};
use crate::network::{SimDialer, SimTicket};
use crate::plan::DEVICE;
use crate::tenant::Tenant;
use crate::world::World;

/// The key of the one machine that gateways run on.
pub(crate) const MACHINE: Fingerprint = Fingerprint([1; 32]);

const STOP_STEP: Duration = Duration::from_secs(3);

pub(crate) type Stack = Sealing<Hop, RecordingCipher, VirtualClock>;

pub(crate) struct Gateway {
    writer: WriterId,
    leases: Arc<LeasePool>,
    /// For each volume that is being served, a stack for each worker.
    volumes: Vec<OnceCell<Vec<Rc<Stack>>>>,
    /// Whether it has given a volume up, as it was allowed to.
    pub(crate) needs_restart: Cell<bool>,
    /// How many tenants have a request in flight or still to make.
    pub(crate) busy_tenants: Cell<u64>,
}

impl Gateway {
    /// A tenant on any one worker, if the volume is being served.
    pub(crate) fn tenant(&self, world: &Rc<World>, volume: usize) -> Option<Tenant> {
        let stack = world.sim.random.pick(self.volumes[volume].get()?);
        Some(Tenant { world: world.clone(), volume, stack })
    }
}

impl World {
    pub(crate) fn start_gateway(self: &Rc<Self>) {
        if self.gateway.borrow().is_some() {
            return;
        }
        note!(self.sim, "gateway: starts");
        if self.plan.one_process {
            self.broker.start();
        }
        let gateway = Rc::new(Gateway {
            writer: WriterId::from_bytes(self.sim.random.bytes()),
            leases: Arc::default(),
            volumes: self.plan.volumes.iter().map(|_| OnceCell::new()).collect(),
            needs_restart: Cell::default(),
            busy_tenants: Cell::default(),
        });
        self.gateway.replace(Some(gateway.clone()));
        let leases = gateway.leases.clone();
        self.spawn(Owner::Gateway, async move |world| {
            leases.keep_filled(&world.broker, &world.clock()).await
        });
        for volume in 0..self.plan.volumes.len() {
            let gateway = gateway.clone();
            self.spawn(Owner::Gateway, async move |world| {
                if let Some(hops) = world.connect(&gateway, volume).await {
                    let stacks = hops.into_iter().map(|hop| Rc::new(world.stack(&gateway, volume, hop)));
                    gateway.volumes[volume].get_or_init(|| stacks.collect());
                    world.start_tenants(&gateway, volume).await;
                }
            });
        }
    }

    /// A way to the store for each worker.
    #[expect(clippy::arc_with_non_send_sync, reason = "workers share their uplink through an Arc")]
    async fn connect(self: &Rc<Self>, gateway: &Rc<Gateway>, volume: usize) -> Option<Vec<Hop>> {
        let (plan, spec) = (&self.plan, self.plan.volumes[volume].spec);
        if plan.one_process {
            let keeper = self.server.borrow().as_ref()?.serving.get()?.keeper.clone();
            let hop = |_| Hop::Direct(Direct::new(keeper.clone(), spec.id, self.clock(), plan.patience));
            return Some((0..plan.workers).map(hop).collect());
        }
        let facts = VolumeFacts { device: DEVICE, sectors: spec.sectors, protection: spec.protection };
        let uplink = Arc::new(Uplink::new(spec.id, facts, gateway.writer, plan.resend_budget, plan.patience));
        let (maintained, gateway) = (uplink.clone(), gateway.clone());
        self.spawn(Owner::Gateway, async move |world| {
            let failure = maintained.maintain(&SimDialer(world.clone()), &world.clock()).await;
            if failure != VolumeFailure::Refused(Refusal::WentBack) || !world.checker.may_fail_volume(volume)
            {
                world.sim.fail(format!("a false alarm: volume {volume} was given up: {failure}"));
            }
            gateway.needs_restart.set(true);
        });
        uplink.connected().await.ok()?;
        Some((0..plan.workers).map(|_| Hop::Link(Resending::new(uplink.clone(), self.clock()))).collect())
    }

    fn stack(&self, gateway: &Gateway, volume: usize, hop: Hop) -> Stack {
        let spec = self.plan.volumes[volume].spec;
        let secrets = (spec.protection != Protection::None).then(|| {
            let key = Key::from_bytes(&[spec.id.to_bytes()[0]; 32]);
            let keys = VolumeKeys::new(0, vec![(0, key)]).expect("the current generation has a key");
            Arc::new(Secrets::new(keys, gateway.leases.clone()))
        });
        let cipher = RecordingCipher(self.checker.secrecy.clone());
        Sealing::new(hop, cipher, secrets, self.clock(), self.plan.patience)
    }

    pub(crate) fn end_gateway(&self) {
        self.sim.kill(Owner::Gateway);
        if self.gateway.take().is_some() {
            self.checker.gateway_died();
        }
    }

    /// What the process does on SIGTERM, before it ends. Tenants that still write make that harder.
    pub(crate) async fn wind_down_gateway(self: &Rc<Self>) {
        let Some(gateway) = self.gateway.borrow().clone() else { return };
        for tenant in (0..self.plan.volumes.len()).filter_map(|volume| gateway.tenant(self, volume)) {
            self.spawn(Owner::Gateway, async move |_| _ = tenant.flush().await);
        }
        let _ = self.clock().timeout(STOP_STEP, gateway.leases.close(&self.broker)).await;
    }
}

/// The way from `hazel-local` to the store.
pub(crate) enum Hop {
    Link(Resending<SimTicket, VirtualClock>),
    Direct(Direct<SimDisk, SimAnchor, VirtualClock>),
}

impl SealedDevice for Hop {
    async fn read(&self, first: u64, seals: &mut [Seal]) -> Result<Buf, IoError> {
        match self {
            Self::Link(hop) => hop.read(first, seals).await,
            Self::Direct(hop) => hop.read(first, seals).await,
        }
    }

    async fn write(&self, first: u64, data: SharedBuf, seals: &[Seal]) -> Result<(), IoError> {
        match self {
            Self::Link(hop) => hop.write(first, data, seals).await,
            Self::Direct(hop) => hop.write(first, data, seals).await,
        }
    }

    async fn deallocate(&self, sectors: Range<u64>) -> Result<(), IoError> {
        match self {
            Self::Link(hop) => hop.deallocate(sectors).await,
            Self::Direct(hop) => hop.deallocate(sectors).await,
        }
    }

    async fn flush(&self) -> Result<FlushMark, IoError> {
        match self {
            Self::Link(hop) => hop.flush().await,
            Self::Direct(hop) => hop.flush().await,
        }
    }
}
