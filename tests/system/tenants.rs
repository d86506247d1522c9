//! Tenants are kept apart, by every route.

use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use hazel_catalog::{Change, Volume};
use hazel_nvmf::host::{Controller, Options};
use hazel_nvmf::{Credentials, Secret, Status};
use hazel_tests::{Client, Deployment, Mode, Service, refusal, wait_for};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::ctl::{
    AS_TENANT, attach, broker_for, column, connect, ctl, daemon, events, host_options, json, ok, shell,
};
use crate::volumes::pipeline;

const HOST: &str = "nqn.2026-01.test:alice";

/// Gives alice a volume, and returns what attaching it prints.
fn alice(deployment: &Deployment) -> Value {
    ok(deployment, "tenant create alice");
    ok(deployment, "--credential alice.pem volume create secrets --size 8M");
    json(deployment, &format!("--credential alice.pem attach secrets --host {HOST}"))
}

#[test]
fn no_command_reaches_another_tenants_volume() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let _hazel = deployment.start(Mode::Daemons);
    let client = connect(&alice(&deployment)).unwrap();
    client.write(0..8, 1).unwrap();
    let id = json(&deployment, "volume show secrets")["id"].take();
    ok(&deployment, "tenant create bob");
    ok(&deployment, "--credential bob.pem volume create own --size 4M");
    for listing in ["volume list", "status"] {
        assert_eq!(
            column(&json(&deployment, &format!("--credential bob.pem {listing}"))["volumes"], "name"),
            json!(["own"])
        );
    }
    assert_eq!(
        column(&json(&deployment, "--credential bob.pem tenant list")["tenants"], "name"),
        json!(["bob"])
    );
    assert_eq!(json(&deployment, "--credential bob.pem top -n 1 --interval 0.1")["volumes"], json!([]));
    for credential in ["--credential bob.pem", ""] {
        for command in [
            "attach @",
            "detach @ --force",
            "volume export @ out",
            "volume delete @ -y",
            "volume rotate @",
            "host allow nqn.2026-01.test:x --volume @",
        ] {
            for name in ["secrets", id.as_str().unwrap()] {
                ctl(&deployment, &format!("{credential} {}", command.replace('@', name)))
                    .failure(2, &["no volume"]);
            }
        }
    }
    ctl(&deployment, "--credential bob.pem scrub secrets").failure(1, &["no volume"]);
    for command in
        ["tenant create eve", "tenant revoke alice", "audit", "machine list", "volume limit own --iops 0"]
    {
        ctl(&deployment, &format!("--credential bob.pem {command}")).failure(2, &["admin role"]);
    }
    ctl(&deployment, "--credential hazel/trusted/admin.pem attach secrets").failure(2, &["tenant role"]);
    ctl(&deployment, "tenant create alice --out again.pem").failure(1, &["already"]);
    assert!(!deployment.root().join("again.pem").exists());
    assert_eq!(column(&json(&deployment, "tenant list")["tenants"], "volumes"), json!([1, 1, 1]));
    client.assert_holds(0..8, 1);
}

#[test]
fn even_on_loopback_a_host_must_be_listed_and_prove_itself() {
    for mode in Mode::ALL {
        let deployment = Deployment::planned();
        let socket = format!("unix:{}", deployment.root().join("nbd").display());
        deployment.try_init(&["--size", "4M", "--allow-any-host", "--nbd", &socket]).success();
        let _hazel = deployment.start(mode);
        let (address, options) = host_options(&alice(&deployment));
        let stranger = Options::new(options.subsystem.clone());
        assert_eq!(refusal(Client::connect(address, stranger)), Status::HOST_NOT_ALLOWED);
        let unproved = Options { credentials: None, ..options.clone() };
        assert_eq!(refusal(Client::connect(address, unproved)), Status::AUTHENTICATION_REQUIRED);
        let controller = options.credentials.as_ref().unwrap().controller().clone();
        let guessed =
            Options { credentials: Credentials::new(Secret::random(), controller).ok(), ..options.clone() };
        Client::connect(address, guessed).unwrap_err();
        Client::connect(address, options.clone()).unwrap().write(0..1, 1).unwrap();

        let discover = async { Controller::connect(address, Options::discovery()).await?.discover().await };
        let entries = hazel_rt::block_on(discover).unwrap().unwrap();
        assert!(!entries.is_empty() && entries.iter().all(|entry| entry.subsystem != options.subsystem));
        let exports = shell(
            &deployment,
            "nbdinfo --list 'nbd+unix:///?socket=nbd'; if nbdinfo 'nbd+unix:///secrets?socket=nbd'; then false; fi",
        );
        assert!(exports.contains("default") && !exports.contains("secrets"));
        ctl(&deployment, &format!("--credential alice.pem host allow {HOST} --no-secrets"))
            .failure(1, &["must authenticate"]);
        wait_for("a record", || {
            events(&deployment, "refused").iter().any(|it| it["action"] == "serve a peer")
        });
    }
}

