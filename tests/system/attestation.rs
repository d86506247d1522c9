//! Services that prove what they run, with a software TPM. The guest's tests use the kernel's TPM driver.

use std::fs;
use std::process::Command;

use hazel_tests::{Deployment, Mode, Process, Service, run, wait_for};
use serde_json::json;
use tempfile::TempDir;

use crate::ctl::{AS_TENANT, attach, column, ctl, events, json, ok, with_passphrase};

pub(crate) struct Swtpm {
    _process: Process,
    /// A socket's path must be short.
    dir: TempDir,
}

impl Swtpm {
    pub(crate) fn start() -> Self {
        let dir = TempDir::new().expect("a temporary directory");
        let options = "socket --tpm2 --tpmstate dir=. --flags not-need-init,startup-clear \
                       --server type=unixio,path=tpm --ctrl type=unixio,path=tpm.ctrl";
        let process =
            Process::spawn(Command::new("swtpm").args(options.split_whitespace()).current_dir(&dir));
        wait_for("swtpm", || ["tpm", "tpm.ctrl"].iter().all(|name| dir.path().join(name).exists()));
        Self { _process: process, dir }
    }

    pub(crate) fn socket(&self) -> String {
        self.dir.path().join("tpm").display().to_string()
    }

    pub(crate) fn extend(&self, pcr: u8) {
        let (tcti, digest) =
            (format!("swtpm:path={}", self.socket()), format!("{pcr}:sha256={}", "ab".repeat(32)));
        run(Command::new("tpm2_pcrextend").env("TPM2TOOLS_TCTI", tcti).arg(digest)).success();
    }
}

fn attested(tpm: &Swtpm) -> Deployment {
    Deployment::init(&["--size", "4M", "--attestation", "tpm", "--tpm", &tpm.socket()])
}

/// Saves what a command prints in a file.
fn save(deployment: &Deployment, line: &str, name: &str) -> String {
    let text = ok(deployment, line);
    fs::write(deployment.root().join(name), &text).expect("a writable directory");
    text
}

#[test]
fn a_changed_pcr_gets_no_key_until_the_policy_lists_it() {
    for mode in Mode::ALL {
        let tpm = Swtpm::start();
        let deployment = attested(&tpm);
        let hazel = deployment.start(mode);
        hazel.connect().write(0..8, 1).unwrap();
        assert_eq!(
            column(&json(&deployment, "status")["services"], "attestation"),
            json!(["tpm", "tpm", "tpm"])
        );
        assert_eq!(column(&events(&deployment, "keys_released").into(), "attestation"), json!(["tpm"]));
        hazel.stop();

        tpm.extend(7);
        let broker = (mode == Mode::Daemons).then(|| deployment.spawn(Service::Kbs));
        deployment.spawn(*mode.services().last().unwrap()).wait().failure(1, &["PCR 7"]);
        drop(broker);
        assert_eq!(events(&deployment, "keys_released").len(), 1);

        let old = save(&deployment, "policy show", "old.toml");
        ctl(&deployment, "policy set old.toml").failure(1, &["shut out", "PCR 7"]);
        let both = old + &ok(&deployment, "policy measure").replace("version = 1", "");
        fs::write(deployment.root().join("both.toml"), both).unwrap();
        ok(&deployment, "policy set both.toml");
        ok(&deployment, "machine update");
        deployment.start(mode).connect().assert_holds(0..8, 1);
    }
}

