//! A connection to one gateway.

use hazel_catalog::{Refusal, Volume};
use hazel_control::admin::{
    self, Channel, GatewayClient, GatewayStatus, GetStatusRequest, OpenRequest, OpenResponse, RefreshRequest,
    VolumeStatus,
};
use hazel_control::{Fingerprint, Identity, Peer, Role};
use hazel_service::Address;

use crate::call::{CallError, STATUS_TIME, WORK_TIME, answer};

const MAX_RESPONSE_BYTES: usize = 64 << 20;

/// A `hazel-local`. It is dialled at the first call.
#[derive(Clone)]
pub struct Gateway {
    channel: Channel,
    /// Its key, if it is on this machine. That is known even while it does not run.
    pub(crate) key_here: Option<Fingerprint>,
}

impl Gateway {
    /// The one with this control address.
    pub fn at(address: &Address, identity: &Identity) -> Self {
        Self { channel: admin::dial(address, identity, Role::Local), key_here: None }
    }

    /// This machine's own, which has `key`.
    pub fn here(channel: Channel, key: Option<Fingerprint>) -> Self {
        Self { channel, key_here: key }
    }

    pub(crate) fn client(&self) -> GatewayClient {
        GatewayClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    /// How it and its volumes are. A brief answer leaves out what only their disks know.
    pub async fn status(&self, is_brief: bool) -> Result<GatewayStatus, CallError> {
        self.ask_status(is_brief, None).await
    }

    async fn ask_status(
        &self,
        is_brief: bool,
        volume_id: Option<String>,
    ) -> Result<GatewayStatus, CallError> {
        answer(STATUS_TIME, self.client().get_status(GetStatusRequest { is_brief, volume_id })).await
    }

    /// The same for one volume, if it has that.
    pub async fn status_of(
        &self,
        volume: &Volume,
        is_brief: bool,
    ) -> Result<Option<VolumeStatus>, CallError> {
        let id = volume.id.to_string();
        Ok(self
            .ask_status(is_brief, Some(id.clone()))
            .await?
            .volumes
            .into_iter()
            .find(|status| status.id == id))
    }

    /// One of the hosts that are connected to a volume, if any is.
    pub(crate) async fn host_of(&self, volume: &Volume) -> Result<Option<String>, CallError> {
        Ok(self.status_of(volume, true).await?.and_then(|status| status.hosts.into_iter().next()))
    }

    /// What it has proved of itself.
    pub async fn attest(&self) -> Result<Peer, CallError> {
        self.ask_status(true, Some(String::new())).await?;
        self.channel.peer().ok_or_else(|| CallError::Refused(Refusal::denied("it has proved no identity")))
    }

    /// Puts the broker's catalog into force there. Returns whether it serves hosts that have no rule.
    pub async fn refresh(&self) -> Result<bool, CallError> {
        Ok(answer(WORK_TIME, self.client().refresh(RefreshRequest {})).await?.serves_any_host)
    }

    /// Waits until it serves a volume that is attached to it, and says where.
    pub async fn open(&self, volume: &Volume, accept_loss: bool) -> Result<OpenResponse, CallError> {
        answer(WORK_TIME, self.client().open(OpenRequest { volume_id: volume.id.to_string(), accept_loss }))
            .await
    }
}
