//! The handle through which a program calls the broker, wherever that runs.

use std::collections::BTreeSet;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, iter};

use hazel_catalog::{Change, KeyState, Label, Name, Refusal, View, ViewUpdate};
use hazel_core::ArchiveId;
use hazel_core::{DeviceId, Key, KeyDomain, Lease, LeaseError, LeaseSource, VolumeId, VolumeKeys};
use hazel_service::{Address, Causes, Failure, OrLog, RateLimit};
use tonic::{Code, Status};

use super::server;
use crate::admin::Socket;
use crate::secrets::wrap::Party;
use crate::transport::{Channel, DialError, DialTarget, Failover, is_unreachable};
use crate::wire::pb::broker_client::BrokerClient;
use crate::wire::{Malformed, Wire, pb};
use crate::{
    AnchorMark, AuditPage, BrokerBackend, BrokerError, Caller, Finding, Health, Heartbeat, Identity,
    LabelCheck, Occasion, Peer, PublicKey, Role, StartError, Witnessed,
};

/// For a broker that answers pings, and so may only be waiting for a slow store. A silent one is given up far sooner.
const TIME_LIMIT: Duration = Duration::from_secs(60);
const MAX_RESPONSE_BYTES: usize = 64 << 20;

static REPORTS: RateLimit = RateLimit::new();

/// A handle to the key broker. Clones share one connection.
///
/// Calls may be awaited on any executor. Each tries every address once, for as long as it makes progress. A call
/// that is dropped may still take effect, which at worst burns a lease.
#[derive(Clone)]
pub struct Broker(Arc<Failover>);

/// Makes a call, and returns its answer.
macro_rules! call {
    ($broker:expr, $method:ident, $request:expr) => {{
        let request = $request;
        let attempt = |channel| {
            let (request, client) = (Clone::clone(&request), BrokerClient::new(channel));
            async move { client.max_decoding_message_size(MAX_RESPONSE_BYTES).$method(request).await }
        };
        $broker.0.call(attempt).await.map_err(|(server, status)| explain(server, &status))
    }};
}

impl Broker {
    /// The brokers at these addresses, which share one store.
    pub fn remote(addresses: &[Address], identity: &Identity) -> Result<Self, StartError> {
        addresses.iter().try_for_each(Address::check_tcp)?;
        let server = |at: &Address| {
            (at.to_string(), Channel::attested(DialTarget::Tcp(at.clone()), identity, Role::Kbs))
        };
        Self::over(addresses.iter().map(server).collect())
    }

    /// The broker on this machine that answers on `socket`.
    pub fn on_socket(socket: &Socket, identity: &Identity) -> Result<Self, StartError> {
        Self::over(vec![socket_channel(socket, identity)?])
    }

    /// A broker in this process, which takes each call to come from `peer`.
    pub fn in_process(backend: Arc<dyn BrokerBackend>, peer: Peer) -> Result<Self, StartError> {
        Self::over(vec![own_channel(backend, peer)])
    }

    /// The same for a store that a tool has opened, and then the broker on `socket`, which may take it over.
    pub fn in_process_or_on_socket(
        backend: Arc<dyn BrokerBackend>,
        peer: Peer,
        socket: &Socket,
        identity: &Identity,
    ) -> Result<Self, StartError> {
        Self::over(vec![own_channel(backend, peer), socket_channel(socket, identity)?])
    }

    fn over(servers: Vec<(String, Channel)>) -> Result<Self, StartError> {
        Failover::start("kbs", servers, TIME_LIMIT).map(Self)
    }

    /// The broker that was called last, unless it is in this process.
    pub fn peer(&self) -> Option<Peer> {
        self.0.current().1.peer()
    }

    /// What this program may see.
    pub async fn view(&self) -> Result<View, BrokerError> {
        self.view_of(None).await
    }

    /// The same, with only the volumes that a name may mean, if one is given.
    pub async fn view_of(&self, volume: Option<&Name>) -> Result<View, BrokerError> {
        Ok(Wire::receive(call!(self, get_view, pb::GetViewRequest { volume: volume.cloned().send() })?.view)?)
    }

    /// What has changed in a service's view, if anything.
    pub async fn view_update(&self, known_revision: Option<u64>) -> Result<Option<ViewUpdate>, BrokerError> {
        let update = call!(self, get_view_update, pb::GetViewUpdateRequest { known_revision })?.update;
        Ok(update.map(ViewUpdate::receive).transpose()?)
    }

    /// Returns as soon as a change since this revision concerns this service, or else after some seconds.
    pub async fn await_change(&self, known_revision: u64) -> Result<(), BrokerError> {
        call!(self, await_change, pb::AwaitChangeRequest { known_revision }).map(drop)
    }

