//! Whether this machine can run Hazel, and what to change if not. It changes nothing itself.

mod anchors;
mod finding;
mod keys;
mod machine;
mod modules;
mod permissions;
mod ports;
mod site;

use std::path::Path;

pub use finding::{Finding, State};
use hazel_service::Failure;
use site::Site;

use crate::deployment;

/// Checks this machine, and the deployment in `dir`. The process becomes that one's owner.
pub fn diagnose(dir: Option<&Path>) -> Result<Vec<Finding>, Failure> {
    // This comes first, so that every check meets what the services would.
    dir.map(deployment::become_owner).transpose()?;
    let user = permissions::user_name();
    let (site, mut checks) = dir.map(Site::read).unwrap_or_default();
    checks.extend([machine::io_uring(), machine::locked_memory(&site)?, machine::cpu()]);
    checks.extend(modules::check(&site));
    checks.extend(ports::check(&site));
    checks.extend(permissions::check(&site, &user));
    checks.extend(site.dir.as_deref().map(keys::check));
    checks.extend(site.disks.iter().map(|place| anchors::check(place, site.key_directory.as_deref())));
    Ok(checks)
}
