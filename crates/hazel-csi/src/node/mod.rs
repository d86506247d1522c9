//! The Node service. All that it knows of a volume is in the kernel, so it can be restarted at any time.

mod fabrics;
mod file_system;
mod keyring;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use hazel_catalog::Refusal;
use hazel_core::Key;
use hazel_service::{Failure, files};
use nix::sys::statvfs::statvfs;
use tonic::{Request, Response, Status};

use self::fabrics::{Device, Subsystem};
use self::file_system::{FormatNote, Shown, is_read_only, shown_at, unmount};
use crate::access::Access;
use crate::calls::{Calls, Reply, health, required, signed};
use crate::csi::node_service_capability::{Rpc, rpc};
use crate::csi::*;
use crate::grant::{Grant, NodeId, uuid_of};
use crate::handle::Handle;

#[derive(Args)]
pub(crate) struct Options {
    /// What Kubernetes calls this node
    #[arg(long, value_name = "NAME")]
    name: String,
    /// Where its key is kept. It must outlive the driver
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
}

struct Machine {
    id: NodeId,
    key: Key,
    state: PathBuf,
}

pub(crate) struct Service {
    machine: Arc<Machine>,
    calls: Calls,
}

impl Service {
    pub(crate) fn new(Options { name, state }: &Options) -> Result<Self, Failure> {
        let file = state.join("node.key");
        files::ensure_dirs(state, 0o700)?;
        if !file.try_exists()? {
            files::put(&file, Key::random().expose(), 0o600)?;
        }
        let stored = files::read_secret(&file, 64)
            .map_err(|error| Failure::new(error).context(format!("cannot read {file:?}")))?;
        let key = Key::from_bytes(
            stored[..].try_into().map_err(|_| Failure::new(format!("{file:?} holds no key")))?,
        );
        Ok(Self {
            machine: Machine { id: NodeId::new(name, &key), key, state: state.clone() }.into(),
            calls: Calls::default(),
        })
    }

    /// Does some work on a volume. Only one call at a time may change it.
    async fn run<T: Send + 'static>(
        &self,
        (action, is_change): (&'static str, bool),
        volume_id: String,
        work: impl FnOnce(&Machine, &Handle, &Subsystem) -> Result<T, Failure> + Send + 'static,
    ) -> Reply<T> {
        let subject = required(&volume_id, "volume's ID")?.to_owned();
        let machine = self.machine.clone();
        let work = move || {
            let volume = volume_id.parse()?;
            work(&machine, &volume, &Subsystem::new(&volume, &machine.id))
        };
        self.calls.run(action, Vec::from_iter(is_change.then_some(subject)), work).await
    }
}

/// A path that no tool can take for an option.
fn absolute(text: &str, field: &str) -> Result<PathBuf, Status> {
    match required(text, field)?.starts_with('/') {
        true => Ok(text.into()),
        false => Err(Status::invalid_argument(format!("the {field} is not absolute"))),
    }
}

/// The volume's device, if this path shows it.
fn found_at(subsystem: &Subsystem, path: &Path) -> Result<(Device, Shown), Refusal> {
    let found = subsystem.device().and_then(|device| shown_at(&device, path).map(|shown| (device, shown)));
    found
        .filter(|_| path.is_absolute())
        .ok_or_else(|| Refusal::not_found(format!("the volume is not at {path:?}")))
}

fn stage(device: &Device, access: &Access, note: &FormatNote, at: &Path) -> Result<(), Failure> {
    let Access::Mount { kind, options } = access else { return Ok(note.remove()?) };
    if shown_at(device, at).is_none() {
        // A mount from before this node was fenced off has lost its device.
        unmount(at)?;
        file_system::mount(device, file_system::ensure(device, *kind, note)?, options, at)?;
    }
    // A copy may be larger than its source.
    if is_read_only(at)? { Ok(()) } else { file_system::grow(device, at) }
}

fn publish(subsystem: &Subsystem, access: &Access, staged: &Path, at: &Path) -> Result<(), Failure> {
    // Without this check, a pod could get the empty directory on the node's own disk.
    let is_staged =
        |device: &Device| *access == Access::Block || shown_at(device, staged) == Some(Shown::AsFiles);
    let device =
        subsystem.device().filter(is_staged).ok_or_else(|| Refusal::in_use("the volume is not staged"))?;
    match (access, shown_at(&device, at)) {
        (Access::Block, Some(Shown::AsDevice)) => Ok(()),
        (Access::Mount { options, .. }, Some(Shown::AsFiles))
            if is_read_only(at)? == (options.iter().any(|it| it == "ro") || is_read_only(staged)?) =>
        {
            Ok(())
        }
        (_, Some(_)) => Err(Refusal::exists(format!("it is published at {at:?} in another way")).into()),
        (Access::Block, None) => {
            unmount(at)?;
            File::options().append(true).create(true).open(at)?;
            file_system::bind(&device.path, &[], at)
        }
        (Access::Mount { options, .. }, None) => {
            unmount(at)?;
            fs::create_dir_all(at)?;
            file_system::bind(staged, options, at)
        }
    }
}

fn unpublish(at: &Path) -> Result<(), Failure> {
    unmount(at)?;
    match if at.is_dir() { fs::remove_dir(at) } else { fs::remove_file(at) } {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(Failure::new(error).context(format!("cannot remove {at:?}")))
        }
        _ => Ok(()),
    }
}