    /// Durably makes all of some changes, or none.
    pub async fn apply(&self, changes: impl Into<Vec<Change>>) -> Result<(), BrokerError> {
        call!(self, apply, pb::ApplyRequest { changes: changes.into().send() }).map(drop)
    }

    /// A new certificate for an enrolled key, in PEM form.
    pub async fn certify(&self, key: &PublicKey) -> Result<String, BrokerError> {
        Ok(call!(self, certify, pb::CertifyRequest { public_key: key.clone().send() })?.certificate)
    }

    /// Gives an identity a new certificate, which should last for `lifetime`. It keeps the old one if the broker's
    /// clock would make that a loss.
    pub async fn renew(&self, identity: &Identity, lifetime: Duration) -> Result<(), Failure> {
        let certificate = self.certify(identity.public_key()).await?;
        identity.check_renewal(&certificate, lifetime)?;
        Ok(identity.renew(&certificate)?)
    }

    /// The volumes that need a key which is in no backup.
    pub async fn unsaved_volumes(&self) -> Result<BTreeSet<VolumeId>, BrokerError> {
        Ok(Wire::receive(call!(self, list_unsaved_volumes, pb::ListUnsavedVolumesRequest {})?.volumes)?)
    }

    /// The keys of one volume, and their revision.
    pub async fn volume_keys(&self, volume: VolumeId) -> Result<(u64, VolumeKeys), BrokerError> {
        let party = Party::new();
        let request = pb::GetVolumeKeysRequest { volume: volume.send(), recipient: party.public() };
        let answer = call!(self, get_volume_keys, request)?;
        let (state, keys) = (KeyState::receive(answer.state)?, party.unwrap(answer.keys)?);
        let numbered =
            (keys.len() == state.generations.len()).then(|| iter::zip(state.generations, keys).collect());
        let keys = numbered.and_then(|keys| VolumeKeys::new(state.current, keys));
        Ok((state.revision, keys.ok_or(Malformed("key generation"))?))
    }

    /// The secret in a device's anchor.
    pub async fn anchor_secret(&self, device: DeviceId) -> Result<Key, BrokerError> {
        let party = Party::new();
        let request = pb::GetAnchorSecretRequest { device: device.send(), recipient: party.public() };
        Ok(party.unwrap(call!(self, get_anchor_secret, request)?.secret)?.pop().ok_or(Malformed("key"))?)
    }

    /// What this tenant's archive shows as its owner, and its key.
    pub async fn archive_keys(&self, archive: ArchiveId) -> Result<[Key; 2], BrokerError> {
        let party = Party::new();
        let request = pb::GetArchiveKeysRequest { archive: archive.send(), recipient: party.public() };
        Ok(party
            .unwrap(call!(self, get_archive_keys, request)?.keys)?
            .try_into()
            .map_err(|_| Malformed("key"))?)
    }

    /// Counters of `domain` that nobody has used.
    pub async fn lease(&self, domain: KeyDomain) -> Result<Lease, BrokerError> {
        Ok(Wire::receive(call!(self, take_lease, pb::TakeLeaseRequest { key_domain: domain.send() })?.lease)?)
    }

    /// Ends a lease and frees its unused `rest`.
    pub async fn return_lease(&self, rest: Lease) -> Result<(), BrokerError> {
        call!(self, return_lease, pb::ReturnLeaseRequest { rest: rest.send() }).map(drop)
    }

    /// Shows the broker a device's mark, and returns what it knows after that.
    pub async fn witness(
        &self,
        device: DeviceId,
        occasion: Occasion,
        mark: AnchorMark,
    ) -> Result<Witnessed, BrokerError> {
        let request =
            pb::WitnessRequest { device: device.send(), occasion: occasion.send(), mark: mark.send() };
        let answer = call!(self, witness, request)?;
        Ok(Witnessed { newest: Wire::receive(answer.newest)?, run: answer.run })
    }

    /// Shows the broker the label of a device, which holds the volumes `held`.
    pub async fn check_label(
        &self,
        device: DeviceId,
        label: Label,
        held: Vec<VolumeId>,
    ) -> Result<LabelCheck, BrokerError> {
        let request = pb::CheckLabelRequest {
            device: device.send(),
            head: label.head,
            body: label.body,
            held: held.send(),
        };
        let answer = call!(self, check_label, request)?;
        match answer.verdict() {
            pb::LabelVerdict::Current => Ok(LabelCheck::Current),
            pb::LabelVerdict::WantsBody => Ok(LabelCheck::WantsBody),
            pb::LabelVerdict::Again => Ok(LabelCheck::Again),
            pb::LabelVerdict::Replace => {
                Ok(LabelCheck::Replace(Label { head: answer.head, body: answer.body }))
            }
            pb::LabelVerdict::Unspecified => Err(Malformed("verdict").into()),
        }
    }

