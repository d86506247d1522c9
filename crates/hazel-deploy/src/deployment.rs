//! The directory that holds a deployment, or one machine's part of it.

use std::ffi::CString;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hazel_control::{IdentityConfig, Role};
use hazel_service::Failure;
use hazel_service::config::{self, ConfigError};
use nix::unistd::{Gid, Uid, User, geteuid, initgroups, setgid, setgroups, setuid};

/// The broker's settings.
pub const KBS_CONFIG: &str = "kbs.toml";
/// The server's.
pub const REMOTE_CONFIG: &str = "remote.toml";
/// The gateway's.
pub const LOCAL_CONFIG: &str = "local.toml";
/// The directory that nobody else may change.
pub const TRUSTED: &str = "trusted";
/// What a deployment needs for itself.
pub(crate) const PARTS: [&str; 4] = [TRUSTED, KBS_CONFIG, REMOTE_CONFIG, LOCAL_CONFIG];
/// The three programs.
pub const SERVICES: [Role; 3] = [Role::Kbs, Role::Remote, Role::Local];

pub(crate) fn config_name(service: Role) -> String {
    format!("{service}.toml")
}

/// Fails for what `hazelctl bundle` has left behind, even if it was stopped half-way.
pub fn refuse_bundled(dir: &Path) -> Result<(), ConfigError> {
    SERVICES.into_iter().try_for_each(|role| config::refuse_bundled(&dir.join(config_name(role))))
}

/// Each config file is read only when it is needed, so that a broken one stops few commands.
#[derive(Clone, Copy)]
pub struct Deployment<'a> {
    /// Where it is.
    pub dir: &'a Path,
}

impl<'a> Deployment<'a> {
    /// Some part of a deployment in `dir`. A directory with even one is never set up afresh.
    pub fn find_part(dir: &Path) -> Option<PathBuf> {
        let bundled = SERVICES.map(|role| config::bundled(&dir.join(config_name(role))));
        PARTS
            .map(|name| dir.join(name))
            .into_iter()
            .chain(bundled)
            .find(|path| path.symlink_metadata().is_ok())
    }

    /// The one in this directory.
    pub fn at(dir: &'a Path) -> Result<Self, Failure> {
        refuse_bundled(dir)?;
        match (Self::find_part(dir), dir.join(TRUSTED).symlink_metadata()) {
            (Some(_), _) => Ok(Self { dir }),
            (_, Err(error)) if error.kind() == std::io::ErrorKind::PermissionDenied => Err(Failure::new(
                format!("this user may not look into {dir:?}; run this as its owner or as root"),
            )),
            _ => Err(Failure::usage(format!(
                "{dir:?} holds no deployment; if it should, mount its file system, and else `hazelctl init` makes one"
            ))),
        }
    }

    /// A service that has a certificate here needs its settings too.
    pub fn has(self, service: Role) -> bool {
        self.dir.join(config_name(service)).symlink_metadata().is_ok()
            || self.usual_files(service).certificate.exists()
    }

    fn usual_files(self, role: Role) -> IdentityConfig {
        IdentityConfig::in_dir(&self.dir.join(TRUSTED), role)
    }

    fn load<T>(self, service: Role, load: fn(&Path) -> Result<T, ConfigError>) -> Result<Option<T>, Failure> {
        Ok(self.has(service).then(|| load(&self.dir.join(config_name(service)))).transpose()?)
    }

    /// The broker's settings, if this machine has one.
    pub fn kbs(self) -> Result<Option<hazel_kbs::Config>, Failure> {
        self.load(Role::Kbs, hazel_kbs::Config::load)
    }

    /// The server's.
    pub fn remote(self) -> Result<Option<hazel_remote::Config>, Failure> {
        self.load(Role::Remote, hazel_remote::Config::load)
    }

    /// The gateway's.
    pub fn local(self) -> Result<Option<hazel_local::Config>, Failure> {
        self.load(Role::Local, hazel_local::Config::load)
    }

    fn lacks(self, service: Role) -> Failure {
        let (dir, name) = (self.dir, config_name(service));
        Failure::usage(format!("{dir:?} has no {name}; run this on the machine of the {service:#}"))
    }

    pub(crate) fn needed_kbs(self) -> Result<hazel_kbs::Config, Failure> {
        self.kbs()?.ok_or_else(|| self.lacks(Role::Kbs))
    }

    pub(crate) fn needed_remote(self) -> Result<hazel_remote::Config, Failure> {
        self.remote()?.ok_or_else(|| self.lacks(Role::Remote))
    }

