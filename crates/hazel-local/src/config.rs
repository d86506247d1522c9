//! The settings in `local.toml`.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use hazel_catalog::Name;
use hazel_control::admin::Portal;
use hazel_control::admin::Socket;
use hazel_control::{Broker, IdentityConfig};
use hazel_nvmf::{Nqn, NqnError};
use hazel_service::config::{self, BadSetting, ConfigError};
use hazel_service::{Address, Failure, Size, WorkerCount};
use serde::{Deserialize, Serialize};

use crate::cipher::CipherChoice;
use crate::{NbdAddress, Timing};

/// The gateway's settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// Where tenants connect.
    pub listen: Vec<Address>,
    /// Serves NVMe hosts without TLS off loopback too. RDMA needs this, and so do hosts that have no secrets.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_plaintext: bool,
    /// The tenant that is at home here. NBD and the next four settings are only for its volumes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenant: Option<Name>,
    /// The hosts that are served on addresses off loopback.
    #[serde(default)]
    pub allowed_hosts: Vec<HostName>,
    /// Serves every host on those addresses instead.
    #[serde(default)]
    pub allow_any_host: bool,
    /// Serves every host name on loopback, for root, the gateway's own user and those that follow.
    #[serde(default = "yes")]
    pub open_on_loopback: bool,
    /// The names or numbers of more such users.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) loopback_users: Vec<String>,
    /// Where NBD clients connect, if anywhere. Off loopback, this needs `nbd_tls` or `allow_any_host`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nbd: Option<NbdAddress>,
    /// A directory of certificates. With it, NBD clients must use TLS, and have a certificate from its authority.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nbd_tls: Option<PathBuf>,
    /// Whether several NBD connections may write to a volume side by side. If not set, those from this machine may.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nbd_multi_conn: Option<bool>,
    /// Where `hazel-kbs` is.
    pub kbs: Vec<Address>,
    /// Where to look for a disk, before the address that its server gives.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remote: Option<Address>,
    /// Where tenants on other machines attach their volumes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub control: Option<Address>,
    /// Where it answers HTTP with its metrics and health.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metrics: Option<Address>,
    /// Linux gives a command 30 s, and then resets the connection.
    #[serde(default = "default_time_limit")]
    patience_seconds: NonZero<u16>,
    /// Where writes that were acknowledged but not yet flushed are saved while their server is away.
    #[serde(default = "default_resend_dir")]
    pub resend_dir: PathBuf,
    /// For all volumes together, memory for writes that were acknowledged but not yet flushed.
    #[serde(default = "default_resend_budget")]
    pub(crate) resend_budget: Size,
    /// A copy that answers nothing for this long is dropped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    drop_copy_seconds: Option<NonZero<u16>>,
    /// A copy that stays away for this long is rebuilt on another disk.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rebuild_seconds: Option<NonZero<u32>>,
    /// The most that the resync of one copy takes in a second.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    resync_rate: Option<Size>,
    #[serde(default)]
    pub(crate) cipher: CipherChoice,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) workers: Option<WorkerCount>,
    /// What the gateway proves itself with.
    pub identity: IdentityConfig,
    #[serde(skip)]
    admin_socket: Option<Socket>,
}

fn yes() -> bool {
    true
}

fn default_time_limit() -> NonZero<u16> {
    const { NonZero::new(25).expect("it is not zero") }
}

fn default_resend_budget() -> Size {
    Size::new(128 << 20)
}

fn default_resend_dir() -> PathBuf {
    "trusted/unflushed".into()
}

impl Config {
    /// These settings, and the defaults for the rest.
    pub fn new(listen: Vec<Address>, kbs: Vec<Address>, identity: IdentityConfig) -> Self {
        Self {
            listen,
            allow_plaintext: false,
            tenant: None,
            allowed_hosts: Vec::new(),
            allow_any_host: false,
            nbd: None,
            nbd_tls: None,
            nbd_multi_conn: None,
            kbs,
            remote: None,
            control: None,
            metrics: None,
            open_on_loopback: true,
            loopback_users: Vec::new(),
            patience_seconds: default_time_limit(),
            resend_budget: default_resend_budget(),
            resend_dir: default_resend_dir(),
            drop_copy_seconds: None,
            rebuild_seconds: None,
            resync_rate: None,
            cipher: CipherChoice::default(),
            workers: None,
            identity,
            admin_socket: None,
        }
    }

