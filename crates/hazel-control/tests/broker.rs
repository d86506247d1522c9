//! The broker's API over real gRPC on loopback, called from an executor that is not tokio.
#![allow(clippy::unwrap_used)]

mod common;

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use common::Deployment;
use futures_lite::future::block_on;
use hazel_catalog::{Change, KeyState, Limits, Settings, View, ViewUpdate, Volume};
use hazel_control::admin::ApiListener;
use hazel_control::{
    AnchorMark, AuditPage, Broker, BrokerBackend, BrokerError, Caller, Finding, Health, Heartbeat, Identity,
    Occasion, PublicKey, RefusedCall, Role, Witnessed,
};
use hazel_core::{
    CounterRange, DeviceId, Key, KeyDomain, KeyId, Lease, LeaseError, LeaseId, LeaseSource, Protection,
    VolumeId, VolumeKeys,
};
use hazel_hosts::HostRule;
use hazel_service::{Address, Shutdown};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore};

const VOLUME: VolumeId = VolumeId::from_bytes([1; 16]);
const DEVICE: DeviceId = DeviceId::from_bytes([2; 16]);

fn lease() -> Lease {
    Lease {
        id: LeaseId::from_bytes([3; 16]),
        key_id: KeyId(4),
        counters: CounterRange::new(5, 1 << 58).unwrap(),
    }
}

fn key_state() -> KeyState {
    KeyState { revision: 9, generations: vec![0, 1], current: 1, ..KeyState::default() }
}

fn keys() -> VolumeKeys {
    VolumeKeys::new(1, vec![(0, Key::from_bytes(&[6; 32])), (1, Key::from_bytes(&[7; 32]))]).unwrap()
}

fn view() -> View {
    let volume = |protection: Protection| Volume {
        id: VolumeId::from_bytes([protection.code(); 16]),
        name: "données".parse().unwrap(),
        tenant: "tenant".parse().unwrap(),
        placement: hazel_catalog::Placement::on(DEVICE),
        key_domain: KeyDomain::of(DEVICE),
        size: 8 << 40,
        settings: Settings { protection, strict: protection == Protection::Integrity, ..Settings::default() },
        limits: Limits { iops: 1, bandwidth: 2 },
        keys: key_state(),
        attachments: Vec::new(),
        hosts: [("nqn.2026-01.test:host".parse().unwrap(), HostRule::Denied)].into(),
        importing: false,
        resumable: false,
        known_as: None,
        reservation: None,
        snapshot: None,
        origin: None,
        schedule: None,
    };
    let volumes =
        [Protection::Freshness, Protection::Integrity, Protection::None].into_iter().map(volume).collect();
    View { revision: 8, volumes, ..View::default() }
}

fn set_host(rule: Option<HostRule>) -> [Change; 1] {
    [Change::SetHost { volume: VOLUME, host: "nqn.2026-01.test:host".parse().unwrap(), rule }]
}

/// It lets anyone do anything: what each caller may do is tested with the real broker.
struct Fixed;

impl BrokerBackend for Fixed {
    fn view(&self, _: &Caller, _: Option<&hazel_catalog::Name>) -> Result<View, BrokerError> {
        Ok(view())
    }

    fn view_update(&self, _: &Caller, known: Option<u64>) -> Result<Option<ViewUpdate>, BrokerError> {
        Ok(known.is_none().then(|| ViewUpdate::between(None, &view())))
    }

    fn has_news(&self, _: &Caller, _: u64) -> Result<bool, BrokerError> {
        Ok(true)
    }