#[test]
fn a_revoked_tenant_is_cut_off_and_only_the_stores_owner_brings_it_back() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut hazel = deployment.start(Mode::Daemons);
    let attached = alice(&deployment);
    let client = connect(&attached).unwrap();
    client.write(0..8, 1).unwrap();
    ok(&deployment, "tenant revoke alice");
    client.read(0..8).unwrap_err();
    connect(&attached).unwrap_err();
    ctl(&deployment, "--credential alice.pem attach secrets").failure(1, &["\"alice\" is revoked"]);
    hazel.connect().write(0..1, 1).unwrap();

    hazel.terminate(Service::Kbs);
    ok(&deployment, "tenant recover alice --out new.pem");
    hazel.start(Service::Kbs);
    ctl(&deployment, "--credential alice.pem volume list").failure(1, &["not enrolled"]);
    attach(&deployment, &format!("--credential new.pem secrets --host {HOST}")).assert_holds(0..8, 1);
    assert_eq!(events(&deployment, "tenant_recovered").len(), 1);

    ok(&deployment, "tenant revoke alice");
    ok(&deployment, "--credential hazel/trusted/admin.pem volume delete secrets --yes");
}

#[test]
fn a_tenant_on_another_machine_needs_only_its_own_key_and_two_addresses() {
    let control = hazel_tests::Port::free();
    let deployment = Deployment::init(&["--size", "4M", "--control", &control.to_string()]);
    let _hazel = deployment.start(Mode::Daemons);
    shell(
        &deployment,
        "openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out own.key; openssl pkey -in own.key -pubout -out own.pub",
    );
    ok(&deployment, "tenant create carol --public-key own.pub");
    assert!(!shell(&deployment, "cat carol.pem; cat own.key >>carol.pem").contains("PRIVATE"));
    let afar = |line: &str| {
        let line = format!("--credential carol.pem --broker {} --gateway {control} {line}", deployment.kbs);
        hazel_tests::run(crate::ctl::typed(&deployment, &line).env_remove("HAZEL_DIR")).success().stdout
    };
    afar("volume create far --size 4M");
    let attached = afar(&format!("attach far --host {HOST} --server {} --json", deployment.remote));
    connect(&serde_json::from_str(&attached).unwrap()).unwrap().write(0..1, 1).unwrap();
    assert!(afar("status").contains("volume \"far\": online"));
    assert!(afar("detach far").contains("keys are erased"));
}

#[test]
fn limits_hold_a_volume_back_and_no_other() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let hazel = deployment.start(Mode::Up);
    let (limited, free) = (connect(&alice(&deployment)).unwrap(), hazel.connect());
    for (limits, sectors) in [("--iops 10", 1), ("--iops 0 --bandwidth 1280K", 32)] {
        ok(&deployment, &format!("volume limit secrets {limits}"));
        let started = Instant::now();
        let slow = limited.spawn(async move |connection| {
            for _ in 0..31 {
                connection.write(0..sectors, 1, false).await.expect("a limit only delays");
            }
        });
        (0..100).for_each(|_| free.write(0..32, 1).unwrap());
        slow();
        assert!(started.elapsed() >= Duration::from_secs(2), "{limits}");
    }
    assert_eq!(json(&deployment, "volume show default")["limits"], json!({"iops": 0, "bandwidth": 0}));
}

