//! `hazelctl init`: makes a deployment, or else leaves things as they were.

use std::fs::File;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};

use hazel_control::{IdentityPaths, Role, Volume};
use hazel_core::{DeviceId, VolumeId, random_bytes};
use hazel_local::NbdAddress;
use hazel_remote::NewDisk;
use hazel_service::{Address, Failure, Size, config, files};

use crate::deployment::{self, Deployment, KBS_CONFIG, LOCAL_CONFIG, REMOTE_CONFIG, TRUSTED};
use crate::options::Options;

const DEFAULT_SIZE: Size = Size::new(1 << 30);
const DEFAULT_PORT: u16 = 4420;
/// The name of the first tenant, and of its first volume.
const FIRST_NAME: &str = "default";

pub(crate) fn run(options: &Options) -> Result<(), Failure> {
    hazel_service::harden()?;
    Plan::new(options)?.carry_out(|_| Ok(()))?;
    // It may be meant for other machines, so this is no reason to refuse.
    let mut addresses = options.listen.iter().chain(&options.remote_listen).chain(&options.remote_advertise);
    if let Some(address) = addresses.find(|address| address.is_rdma())
        && let Err(error) = hazel_nvmf::Transport::Rdma.check()
    {
        hazel_service::announce(format_args!("warning: cannot use {address} here: {error}"));
    }
    let dir = &options.dir;
    hazel_service::announce(format_args!(
        "made a deployment in {dir:?}; serve it with `hazelctl up`\nnote: back up its keys with `hazelctl backup`: without them, the data cannot be read"
    ));
    Ok(())
}

/// A deployment that is yet to be made. Its paths are as they will be written, relative to its directory.
pub(crate) struct Plan<'a> {
    dir: &'a Path,
    deployment: Deployment,
    volume: Volume,
    emulate_metadata: bool,
}

impl<'a> Plan<'a> {
    pub(crate) fn new(options: &'a Options) -> Result<Self, Failure> {
        refuse_existing(&options.dir)?;
        let mut listen = options.listen.clone();
        if listen.is_empty() {
            listen.push(SocketAddr::from((Ipv4Addr::LOCALHOST, DEFAULT_PORT)).into());
        }
        let mut taken = listen.clone();
        taken.extend(options.nbd.as_ref().and_then(NbdAddress::tcp).cloned());
        let mut claim = |given: &Option<Address>| {
            let address = given.clone().map_or_else(|| free_address(&taken), Ok)?;
            if taken.contains(&address) {
                return Err(Failure::usage(format!("two services cannot both listen on {address}")));
            }
            taken.push(address.clone());
            Ok(address)
        };
        let (kbs_listen, remote_listen) = (claim(&options.kbs_listen)?, claim(&options.remote_listen)?);

        let trusted = Path::new(TRUSTED);
        let identity = |role| IdentityPaths::in_dir(trusted, role);
        let remote_dial = options.remote_advertise.clone().map_or_else(|| dialled(&remote_listen), Ok)?;
        let mut local =
            hazel_local::Config::new(listen, dialled(&kbs_listen)?, remote_dial, identity(Role::Local));
        local.allowed_hosts.clone_from(&options.allow_host);
        local.allow_any_host = options.allow_any_host;
        local.nbd.clone_from(&options.nbd);
        local.nbd_tls.clone_from(&options.nbd_tls);
        local.check_listeners()?;
        let deployment = Deployment {
            kbs: hazel_kbs::Config {
                listen: kbs_listen,
                store: trusted.join("kbs"),
                store_key: hazel_kbs::StoreKey::File(trusted.join("store.key")),
                lease_size: Default::default(),
                identity: identity(Role::Kbs),
            },
            remote: hazel_remote::Config::new(
                remote_listen,
                stored_disk_path(options)?,
                trusted.join("anchor"),
                identity(Role::Remote),
            ),
            local,
        };
        let volume = Volume {
            id: VolumeId::random(),
            name: FIRST_NAME.into(),
            device: DeviceId::random(),
            size: options.size.unwrap_or(DEFAULT_SIZE).bytes(),
            protection: options.protection.unwrap_or_default(),
            strict: options.strict,
        };
        Ok(Self { dir: &options.dir, deployment, volume, emulate_metadata: options.emulate_metadata })
    }

