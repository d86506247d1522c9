//! A broker with a full catalog, on a thread of this process.

use std::net::TcpListener;
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};
use std::{fs, io, slice};

use futures_lite::future::block_on;
use hazel_catalog::{Change, Limits, Machine, Name, Settings};
use hazel_control::admin::ApiListener;
use hazel_control::{
    Authority, Broker, Identity, IdentityConfig, KeySource, PrivateKey, Role, Subject, Trust, etcd,
};
use hazel_core::{DeviceId, VolumeId};
use hazel_kbs::{Config, Provisioned, Running};
use hazel_service::{Address, Shutdown};
use tempfile::TempDir;

use crate::Outcome;

/// Changes in one call, and volumes of one tenant.
const BATCH: usize = 1000;
const YEAR: Duration = Duration::from_secs(365 * 86_400);

pub(crate) struct Site {
    pub(crate) gateway: Identity,
    pub(crate) devices: Vec<DeviceId>,
    /// The one whose volumes come last in the catalog.
    pub(crate) tenant: Identity,
    /// That tenant's.
    pub(crate) volumes: Vec<VolumeId>,
    server: Server,
    _dir: TempDir,
}

impl Site {
    pub(crate) fn start(
        parent: &Path,
        cluster: Option<etcd::Config>,
        devices: u16,
        volumes: u16,
    ) -> Outcome<Self> {
        let (dir, authority) = (TempDir::with_prefix_in("hazel-bench-", parent)?, Authority::random());
        let issue = |role| issue(&authority, dir.path(), role);
        let (kbs, admin, remote, gateway) =
            (issue(Role::Kbs)?, issue(Role::Admin)?, issue(Role::Remote)?, issue(Role::Local)?);
        let (store_key, unused) =
            (KeySource::File(dir.path().join("store.key")), IdentityConfig::in_dir(dir.path(), Role::Kbs));
        let config = Config::new("127.0.0.1:0".parse()?, dir.path().join("kbs"), store_key, unused, cluster);
        let machines = [&kbs, &admin, &remote, &gateway].map(machine).into();
        Provisioned::create(&config, authority.clone(), machines)
            .map_err(|failure| failure.to_string())?
            .keep();
        let server = Server::start(&config, kbs)?;

        let devices: Vec<_> = (0..devices).map(|_| DeviceId::random()).collect();
        for batch in devices.chunks(BATCH) {
            server.apply(&remote, batch.iter().map(|&id| Change::AddDevice { id, name: Some(name(id)) }))?;
        }
        let placed: Vec<_> =
            devices.iter().cycle().take(volumes.into()).map(|&disk| (VolumeId::random(), disk)).collect();
        let mut last = None;
        for batch in placed.chunks(BATCH) {
            let tenant = issue(Role::Tenant)?;
            let key = tenant.public_key().fingerprint();
            server
                .apply(&admin, [Change::CreateTenant { name: name(key), key, limits: Limits::default() }])?;
            let create = |&(id, disk)| Change::CreateVolume {
                copies: 1,
                id,
                name: name(id),
                size: 1 << 40,
                settings: Settings::default(),
                disks: vec![name(disk)],
            };
            server.apply(&tenant, batch.iter().map(create))?;
            last = Some((tenant, batch.iter().map(|&(id, _)| id).collect()));
        }
        let (tenant, volumes) = last.ok_or("there is no volume to attach")?;
        Ok(Self { gateway, devices, tenant, volumes, server, _dir: dir })
    }

    /// A client whose handshake is over.
    pub(crate) fn connect(&self, identity: &Identity) -> Outcome<Broker> {
        let broker = Broker::remote(slice::from_ref(&self.server.address), identity)?;
        block_on(broker.view())?;
        Ok(broker)
    }
}

fn name(text: impl ToString) -> Name {
    text.to_string().parse().expect("it is short and printable")
}

fn machine(identity: &Identity) -> Machine {
    let (role, key) = (identity.role(), identity.public_key().fingerprint());
    Machine { name: name(role), role, key, attestation_key: None, revoked: false, address: None }
}

fn issue(authority: &Authority, parent: &Path, role: Role) -> Outcome<Identity> {
    let key = PrivateKey::random();
    let dir = parent.join(key.public().fingerprint().to_string());
    let subject = Subject { key: key.public(), role, attestation_key: None };
    let (files, certificate) =
        (IdentityConfig::in_dir(&dir, role), authority.certify(&subject, SystemTime::now() + YEAR)?);
    fs::create_dir(&dir)?;
    files.create(&key, &certificate, authority.certificate(), &Trust::default())?;
    Ok(Identity::load(&files, role)?)
}

struct Server {
    address: Address,
    shutdown: Shutdown,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl Server {
    fn start(config: &Config, identity: Identity) -> Outcome<Self> {
        let (listener, shutdown) = (TcpListener::bind("127.0.0.1:0")?, Shutdown::new());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let running = runtime.block_on(Running::start(config, identity.clone(), &shutdown));
        let kbs = running.map_err(|failure| failure.to_string())?.ok_or("the broker has stopped")?.kbs();
        let (address, stop) = (listener.local_addr()?.into(), shutdown.clone());
        let thread = thread::spawn(move || {
            runtime.block_on(ApiListener::Port(listener).serve_broker(&identity, kbs, &stop))
        });
        Ok(Self { address, shutdown, thread: Some(thread) })
    }

    fn apply(&self, author: &Identity, changes: impl IntoIterator<Item = Change>) -> Outcome<()> {
        let broker = Broker::remote(slice::from_ref(&self.address), author)?;
        Ok(block_on(broker.apply(Vec::from_iter(changes)))?)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shutdown.request();
        if let Some(Ok(Err(error))) = self.thread.take().map(JoinHandle::join) {
            eprintln!("the broker has failed: {error}");
        }
    }
}
