//! The handle through which a program calls the broker, wherever that runs.

use std::collections::BTreeSet;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, iter};

use hazel_core::{DeviceId, Lease, LeaseError, LeaseSource, VolumeId, VolumeKeys};
use hazel_nvmf::Nqn;
use hazel_nvmf::target::HostRule;
use hazel_service::{Address, Causes, ResolveError, Shutdown};
use tokio::runtime::{Builder, Handle};
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

use crate::admin::Socket;
use crate::api::call_blocking;
use crate::transport::{self, DialError, Peer};
use crate::wire::pb::broker_client::BrokerClient;
use crate::wire::{self, pb};
use crate::{BrokerBackend, BrokerError, Caller, HostLists, Identity, Role, Volume, hosts};

/// Long enough for a dead connection to be found out and dropped within one call.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_RESPONSE_BYTES: usize = 4 << 20;
const IN_PROCESS: Caller = Caller::here(Role::Local);

/// Why a [`Broker`] handle was not made.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The broker's address can never be reached by this build.
    #[error(transparent)]
    Address(#[from] ResolveError),
    /// The system has no thread or file descriptor left.
    #[error("cannot start the thread that calls the key broker")]
    Thread(#[from] io::Error),
}

/// A handle to the key broker. Clones share one connection.
///
/// Calls run on a thread that the handle owns, so they may be awaited on any executor and do not depend
/// on another runtime making progress. Each is tried once and ends within 15 s. A call that is dropped
/// may still take effect, which at worst burns a lease.
#[derive(Clone)]
pub struct Broker {
    link: Link,
    runtime: Arc<RuntimeThread>,
}

#[derive(Clone)]
enum Link {
    Grpc(Grpc),
    InProcess(Arc<dyn BrokerBackend>),
}

impl Broker {
    /// The broker at `address`. It connects at the first call, and again at the first after a loss.
    pub fn remote(address: &Address, identity: &Identity) -> Result<Self, StartError> {
        address.check_tcp()?;
        Self::over(Peer::Tcp(address.clone()), address.to_string().into(), identity)
    }

    /// The broker on this machine that answers the admin role on `socket`.
    pub fn on_socket(socket: &Socket, identity: &Identity) -> Result<Self, StartError> {
        Self::over(Peer::Unix(socket.address()?), "its admin socket".into(), identity)
    }

    fn over(peer: Peer, address: Arc<str>, identity: &Identity) -> Result<Self, StartError> {
        let runtime = RuntimeThread::start()?;
        let channel = {
            let _inside = runtime.handle.enter();
            transport::channel(peer, identity, Role::Kbs)
        };
        Ok(Self { link: Link::Grpc(Grpc { channel, address }), runtime })
    }

    /// A broker in this process. It opens no port, and the caller has the rights of the local role.
    pub fn in_process(backend: Arc<dyn BrokerBackend>) -> Result<Self, StartError> {
        Ok(Self { link: Link::InProcess(backend), runtime: RuntimeThread::start()? })
    }

    /// Checks that the broker is there and accepts this program.
    pub async fn ping(&self) -> Result<(), BrokerError> {
        self.call(|link| async move {
            match link {
                Link::InProcess(_) => Ok(()),
                Link::Grpc(grpc) => grpc.answer(grpc.client().ping(pb::PingRequest {}).await).map(drop),
            }
        })
        .await
    }

    /// Every volume.
    pub async fn volumes(&self) -> Result<Vec<Volume>, BrokerError> {
        self.call(|link| async move {
            match link {
                Link::InProcess(backend) => call_blocking(&backend, |backend| backend.volumes()).await,
                Link::Grpc(grpc) => {
                    let answer = grpc.answer(grpc.client().list_volumes(pb::ListVolumesRequest {}).await)?;
                    Ok(answer.volumes.into_iter().map(wire::volume).collect::<Result<_, _>>()?)
                }
            }
        })
        .await
    }

    /// The volumes that need a key which is in no backup.
    pub async fn unsaved_volumes(&self) -> Result<BTreeSet<VolumeId>, BrokerError> {
        self.call(|link| async move {
            match link {
                Link::InProcess(backend) => {
                    call_blocking(&backend, |backend| backend.unsaved_volumes()).await
                }
                Link::Grpc(grpc) => {
                    let answer = grpc
                        .answer(grpc.client().list_unsaved_volumes(pb::ListUnsavedVolumesRequest {}).await)?;
                    Ok(answer.volume_ids.iter().map(|id| wire::volume_id(id)).collect::<Result<_, _>>()?)
                }
            }
        })
        .await
    }

    /// The keys of one volume, by generation.
    pub async fn volume_keys(&self, volume: VolumeId) -> Result<VolumeKeys, BrokerError> {
        self.call(|link| async move {
            match link {
                Link::InProcess(backend) => {
                    call_blocking(&backend, move |backend| backend.volume_keys(IN_PROCESS, volume)).await
                }
                Link::Grpc(grpc) => {
                    let request = pb::GetVolumeKeysRequest { volume_id: volume.to_bytes().into() };
                    Ok(wire::volume_keys(&grpc.answer(grpc.client().get_volume_keys(request).await)?)?)
                }
            }
        })
        .await
    }

    /// Counters of `device` that nobody has used.
    pub async fn lease(&self, device: DeviceId) -> Result<Lease, BrokerError> {
        self.call(|link| async move {
            match link {
                Link::InProcess(backend) => {
                    call_blocking(&backend, move |backend| backend.lease(IN_PROCESS, device)).await
                }
                Link::Grpc(grpc) => {
                    let request = pb::TakeLeaseRequest { device_id: device.to_bytes().into() };
                    Ok(wire::lease(grpc.answer(grpc.client().take_lease(request).await)?.lease)?)
                }
            }
        })
        .await
    }

    /// Ends a lease and frees its unused `rest`.
    pub async fn return_lease(&self, rest: Lease) -> Result<(), BrokerError> {
        self.call(|link| async move {
            match link {
                Link::InProcess(backend) => {
                    call_blocking(&backend, |backend| backend.return_lease(IN_PROCESS, rest)).await
                }
                Link::Grpc(grpc) => {
                    let request = pb::ReturnLeaseRequest { rest: Some(rest.into()) };
                    grpc.answer(grpc.client().return_lease(request).await).map(drop)
                }
            }
        })
        .await
    }

    /// The hosts of every volume, unless they still have the revision that the caller knows.
    pub async fn hosts(&self, known_revision: Option<u64>) -> Result<Option<HostLists>, BrokerError> {
        self.call(|link| async move {
            match link {
                Link::InProcess(backend) => {
                    call_blocking(&backend, move |backend| backend.hosts(known_revision)).await
                }
                Link::Grpc(grpc) => {
                    let answer =
                        grpc.answer(grpc.client().list_hosts(pb::ListHostsRequest { known_revision }).await)?;
                    Ok(answer.lists.as_ref().map(hosts::lists).transpose()?)
                }
            }
        })
        .await
    }

    /// Durably sets a host's rule, or takes it away.
    pub async fn set_host(
        &self,
        volume: VolumeId,
        host: &Nqn,
        rule: Option<&HostRule>,
    ) -> Result<(), BrokerError> {
        let request = pb::SetHostRequest { host: Some(hosts::message(volume, host, rule)) };
        self.call(|link| async move {
            match link {
                Link::InProcess(_) => Err(BrokerError::Refused("the local role may not change hosts".into())),
                Link::Grpc(grpc) => grpc.answer(grpc.client().set_host(request).await).map(drop),
            }
        })
        .await
    }

    /// This broker as the [`LeaseSource`] of one device.
    pub fn leases(&self, device: DeviceId) -> DeviceLeases {
        DeviceLeases { broker: self.clone(), device }
    }

    async fn call<T, F>(&self, call: impl FnOnce(Link) -> F) -> Result<T, BrokerError>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, BrokerError>> + Send + 'static,
    {
        let call = call(self.link.clone());
        match self.runtime.handle.spawn(async { tokio::time::timeout(CALL_TIMEOUT, call).await }).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err(BrokerError::Unreachable(format!("no answer within {CALL_TIMEOUT:?}"))),
            Err(error) => Err(BrokerError::Unreachable(error.to_string())),
        }
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.link {
            Link::Grpc(grpc) => write!(f, "Broker({})", grpc.address),
            Link::InProcess(_) => f.write_str("Broker(in process)"),
        }
    }
}