    fn changed(&self) -> std::pin::Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(std::future::pending())
    }

    fn knows_label(&self, _: &Caller, _: DeviceId, _: &[u8]) -> Result<bool, BrokerError> {
        Ok(true)
    }

    fn apply(&self, _: &Caller, changes: &[Change]) -> Result<(), BrokerError> {
        let is_expected = changes == set_host(Some(HostRule::Named));
        is_expected.then_some(()).ok_or(hazel_catalog::Refusal::invalid("another rule").into())
    }

    fn certify(&self, caller: &Caller, key: PublicKey) -> Result<String, BrokerError> {
        Ok(format!("{} {} {}", caller.peer.role(), caller.peer.key(), key.fingerprint()))
    }

    fn unsaved_volumes(&self, _: &Caller) -> Result<BTreeSet<VolumeId>, BrokerError> {
        Ok([VOLUME].into())
    }

    fn volume_keys(&self, _: &Caller, volume: VolumeId) -> Result<(KeyState, VolumeKeys), BrokerError> {
        (volume == VOLUME)
            .then(|| (key_state(), keys()))
            .ok_or(hazel_catalog::Refusal::invalid("no such volume").into())
    }

    fn archive_keys(&self, _: &Caller, _: hazel_core::ArchiveId) -> Result<[Key; 2], BrokerError> {
        Ok([Key::random(), Key::random()])
    }

    fn anchor_secret(&self, _: &Caller, device: DeviceId) -> Result<Key, BrokerError> {
        (device == DEVICE).then(|| Key::from_bytes(&[8; 32])).ok_or(BrokerError::Denied("revoked".into()))
    }

    fn lease(&self, _: &Caller, domain: KeyDomain) -> Result<Lease, BrokerError> {
        (domain == KeyDomain::of(DEVICE)).then(lease).ok_or(BrokerError::NotRecorded("full".into()))
    }

    fn return_lease(&self, _: &Caller, rest: Lease) -> Result<(), BrokerError> {
        (rest == lease()).then_some(()).ok_or(hazel_catalog::Refusal::invalid("another lease").into())
    }

    fn witness(
        &self,
        _: &Caller,
        _: DeviceId,
        occasion: Occasion,
        mark: AnchorMark,
    ) -> Result<Witnessed, BrokerError> {
        Ok(Witnessed { newest: mark, run: occasion as u64 })
    }

    fn check_label(
        &self,
        _: &Caller,
        _: DeviceId,
        label: &hazel_catalog::Label,
        _: &[VolumeId],
    ) -> Result<hazel_control::LabelCheck, BrokerError> {
        Ok(hazel_control::LabelCheck::Replace(label.clone()))
    }

    fn report_refusal(&self, _: &Caller, _: String) -> Result<(), BrokerError> {
        Ok(())
    }

    fn audit(&self, _: &Caller, cursor: &[u8]) -> Result<AuditPage, BrokerError> {
        Ok(AuditPage { text: cursor.into(), cursor: b"next".into() })
    }

    fn has_tenant(&self, _: &Caller, name: &hazel_catalog::Name) -> Result<bool, BrokerError> {
        Ok(name.as_str() == "tenant")
    }

    fn heartbeat(&self, _: &Caller, _: Heartbeat) -> Result<(), BrokerError> {
        Ok(())
    }

    fn report_finding(&self, _: &Caller, _: VolumeId, _: &Finding) -> Result<(), BrokerError> {
        Ok(())
    }

    fn health(&self, _: &Caller) -> Result<Health, BrokerError> {
        Ok(Health::default())
    }

    fn note_refusal(&self, _: RefusedCall, _: u64) {}
}

