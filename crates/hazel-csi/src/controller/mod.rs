//! The Controller service.

mod class;
mod tenants;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use hazel_catalog::Refusal;
use hazel_client::{Attached, Name, Provisioner, Source, Trouble, WantedVolume};
use hazel_nvmf::TlsKey;
use hazel_service::Failure;
use tokio::runtime;
use tonic::{Request, Response, Status};

pub(crate) use self::tenants::Options;
use self::tenants::{Secret, Tenants};
use crate::access::Access;
use crate::calls::{Calls, Reply, health, missing, required, signed};
use crate::csi::controller_service_capability::{Rpc, rpc};
use crate::csi::*;
use crate::grant::{Grant, NodeId};
use crate::handle::Handle;

pub(crate) struct Service {
    tenants: Arc<Tenants>,
    calls: Calls,
}

impl Service {
    pub(crate) fn new(options: Options) -> Result<Self, Failure> {
        Ok(Self { tenants: Tenants::new(options)?.into(), calls: Calls::default() })
    }

    /// Does some work in the name of the tenant whose credential is among the `secrets`.
    async fn run<T: Send + 'static>(
        &self,
        action: &'static str,
        subjects: Vec<String>,
        secrets: HashMap<String, String>,
        work: impl AsyncFnOnce(&mut Provisioner) -> Result<T, Failure> + Send + 'static,
    ) -> Reply<T> {
        let (tenants, secret) = (self.tenants.clone(), Secret::try_from(secrets)?);
        let block = move || {
            runtime::Handle::current()
                .block_on(async { work(&mut tenants.provisioner(&secret).await?).await })
        };
        self.calls.run(action, subjects, block).await
    }
}

fn name(text: &str) -> Result<Name, Status> {
    required(text, "name")?.parse().map_err(|cause| Status::invalid_argument(format!("{cause}")))
}

fn listed(volume: &hazel_client::Volume) -> Volume {
    Volume {
        capacity_bytes: signed(volume.size),
        volume_id: Handle::of(volume).to_string(),
        content_source: None,
    }
}

/// Absent unless it is a finished snapshot.
fn listed_snapshot(record: &hazel_client::Volume) -> Option<Snapshot> {
    Some(Snapshot {
        size_bytes: signed(record.size),
        snapshot_id: Handle::of(record).to_string(),
        source_volume_id: Handle { id: record.snapshot?.of, ..Handle::of(record) }.to_string(),
        creation_time: Some(snapshot::Timestamp { seconds: signed(record.taken_at()?) }),
        ready_to_use: true,
    })
}

/// One page of a list, and the token of the next. A token is the ID to go on from, so it outlives deletions.
fn page<T>(
    all: impl Iterator<Item = T>,
    id: impl Fn(&T) -> &str,
    token: &str,
    most: i32,
) -> Result<(Vec<T>, String), Refusal> {
    if !token.is_empty() && token.parse::<Handle>().is_err() {
        return Err(Refusal::conflict(format!("{token:?} is no token of this driver's")));
    }
    let most = usize::try_from(most).map_err(|_| Refusal::invalid("max_entries is negative"))?;
    let mut rest = Vec::from_iter(all.filter(|it| id(it) >= token));
    rest.sort_by(|one, other| id(one).cmp(id(other)));
    let later = rest.split_off(if most == 0 { rest.len() } else { most.min(rest.len()) });
    Ok((rest, later.first().map(id).unwrap_or_default().into()))
}

/// The address at which a node reaches a gateway. Only TCP has TLS.
fn portal(path: &Attached) -> Result<SocketAddr, Failure> {
    let tcp = path.endpoints.iter().filter(|it| it.transport == "tcp");
    let addresses =
        tcp.filter_map(|it| Some(SocketAddr::new(it.host.parse().ok()?, it.port.try_into().ok()?)));
    let best = addresses.min_by_key(|address| address.ip().is_loopback());
    best.ok_or_else(|| {
        Failure::new(format!("gateway {:?} listens on no TCP address that a node can use", path.gateway))
    })
}

