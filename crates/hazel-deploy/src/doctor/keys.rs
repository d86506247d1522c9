//! Whether a copy of a deployment's directory would give anything away.

use std::path::Path;

use crate::deployment::{Deployment, SERVICES};
use crate::keys;

use super::anchors::is_in_memory;
use super::finding::{Check, Finding};

const KEYS: Check = Check("keys");

pub(super) fn check(dir: &Path) -> Finding {
    let deployment = Deployment { dir };
    let is_plain =
        |role| deployment.identity(role).is_ok_and(|it| it.is_some_and(|it| it.machine_key.is_none()));
    let fix = format!("stop Hazel, and run `{}`", keys::move_command(dir));
    match keys::named(deployment) {
        Some(keys) if keys.unfinished_mark().exists() => KEYS.failed(format!("their move to {:?} was cut short", keys.0), fix),
        Some(keys) => match keys.machine_key().load() {
            Ok(_) if is_in_memory(&keys.0) && !is_in_memory(dir) => KEYS.warning(
    format!("{:?} is in memory, so a reboot loses them", keys.0),
    "stop Hazel, move that directory to a trusted disk, and run `hazelctl move-keys --keys`",
),
Ok(_) => KEYS.ok(format!("they are in {:?}, apart from the deployment", keys.0)),
            Err(error) => KEYS.failed(
                hazel_service::Causes(&error).to_string(),
                "put that directory back, name its new place with `hazelctl move-keys --keys`, or use `hazelctl restore`",
            ),
        },
        None if SERVICES.into_iter().any(is_plain) => {
            KEYS.warning(format!("they are in {dir:?}, so a copy of that has them too, and an old copy would be served"), fix)
        }
        None => KEYS.ok("the services' files are under a machine key"),
    }
}
