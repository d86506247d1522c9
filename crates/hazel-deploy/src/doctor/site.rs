//! What a deployment's config files ask of this machine.

use std::path::{Path, PathBuf};

use crate::deployment::{Deployment, KBS_CONFIG, LOCAL_CONFIG, REMOTE_CONFIG};
use hazel_local::NbdAddress;
use hazel_remote::DiskPaths;
use hazel_service::config::ConfigError;
use hazel_service::{Address, Causes};

use super::finding::{Check, Finding};
use crate::shell_word;

const CONFIG: Check = Check("config");

/// It is empty where no deployment is named.
#[derive(Default)]
pub(super) struct Site {
    pub(super) dir: Option<PathBuf>,
    pub(super) listeners: Vec<Listener>,
    /// The addresses that its services dial.
    pub(super) peers: Vec<Address>,
    pub(super) disks: Vec<DiskPaths>,
    /// Files of secrets that may lie outside the trusted directory.
    pub(super) keys: Vec<PathBuf>,
    pub(super) key_directory: Option<PathBuf>,
}

pub(super) struct Listener {
    /// The file that asks for it.
    pub(super) config: &'static str,
    pub(super) address: Address,
}

impl Site {
    /// Reads whichever of the config files are there, and says how that went.
    pub(super) fn read(dir: &Path) -> (Self, Vec<Finding>) {
        let dir = std::path::absolute(dir).unwrap_or_else(|_| dir.into());
        let (mut site, mut findings) = (Self::default(), Vec::new());
        if let Some(kbs) = load(&dir.join(KBS_CONFIG), hazel_kbs::Config::load, &mut findings) {
            site.listen(KBS_CONFIG, kbs.metrics.iter().chain([&kbs.listen]));
            site.keys.extend(kbs.store_key.file().map(Path::to_owned));
        }
        if let Some(remote) = load(&dir.join(REMOTE_CONFIG), hazel_remote::Config::load, &mut findings) {
            site.listen(REMOTE_CONFIG, remote.metrics.iter().chain([&remote.listen]));
            match DiskPaths::all(&remote) {
                Ok(places) => site.disks = places,
                Err(failure) => {
                    findings.push(CONFIG.failed(failure.to_string(), "let the user that runs Hazel read it"))
                }
            }
        }
        if let Some(local) = load(&dir.join(LOCAL_CONFIG), hazel_local::Config::load, &mut findings) {
            site.listen(
                LOCAL_CONFIG,
                local
                    .listen
                    .iter()
                    .chain(local.nbd.as_ref().and_then(NbdAddress::tcp))
                    .chain(&local.control)
                    .chain(&local.metrics),
            );
            findings.extend(
                local.plaintext_problem().map(|problem| CONFIG.warning(problem, "do either, and restart")),
            );
            site.peers.extend(local.remote);
        }
        if findings.is_empty() {
            let fix =
                format!("make one with `hazelctl init {}`, or name another directory", shell_word(&dir));
            return (site, vec![CONFIG.warning(format!("{dir:?} holds no deployment"), fix)]);
        }
        site.key_directory =
            crate::keys::named(Deployment { dir: &dir }).map(|keys| keys.0).filter(|keys| keys.exists());
        (Self { dir: Some(dir), ..site }, findings)
    }

    fn listen<'a>(&mut self, config: &'static str, addresses: impl IntoIterator<Item = &'a Address>) {
        let listener = |address: &Address| Listener { config, address: address.clone() };
        self.listeners.extend(addresses.into_iter().map(listener));
    }

    pub(super) fn uses_rdma(&self) -> bool {
        self.listeners.iter().map(|listener| &listener.address).chain(&self.peers).any(Address::is_rdma)
    }

    pub(super) fn is_running(&self) -> bool {
        self.dir.as_deref().is_some_and(|dir| Deployment { dir }.is_running())
    }
}

fn load<T>(path: &Path, load: fn(&Path) -> Result<T, ConfigError>, findings: &mut Vec<Finding>) -> Option<T> {
    if let Err(error) = hazel_service::config::refuse_bundled(path) {
        findings.push(CONFIG.failed(Causes(&error).to_string(), "name a directory of the bundle instead"));
        return None;
    }
    if path.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound) {
        return None;
    }
    let loaded = load(path);
    findings.push(match &loaded {
        Ok(_) => CONFIG.ok(format!("{path:?} is valid")),
        Err(error) if std::fs::File::open(path).is_err() => CONFIG.failed(
            Causes(error).to_string(),
            "let the user that runs Hazel read the file, and run this as that user or as root",
        ),
        Err(error) => CONFIG
            .failed(Causes(error).to_string(), "correct the file, or bring it back with `hazelctl restore`"),
    });
    loaded.ok()
}