#[tonic::async_trait]
impl controller_server::Controller for Service {
    async fn controller_get_capabilities(
        &self,
        _: Request<Empty>,
    ) -> Reply<ControllerGetCapabilitiesResponse> {
        use rpc::Type::*;
        let always = [
            CreateDeleteVolume,
            PublishUnpublishVolume,
            CreateDeleteSnapshot,
            ListSnapshots,
            CloneVolume,
            ExpandVolume,
            GetVolumeHealth,
        ];
        // These two calls never bring a Secret.
        let kinds = always
            .into_iter()
            .chain([ListVolumes, GetCapacity].into_iter().filter(|_| self.tenants.has_default()));
        let capabilities =
            kinds.map(|kind| ControllerServiceCapability { rpc: Some(Rpc { r#type: kind.into() }) });
        Ok(Response::new(ControllerGetCapabilitiesResponse { capabilities: capabilities.collect() }))
    }

    async fn create_volume(&self, request: Request<CreateVolumeRequest>) -> Reply<CreateVolumeResponse> {
        use volume_content_source::Type;
        let wanted = class::wanted(request.get_ref())?;
        let CreateVolumeRequest { name, secrets, volume_content_source: content_source, .. } =
            request.into_inner();
        let (mut subjects, source) = (vec![name], content_source.clone().and_then(|it| it.r#type));
        if let Some(Type::Volume(volume)) = &source {
            subjects.push(volume.id.clone());
        }
        self.run("create", subjects, secrets, async move |hazel| {
            let source = match source {
                Some(Type::Snapshot(it)) => Some(Source::Snapshot(it.id.parse::<Handle>()?.within(hazel)?)),
                Some(Type::Volume(it)) => Some(Source::Volume(it.id.parse::<Handle>()?.within(hazel)?)),
                None => None,
            };
            let volume = hazel.ensure_volume(&WantedVolume { source, ..wanted }).await?;
            Ok(CreateVolumeResponse { volume: Some(Volume { content_source, ..listed(&volume) }) })
        })
        .await
    }

    async fn delete_volume(&self, request: Request<VolumeRequest>) -> Reply<Empty> {
        let VolumeRequest { volume_id, secrets } = request.into_inner();
        let Ok(handle) = required(&volume_id, "volume's ID")?.parse::<Handle>() else {
            return Ok(Response::new(Empty {}));
        };
        let work =
            async move |hazel: &mut Provisioner| hazel.delete(handle.within(hazel)?).await.map(|()| Empty {});
        self.run("delete", vec![volume_id], secrets, work).await
    }

    async fn controller_publish_volume(
        &self,
        request: Request<ControllerPublishVolumeRequest>,
    ) -> Reply<ControllerPublishVolumeResponse> {
        let ControllerPublishVolumeRequest { volume_id, node_id, volume_capability, secrets } =
            request.into_inner();
        required(&volume_id, "volume's ID").and(required(&node_id, "node's ID"))?;
        Access::parse(volume_capability.as_ref(), false)?;
        self.run("publish", vec![volume_id.clone()], secrets, async move |hazel| {
            let (id, node) = (volume_id.parse::<Handle>()?.within(hazel)?, node_id.parse::<NodeId>()?);
            let (subsystem, published) =
                (hazel_client::nqn(&hazel.volume(id)?), hazel.publish(id, &node.host()).await?);
            let grant = Grant {
                portals: published.paths.iter().map(portal).collect::<Result<_, _>>()?,
                psk: TlsKey::of(&published.credentials).psk(&node.host(), &subsystem),
            };
            Ok(ControllerPublishVolumeResponse { publish_context: grant.seal(&node, &subsystem)? })
        })
        .await
    }

    async fn controller_unpublish_volume(
        &self,
        request: Request<ControllerUnpublishVolumeRequest>,
    ) -> Reply<Empty> {
        let ControllerUnpublishVolumeRequest { volume_id, node_id, secrets } = request.into_inner();
        let node = Some(&node_id).filter(|it| !it.is_empty()).map(|it| it.parse::<NodeId>()).transpose();
        // Nothing can have been published under an ID that is not this driver's.
        let (Ok(handle), Ok(node)) = (required(&volume_id, "volume's ID")?.parse::<Handle>(), node) else {
            return Ok(Response::new(Empty {}));
        };
        self.run("unpublish", vec![volume_id], secrets, async move |hazel| {
            hazel.unpublish(handle.within(hazel)?, node.map(|it| it.host()).as_ref()).await.map(|()| Empty {})
        })
        .await
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<ValidateVolumeCapabilitiesRequest>,
    ) -> Reply<ValidateVolumeCapabilitiesResponse> {
        let ValidateVolumeCapabilitiesRequest { volume_id, volume_capabilities, secrets } =
            request.into_inner();
        required(&volume_id, "volume's ID")?;
        volume_capabilities.first().ok_or_else(|| missing("volume's capability"))?;
        self.run("validate", Vec::new(), secrets, async move |hazel| {
            hazel.volume(volume_id.parse::<Handle>()?.within(hazel)?)?;
            let refusal = volume_capabilities.iter().find_map(|it| Access::parse(Some(it), false).err());
            Ok(ValidateVolumeCapabilitiesResponse {
                confirmed: refusal
                    .is_none()
                    .then_some(validate_volume_capabilities_response::Confirmed { volume_capabilities }),
                message: refusal.map(|it| it.message().into()).unwrap_or_default(),
            })
        })
        .await
    }

    async fn list_volumes(&self, request: Request<ListVolumesRequest>) -> Reply<ListVolumesResponse> {
        let ListVolumesRequest { max_entries, starting_token } = request.into_inner();
        self.run("list", Vec::new(), HashMap::new(), async move |hazel| {
            let (volumes, next_token) =
                page(hazel.volumes().map(listed), |it| &it.volume_id, &starting_token, max_entries)?;
            let entries =
                volumes.into_iter().map(|it| list_volumes_response::Entry { volume: Some(it) }).collect();
            Ok(ListVolumesResponse { entries, next_token })
        })
        .await
    }

    async fn get_capacity(&self, _: Request<Empty>) -> Reply<GetCapacityResponse> {
        let work = async |hazel: &mut Provisioner| {
            Ok(GetCapacityResponse { available_capacity: signed(hazel.room().await?) })
        };
        self.run("measure", Vec::new(), HashMap::new(), work).await
    }

    async fn controller_expand_volume(
        &self,
        request: Request<ControllerExpandVolumeRequest>,
    ) -> Reply<ControllerExpandVolumeResponse> {
        let ControllerExpandVolumeRequest { volume_id, capacity_range, secrets } = request.into_inner();
        required(&volume_id, "volume's ID")?;
        let range = capacity_range.filter(|it| it.required_bytes != 0).ok_or_else(|| missing("new size"))?;
        let size = *class::sizes(range, 0)?.start();
        self.run("expand", vec![volume_id.clone()], secrets, async move |hazel| {
            let size = hazel.grow(volume_id.parse::<Handle>()?.within(hazel)?, size).await?;
            Ok(ControllerExpandVolumeResponse { capacity_bytes: signed(size), node_expansion_required: true })
        })
        .await
    }

    async fn controller_get_volume_health(
        &self,
        request: Request<VolumeRequest>,
    ) -> Reply<VolumeHealthResponse> {
        use VolumeHealthErrorType::*;
        let VolumeRequest { volume_id, secrets } = request.into_inner();
        required(&volume_id, "volume's ID")?;
        self.run("check", Vec::new(), secrets, async move |hazel| {
            let troubles = hazel.troubles(volume_id.parse::<Handle>()?.within(hazel)?).await?;
            let describe = |trouble| match trouble {
                Trouble::Degraded => {
                    (Degraded, "StaleCopy", "it has fewer current copies than it should".into())
                }
                Trouble::Unserved(cause) => (Inaccessible, "NotServed", cause),
                Trouble::Damaged(cause) => (DataLoss, "Damaged", cause),
            };
            Ok(health(volume_id, troubles.into_iter().map(describe)))
        })
        .await
    }

    async fn create_snapshot(
        &self,
        request: Request<CreateSnapshotRequest>,
    ) -> Reply<CreateSnapshotResponse> {
        let CreateSnapshotRequest { source_volume_id: source, name: text, secrets } = request.into_inner();
        let name = required(&source, "volume's ID").and(name(&text))?;
        self.run("snapshot", vec![source.clone(), format!("@{text}")], secrets, async move |hazel| {
            let snapshot = hazel.ensure_snapshot(source.parse::<Handle>()?.within(hazel)?, &name).await?;
            Ok(CreateSnapshotResponse { snapshot: listed_snapshot(&snapshot) })
        })
        .await
    }

    async fn delete_snapshot(&self, request: Request<DeleteSnapshotRequest>) -> Reply<Empty> {
        let DeleteSnapshotRequest { snapshot_id, secrets } = request.into_inner();
        let Ok(handle) = required(&snapshot_id, "snapshot's ID")?.parse::<Handle>() else {
            return Ok(Response::new(Empty {}));
        };
        self.run("delete", vec![snapshot_id], secrets, async move |hazel| {
            hazel.delete_snapshot(handle.within(hazel)?).await.map(|()| Empty {})
        })
        .await
    }

    async fn list_snapshots(&self, request: Request<ListSnapshotsRequest>) -> Reply<ListSnapshotsResponse> {
        let ListSnapshotsRequest { max_entries, starting_token, source_volume_id, snapshot_id, secrets } =
            request.into_inner();
        self.run("list", Vec::new(), secrets, async move |hazel| {
            let fits = |wanted: &str, own: &str| wanted.is_empty() || wanted == own;
            let all = hazel.snapshots().filter_map(listed_snapshot);
            let chosen = all.filter(|it| {
                fits(&snapshot_id, &it.snapshot_id) && fits(&source_volume_id, &it.source_volume_id)
            });
            let (snapshots, next_token) = page(chosen, |it| &it.snapshot_id, &starting_token, max_entries)?;
            let entries = snapshots
                .into_iter()
                .map(|it| list_snapshots_response::Entry { snapshot: Some(it) })
                .collect();
            Ok(ListSnapshotsResponse { entries, next_token })
        })
        .await
    }
}
