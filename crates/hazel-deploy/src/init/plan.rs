//! The settings of a deployment that is yet to be made.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};

use hazel_catalog::Settings;
use hazel_control::{IdentityConfig, KeyDirectory, Role, etcd};
use hazel_core::random_bytes;
use hazel_local::NbdAddress;
use hazel_service::{Address, Failure, Size};

use crate::deployment::{PARTS, TRUSTED};
use crate::keys::{self, STORE_KEY};
use crate::options::{Options, dialled};
use crate::session::Target;

const DEFAULT_SIZE: Size = Size::new(1 << 30);
const DEFAULT_PORT: u16 = 4420;

/// Its paths are as they will be written, relative to its directory.
pub(crate) struct Plan<'a> {
    pub(super) options: &'a Options,
    pub(super) target: &'a Target,
    /// Absent where no disk is trusted, and the machine key is sealed to the TPM.
    pub(super) keys: Option<KeyDirectory>,
    /// Absent where the broker is elsewhere.
    pub(super) kbs: Option<hazel_kbs::Config>,
    pub(super) remote: hazel_remote::Config,
    pub(super) local: hazel_local::Config,
    pub(super) disk: PathBuf,
    pub(super) size: Size,
    pub(super) settings: Settings,
}

/// The addresses that something listens on so far.
struct Taken(Vec<Address>);

impl Taken {
    fn claim(&mut self, address: Address) -> Result<Address, Failure> {
        if self.0.contains(&address) {
            return Err(Failure::usage(format!("two services cannot both listen on {address}")));
        }
        self.0.push(address.clone());
        Ok(address)
    }

    fn claim_or_choose(&mut self, given: Option<&Address>) -> Result<Address, Failure> {
        self.claim(given.cloned().map_or_else(|| self.free_address(), Ok)?)
    }

    /// A loopback port that is free now, and below the range that outgoing connections draw from.
    fn free_address(&self) -> Result<Address, Failure> {
        let candidate =
            || SocketAddr::from((Ipv4Addr::LOCALHOST, 20_000 + u16::from_le_bytes(random_bytes()) % 12_000));
        let is_free = |address: &SocketAddr| {
            self.0.iter().all(|other| other.port() != address.port()) && TcpListener::bind(address).is_ok()
        };
        let found = std::iter::repeat_with(candidate).take(100).find(is_free);
        found
            .map(Address::from)
            .ok_or_else(|| Failure::new("no free port on loopback; give --kbs-listen and --remote-listen"))
    }
}

impl<'a> Plan<'a> {
    pub(crate) fn new(options: &'a Options, target: &'a Target) -> Result<Self, Failure> {
        crate::new_files::refuse_existing(&options.dir)?;
        let (hardware, has_broker) = (&options.hardware, target.broker.is_empty());
        if !has_broker && (options.kbs_listen.is_some() || !options.etcd.is_empty()) {
            return Err(Failure::usage(
                "--broker cannot be used with --kbs-listen or --etcd, which are for a new broker",
            ));
        }
        let mut listen = options.listen.clone();
        if listen.is_empty() {
            listen.push(SocketAddr::from((Ipv4Addr::LOCALHOST, DEFAULT_PORT)).into());
        }
        let mut taken =
            Taken(listen.iter().chain(options.nbd.as_ref().and_then(NbdAddress::tcp)).cloned().collect());
        let mut claim = |address: Option<Address>| address.map(|address| taken.claim(address)).transpose();
        let control = claim(options.control.clone())?;
        let [local_metrics, remote_metrics, kbs_metrics] = options.metrics_addresses()?.map(claim);
        let is_sealed = !has_broker && !hardware.no_seal;
        if is_sealed && options.keys.is_some() {
            return Err(Failure::usage(
                "with --broker the keys are sealed to the TPM, so --keys needs --no-seal",
            ));
        }
        let keys =
            (!is_sealed).then(|| keys::choose(&options.dir, options.keys.as_deref(), None)).transpose()?;
        let identity = |role| {
            let files = hardware.identity(role, is_sealed)?;
            Ok::<_, Failure>(IdentityConfig {
                machine_key: keys.as_ref().map(KeyDirectory::machine_key).or(files.machine_key),
                ..files
            })
        };

        let (mut kbs, mut brokers) = (None, target.broker.clone());
        if let Some(keys) = keys.as_ref().filter(|_| has_broker) {
            let (listen, store_key) = (
                taken.claim_or_choose(options.kbs_listen.as_ref())?,
                hardware.key(keys.0.join(STORE_KEY), hardware.seal)?,
            );
            brokers.push(dialled(&listen)?);
            let config = hazel_kbs::Config::new(
                listen,
                Path::new(TRUSTED).join("kbs"),
                store_key,
                identity(Role::Kbs)?,
                cluster(options),
            );
            kbs.insert(config).metrics = kbs_metrics?;
        }

        let remote_listen = taken.claim_or_choose(options.remote_listen.as_ref())?;
        let advertised = options.remote_advertise.clone().map_or_else(|| dialled(&remote_listen), Ok)?;
        let mut remote = hazel_remote::Config::new(
            remote_listen,
            brokers.clone(),
            Path::new(TRUSTED),
            identity(Role::Remote)?,
        );
        let disk =
            stored_disk_path(options.disk.as_deref().unwrap_or(&options.dir.join("disk.img")), &options.dir)?;
        (remote.disk, remote.advertise, remote.metrics) =
            (Some(disk.clone()), Some(advertised.clone()), remote_metrics?);

        remote.wait_for_witness = kbs.is_none().then_some(true);

        let mut local = hazel_local::Config::new(listen, brokers, identity(Role::Local)?);
        (local.remote, local.control, local.metrics) = (Some(advertised), control, local_metrics?);
        options.set_access(&mut local);
        crate::options::check_new_gateway(&local)?;

        let settings = Settings {
            protection: options.protection.unwrap_or_default(),
            strict: options.strict,
            ..Settings::default()
        };
        Ok(Self {
            options,
            target,
            keys,
            kbs,
            remote,
            local,
            disk,
            size: options.size.unwrap_or(DEFAULT_SIZE),
            settings,
        })
    }
}

fn cluster(options: &Options) -> Option<etcd::Config> {
    let tls = |dir: &PathBuf| etcd::Tls {
        ca: dir.join("ca.pem"),
        certificate: dir.join("client.pem"),
        key: dir.join("client.key"),
    };
    let (endpoints, tls) = (options.etcd.clone(), options.etcd_tls.as_ref().map(tls));
    (!endpoints.is_empty()).then(|| etcd::Config { endpoints, prefix: etcd::default_prefix(), tls })
}

/// A disk inside the deployment's directory moves with it. Any other is named in full.
pub(crate) fn stored_disk_path(disk: &Path, dir: &Path) -> Result<PathBuf, Failure> {
    let (disk, dir) = (std::path::absolute(disk)?, std::path::absolute(dir)?);
    let stored = disk.strip_prefix(&dir).unwrap_or(&disk);
    if PARTS.iter().any(|name| stored.starts_with(name)) {
        return Err(Failure::usage(format!(
            "the disk cannot be {disk:?}, which the deployment needs for itself"
        )));
    }
    Ok(hazel_remote::stable_name(stored))
}
