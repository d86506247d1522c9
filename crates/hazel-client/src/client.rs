//! A connection to the broker in one credential's name, with what that may see of the catalog.

use hazel_catalog::{Change, Name, Refusal, Tenant, View, Volume};
use hazel_control::{Broker, BrokerError, Fingerprint, Identity, Role};
use hazel_core::VolumeId;
use hazel_service::{Address, Failure};

use crate::{CallError, Gateway};

type GatewayFinder = Box<dyn Fn(&Identity) -> Result<Option<Gateway>, Failure> + Send + Sync>;

/// Acts on a deployment as one admin or tenant.
pub struct Client {
    /// In whose name.
    pub identity: Identity,
    /// The broker.
    pub broker: Broker,
    /// The catalog as of its last change or [refresh](Self::refresh).
    pub view: View,
    /// The one volume that its view is limited to, if any.
    only_volume: Option<Name>,
    find_gateway: GatewayFinder,
}

impl Client {
    /// Connects to any one of a deployment's brokers.
    pub async fn connect(brokers: &[Address], identity: &Identity) -> Result<Self, Failure> {
        identity.check_usable()?;
        Ok(Self::over(Broker::remote(brokers, identity)?, identity, None).await?)
    }

    /// The same for a broker that is reached in another way.
    ///
    /// With `only_volume`, it sees only the volumes that this name or ID may mean, however large the catalog is.
    pub async fn over(
        broker: Broker,
        identity: &Identity,
        only_volume: Option<Name>,
    ) -> Result<Self, BrokerError> {
        let view = broker.view_of(only_volume.as_ref()).await?;
        Ok(Self {
            view,
            broker,
            identity: identity.clone(),
            only_volume,
            find_gateway: Box::new(|_| Ok(None)),
        })
    }

    /// Has it work with the gateway at this control address.
    #[must_use]
    pub fn with_gateway(mut self, address: &Address) -> Self {
        self.set_gateway(Some(Gateway::at(address, &self.identity)));
        self
    }

    /// Has it call `find` whenever it needs a gateway. If that fails, changes that need none are still stored.
    #[must_use]
    pub fn finding_gateway(
        self,
        find: impl Fn(&Identity) -> Result<Option<Gateway>, Failure> + Send + Sync + 'static,
    ) -> Self {
        Self { find_gateway: Box::new(find), ..self }
    }

    pub(crate) fn set_gateway(&mut self, gateway: Option<Gateway>) {
        self.find_gateway = Box::new(move |_| Ok(gateway.clone()));
    }

    /// Has it work with this gateway from now on.
    pub(crate) fn through(&mut self, gateway: &Gateway) -> &mut Self {
        self.set_gateway(Some(gateway.clone()));
        self
    }

    /// The gateway that it works with, if any.
    pub fn gateway(&self) -> Result<Option<Gateway>, Failure> {
        (self.find_gateway)(&self.identity)
    }

    pub(crate) fn needed_gateway(&self) -> Result<Gateway, Failure> {
        self.gateway()?.ok_or_else(Gateway::missing)
    }

    /// Fetches the catalog again.
    pub async fn refresh(&mut self) -> Result<(), Failure> {
        self.view = self.broker.view_of(self.only_volume.as_ref()).await?;
        Ok(())
    }

    /// Stores all of these changes, or none. Services follow within seconds.
    pub async fn apply(&mut self, changes: impl Into<Vec<Change>>) -> Result<(), Failure> {
        self.broker.apply(changes).await?;
        self.refresh().await
    }

    /// Has its gateway apply the stored changes now, if that runs. If it did, this returns whether it serves hosts that
    /// have no rule.
    pub async fn enforce(&self) -> Result<Option<bool>, Failure> {
        let context = "the change is stored, but the gateway has not applied it yet";
        let Some(gateway) = self.gateway().map_err(|failure| failure.context(context))? else {
            return Ok(None);
        };
        match gateway.refresh().await {
            Ok(serves_any_host) => Ok(Some(serves_any_host)),
            Err(CallError::NotRunning) => Ok(None),
            Err(cause) => Err(Failure::new(cause).context(context)),
        }
    }

    pub(crate) async fn apply_now(&mut self, change: Change) -> Result<(), Failure> {
        self.apply([change]).await?;
        self.enforce().await.map(drop)
    }

    /// The volume with this name, ID or `TENANT/VOLUME`.
    ///
    /// A tenant's own names come first. For others an ID does, and any other doubt is refused, so that no tenant can
    /// stand in for another's volume by the name that it gives its own.
    pub fn volume(&self, name: &Name) -> Result<Volume, Failure> {
        let (id, volumes) = (name.as_str().parse().ok(), self.view.volumes.iter());
        let own = volumes.clone().find(|it| it.name == *name && self.identity.role() == Role::Tenant);
        let by_id = volumes.clone().find(|it| [Some(it.id), Some(it.public_id())].contains(&id));
        let mut named = volumes.filter(|it| it.name == *name || it.full_name() == name.as_str());
        match (own.or(by_id), named.next(), named.next()) {
            (Some(volume), ..) | (None, Some(volume), None) => Ok(volume.clone()),
            (None, None, _) => {
                Err(Failure::usage(Refusal::not_found(format!("there is no volume {name:?}"))))
            }
            _ => Err(Failure::usage(format!(
                "several volumes are called {name:?}; give TENANT/VOLUME, or an ID from `hazelctl volume list`"
            ))),
        }
    }

    pub(crate) fn volume_by_id(&self, id: VolumeId) -> Result<Volume, Refusal> {
        self.view.volume(id).cloned().ok_or_else(|| Refusal::not_found(format!("there is no volume {id}")))
    }

    /// The tenant whose credential this is.
    pub fn tenant(&self) -> Option<&Tenant> {
        self.view.tenants.iter().find(|tenant| tenant.key == self.identity.public_key().fingerprint())
    }

    /// Whether a volume has a key that a loss of the broker's store would take with it.
    pub async fn needs_backup(&self, volume: VolumeId) -> Result<bool, Failure> {
        Ok(self.broker.unsaved_volumes().await?.contains(&volume))
    }
}

impl Gateway {
    /// The failure of work that needs a gateway, and has none.
    pub fn missing() -> Failure {
        Failure::usage("this machine has no gateway; name one with --gateway ADDR")
    }
}

/// What a machine is called, or else the start of its key.
pub fn machine_name(view: &View, key: Fingerprint) -> String {
    view.machine(key).map_or_else(|| format!("{key:.16}"), |machine| machine.name.as_str().into())
}
