//! Keys go only to an enrolled TPM whose PCRs a policy lists.

use std::fs;

use futures_lite::future::block_on;
use hazel_attest::Claims;
use hazel_catalog::{Change, Machine};
use hazel_control::{CatalogWatcher, Identity, Policy, Role};
use hazel_core::KeyDomain;
use hazel_service::config;

use crate::deployment::{Deployment, machine};
use crate::served::{Served, assert_denied, assert_refused};
use crate::swtpm::Swtpm;

fn accept(role: Role, measurements: &[&Claims]) -> Change {
    let mut policy = Policy::default();
    measurements.iter().for_each(|claims| policy.add(role, claims.to_rule()));
    Change::SetPolicy { policy }
}

fn enrol(identity: &Identity, tpm: &Swtpm) -> Change {
    let machine = machine(&identity.role().to_string(), identity);
    Change::Enrol { machine: Machine { attestation_key: Some(tpm.attestation_key()), ..machine } }
}

fn gateway_with(tpm: &Swtpm) -> (Served, Identity) {
    let served = Served::new();
    let gateway = tpm.identity(served.deployment.files(Role::Local));
    served.apply(Role::Admin, enrol(&gateway, tpm));
    gateway.renew(&block_on(served.client(Role::Admin).certify(gateway.public_key())).unwrap()).unwrap();
    (served, gateway)
}

pub(crate) fn broker_with(tpm: &Swtpm) -> Served {
    let deployment = Deployment::new();
    tpm.certify(&deployment, Role::Kbs);
    let mut settings = deployment.settings();
    settings.identity.attestation = tpm.attestation();
    fs::remove_file(deployment.path("kbs.toml")).unwrap();
    config::create(&deployment.path("kbs.toml"), &settings).unwrap();
    Served::start(deployment)
}

#[test]
fn a_changed_pcr_gets_no_key_until_old_and_new_are_listed_together() {
    let tpm = Swtpm::start();
    let ((served, gateway), old) = (gateway_with(&tpm), tpm.claims());
    let Deployment { volume, device, .. } = served.deployment;
    served.apply(Role::Admin, accept(Role::Local, &[&old]));
    let before = served.connect(&gateway);
    let keys = block_on(before.volume_keys(volume)).unwrap();

    tpm.extend(7);
    let (after, new) = (served.connect(&gateway), tpm.claims());
    assert_denied(after.volume_keys(volume), "PCR 7 is ");
    assert_denied(after.lease(KeyDomain::of(device)), "PCR 7 is ");
    assert_denied(after.view(), "PCR 7 is ");
    let record = served.audited_refusal("PCR 7 is ");
    assert_eq!(
        [&record["name"], &record["attestation"], &record["action"]],
        ["local", "tpm", "get volume keys"]
    );
    assert_eq!(record["cause"].as_str().unwrap().matches("PCR").count(), 1, "{record}");
    assert!(served.deployment.log().contains("PCR 7 is "));
    assert_eq!(served.audited("keys_released").len(), 1);

    served.apply(Role::Admin, accept(Role::Local, &[&old, &new]));
    for broker in [&before, &after] {
        assert_eq!(block_on(broker.volume_keys(volume)).unwrap(), keys);
    }
    served.apply(Role::Admin, accept(Role::Local, &[&new]));
    assert_denied(before.volume_keys(volume), "PCR 7 is ");
    assert_eq!(block_on(after.volume_keys(volume)).unwrap(), keys);
}

#[test]
fn a_tenants_own_policy_holds_whatever_the_admin_accepts() {
    let tpm = Swtpm::start();
    let ((served, gateway), old) = (gateway_with(&tpm), tpm.claims());
    let volume = served.deployment.volume;
    served.apply(Role::Tenant, accept(Role::Local, &[&old]));
    block_on(served.connect(&gateway).volume_keys(volume)).unwrap();
    tpm.extend(4);
    served.apply(Role::Admin, accept(Role::Local, &[&tpm.claims()]));
    let broker = served.connect(&gateway);
    assert_refused(broker.volume_keys(volume), "PCR 4 is ");
    let view = block_on(broker.view()).unwrap();
    assert!(view.volumes.is_empty() && view.withheld[0].contains("PCR 4 is "), "{view:?}");
}

#[test]
fn a_quote_by_a_tpm_that_was_not_enrolled_is_refused_though_its_pcrs_fit() {
    let [enrolled, other] = [(); 2].map(|()| Swtpm::start());
    let (served, gateway) = gateway_with(&enrolled);
    let deployment = &served.deployment;
    assert_eq!(enrolled.claims().to_rule(), other.claims().to_rule());
    served.apply(Role::Admin, accept(Role::Local, &[&enrolled.claims()]));
    block_on(served.connect(&gateway).volume_keys(deployment.volume)).unwrap();

    let words = format!("attestation key {}, which was not enrolled", other.attestation_key());
    for role in [Role::Local, Role::Remote] {
        assert_refused(served.connect(&other.identity(deployment.files(role))).view(), &words);
    }
    served.audited_refusal(&words);
    assert_denied(served.client(Role::Local).volume_keys(deployment.volume), "(unattested), expected tpm");

    // Its certificate still names the first.
    served.apply(Role::Admin, enrol(&gateway, &other));
    assert_denied(served.connect(&gateway).volume_keys(deployment.volume), "is not the enrolled one");
    assert_eq!(served.audited("keys_released").len(), 1);
}

#[test]
fn a_service_refuses_a_broker_with_a_changed_pcr_even_after_a_restart() {
    let tpm = Swtpm::start();
    let served = broker_with(&tpm);
    served.apply(Role::Admin, accept(Role::Kbs, &[&tpm.claims()]));
    let gateway = served.deployment.identity(Role::Local);
    let watcher = CatalogWatcher::new(served.connect(&gateway), gateway);
    block_on(watcher.refresh()).unwrap();
    block_on(served.client(Role::Local).view()).unwrap();
    assert_eq!(watcher.broker().peer().unwrap().attestation(), "tpm");
    tpm.extend(9);
    assert_refused(served.client(Role::Local).view(), "PCR 9 is ");
}
