//! Keeps each volume's hosts as the broker lists them.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use hazel_control::{Broker, BrokerError};
use hazel_core::VolumeId;
use hazel_nvmf::target::{Access, HostRule, Others, Subsystem};
use tokio::sync::Mutex;

use crate::Config;

const INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Doorkeeper {
    broker: Broker,
    /// From the settings. The broker's rule for a host comes first.
    configured: Access,
    /// Held while the broker is asked, so that an older answer cannot overwrite a newer one.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    subsystems: Vec<(VolumeId, Arc<Subsystem>)>,
    revision: Option<u64>,
    has_hosts: bool,
}

impl Doorkeeper {
    pub(crate) fn new(config: &Config, broker: Broker) -> Self {
        let others = if config.allow_any_host { Others::Served } else { Others::OnLoopback };
        let named = Access::only(config.allowed_hosts.iter().map(|host| host.nqn().clone()));
        Self { broker, configured: Access { others, ..named }, state: Mutex::default() }
    }

    /// Takes charge of these subsystems, from the next reload on.
    pub(crate) async fn guard(&self, subsystems: impl Iterator<Item = (VolumeId, Arc<Subsystem>)>) {
        *self.state.lock().await = State { subsystems: subsystems.collect(), ..State::default() };
    }

    /// Whether any host is allowed by name.
    pub(crate) async fn has_hosts(&self) -> bool {
        self.state.lock().await.has_hosts
    }

    /// Returns once the broker's rules are in force.
    pub(crate) async fn reload(&self) -> Result<(), BrokerError> {
        let mut state = self.state.lock().await;
        if state.subsystems.is_empty() {
            return Ok(());
        }
        let Some(mut lists) = self.broker.hosts(state.revision).await? else { return Ok(()) };
        let mut has_hosts = false;
        for (volume, subsystem) in &state.subsystems {
            let mut access = self.configured.clone();
            access.hosts.extend(lists.by_volume.remove(volume).unwrap_or_default());
            has_hosts |= access.hosts.values().any(|rule| *rule != HostRule::Denied);
            subsystem.set_access(access);
        }
        (state.revision, state.has_hosts) = (Some(lists.revision), has_hosts);
        Ok(())
    }

    /// Waits until nothing that a host asked for before it was cut off can still happen.
    pub(crate) async fn drained(&self) {
        let drains: Vec<_> = self.state.lock().await.subsystems.iter().map(|(_, it)| it.drained()).collect();
        join_all(drains).await;
    }

    pub(crate) fn serves_any_host(&self) -> bool {
        self.configured.others == Others::Served
    }

    /// Reloads for ever. While the broker is away, the last rules stand.
    pub(crate) async fn follow<T>(&self) -> T {
        let mut was_current = true;
        loop {
            tokio::time::sleep(INTERVAL).await;
            let outcome = self.reload().await;
            match &outcome {
                Err(error) if was_current => tracing::warn!(%error, "changes of hosts cannot take hold"),
                Ok(()) if !was_current => tracing::info!("the hosts are up to date again"),
                _ => {}
            }
            was_current = outcome.is_ok();
        }
    }
}
