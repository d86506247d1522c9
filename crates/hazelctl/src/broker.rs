//! Reaching the broker's catalog: through the broker while it runs, and directly while it does not.

use std::path::Path;

use hazel_control::{Broker, Caller, HostLists, Role, Volume};
use hazel_core::VolumeId;
use hazel_kbs::{CatalogFile, StoreError};
use hazel_nvmf::Nqn;
use hazel_nvmf::target::HostRule;
use hazel_service::Failure;

use crate::admin;

pub(crate) enum Catalog {
    Served(Broker),
    Locked(CatalogFile),
}

impl Catalog {
    pub(crate) async fn reach(dir: &Path, config: &hazel_kbs::Config) -> Result<Self, Failure> {
        let store = &config.store;
        let mut silence = None;
        // Without a catalog there is no socket, and opening the store says what is wrong.
        if let Ok(socket) = hazel_kbs::operators_socket(store) {
            let broker = Broker::on_socket(&socket, &admin::identity(dir)?)?;
            match broker.ping().await {
                Ok(()) => return Ok(Self::Served(broker)),
                // Anyone can take the socket's name, so even a refusal does not show that the broker runs.
                Err(error) => silence = Some(error),
            }
        }
        match (CatalogFile::lock(config), silence) {
            (Err(StoreError::Lock(_)), Some(error)) => {
                Err(Failure::new(error).context(format!("{store:?} is in use")))
            }
            (outcome, _) => Ok(Self::Locked(outcome?)),
        }
    }

    pub(crate) async fn volumes(&self) -> Result<Vec<Volume>, Failure> {
        match self {
            Self::Served(broker) => Ok(broker.volumes().await?),
            Self::Locked(file) => Ok(file.volumes()),
        }
    }

    pub(crate) async fn hosts(&self) -> Result<HostLists, Failure> {
        match self {
            Self::Served(broker) => {
                broker.hosts(None).await?.ok_or_else(|| Failure::new("the broker sent no hosts"))
            }
            Self::Locked(file) => Ok(file.hosts()),
        }
    }

    pub(crate) async fn set_host(
        &mut self,
        volume: VolumeId,
        host: &Nqn,
        rule: Option<&HostRule>,
    ) -> Result<(), Failure> {
        match self {
            Self::Served(broker) => Ok(broker.set_host(volume, host, rule).await?),
            Self::Locked(file) => {
                Ok(file.set_host(Caller::here(Role::Admin), volume, host.clone(), rule.cloned())?)
            }
        }
    }
}