#[test]
fn a_volume_that_reuses_anothers_ids_does_not_inherit_its_keys() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut hazel = deployment.start(Mode::Daemons);
    ok(&deployment, "tenant create mallory");
    let [victim, mallory] =
        ["hazel/trusted/tenant.pem", "mallory.pem"].map(|file| broker_for(&deployment, file));
    hazel.process(Service::Local).signal(Signal::SIGSTOP);
    let Volume { id, name, size, settings, mut attachments, .. } =
        block_on(victim.view()).unwrap().volumes.first().unwrap().clone();
    let attachment = attachments.remove(0);
    let removal =
        [Change::Detach { volume: id, attachment: attachment.id }, Change::DeleteVolume { volume: id }];
    block_on(victim.apply(removal)).unwrap();
    wait_for("the ID to be free", || !events(&deployment, "space_freed").is_empty());
    let again = Change::CreateVolume { copies: 1, id, name, size, settings, disks: Vec::new() };
    block_on(mallory.apply([again, Change::Attach { volume: id, attachment, takeover: false }])).unwrap();
    hazel.process(Service::Local).signal(Signal::SIGCONT);
    hazel.gateway().wait_log(&["erased its keys"]);
    wait_for("keys of its own", || events(&deployment, "keys_released").len() == 2);
}

#[test]
fn the_first_tenant_is_a_stranger_on_another_tenants_gateway() {
    let (deployment, port) = (Deployment::init(&["--size", "4M"]), hazel_tests::Port::free());
    let _hazel = deployment.start(Mode::Daemons);
    ok(&deployment, "tenant create alice");
    ok(&deployment, &format!("machine enrol hers --role local --tenant alice --out hers --listen {port}"));
    let _gateway = daemon(&deployment, "hers", "local");
    let attached = json(&deployment, &format!("--dir hers {AS_TENANT} attach default --takeover"));
    let (address, options) = host_options(&attached);
    assert_eq!(refusal(Client::connect(address, Options::new(options.subsystem))), Status::HOST_NOT_ALLOWED);
    assert!(
        ok(&deployment, "--dir hers --credential alice.pem volume create own --size 4M")
            .contains("root and Hazel's own user")
    );
}

#[test]
fn a_quota_bounds_creation_growth_and_a_stream_of_unknown_length() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let _hazel = deployment.start(Mode::Up);
    let tenant = json(&deployment, "tenant list")["tenants"][0]["name"].as_str().unwrap().to_owned();
    ok(&deployment, &format!("tenant set {tenant} --quota 8M"));
    ctl(&deployment, "volume create more --size 5M").failure(1, &["9M in all", "quota is 8M"]);
    ctl(&deployment, "volume resize default --size 9M").failure(1, &["quota"]);
    let import = |size| format!("head -c {size} /dev/urandom | hazelctl volume import piped -");
    pipeline(&deployment, &import("5M")).failure(1, &["quota leaves only 4M"]);
    pipeline(&deployment, &import("3M")).success();
    let listed = json(&deployment, "tenant list")["tenants"][0].take();
    assert_eq!([&listed["promised"], &listed["quota"]], [7 << 20, 8 << 20]);
    ok(&deployment, &format!("tenant set {tenant} --quota 0"));
    ok(&deployment, "volume resize default --size 1T");
}

#[test]
fn an_admin_names_a_volume_by_its_tenant_and_no_tenant_can_stand_in_for_another() {
    let deployment = Deployment::init(&["--size", "4M"]);
    for tenant in ["alice", "bob"] {
        ok(&deployment, &format!("tenant create {tenant}"));
        ok(&deployment, &format!("--credential {tenant}.pem volume create data --size 4M"));
    }
    ctl(&deployment, "volume limit data --iops 5").failure(2, &["TENANT/VOLUME"]);
    ok(&deployment, "volume limit alice/data --iops 5");
    let iops = |name| json(&deployment, &format!("volume show {name}"))["limits"]["iops"].take();
    assert_eq!([iops("alice/data"), iops("bob/data")], [5, 0]);
    ok(&deployment, "--credential bob.pem volume rename data alice/data");
    ctl(&deployment, "volume limit alice/data --iops 6").failure(2, &["several volumes"]);
}