    /// Reads a configuration file. Relative paths in it start at the file's directory.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        Ok(config::load::<Self>(path)?.resolve(path))
    }

    /// Where these settings point, given that they were written in `config_file`.
    #[must_use]
    pub fn resolve(&self, config_file: &Path) -> Self {
        Self {
            nbd: self.nbd.clone().map(|address| address.resolve(config_file)),
            nbd_tls: self.nbd_tls.as_ref().map(|dir| config::resolve(config_file, dir)),
            resend_dir: config::resolve(config_file, &self.resend_dir),
            identity: self.identity.resolve(config_file),
            admin_socket: Socket::of(config_file).ok(),
            ..self.clone()
        }
    }

    pub(crate) fn timing(&self) -> Timing {
        Timing {
            drop_after: Duration::from_secs(self.drop_copy_seconds.map_or(5, |it| it.get().into())),
            rebuild_after: Duration::from_secs(self.rebuild_seconds.map_or(1800, |it| it.get().into())),
            time_limit: self.time_limit(),
            rate: self.resync_rate.and_then(|rate| NonZero::new(rate.bytes())),
        }
    }

    /// Where operators reach the gateway. It follows from the file that these settings were loaded from.
    pub fn admin_socket(&self) -> Option<&Socket> {
        self.admin_socket.as_ref()
    }

    /// Refuses a `tenant` that the broker does not have: its volumes would get neither NBD nor the hosts listed here.
    /// A broker that cannot be asked is no reason to stay down.
    pub(crate) async fn check_tenant(&self, broker: &Broker) -> Result<(), Failure> {
        match &self.tenant {
            Some(name) if broker.has_tenant(name).await == Ok(false) => Err(Failure::usage(BadSetting {
                key: "tenant",
                problem: format!(
                    "is {name:?}, but there is no such tenant; `hazelctl tenant list` shows them"
                ),
            })),
            _ => Ok(()),
        }
    }

    /// Refuses addresses that can never be opened together, or that would serve more hosts than were allowed.
    pub fn check_listeners(&self) -> Result<(), Failure> {
        if self.listen.is_empty() {
            return Err(Failure::usage(BadSetting {
                key: "listen",
                problem: "has no address to listen on".into(),
            }));
        }
        for (index, address) in self.listen.iter().enumerate() {
            address.check_transport().map_err(Failure::usage)?;
            let nbd = self.nbd.as_ref().and_then(NbdAddress::tcp);
            if address.port() != 0 && (self.listen[..index].contains(address) || nbd == Some(address)) {
                return Err(Failure::usage(format!("the address {address} is given twice")));
            }
        }
        match &self.nbd {
            Some(address) if !address.is_local() && self.nbd_tls.is_none() && !self.allow_any_host => {
                Err(Failure::usage(format!(
                    "without TLS, NBD on {address} would serve any host; give --nbd-tls, use a loopback address or \
                 unix:PATH, or allow that with --allow-any-host (nbd_tls and allow_any_host in local.toml)"
                )))
            }
            None if self.nbd_tls.is_some() => {
                Err(Failure::usage("--nbd-tls needs --nbd (nbd_tls and nbd in local.toml)"))
            }
            _ => Ok(()),
        }
    }

    /// Hosts that are served whatever their names have no key for TLS.
    pub(crate) fn allows_plaintext(&self, is_at_home: bool) -> bool {
        self.allow_plaintext || is_at_home && self.allow_any_host
    }

    /// What these settings ask for that only plaintext could give, if they do not allow that.
    pub fn plaintext_problem(&self) -> Option<String> {
        let is_open = self.listen.iter().any(|address| !address.is_loopback());
        let (problem, other_way) = match self.listen.iter().find(|address| address.is_rdma()) {
        _ if self.allows_plaintext(true) => return None,
        Some(address) => (format!("{address} serves nobody, since RDMA has no TLS"), "listen on TCP"),
        None if is_open && !self.allowed_hosts.is_empty() => (
            "the hosts of --allow-host (allowed_hosts) are refused off loopback, since they have no key for TLS".into(),
            "give each a key with `hazelctl host allow`",
        ),
        None => return None,
    };
        Some(format!(
            "{problem}; {other_way}, or on a trusted network give --allow-plaintext (allow_plaintext = true in local.toml)"
        ))
    }

    /// Where hosts will reach the volumes of a tenant, for when the gateway cannot be asked.
    pub async fn portals(&self, is_at_home: bool) -> Vec<Portal> {
        let mut listeners = Vec::new();
        for address in &self.listen {
            let (transport, found) =
                (crate::ports::transport_of(address), address.resolve().await.unwrap_or_default());
            listeners.extend(found.first().map(|&address| hazel_nvmf::Endpoint { transport, address }));
        }
        crate::portal::portals(&listeners, None, self.allows_plaintext(is_at_home))
    }

    /// Whether only this machine's own hosts can reach its volumes.
    pub(crate) fn serves_only_this_machine(&self) -> bool {
        self.listen.iter().all(Address::is_loopback) && self.nbd.as_ref().is_none_or(NbdAddress::is_local)
    }

    /// How long a request waits for another service before its NVMe host has to reconnect, or a command fails.
    pub fn time_limit(&self) -> Duration {
        Duration::from_secs(self.patience_seconds.get().into())
    }
}

/// A host's NVMe qualified name, as in its `/etc/nvme/hostnqn`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostName(Nqn);

impl HostName {
    /// The name itself.
    pub fn nqn(&self) -> &Nqn {
        &self.0
    }
}

impl FromStr for HostName {
    type Err = NqnError;

    fn from_str(text: &str) -> Result<Self, NqnError> {
        text.trim().parse().map(Self)
    }
}

impl TryFrom<String> for HostName {
    type Error = NqnError;

    fn try_from(text: String) -> Result<Self, NqnError> {
        text.parse()
    }
}

impl From<HostName> for String {
    fn from(name: HostName) -> Self {
        name.0.as_str().into()
    }
}