/// The leases of one device, from [`Broker::leases`].
#[derive(Clone, Debug)]
pub struct DeviceLeases {
    broker: Broker,
    device: DeviceId,
}

impl LeaseSource for DeviceLeases {
    async fn lease(&self) -> Result<Lease, LeaseError> {
        Ok(self.broker.lease(self.device).await?)
    }

    async fn give_back(&self, rest: Lease) -> Result<(), LeaseError> {
        Ok(self.broker.return_lease(rest).await?)
    }
}

#[derive(Clone)]
struct Grpc {
    channel: Channel,
    address: Arc<str>,
}

impl Grpc {
    fn client(&self) -> BrokerClient<Channel> {
        BrokerClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    fn answer<T>(&self, reply: Result<Response<T>, Status>) -> Result<T, BrokerError> {
        reply.map(Response::into_inner).map_err(|status| match status.source() {
            Some(cause) => self.transport_error(cause),
            None => Self::status_error(&status),
        })
    }

    fn transport_error(&self, error: &(dyn Error + 'static)) -> BrokerError {
        let describe = |cause| format!("{}: {}", self.address, Causes(cause));
        match iter::successors(Some(error), |&cause| cause.source()).find_map(|cause| cause.downcast_ref()) {
            Some(dial @ (DialError::Untrusted(..) | DialError::Rejected(_))) => {
                BrokerError::Refused(describe(dial))
            }
            Some(dial) => BrokerError::Unreachable(describe(dial)),
            None => BrokerError::Unreachable(describe(error)),
        }
    }

    fn status_error(status: &Status) -> BrokerError {
        let text =
            Some(status.message()).filter(|text| !text.is_empty()).unwrap_or(status.code().description());
        let cause = Causes(&io::Error::other(text)).to_string();
        match status.code() {
            Code::ResourceExhausted => BrokerError::NotRecorded(cause),
            // These also stand for a reply that was cut short.
            Code::Unavailable | Code::Cancelled | Code::DeadlineExceeded | Code::Unknown | Code::Internal => {
                BrokerError::Unreachable(cause)
            }
            _ => BrokerError::Refused(cause),
        }
    }
}

/// A tokio runtime on a thread of its own, which ends when this is dropped.
struct RuntimeThread {
    handle: Handle,
    stop: Shutdown,
}

impl RuntimeThread {
    fn start() -> io::Result<Arc<Self>> {
        let stop = Shutdown::new();
        let stopped = stop.clone();
        let (started, outcome) = std::sync::mpsc::channel();
        // Built on its thread, since a runtime must not be dropped inside another, as it could be on failure.
        std::thread::Builder::new().name("hazel-broker".into()).spawn(move || {
            match Builder::new_current_thread().enable_all().thread_name("hazel-broker-io").build() {
                Ok(runtime) => {
                    drop(started.send(Ok(runtime.handle().clone())));
                    runtime.block_on(stopped.requested());
                }
                Err(error) => drop(started.send(Err(error))),
            }
        })?;
        Ok(Arc::new(Self { handle: outcome.recv().map_err(io::Error::other)??, stop }))
    }
}

impl Drop for RuntimeThread {
    fn drop(&mut self) {
        self.stop.request();
    }
}
