//! `hazelctl disk online`: has a disk tried again, at a new path if it has moved.

use std::path::{Path, PathBuf};

use hazel_core::DeviceId;
use hazel_remote::DiskFile;
use hazel_service::Failure;
use serde::Serialize;

use super::{NOT_RUNNING, Owner, unknown};
use crate::deployment::{self, REMOTE_CONFIG};
use crate::init;
use crate::output::{self, say};
use crate::session::Target;

#[derive(Serialize)]
struct Online {
    id: String,
    path: PathBuf,
    /// False if no server is running.
    served: bool,
}

pub(super) async fn run(target: &Target, disk: &str, path: Option<&Path>) -> Result<(), Failure> {
    let dir = target.deployment()?.dir;
    deployment::become_owner(dir)?;
    let owner = Owner::here(target).await?;
    let Some((mut place, Some(id))) = owner.find(disk)? else {
        return Err(match owner.device_named(disk) {
            Some(_) => Failure::new(format!(
                "this machine has no anchor for disk {disk:?}; put that back, or run `hazelctl salvage --disk NAME --path PATH`"
            )),
            None => unknown(disk),
        });
    };
    if let Some(path) = path {
        check_id(&owner, path, id)?;
        place.disk = path.into();
        if place.anchor == owner.config.anchor { set_first_disk(dir, path)? } else { place.list(dir)? }
    }
    let status = owner.opened(id).await?;
    let served = status.is_some();
    let online = Online { id: id.to_string(), path: status.map_or(place.disk, |it| it.path.into()), served };
    if output::is_json() {
        return output::print_json(&online);
    }
    match served {
        true => say(format_args!("disk {disk:?} is online at {:?}", online.path)),
        false => say(NOT_RUNNING),
    }
    Ok(())
}

fn check_id(owner: &Owner, path: &Path, id: DeviceId) -> Result<(), Failure> {
    let carried = hazel_rt::block_on(DiskFile::device_at(path))?;
    let found = match carried.map_err(|error| Failure::new(error).context(format!("cannot read {path:?}")))? {
        Some(found) if found == id => return Ok(()),
        Some(found) => match owner.session.view.device(found) {
            Some(other) => format!("disk {:?}", other.name),
            None => format!("another Hazel disk, device {found}"),
        },
        None => "no Hazel disk".into(),
    };
    Err(Failure::new(format!("{path:?} is {found}, so nothing was changed")))
}

fn set_first_disk(dir: &Path, path: &Path) -> Result<(), Failure> {
    deployment::set_paths(&dir.join(REMOTE_CONFIG), &[(&["disk"], init::stored_disk_path(path, dir)?)])
}
