//! `hazelctl doctor`: whether this machine can run Hazel, and what to change if not. It changes nothing itself.

mod anchors;
mod finding;
mod keys;
mod machine;
mod modules;
mod permissions;
mod ports;
mod site;

use std::path::Path;

use finding::{Finding, State};
use hazel_deploy::deployment;
use hazel_service::Failure;
use serde::Serialize;
use site::Site;

use crate::output::{self, say};

#[derive(Serialize)]
struct Diagnosis {
    passed: bool,
    checks: Vec<Finding>,
}

pub(crate) fn run(dir: Option<&Path>, json: bool) -> Result<(), Failure> {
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

    let failed = checks.iter().filter(|finding| finding.state == State::Failed).count();
    if json {
        output::print_json(&Diagnosis { passed: failed == 0, checks })?;
    } else {
        checks.iter().for_each(say);
        if dir.is_none() {
            say("note: to check a deployment too, name it with --dir DIR, or set HAZEL_DIR");
        }
    }
    if failed == 0 { Ok(()) } else { Err(Failure::new(format!("{failed} of the checks failed"))) }
}
