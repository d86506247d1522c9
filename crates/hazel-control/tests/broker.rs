//! The broker's API over real gRPC on loopback, called from an executor that is not tokio.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use futures_lite::future::block_on;
use hazel_control::{
    Broker, BrokerBackend, BrokerError, Caller, HostLists, Identity, IdentityPaths, Refusal, Role, Volume,
    create_pki, serve_broker,
};
use hazel_core::{
    CounterRange, DeviceId, Key, KeyId, Lease, LeaseError, LeaseId, LeaseSource, Protection, VolumeId,
    VolumeKeys,
};
use hazel_nvmf::Nqn;
use hazel_nvmf::target::HostRule;
use hazel_service::{Address, Shutdown};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use tempfile::TempDir;

const VOLUME: VolumeId = VolumeId::from_bytes([1; 16]);
const DEVICE: DeviceId = DeviceId::from_bytes([2; 16]);

fn lease() -> Lease {
    Lease {
        id: LeaseId::from_bytes([3; 16]),
        key_id: KeyId(4),
        counters: CounterRange::new(5, 1 << 58).unwrap(),
    }
}

fn host() -> Nqn {
    "nqn.2026-01.test:host".parse().unwrap()
}

struct Fixed;

impl BrokerBackend for Fixed {
    fn volumes(&self) -> Result<Vec<Volume>, BrokerError> {
        let volume = |protection| Volume {
            id: VOLUME,
            name: "données".into(),
            device: DEVICE,
            size: 8 << 40,
            protection,
            strict: protection == Protection::Integrity,
        };
        Ok([Protection::Freshness, Protection::Integrity, Protection::None].map(volume).into())
    }

    fn unsaved_volumes(&self) -> Result<BTreeSet<VolumeId>, BrokerError> {
        Ok([VOLUME].into())
    }

    fn volume_keys(&self, _: Caller, volume: VolumeId) -> Result<VolumeKeys, BrokerError> {
        let keys = vec![(0, Key::from_bytes(&[6; 32])), (1, Key::from_bytes(&[7; 32]))];
        VolumeKeys::new(1, keys)
            .filter(|_| volume == VOLUME)
            .ok_or(BrokerError::Refused("no such volume".into()))
    }

    fn lease(&self, _: Caller, device: DeviceId) -> Result<Lease, BrokerError> {
        (device == DEVICE).then(lease).ok_or(BrokerError::NotRecorded("full".into()))
    }

    fn return_lease(&self, _: Caller, rest: Lease) -> Result<(), BrokerError> {
        (rest == lease()).then_some(()).ok_or(BrokerError::Refused("another lease".into()))
    }

    fn hosts(&self, known_revision: Option<u64>) -> Result<Option<HostLists>, BrokerError> {
        let by_volume = [(VOLUME, [(host(), HostRule::Denied)].into())].into();
        Ok((known_revision != Some(8)).then_some(HostLists { revision: 8, by_volume }))
    }

    fn set_host(
        &self,
        _: Caller,
        volume: VolumeId,
        name: Nqn,
        rule: Option<HostRule>,
    ) -> Result<(), BrokerError> {
        let is_expected = (volume, name, rule) == (VOLUME, host(), Some(HostRule::Named));
        is_expected.then_some(()).ok_or(BrokerError::Refused("another rule".into()))
    }

    fn note_refusal(&self, _: Refusal, _: u64) {}
}

fn deployment() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    create_pki(dir.path()).unwrap();
    dir
}

fn identity(dir: &TempDir, role: Role) -> Identity {
    Identity::load(&IdentityPaths::in_dir(dir.path(), role), role).unwrap()
}

struct Server {
    socket: SocketAddr,
    shutdown: Shutdown,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    fn start(identity: Identity) -> Self {
        Self::start_at(identity, &"127.0.0.1:0".parse().unwrap())
    }

    fn start_at(identity: Identity, address: &Address) -> Self {
        let listener = hazel_service::bind(address).unwrap();
        let (socket, shutdown) = (listener.local_addr().unwrap(), Shutdown::new());
        let stop = shutdown.clone();
        let thread = thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(serve_broker(listener, &identity, Arc::new(Fixed), &stop)).unwrap();
        });
        Self { socket, shutdown, thread: Some(thread) }
    }

    fn client(&self, dir: &TempDir, role: Role) -> Broker {
        Broker::remote(&self.socket.into(), &identity(dir, role)).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shutdown.request();
        self.thread.take().unwrap().join().unwrap();
    }
}

