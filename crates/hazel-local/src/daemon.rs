//! The gateway as a daemon of its own.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use hazel_control::{Broker, Follower, Identity, Role, Volume};
use hazel_core::{DeviceId, WriterId};
use hazel_link::VolumeFacts;
use hazel_nvmf::host;
use hazel_rt::Worker;
use hazel_service::{Failure, Shutdown, WorkerClock};

use crate::dial::{NvmeDialer, Turns};
use crate::ports::transport_of;
use crate::{Config, Connected, Connector, Ports, Resending, Uplink};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// Waits for the other two services, prints `ready`, and serves until `shutdown`. It needs a tokio runtime.
pub async fn run(config: &Config, shutdown: &Shutdown) -> Result<(), Failure> {
    if let Some(remote) = &config.remote {
        remote.check_transport().map_err(Failure::usage)?;
        transport_of(remote)
            .check()
            .map_err(|error| Failure::new(error).context(format!("cannot use {remote}")))?;
    }
    let identity = Identity::load(&config.identity, Role::Local)?;
    identity.check_unexpired()?;
    let follower = Follower::new(Broker::remote(&config.kbs, &identity).map_err(Failure::usage)?, identity);
    let ports = Ports::open(config)?;
    let network = Network {
        config,
        follower: follower.clone(),
        thread: Worker::start("hazel-link")?,
        turns: RefCell::default(),
    };
    crate::serve(config, follower, ports, &network, shutdown).await
}

struct Network<'a> {
    config: &'a Config,
    follower: Arc<Follower>,
    /// Handshakes and resends run here, so that they never hold up a tenant's keep-alives.
    thread: Worker,
    turns: RefCell<BTreeMap<DeviceId, Turns>>,
}

struct CloseOnDrop(Arc<Uplink<host::Ticket>>);

impl CloseOnDrop {
    fn problem(&self) -> Option<String> {
        self.0.problem()
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Connector for Network<'_> {
    type Device = Resending<host::Ticket, WorkerClock>;

    async fn connect(
        &self,
        volume: &Volume,
        expected: VolumeFacts,
        waiting: &dyn Fn(String),
    ) -> Result<Connected<Self::Device>, Failure> {
        let (config, device) = (self.config, expected.device);
        let budget = usize::try_from(config.resend_budget.bytes()).unwrap_or(usize::MAX);
        let uplink = Uplink::new(volume.id, expected, WriterId::random(), budget, config.patience());
        let is_shared = volume.attachment_to(self.follower.key()).is_some_and(|attachment| attachment.shared);
        let uplink = Arc::new(if is_shared { uplink.shared() } else { uplink });
        let turns = self.turns.borrow_mut().entry(device).or_default().clone();
        let dialer =
            NvmeDialer { follower: self.follower.clone(), configured: config.remote.clone(), device, turns };
        let (maintained, name, guard) = (uplink.clone(), volume.name.clone(), CloseOnDrop(uplink.clone()));
        let failed = Shutdown::new();
        let failure_flag = failed.clone();
        drop(self.thread.handle().spawn(async move || {
            let failing = async {
                let failure = maintained.maintain(&dialer, &WorkerClock).await;
                tracing::error!(volume = ?name, "the volume has failed, and serves nothing until `hazelctl attach` or a restart: {failure}");
                failure_flag.request();
            };
            or(maintained.closed(), failing).await;
        }));
        loop {
            match tokio::time::timeout(PROGRESS_INTERVAL, uplink.connected()).await {
                Ok(outcome) => break outcome?,
                Err(_) => uplink.problem().into_iter().for_each(waiting),
            }
        }
        Ok(Connected {
            failed,
            kept_all: uplink.kept_all(),
            problem: Box::new(move || guard.problem()),
            open: Arc::new(move || Resending::new(uplink.clone(), WorkerClock)),
        })
    }
}
