//! Which of this machine's users are served on loopback without proving anything.

use std::collections::HashSet;
use std::sync::Arc;

use hazel_rt::serve::{Diagnostics, UserCheck};
use hazel_service::config::BadSetting;
use hazel_service::{Failure, RateLimit};
use nix::unistd::{Uid, User};

use crate::Config;

static STRANGERS: RateLimit = RateLimit::new();

fn look_up(name: &str) -> Result<Uid, Failure> {
    let known = || Some(User::from_name(name).ok()??.uid);
    name.parse().ok().map(Uid::from_raw).or_else(known).ok_or_else(|| {
        let problem = format!("has {name:?}, but there is no such user");
        Failure::usage(BadSetting { key: "loopback_users", problem })
    })
}

/// Admits root, and so the kernel, this process's user, and those in the settings. `None` admits all.
pub(crate) fn check(config: &Config) -> Result<Option<UserCheck>, Failure> {
    let named = config.loopback_users.iter().map(|name| look_up(name));
    let admitted =
        named.chain([Uid::from_raw(0), Uid::effective()].map(Ok)).collect::<Result<HashSet<_>, _>>()?;
    if config.allow_any_host {
        return Ok(None);
    }
    let diagnostics = Diagnostics::open()
        .map_err(|error| Failure::new(error).context("cannot ask the kernel who connects (sock_diag)"))?;
    Ok(Some(Arc::new(move |stream| {
        let cause = match diagnostics.owner(stream) {
            Some(user) if admitted.contains(&user) => return true,
            Some(user) => format!("user {user} is not in `loopback_users` in local.toml"),
            None => "it has left, or the kernel cannot name its user without `modprobe tcp_diag`".into(),
        };
        if let Some(suppressed) = STRANGERS.admit() {
            tracing::warn!(
                suppressed,
                "a client on loopback is served only as one from elsewhere would be: {cause}"
            );
        }
        false
    })))
}

/// Who is served by [`check`], for people.
pub(crate) fn in_words(config: &Config) -> &'static str {
    match (config.allow_any_host, config.loopback_users.is_empty()) {
        (true, _) => "any local user can read and write the volume",
        (false, true) => "root and Hazel's own user can read and write the volume",
        (false, false) => "root, Hazel's own user and the `loopback_users` can read and write the volume",
    }
}