fn refusal<T: std::fmt::Debug>(call: impl Future<Output = Result<T, BrokerError>>) -> String {
    match block_on(call) {
        Err(BrokerError::Refused(cause)) => cause,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

#[test]
fn the_local_role_gets_the_same_answers_over_grpc_and_in_process() {
    let dir = deployment();
    let server = Server::start(identity(&dir, Role::Kbs));
    let by_name = format!("localhost:{}", server.socket.port()).parse().unwrap();
    let remote = Broker::remote(&by_name, &identity(&dir, Role::Local)).unwrap();
    for broker in [remote, Broker::in_process(Arc::new(Fixed)).unwrap()] {
        assert_eq!(block_on(broker.ping()), Ok(()));
        assert_eq!(block_on(broker.volumes()), Fixed.volumes());
        assert_eq!(block_on(broker.unsaved_volumes()), Fixed.unsaved_volumes());
        assert_eq!(
            block_on(broker.volume_keys(VOLUME)),
            Fixed.volume_keys(Caller::here(Role::Local), VOLUME)
        );
        assert_eq!(refusal(broker.volume_keys(VolumeId::random())), "no such volume");
        assert_eq!(block_on(broker.leases(DEVICE).lease()), Ok(lease()));
        assert_eq!(block_on(broker.leases(DEVICE).give_back(lease())), Ok(()));
        assert_eq!(
            block_on(broker.leases(DeviceId::random()).lease()),
            Err(LeaseError::NotRecorded("full".into()))
        );
    }
}

#[test]
fn other_roles_get_no_keys_and_no_leases() {
    let dir = deployment();
    let server = Server::start(identity(&dir, Role::Kbs));
    for role in [Role::Remote, Role::Admin] {
        let broker = server.client(&dir, role);
        assert_eq!(block_on(broker.ping()), Ok(()));
        assert_eq!(refusal(broker.volume_keys(VOLUME)), format!("the {role} role may not get volume keys"));
        assert_eq!(refusal(broker.lease(DEVICE)), format!("the {role} role may not take leases"));
        assert_eq!(refusal(broker.return_lease(lease())), format!("the {role} role may not return leases"));
    }
    assert_eq!(block_on(server.client(&dir, Role::Admin).volumes()), Fixed.volumes());
    assert_eq!(refusal(server.client(&dir, Role::Remote).volumes()), "the remote role may not list volumes");
    assert!(
        refusal(server.client(&dir, Role::Kbs).ping()).contains("does not accept this program's certificate")
    );
}

#[test]
fn only_the_admin_role_changes_hosts_and_the_remote_role_never_sees_them() {
    let dir = deployment();
    let server = Server::start(identity(&dir, Role::Kbs));
    let [admin, local, remote] =
        [Role::Admin, Role::Local, Role::Remote].map(|role| server.client(&dir, role));
    let in_process = Broker::in_process(Arc::new(Fixed)).unwrap();
    for broker in [&admin, &local, &in_process] {
        assert_eq!(block_on(broker.hosts(None)), Fixed.hosts(None));
        assert_eq!(block_on(broker.hosts(Some(8))), Ok(None));
    }
    assert_eq!(refusal(remote.hosts(None)), "the remote role may not list hosts");
    assert_eq!(block_on(admin.set_host(VOLUME, &host(), Some(&HostRule::Named))), Ok(()));
    assert_eq!(refusal(admin.set_host(VOLUME, &host(), None)), "another rule");
    for broker in [local, remote, in_process] {
        assert!(
            refusal(broker.set_host(VOLUME, &host(), Some(&HostRule::Named)))
                .ends_with("may not change hosts")
        );
    }
}

#[test]
fn a_client_trusts_only_its_own_deployments_broker() {
    let (dir, other) = (deployment(), deployment());
    for impostor in [identity(&other, Role::Kbs), identity(&dir, Role::Remote)] {
        let cause = refusal(Server::start(impostor).client(&dir, Role::Local).ping());
        assert!(cause.contains("not this deployment's kbs certificate"), "{cause}");
    }
}

#[test]
fn the_server_turns_away_foreign_and_missing_certificates() {
    let (dir, other) = (deployment(), deployment());
    let server = Server::start(identity(&dir, Role::Kbs));
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(dir.path().join("ca.pem")).unwrap()).unwrap();
    let anonymous = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let mut foreign = anonymous.clone();
    foreign.client_auth_cert_resolver =
        identity(&other, Role::Local).client_config(Role::Kbs).client_auth_cert_resolver.clone();
    for (config, alert) in [(anonymous, "CertificateRequired"), (foreign, "UnknownCA")] {
        let tls = ClientConnection::new(Arc::new(config), Role::Kbs.server_name()).unwrap();
        let mut stream = rustls::StreamOwned::new(tls, TcpStream::connect(server.socket).unwrap());
        let error = stream.read(&mut [0]).unwrap_err();
        assert!(error.to_string().contains(alert), "{error}");
    }
}

#[test]
fn silent_and_garbled_connections_stall_nobody() {
    let dir = deployment();
    let server = Server::start(identity(&dir, Role::Kbs));
    let mut silent: Vec<_> = (0..300).map(|_| TcpStream::connect(server.socket).unwrap()).collect();
    TcpStream::connect(server.socket).unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert_eq!(block_on(server.client(&dir, Role::Local).ping()), Ok(()));
    silent[0].set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_stopped_broker_is_unreachable_until_it_is_back() {
    let dir = deployment();
    // No other test uses this loopback address, so none can take the port in between.
    let server = Server::start_at(identity(&dir, Role::Kbs), &"127.0.0.77:0".parse().unwrap());
    let (address, broker) = (Address::from(server.socket), server.client(&dir, Role::Local));
    assert_eq!(block_on(broker.ping()), Ok(()));
    drop(server);
    for _ in 0..3 {
        let outcome = block_on(broker.ping());
        assert!(matches!(outcome, Err(BrokerError::Unreachable(_))), "{outcome:?}");
    }
    let _server = Server::start_at(identity(&dir, Role::Kbs), &address);
    assert_eq!(block_on(broker.ping()), Ok(()));
}