fn usage(subsystem: &Subsystem, at: &Path) -> Result<Vec<VolumeUsage>, Failure> {
    let row = |unit: volume_usage::Unit, [total, free, available]: [u64; 3]| VolumeUsage {
        unit: unit.into(),
        total: signed(total),
        used: signed(total.saturating_sub(free)),
        available: signed(available),
    };
    if let (device, Shown::AsDevice) = found_at(subsystem, at)? {
        return Ok(vec![row(volume_usage::Unit::Bytes, [device.size(), device.size(), 0])]);
    }
    let it = statvfs(at)?;
    let bytes = [it.blocks(), it.blocks_free(), it.blocks_available()]
        .map(|blocks| blocks.saturating_mul(it.fragment_size()));
    Ok(vec![
        row(volume_usage::Unit::Bytes, bytes),
        row(volume_usage::Unit::Inodes, [it.files(), it.files_free(), it.files_available()]),
    ])
}

#[tonic::async_trait]
impl node_server::Node for Service {
    async fn node_get_capabilities(&self, _: Request<Empty>) -> Reply<NodeGetCapabilitiesResponse> {
        use rpc::Type::*;
        let capabilities = [StageUnstageVolume, GetVolumeStats, ExpandVolume, GetVolumeHealth]
            .map(|kind| NodeServiceCapability { rpc: Some(Rpc { r#type: kind.into() }) });
        Ok(Response::new(NodeGetCapabilitiesResponse { capabilities: capabilities.into() }))
    }

    async fn node_get_info(&self, _: Request<Empty>) -> Reply<NodeGetInfoResponse> {
        Ok(Response::new(NodeGetInfoResponse { node_id: self.machine.id.to_string() }))
    }

    async fn node_stage_volume(&self, request: Request<NodeStageVolumeRequest>) -> Reply<Empty> {
        let NodeStageVolumeRequest { volume_id, publish_context, staging_target_path, volume_capability } =
            request.into_inner();
        let at = absolute(&staging_target_path, "staging path")?;
        let access = Access::parse(volume_capability.as_ref(), false)?;
        self.run(("stage", true), volume_id, move |machine, volume, subsystem| {
            let grant = Grant::open(&publish_context, &machine.key, &subsystem.nqn)?;
            let note = FormatNote {
                path: machine.state.join(format!("{}.formatting", volume.id)),
                uuid: uuid_of(grant.psk.secret()),
            };
            stage(&subsystem.connect(&grant)?, &access, &note, &at).map(|()| Empty {})
        })
        .await
    }

    async fn node_unstage_volume(&self, request: Request<VolumePathRequest>) -> Reply<Empty> {
        let VolumePathRequest { volume_id, path } = request.into_inner();
        let at = absolute(&path, "staging path")?;
        self.run(("unstage", true), volume_id, move |_, _, subsystem| {
            unmount(&at)?;
            subsystem.device().map_or(Ok(()), |device| device.release())?;
            subsystem.disconnect().map(|()| Empty {})
        })
        .await
    }

    async fn node_publish_volume(&self, request: Request<NodePublishVolumeRequest>) -> Reply<Empty> {
        let NodePublishVolumeRequest {
            volume_id,
            staging_target_path,
            target_path,
            volume_capability,
            readonly,
        } = request.into_inner();
        let (at, access) =
            (absolute(&target_path, "target path")?, Access::parse(volume_capability.as_ref(), readonly)?);
        let staged = absolute(&staging_target_path, "staging path")?;
        self.run(("publish", true), volume_id, move |_, _, subsystem| {
            publish(subsystem, &access, &staged, &at).map(|()| Empty {})
        })
        .await
    }

    async fn node_unpublish_volume(&self, request: Request<VolumePathRequest>) -> Reply<Empty> {
        let VolumePathRequest { volume_id, path } = request.into_inner();
        let at = absolute(&path, "target path")?;
        self.run(("unpublish", true), volume_id, move |_, _, _| unpublish(&at).map(|()| Empty {})).await
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<VolumePathRequest>,
    ) -> Reply<NodeGetVolumeStatsResponse> {
        let VolumePathRequest { volume_id, path } = request.into_inner();
        required(&path, "volume's path")?;
        self.run(("measure", false), volume_id, move |_, _, subsystem| {
            Ok(NodeGetVolumeStatsResponse { usage: usage(subsystem, path.as_ref())? })
        })
        .await
    }

    async fn node_get_volume_health(
        &self,
        request: Request<VolumePathRequest>,
    ) -> Reply<VolumeHealthResponse> {
        use VolumeHealthErrorType::*;
        self.run(("check", false), request.into_inner().volume_id, |_, volume, subsystem| {
            let paths = subsystem.paths();
            let trouble = match paths.iter().filter(|is_live| **is_live).count() {
                0 => Some((Inaccessible, "NoPath", "this node has no live connection to a gateway".into())),
                live if live < paths.len() => {
                    Some((Degraded, "PathDown", "this node has lost a gateway".into()))
                }
                _ => None,
            };
            Ok(health(volume.to_string(), trouble))
        })
        .await
    }

    async fn node_expand_volume(
        &self,
        request: Request<NodeExpandVolumeRequest>,
    ) -> Reply<NodeExpandVolumeResponse> {
        let NodeExpandVolumeRequest { volume_id, volume_path, capacity_range } = request.into_inner();
        let at = PathBuf::from(required(&volume_path, "volume's path")?);
        self.run(("expand", true), volume_id, move |_, _, subsystem| {
            let (device, shown) = found_at(subsystem, &at)?;
            device.await_size(capacity_range.unwrap_or_default().required_bytes.try_into().unwrap_or(0))?;
            if shown == Shown::AsFiles {
                file_system::grow(&device, &at)?;
            }
            Ok(NodeExpandVolumeResponse { capacity_bytes: signed(device.size()) })
        })
        .await
    }
}
