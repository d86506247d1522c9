//! What the daemon does for a volume's [`Keeper`](crate::Keeper).

use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use hazel_catalog::{Attachment, Change, Placement};
use hazel_core::{Clock, DeviceId, VolumeId};
use hazel_link::{Hosts, VolumeFacts};
use hazel_service::{BootId, Failure, OrLog};
use tokio::time::{Instant, timeout};

use crate::stack::Stack;
use crate::volumes::{Entry, Served, Volumes};
use crate::{Connected, Connector, Job, Problem, Site, Step};

/// How long a snapshot may take to be served, before the work that needs it says why it waits.
const OPEN_TIME: Duration = Duration::from_secs(10);

/// One attachment, with all that its keeper needs. It needs a tokio runtime.
pub(crate) struct GatewaySite<'a, C: Connector> {
    pub(crate) volumes: &'a Volumes<C::Device>,
    pub(crate) connector: &'a C,
    pub(crate) entry: &'a Entry<C::Device>,
    pub(crate) served: &'a Served<C::Device>,
}

impl<C: Connector> Clock for GatewaySite<'_, C> {
    fn now(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed()
    }

    fn sleep(&self, duration: Duration) -> impl Future<Output = ()> {
        tokio::time::sleep(duration)
    }
}

impl<C: Connector> GatewaySite<'_, C> {
    pub(crate) fn hosts(&self, accepts_loss: bool) -> Result<Hosts, Failure> {
        let ([a, b, c, d, ..], settings) = (BootId::current()?.0, self.entry.volume.borrow().settings);
        // A standby's hosts outlive this machine.
        let has_standby = self.served.common.standby.has_partner.load(Ordering::SeqCst);
        Ok(Hosts {
            boot: u32::from_le_bytes([a, b, c, d]),
            are_local: self.volumes.config().serves_only_this_machine() && !has_standby,
            accept_loss: settings.strict || settings.read_only || accepts_loss,
            is_behind: false,
        })
    }

    /// Commands share such an attachment, and the first that is done ends it. So each step attaches it again if need be.
    async fn open_snapshot(&self, id: VolumeId) -> Result<Stack<C::Device>, Failure> {
        let listed = || self.volumes.entries.lock().get(&id).filter(|it| !it.stop.is_requested()).cloned();
        if listed().is_none() {
            let attachment = Attachment {
                automatic: true,
                ..Attachment::new(self.volumes.watcher.key(), false, self.entry.attachment.servers.clone())
            };
            self.apply(Change::Attach { volume: id, attachment, takeover: false }).await?;
            self.refresh().await?;
        }
        let entry = listed().ok_or_else(|| Failure::new("a snapshot has yet to be attached"))?;
        timeout(OPEN_TIME, entry.until(|it| !it.is_waiting())).await.or_log("open a snapshot in time");
        let cannot = |cause| Failure::new(format!("it needs snapshot {:?}: {cause}", entry.volume().name));
        Ok(entry.served().map_err(cannot)?.stack.clone())
    }
}

impl<C: Connector> Site for GatewaySite<'_, C> {
    type Link = Connected<C::Device>;

    fn placement(&self) -> Placement {
        self.entry.volume.borrow().placement.clone()
    }

    async fn placement_changed(&self, known: &Placement) {
        let mut changes = self.entry.volume.subscribe();
        while changes.borrow_and_update().placement == *known {
            hazel_service::changed(&mut changes).await;
        }
    }

    fn snapshots(&self) -> Vec<(VolumeId, Placement)> {
        let (view, volume) = (self.volumes.watcher.view().unwrap_or_default(), self.entry.volume.borrow());

        let finished = view.snapshots_of(&volume).filter(|it| it.taken_at().is_some());
        finished.map(|it| (it.id, it.placement.clone())).collect()
    }

    async fn refresh(&self) -> Result<(), Failure> {
        let outcome = self.volumes.watcher.refresh().await.map(|_| self.volumes.conform());
        if self.entry.stop.is_requested() {
            std::future::pending::<()>().await;
        }
        Ok(outcome?)
    }

    async fn apply(&self, change: Change) -> Result<(), Failure> {
        Ok(self.volumes.watcher.broker().apply([change]).await?)
    }

    async fn connect(
        &self,
        device: DeviceId,
        is_last_resort: &dyn Fn() -> bool,
        waiting: &dyn Fn(Problem),
    ) -> Result<Self::Link, Failure> {
        let (volume, hosts) = (self.entry.volume(), self.hosts(false)?);
        let facts = VolumeFacts {
            device,
            sectors: volume.sectors_per_device(),
            protection: volume.settings.protection,
        };
        let accepts_loss = || self.entry.accepts_loss.load(Ordering::SeqCst) && is_last_resort();
        let is_behind = volume.placement.is_behind_on(device);
        let hosts = || Hosts { is_behind, ..self.hosts(accepts_loss()).unwrap_or(hosts) };
        self.connector.connect(&volume, facts, &hosts, waiting).await
    }

    async fn run(&self, job: Job, snapshot: Option<VolumeId>) -> Result<Step, Failure> {
        let snapshot = match snapshot {
            Some(id) => Some(self.open_snapshot(id).await?),
            None => None,
        };
        let stack = Arc::clone(&self.served.stack);
        let work = async move || stack.get().run(job, snapshot.map(|it| it.get()).as_deref()).await;
        Ok(self.volumes.workers[0].spawn(work).await??)
    }

    async fn release(&self, snapshot: VolumeId) {
        let entry = self.volumes.entries.lock().get(&snapshot).cloned();
        if let Some(entry) = entry.filter(|it| it.attachment.automatic) {
            self.apply(Change::Detach { volume: snapshot, attachment: entry.attachment.id })
                .await
                .or_log("detach a snapshot");
        }
    }
}