fn ping(broker: &Broker) -> Result<(), BrokerError> {
    block_on(broker.view()).map(drop)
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
            runtime
                .block_on(ApiListener::Port(listener).serve_broker(&identity, Arc::new(Fixed), &stop))
                .unwrap();
        });
        Self { socket, shutdown, thread: Some(thread) }
    }

    fn client(&self, own: &Deployment, role: Role) -> Broker {
        Broker::remote(&[self.socket.into()], &own.identity(role)).unwrap()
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
        Err(BrokerError::Refused(cause)) => cause.message,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

#[test]
fn the_answers_are_the_same_over_grpc_and_in_process() {
    let own = Deployment::new();
    let (server, local) = (Server::start(own.identity(Role::Kbs)), own.identity(Role::Local));
    let by_name = format!("localhost:{}", server.socket.port()).parse().unwrap();
    let remote = Broker::remote(&[by_name], &local).unwrap();
    for broker in [remote, Broker::in_process(Arc::new(Fixed), local.as_peer().unwrap()).unwrap()] {
        assert_eq!(block_on(broker.view()), Ok(view()));
        assert_eq!(block_on(broker.view_update(None)).unwrap().unwrap().apply_to(None), Some(view()));
        assert_eq!(block_on(broker.view_update(Some(8))), Ok(None));
        assert_eq!(block_on(broker.apply(set_host(Some(HostRule::Named)))), Ok(()));
        assert_eq!(refusal(broker.apply(set_host(None))), "another rule");
        assert_eq!(block_on(broker.unsaved_volumes()), Ok([VOLUME].into()));
        assert_eq!(block_on(broker.volume_keys(VOLUME)), Ok((9, keys())));
        assert_eq!(refusal(broker.volume_keys(VolumeId::random())), "no such volume");
        assert_eq!(block_on(broker.anchor_secret(DEVICE)), Ok(Key::from_bytes(&[8; 32])));
        assert_eq!(
            block_on(broker.anchor_secret(DeviceId::random())),
            Err(BrokerError::Denied("revoked".into()))
        );
        assert_eq!(block_on(broker.leases(KeyDomain::of(DEVICE)).lease()), Ok(lease()));
        assert_eq!(block_on(broker.leases(KeyDomain::of(DEVICE)).give_back(lease())), Ok(()));
        assert_eq!(
            block_on(broker.leases(KeyDomain::random()).lease()),
            Err(LeaseError::NotRecorded("full".into()))
        );
        let newest = AnchorMark { run: 1, epoch: 2, position: 3 };
        for occasion in [Occasion::Start, Occasion::Progress, Occasion::Salvage] {
            let run = occasion as u64;
            assert_eq!(block_on(broker.witness(DEVICE, occasion, newest)), Ok(Witnessed { newest, run }));
        }
        let page = AuditPage { text: b"here".into(), cursor: b"next".into() };
        assert_eq!(block_on(broker.audit(b"here".into())), Ok(page));
    }
}

#[test]
fn each_end_learns_who_the_other_is_and_no_broker_is_a_client() {
    let own = Deployment::new();
    let kbs = own.identity(Role::Kbs);
    let (server, subject) = (Server::start(kbs.clone()), kbs.public_key());
    for role in [Role::Local, Role::Remote, Role::Admin, Role::Tenant] {
        let (broker, key) = (server.client(&own, role), own.identity(role).public_key().fingerprint());
        assert_eq!(block_on(broker.certify(subject)), Ok(format!("{role} {key} {}", subject.fingerprint())));
        assert_eq!(broker.peer(), Some(kbs.as_peer().unwrap()));
    }
    let cause = refusal(server.client(&own, Role::Kbs).view());
    assert!(cause.contains("does not accept this program's certificate"), "{cause}");
}

#[test]
fn a_client_passes_over_brokers_that_are_stopped_or_foreign() {
    let (own, other) = (Deployment::new(), Deployment::new());
    let [first, foreign, last] = [&own, &other, &own].map(|it| Server::start(it.identity(Role::Kbs)));
    let addresses = [&first, &foreign, &last].map(|server| server.socket.into());
    let broker = Broker::remote(&addresses, &own.identity(Role::Local)).unwrap();
    assert_eq!(ping(&broker), Ok(()));
    drop(first);
    assert_eq!(ping(&broker), Ok(()));
}

#[test]
fn a_client_trusts_only_its_own_deployments_broker() {
    let (own, other) = (Deployment::new(), Deployment::new());
    for impostor in [other.identity(Role::Kbs), own.identity(Role::Remote)] {
        let cause = refusal(Server::start(impostor).client(&own, Role::Local).view());
        assert!(cause.contains("not one of this deployment's for that role"), "{cause}");
    }
}

#[test]
fn the_server_turns_away_foreign_and_missing_certificates() {
    let (own, other) = (Deployment::new(), Deployment::new());
    let server = Server::start(own.identity(Role::Kbs));
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(own.files(Role::Kbs).ca).unwrap()).unwrap();
    let anonymous = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let mut foreign = anonymous.clone();
    foreign.client_auth_cert_resolver =
        other.identity(Role::Local).client_config(Role::Kbs).client_auth_cert_resolver.clone();
    for (config, alert) in [(anonymous, "CertificateRequired"), (foreign, "UnknownCA")] {
        let tls = ClientConnection::new(Arc::new(config), Role::Kbs.server_name()).unwrap();
        let mut stream = rustls::StreamOwned::new(tls, TcpStream::connect(server.socket).unwrap());
        let error = stream.read(&mut [0]).unwrap_err();
        assert!(error.to_string().contains(alert), "{error}");
    }
}

#[test]
fn silent_and_garbled_connections_stall_nobody() {
    let own = Deployment::new();
    let server = Server::start(own.identity(Role::Kbs));
    let mut silent: Vec<_> = (0..300).map(|_| TcpStream::connect(server.socket).unwrap()).collect();
    TcpStream::connect(server.socket).unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert_eq!(ping(&server.client(&own, Role::Local)), Ok(()));
    silent[0].set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_stopped_broker_is_unreachable_until_it_is_back() {
    let own = Deployment::new();
    // No other test uses this loopback address, so none can take the port in between.
    let server = Server::start_at(own.identity(Role::Kbs), &"127.0.0.77:0".parse().unwrap());
    let (address, broker) = (Address::from(server.socket), server.client(&own, Role::Local));
    assert_eq!(ping(&broker), Ok(()));
    drop(server);
    for _ in 0..3 {
        let outcome = ping(&broker);
        assert!(matches!(outcome, Err(BrokerError::Unreachable(_))), "{outcome:?}");
    }
    let _server = Server::start_at(own.identity(Role::Kbs), &address);
    assert_eq!(ping(&broker), Ok(()));
}
