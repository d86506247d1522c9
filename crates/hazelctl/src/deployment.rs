//! The directory that holds a deployment.

use std::fs::File;
use std::path::{Path, PathBuf};

use hazel_control::Volume;
use hazel_service::Failure;

pub(crate) const KBS_CONFIG: &str = "kbs.toml";
pub(crate) const REMOTE_CONFIG: &str = "remote.toml";
pub(crate) const LOCAL_CONFIG: &str = "local.toml";
pub(crate) const TRUSTED: &str = "trusted";

/// A deployment's settings, with its paths resolved.
pub(crate) struct Deployment {
    pub(crate) kbs: hazel_kbs::Config,
    pub(crate) remote: hazel_remote::Config,
    pub(crate) local: hazel_local::Config,
}

impl Deployment {
    /// Some part of a deployment in `dir`. A directory with even one is never set up afresh.
    pub(crate) fn find_part(dir: &Path) -> Option<PathBuf> {
        let parts = [TRUSTED, KBS_CONFIG, REMOTE_CONFIG, LOCAL_CONFIG].map(|name| dir.join(name));
        parts.into_iter().find(|path| path.symlink_metadata().is_ok())
    }

    /// Only the broker's settings, for commands that must work whatever the others say.
    pub(crate) fn load_broker(dir: &Path) -> Result<hazel_kbs::Config, Failure> {
        if Self::find_part(dir).is_none() {
            return Err(Failure::usage(format!("{dir:?} holds no deployment; `hazelctl init` makes one")));
        }
        Ok(hazel_kbs::Config::load(&dir.join(KBS_CONFIG))?)
    }

    pub(crate) fn load(dir: &Path) -> Result<Self, Failure> {
        Ok(Self {
            kbs: Self::load_broker(dir)?,
            remote: hazel_remote::Config::load(&dir.join(REMOTE_CONFIG))?,
            local: hazel_local::Config::load(&dir.join(LOCAL_CONFIG))?,
        })
    }

    /// The volume that `init` made.
    pub(crate) fn first_volume(&self) -> Result<Volume, Failure> {
        let volumes = hazel_kbs::Snapshot::read(&self.kbs)?.volumes();
        volumes.into_iter().next().ok_or_else(|| Failure::new("the deployment has no volume"))
    }
}

/// Keeps every other `init` and `up` out of an existing directory, until the result is dropped.
pub(crate) fn lock(dir: &Path) -> Result<File, Failure> {
    let file =
        File::open(dir).map_err(|error| Failure::new(error).context(format!("cannot open {dir:?}")))?;
    if !file.metadata()?.is_dir() {
        return Err(Failure::usage(format!("{dir:?} is not a directory")));
    }
    hazel_service::lock(&file, dir)
        .map_err(|error| Failure::new(error).context("this deployment is already running"))?;
    Ok(file)
}