#[test]
fn a_tenant_judges_the_gateway_by_its_own_policy() {
    let (tpm, deployment) = (Swtpm::start(), Deployment::init(&["--size", "4M"]));
    let elsewhere = attested(&tpm);
    let measured = json(&elsewhere, "policy measure");
    let policy = toml::to_string(&json!({"version": 1, "local": measured["local"]})).unwrap();
    fs::write(deployment.root().join("strict.toml"), policy).unwrap();
    let mut hazel = deployment.start(Mode::Daemons);
    ok(&deployment, "tenant create alice");
    ok(&deployment, "--credential alice.pem volume create secrets --size 4M");
    let line = "--credential alice.pem secrets --host nqn.2026-01.test:alice";
    ctl(&deployment, &format!("attach {line} --policy strict.toml")).failure(1, &["cannot attest", "tpm"]);
    assert_eq!(events(&deployment, "attached").len(), 1);

    let client = attach(&deployment, line);
    client.write(0..8, 1).unwrap();
    ok(&deployment, "--credential alice.pem policy set strict.toml");
    client.read(0..8).unwrap_err();
    hazel.gateway().wait_log(&["withheld by its tenant"]);
    ctl(&deployment, &format!("attach {line}")).failure(1, &["refusing the gateway"]);
    hazel.connect().write(0..1, 1).unwrap();
    assert_eq!(json(&deployment, "policy show"), json!({}));

    hazel.terminate(Service::Local);
    let config = deployment.dir.join("local.toml");
    let section = format!("[identity.attestation]\nkind = \"tpm\"\ndevice = {:?}\n", tpm.socket());
    fs::write(&config, fs::read_to_string(&config).unwrap() + &section).unwrap();
    ok(&deployment, "machine update");
    hazel.start(Service::Local);
    attach(&deployment, &format!("{line} --policy strict.toml")).assert_holds(0..8, 1);
}

#[test]
fn a_store_key_in_the_tpm_opens_only_while_its_pcrs_stand() {
    let tpm = Swtpm::start();
    let deployment = Deployment::init(&["--size", "4M", "--seal", "--tpm", &tpm.socket()]);
    deployment.start(Mode::Up).connect().write(0..8, 1).unwrap();
    with_passphrase(&deployment, "backup saved");
    tpm.extend(7);
    deployment.spawn(Service::Up).wait().failure(1, &["store.key", "PCR"]);
    fs::remove_file(deployment.keys().join("store.key")).unwrap();
    with_passphrase(&deployment, "restore saved --store-key-lost");
    deployment.start(Mode::Up).connect().assert_holds(0..8, 1);
}

fn demand_a_tpm(deployment: &Deployment, role: &str) {
    let policy = format!("version = 1\n[[{role}]]\nkind = \"tpm\"\npcrs = {{ 7 = \"{}\" }}", "00".repeat(32));
    fs::write(deployment.root().join("policy.toml"), policy).expect("a writable directory");
    ok(deployment, &format!("{AS_TENANT} policy set policy.toml"));
}

#[test]
fn a_tenants_rules_for_the_server_and_the_broker_hold_at_its_gateway() {
    let deployment = Deployment::init(&["--size", "4M"]);
    deployment.set("local.toml", "patience_seconds", 1);
    let mut hazel = deployment.start(Mode::Daemons);
    let client = hazel.connect();
    demand_a_tpm(&deployment, "remote");
    wait_for("the session to end", || client.read(0..1).is_err());
    hazel.gateway().wait_log(&["refusing remote"]);

    demand_a_tpm(&deployment, "kbs");
    hazel.persist(|client| client.read(0..1));
    hazel.kill(Service::Local);
    let _gateway = deployment.spawn(Service::Local);
    wait_for("the refusal", || ctl(&deployment, "status").stdout.contains("by the tenant's wish"));
    assert_eq!(events(&deployment, "keys_released").len(), 1);
}

#[test]
fn a_tenants_rules_hold_for_the_services_in_one_process() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let hazel = deployment.start(Mode::Up);
    hazel.connect().write(0..8, 1).unwrap();
    fs::write(deployment.root().join("lax.toml"), "version = 1").unwrap();
    for (role, refusal, releases) in [("remote", "refusing remote", 1), ("kbs", "refusing kbs", 2)] {
        let client = hazel.connect();
        demand_a_tpm(&deployment, role);
        wait_for("the refusal", || ctl(&deployment, "status").stdout.contains(refusal));
        client.read(0..1).unwrap_err();
        assert_eq!(events(&deployment, "keys_released").len(), releases);

        ok(&deployment, &format!("{AS_TENANT} policy set lax.toml"));
        attach(&deployment, "default").assert_holds(0..8, 1);
    }
}