    /// Whether the broker has nothing to learn from the label with this head.
    pub async fn knows_label(&self, device: DeviceId, head: Vec<u8>) -> Result<bool, BrokerError> {
        Ok(call!(self, knows_label, pb::KnowsLabelRequest { device: device.send(), head })?.is_known)
    }

    /// Has the broker record something that this service has refused, if it can be reached. It does not wait.
    pub fn report_refusal(&self, cause: impl fmt::Display) {
        if REPORTS.admit().is_some() {
            let (channel, request) =
                (self.0.current().1.clone(), pb::ReportRefusalRequest { cause: cause.to_string() });
            self.0.spawn(async {
                BrokerClient::new(channel).report_refusal(request).await.or_log("report a refusal");
            });
        }
    }

    /// The audit trail from `cursor` on, which is empty at first.
    pub async fn audit(&self, cursor: Vec<u8>) -> Result<AuditPage, BrokerError> {
        let pb::ReadAuditResponse { text, cursor } =
            call!(self, read_audit, pb::ReadAuditRequest { cursor })?;
        Ok(AuditPage { text, cursor })
    }

    /// Whether the deployment has a tenant of this name, revoked or not.
    pub async fn has_tenant(&self, name: &Name) -> Result<bool, BrokerError> {
        Ok(call!(self, has_tenant, pb::HasTenantRequest { name: name.clone().send() })?.exists)
    }

    /// Tells the broker how this service is.
    pub async fn heartbeat(&self, heartbeat: Heartbeat) -> Result<(), BrokerError> {
        call!(self, send_heartbeat, pb::SendHeartbeatRequest { heartbeat: heartbeat.send() }).map(drop)
    }

    /// Has the broker durably take note of news of a volume's integrity.
    pub async fn report_finding(&self, volume: VolumeId, finding: Finding) -> Result<(), BrokerError> {
        let request = pb::ReportFindingRequest { volume: volume.send(), finding: finding.send() };
        call!(self, report_finding, request).map(drop)
    }

    /// As much of the deployment's health as this program may see.
    pub async fn health(&self) -> Result<Health, BrokerError> {
        Ok(Wire::receive(call!(self, get_health, pb::GetHealthRequest {})?.health)?)
    }

    /// This broker as the [`LeaseSource`] of one key domain.
    pub fn leases(&self, domain: KeyDomain) -> DomainLeases {
        DomainLeases { broker: self.clone(), domain }
    }
}

fn own_channel(backend: Arc<dyn BrokerBackend>, peer: Peer) -> (String, Channel) {
    (
        "this process".into(),
        Channel::in_process(server::service(backend, peer.role()), Caller::new(peer, None)),
    )
}

fn socket_channel(socket: &Socket, identity: &Identity) -> io::Result<(String, Channel)> {
    Ok(("its socket".into(), Channel::attested(socket.place()?, identity, Role::Kbs)))
}

fn explain(server: &str, status: &Status) -> BrokerError {
    if let Some(error) = status.source() {
        let dial = iter::successors(Some(error), |&cause| cause.source())
            .find_map(|it| it.downcast_ref::<DialError>());
        let cause = format!("{server}: {}", Causes(dial.map_or(error, |dial| dial)));
        let is_refusal = dial.is_some_and(DialError::is_refusal);
        return if is_refusal { Refusal::denied(cause).into() } else { BrokerError::Unreachable(cause) };
    }
    if let Some(refusal) = crate::refusal_in(status) {
        return refusal.into();
    }
    let text = Some(status.message()).filter(|text| !text.is_empty()).unwrap_or(status.code().description());
    let cause = Causes(&io::Error::other(text)).to_string();
    match status.code() {
        Code::ResourceExhausted => BrokerError::NotRecorded(cause),
        Code::Unauthenticated => BrokerError::Denied(cause),
        Code::Unimplemented => {
            Refusal::failed("it runs an older release of Hazel than this program; upgrade it first").into()
        }
        _ if is_unreachable(status) => BrokerError::Unreachable(cause),
        _ => Refusal::failed(cause).into(),
    }
}

/// The leases of one key domain, from [`Broker::leases`].
#[derive(Clone)]
pub struct DomainLeases {
    broker: Broker,
    domain: KeyDomain,
}

impl LeaseSource for DomainLeases {
    async fn lease(&self) -> Result<Lease, LeaseError> {
        Ok(self.broker.lease(self.domain).await?)
    }

    async fn give_back(&self, rest: Lease) -> Result<(), LeaseError> {
        Ok(self.broker.return_lease(rest).await?)
    }
}
