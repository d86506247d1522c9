//! Callers who are turned away for their role, their certificate or a revocation.

use std::io::Read;
use std::net::TcpStream;
use std::time::SystemTime;

use futures_lite::future::block_on;
use hazel_catalog::{Change, View};
use hazel_control::{AnchorMark, CatalogWatcher, Occasion, Role};
use hazel_core::{KeyDomain, VolumeId};
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use crate::deployment::{Deployment, YEAR, attach, create_volume, machine, name};
use crate::served::{Served, assert_denied, assert_refused};

const REJECTED: &str = "it does not accept this program's certificate";

#[test]
fn each_call_is_refused_to_every_role_but_its_own() {
    let served = Served::new();
    let Deployment { volume, device, .. } = served.deployment;
    let brokers_key = served.deployment.identity(Role::Kbs).public_key().clone();
    for role in [Role::Local, Role::Remote, Role::Admin, Role::Tenant] {
        let broker = served.client(role);
        let lease = block_on(served.client(Role::Local).lease(KeyDomain::of(device))).unwrap();
        let witness = |occasion| block_on(broker.witness(device, occasion, AnchorMark::default())).err();
        for (call, (rightful, error)) in [
            (Role::Local, block_on(broker.volume_keys(volume)).err()),
            (Role::Local, block_on(broker.lease(KeyDomain::of(device))).err()),
            (Role::Local, block_on(broker.return_lease(lease)).err()),
            (Role::Remote, block_on(broker.anchor_secret(device)).err()),
            (Role::Remote, witness(Occasion::Start)),
            (Role::Admin, witness(Occasion::Salvage)),
            (Role::Admin, block_on(broker.audit(Vec::new())).err()),
            (Role::Admin, block_on(broker.certify(&brokers_key)).err()),
            (Role::Tenant, block_on(broker.apply([create_volume(VolumeId::random(), "more")])).err()),
        ]
        .into_iter()
        .enumerate()
        {
            let refusal = format!("the key broker refused: the {role} role may not do that");
            assert_eq!(error.map(|it| it.to_string()), (role != rightful).then_some(refusal), "call {call}");
        }
    }
    assert_refused(served.client(Role::Kbs).view(), REJECTED);
    assert_eq!(served.audited_refusal("the tenant role may not")["name"], "tenant");
    assert_eq!(served.audited("keys_released").len(), 1);
}

#[test]
fn an_expired_certificate_is_refused_until_an_admin_renews_it() {
    let served = Served::new();
    let gateway = served.deployment.recertify(Role::Local, None, SystemTime::now() - YEAR);
    let broker = served.connect(&gateway);
    assert_refused(broker.volume_keys(served.deployment.volume), REJECTED);
    assert_refused(broker.certify(gateway.public_key()), REJECTED);
    served.audited_refusal("expired");
    gateway.renew(&block_on(served.client(Role::Admin).certify(gateway.public_key())).unwrap()).unwrap();
    block_on(broker.volume_keys(served.deployment.volume)).unwrap();
}

#[test]
fn a_broker_renews_its_own_expired_certificate_before_it_serves() {
    let deployment = Deployment::new();
    deployment.recertify(Role::Kbs, None, SystemTime::now() - YEAR);
    let served = Served::start(deployment);
    block_on(served.client(Role::Local).view()).unwrap();
    served.deployment.identity(Role::Kbs).check_usable().unwrap();
}

#[test]
fn a_foreign_certificate_is_refused_even_for_an_enrolled_key() {
    let (served, other) = (Served::new(), Deployment::new());
    let foreigner = other.identity(Role::Local);
    served.apply(Role::Admin, Change::Enrol { machine: machine("foreigner", &foreigner) });
    assert_refused(served.connect(&foreigner).view(), "its certificate is not one of this deployment's");

    // This one trusts the broker, so that it is the broker's turn to refuse.
    let mut config = ClientConfig::clone(&served.deployment.identity(Role::Local).client_config(Role::Kbs));
    config.client_auth_cert_resolver = foreigner.client_config(Role::Kbs).client_auth_cert_resolver.clone();
    let tls = ClientConnection::new(config.into(), Role::Kbs.server_name()).unwrap();
    let tcp = TcpStream::connect(served.address.to_string()).unwrap();
    let error = StreamOwned::new(tls, tcp).read(&mut [0]).unwrap_err();
    assert!(error.to_string().contains("UnknownCA"), "{error}");
    served.audited_refusal("UnknownIssuer");
}

#[test]
fn a_good_certificate_is_not_enough_without_enrolment() {
    let served = Served::new();
    for role in [Role::Local, Role::Remote, Role::Admin, Role::Tenant] {
        let files = served.deployment.new_files(&format!("other {role}"), role);
        assert_denied(served.connect(&served.deployment.issue(&files, role)).view(), "is not enrolled");
    }
}

#[test]
fn a_revoked_machine_is_denied_on_its_open_connection_and_drops_its_volumes() {
    let served = Served::new();
    let (Deployment { volume, device, .. }, gateway) =
        (&served.deployment, served.deployment.identity(Role::Local));
    let watcher = CatalogWatcher::new(served.connect(&gateway), gateway.clone());
    assert_eq!(block_on(watcher.refresh()).unwrap().volumes.len(), 1);
    served.apply(Role::Admin, Change::RevokeMachine { name: name("local") });
    let words = "machine \"local\" is revoked";
    for broker in [watcher.broker(), &served.connect(&gateway)] {
        assert_denied(broker.volume_keys(*volume), words);
        assert_denied(broker.lease(KeyDomain::of(*device)), words);
        assert_denied(broker.certify(gateway.public_key()), words);
    }
    assert_denied(watcher.refresh(), words);
    assert_eq!(watcher.view().as_deref(), Some(&View::default()));
    assert_refused(served.client(Role::Admin).certify(gateway.public_key()), words);
    assert_eq!(served.audited_refusal(words)["name"], "local");
}

#[test]
fn a_revoked_tenant_is_denied_on_its_open_connection_and_its_gateway_gets_no_key() {
    let served = Served::new();
    let (volume, identity) = (served.deployment.volume, served.deployment.identity(Role::Tenant));
    let (tenant, gateway) = (served.connect(&identity), served.client(Role::Local));
    block_on(tenant.view()).unwrap();
    block_on(gateway.volume_keys(volume)).unwrap();
    served.apply(Role::Admin, Change::RevokeTenant { name: name("tenant") });
    let words = "tenant \"tenant\" is revoked";
    for broker in [&tenant, &served.connect(&identity)] {
        assert_denied(broker.view(), words);
        assert_denied(broker.apply([attach(volume, &served.deployment.identity(Role::Local))]), words);
        assert_denied(broker.certify(identity.public_key()), words);
    }
    assert_refused(gateway.volume_keys(volume), "is attached to machine");
    assert_eq!(block_on(gateway.view()).unwrap().volumes.first(), None);
    assert_eq!(served.audited_refusal(words)["name"], "tenant");
}
