//! Finding the volume that a command names.

use hazel_catalog::{Name, Volume};
use hazel_client::nqn;
use hazel_control::Role;
use hazel_deploy::{Session, Target};
use hazel_service::Failure;

use crate::output;

/// Says in the JSON which volume a command has acted on.
pub(crate) fn identify(volume: &Volume) {
    output::set("name", &volume.name);
    output::set("id", volume.id);
    output::set("nqn", nqn(volume).as_str());
}

/// A session with the first of these roles that there is a credential for, and the volume of this name.
pub(crate) async fn find(target: &Target, roles: &[Role], name: &Name) -> Result<(Session, Volume), Failure> {
    let session = target.session(roles).await?;
    let volume = session.volume(name).inspect(identify)?;
    Ok((session, volume))
}