    /// Makes the deployment, and returns the lock on its directory.
    ///
    /// `open` runs before any file is written. The directory exists by then, as a socket may belong in it.
    pub(crate) fn carry_out<T>(
        self,
        open: impl FnOnce(&hazel_local::Config) -> Result<T, Failure>,
    ) -> Result<(File, T), Failure> {
        let Self { dir, deployment: Deployment { kbs, remote, local }, volume, emulate_metadata } = self;
        hazel_rt::probe()?;
        let mut made = Made::default();
        made.directory(dir)?;
        let lock = deployment::lock(dir)?;
        refuse_existing(dir)?;
        let opened = open(&local)?;
        let disk = NewDisk::claim(&dir.join(&remote.disk), emulate_metadata)?;

        let trusted = dir.join(TRUSTED);
        files::create_dir(&trusted, 0o700)?;
        made.trusted = Some(trusted.clone());
        hazel_control::create_pki(&trusted)?;
        let store = kbs.resolve(&dir.join(KBS_CONFIG));
        hazel_kbs::provision(&store, FIRST_NAME, &volume)?;
        let secret = hazel_kbs::Snapshot::read(&store)?.anchor_secret(volume.device);
        let secret = secret.ok_or_else(|| Failure::new("the new key store lacks its device"))?;
        let disk = disk.provision(&dir.join(&remote.anchor), secret, &volume)?;
        made.file(dir.join(KBS_CONFIG), |path| config::create(path, &kbs))?;
        made.file(dir.join(REMOTE_CONFIG), |path| config::create(path, &remote))?;
        made.file(dir.join(LOCAL_CONFIG), |path| config::create(path, &local))?;

        hazel_service::announce(format_args!("layout: {}", disk.layout()));
        // The journal and the set sectors take their share.
        if let Some(capacity) = disk.capacity().filter(|&capacity| volume.size > capacity / 8 * 7) {
            let (size, capacity) = (Size::new(volume.size), Size::new(capacity));
            hazel_service::announce(format_args!(
                "warning: a volume of {size} may not fit a disk of {capacity}; writes fail once it is full"
            ));
        }
        disk.keep();
        std::mem::forget(made);
        Ok((lock, opened))
    }
}

fn refuse_existing(dir: &Path) -> Result<(), Failure> {
    match Deployment::find_part(dir) {
        Some(part) => Err(Failure::new(format!(
            "{dir:?} already holds a deployment ({part:?} exists), and init never overwrites one"
        ))),
        None => Ok(()),
    }
}

/// A disk inside the deployment's directory moves with it. Any other is named in full.
fn stored_disk_path(options: &Options) -> Result<PathBuf, Failure> {
    let Some(disk) = &options.disk else { return Ok("disk.img".into()) };
    let (disk, dir) = (std::path::absolute(disk)?, std::path::absolute(&options.dir)?);
    let stored = disk.strip_prefix(&dir).unwrap_or(&disk);
    if [TRUSTED, KBS_CONFIG, REMOTE_CONFIG, LOCAL_CONFIG].iter().any(|name| stored.starts_with(name)) {
        return Err(Failure::usage(format!(
            "the disk cannot be {disk:?}, which the deployment needs for itself"
        )));
    }
    Ok(stored.into())
}

/// A loopback port that is free now, and below the range that outgoing connections draw from.
fn free_address(taken: &[Address]) -> Result<Address, Failure> {
    let candidate =
        || SocketAddr::from((Ipv4Addr::LOCALHOST, 20_000 + u16::from_le_bytes(random_bytes()) % 12_000));
    let is_free = |address: &SocketAddr| {
        taken.iter().all(|other| other.port() != address.port()) && TcpListener::bind(address).is_ok()
    };
    let found = std::iter::repeat_with(candidate).take(100).find(is_free);
    found
        .map(Address::from)
        .ok_or_else(|| Failure::new("no free port on loopback; give --kbs-listen and --remote-listen"))
}

/// The address to dial for a listening one, which differs only for a wildcard.
fn dialled(listen: &Address) -> Result<Address, Failure> {
    match listen.host().as_str() {
        "0.0.0.0" | "::" if listen.is_rdma() => Err(Failure::usage(format!(
            "RDMA has no loopback, so with {listen} give --remote-advertise an address of the device"
        ))),
        "0.0.0.0" => Ok(SocketAddr::from((Ipv4Addr::LOCALHOST, listen.port())).into()),
        "::" => Ok(SocketAddr::from((Ipv6Addr::LOCALHOST, listen.port())).into()),
        _ => Ok(listen.clone()),
    }
}

/// What was made so far. Dropping it removes all that again.
#[derive(Default)]
struct Made {
    /// Outermost first.
    directories: Vec<PathBuf>,
    trusted: Option<PathBuf>,
    files: Vec<PathBuf>,
}

impl Made {
    fn directory(&mut self, dir: &Path) -> Result<(), Failure> {
        let missing: Vec<_> =
            dir.ancestors().take_while(|path| !path.as_os_str().is_empty() && !path.exists()).collect();
        for path in missing.into_iter().rev() {
            // A path such as `new/..` exists as soon as its parent does.
            if !path.exists() {
                files::create_dir(path, 0o755)?;
                self.directories.push(path.into());
            }
        }
        Ok(())
    }

    fn file<E>(&mut self, path: PathBuf, create: impl FnOnce(&Path) -> Result<(), E>) -> Result<(), E> {
        create(&path)?;
        self.files.push(path);
        Ok(())
    }
}

impl Drop for Made {
    /// The error that led here is the one to report, so others are ignored.
    fn drop(&mut self) {
        self.files.iter().for_each(|path| drop(std::fs::remove_file(path)));
        self.trusted.iter().for_each(|path| drop(std::fs::remove_dir_all(path)));
        self.directories.iter().rev().for_each(|path| drop(std::fs::remove_dir(path)));
    }
}