    pub(crate) fn needed_local(self) -> Result<hazel_local::Config, Failure> {
        self.local()?.ok_or_else(|| self.lacks(Role::Local))
    }

    /// The files of the identity that this machine has for a role, if any.
    pub fn identity(self, role: Role) -> Result<Option<IdentityConfig>, Failure> {
        let usual = self.usual_files(role);
        Ok(match role {
            Role::Kbs => self.kbs()?.map(|config| config.identity),
            Role::Remote => self.remote()?.map(|config| config.identity),
            Role::Local => self.local()?.map(|config| config.identity),
            // A key in a file of its own is under the machine key.
            Role::Tenant if usual.key.exists() => {
                Some(IdentityConfig { machine_key: self.needed_local()?.identity.machine_key, ..usual })
            }
            Role::Admin | Role::Tenant => {
                let is_absent = usual.certificate.try_exists().is_ok_and(|exists| !exists);
                (!is_absent).then(|| IdentityConfig::credential(&usual.certificate))
            }
        })
    }

    /// Keeps all of its services from starting, and fails if one runs, until the result is dropped.
    pub(crate) fn lock_stopped(self) -> Result<Vec<File>, Failure> {
        let places =
            self.remote()?.as_ref().map(hazel_remote::DiskPaths::all).transpose()?.unwrap_or_default();
        let store = self.kbs()?.filter(|kbs| !kbs.is_shared()).map(|kbs| kbs.directory);
        let lock_file = |path: PathBuf| {
            let file = File::open(&path)
                .map_err(|error| Failure::new(error).context(format!("cannot open {path:?}")))?;
            hazel_service::lock(&file, &path)
                .map_err(|error| Failure::new(error).context("stop the deployment first"))?;
            Ok(file)
        };
        let paths = places.into_iter().map(|place| place.anchor).chain(store);
        let locks = std::iter::once(lock(self.dir)).chain(paths.map(lock_file)).collect::<Result<_, _>>()?;
        // A gateway takes no lock.
        if self.is_running() {
            Err(Failure::new("one of its services runs; stop the deployment first"))
        } else {
            Ok(locks)
        }
    }

    /// Whether any of its services has its admin socket open.
    pub fn is_running(self) -> bool {
        let Ok(dir) = self.dir.metadata() else { return false };
        let sockets = std::fs::read_to_string("/proc/net/unix").unwrap_or_default();
        sockets.contains(&format!("@hazel/{}/{}/", dir.dev(), dir.ino()))
    }

    /// The addresses at which this machine's services look for the broker.
    pub(crate) fn brokers(self) -> Result<Vec<hazel_service::Address>, Failure> {
        match self.local()? {
            Some(local) => Ok(local.kbs),
            None => Ok(self.remote()?.map(|remote| remote.kbs).unwrap_or_default()),
        }
    }
}

/// Changes these settings, each named with its sections, and leaves the rest of the file as its owner wrote it.
pub(crate) fn set_paths(file: &Path, paths: &[(&[&str], PathBuf)]) -> Result<(), Failure> {
    if paths.is_empty() {
        return Ok(());
    }
    let mut settings: toml_edit::DocumentMut = config::text(file)?.parse()?;
    for (key, path) in paths {
        let text = path
            .to_str()
            .ok_or_else(|| Failure::usage(format!("{path:?} is not UTF-8, as a setting must be")))?;
        let (item, mut value) = (
            key.iter().fold(settings.as_item_mut(), |item, part| &mut item[part]),
            toml_edit::Value::from(text),
        );
        item.as_value().inspect(|old| value.decor_mut().clone_from(old.decor()));
        *item = value.into();
    }
    Ok(hazel_service::files::replace(file, settings.to_string().as_bytes())?)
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

/// Root becomes the user who owns a deployment, for good, so that the services can use what it makes and opens.
pub fn become_owner(dir: &Path) -> Result<(), Failure> {
    let Some(dir) = dir.metadata().ok().filter(|dir| geteuid().is_root() && dir.uid() != 0) else {
        return Ok(());
    };
    let owner = Uid::from_raw(dir.uid());
    become_user(owner, Gid::from_raw(dir.gid()))
        .map_err(|error| error.context(format!("cannot become user {owner}, who owns the deployment")))
}

fn become_user(uid: Uid, group_if_unknown: Gid) -> Result<(), Failure> {
    match User::from_uid(uid).ok().flatten() {
        Some(user) => initgroups(&CString::new(user.name)?, user.gid).and_then(|()| setgid(user.gid))?,
        None => setgroups(&[]).and_then(|()| setgid(group_if_unknown))?,
    }
    Ok(setuid(uid)?)
}
