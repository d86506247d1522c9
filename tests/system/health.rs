//! What the broker hears of other machines, and keeps of what reads and scrubs find.

use futures_lite::future::block_on;
use hazel_control::{Finding, Heartbeat};
use hazel_tests::{Client, Deployment, Exit, Mode, Port, Service, run, wait_for};
use serde_json::{Value, json};

use crate::brokers::etcd;
use crate::ctl::{AS_TENANT, another, attach, broker_for, column, ctl, events, json, ok, typed};
use crate::tampering::watch_write;

/// Runs a command as an admin on a machine that has none of the services.
fn afar(deployment: &Deployment, broker: &Port, line: &str) -> Exit {
    let line = format!("--broker {broker} --credential hazel/trusted/admin.pem {line}");
    run(typed(deployment, &line).env_remove("HAZEL_DIR"))
}

fn damage_sector(deployment: &Deployment, client: &Client, sector: u64) {
    let (number, _) = watch_write(client, &deployment.disk(), sector, 1);
    deployment.disk().put(number, &[1; 4096]);
}

fn damage(deployment: &Deployment) -> Value {
    json(deployment, "status")["volumes"][0]["damage"].take()
}

#[test]
fn an_admin_sees_from_afar_a_server_and_a_gateway_die_and_replaces_the_gateway() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut hazel = deployment.start(Mode::Daemons);
    let client = hazel.connect();
    client.write(0..8, 1).and_then(|()| client.flush()).unwrap();
    let status = || afar(&deployment, &deployment.kbs, "status --json");
    let states = || {
        let status: Value = serde_json::from_str(&status().stdout).unwrap();
        json!([status["disks"][0]["state"], status["volumes"][0]["state"]])
    };
    wait_for("both heartbeats", || states() == json!(["online", "online"]));
    let shown: Value = serde_json::from_str(&status().success().stdout).unwrap();
    assert_eq!(column(&shown["machines"], "silent"), json!([false, false]));
    assert!(
        shown["machines"][0]["last_heard"].is_string() && shown["open_leases"].as_u64() > Some(0),
        "{shown}"
    );

    hazel.kill(Service::Remote);
    wait_for("the gateway's word", || states()[1] == "down");
    hazel.kill(Service::Local);
    wait_for("both to be missed", || {
        afar(&deployment, &deployment.kbs, "status").stdout.matches("SILENT").count() == 2
    });
    assert_eq!(status().failure(1, &[]).stdout.matches("has not been heard since").count(), 2);
    assert_eq!(json(&deployment, &format!("{AS_TENANT} status"))["machines"], json!([]));

    hazel.start(Service::Remote);
    let lost = shown["volumes"][0]["attached_to"][0].as_str().unwrap();
    ok(&deployment, &format!("machine revoke {lost}"));
    let _spare = another(&deployment, "spare", "local");
    attach(&deployment, &format!("default --dir spare {AS_TENANT} --takeover --accept-loss"))
        .assert_holds(0..8, 1);
    wait_for("health", || states() == json!(["online", "online"]) && status().status.success());
}

#[test]
fn a_disk_that_its_server_has_lost_and_a_sharing_gateway_that_is_revoked_show_everywhere() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut hazel = deployment.start(Mode::Daemons);
    let _second = another(&deployment, "second", "local");
    ok(&deployment, "attach default --shared");
    ok(&deployment, &format!("attach default --shared --dir second {AS_TENANT}"));
    wait_for("health", || ctl(&deployment, "status").status.success());
    ok(&deployment, "machine revoke second");
    assert!(ctl(&deployment, "status").failure(1, &[]).stdout.contains("machine \"second\" is revoked"));

    ok(&deployment, "disk add hazel/empty.img --name empty");
    hazel.kill(Service::Remote);
    std::fs::remove_dir_all(deployment.dir.join("trusted/disks")).unwrap();
    hazel.start(Service::Remote);
    wait_for("the heartbeat", || {
        afar(&deployment, &deployment.kbs, "status")
            .stdout
            .contains("\"empty\": DOWN: its server has not opened it")
    });
}

#[test]
fn damage_is_kept_through_restarts_until_a_scrub_finds_none_or_it_is_cleared() {
    for mode in Mode::ALL {
        let deployment = Deployment::init(&["--size", "4M"]);
        let hazel = deployment.start(mode);
        let client = hazel.connect();
        damage_sector(&deployment, &client, 7);
        client.read(7..8).unwrap_err();
        wait_for("the report", || damage(&deployment)["offset"] == 7 * 4096);
        hazel.stop();
        assert!(ctl(&deployment, "status").stdout.contains("DAMAGED since"));

        let hazel = deployment.start(mode);
        let client = hazel.connect();
        assert_eq!(damage(&deployment)["offset"], 7 * 4096);
        ok(&deployment, "volume clear default");
        assert_eq!(damage(&deployment), Value::Null);
        ctl(&deployment, "scrub").failure(3, &[]);
        assert_eq!(damage(&deployment)["cause"], "a scrub found a forged sector");
        client.write(7..8, 2).unwrap();
        ok(&deployment, "scrub");
        let volume = json(&deployment, "volume show default");
        assert!(volume["damage"].is_null() && volume["last_scrub"].is_string(), "{volume}");
        assert_eq!(
            ["damage_found", "damage_cleared", "scrubbed"].map(|it| events(&deployment, it).is_empty()),
            [false; 3]
        );
    }
}

#[test]
fn a_finding_waits_for_a_broker_that_is_away_and_every_broker_shows_it() {
    let (deployment, ports) = (Deployment::planned(), [Port::free(), Port::free()]);
    let _cluster = etcd(&deployment, &ports, "data");
    deployment.try_init(&["--size", "4M", "--etcd", &ports[0].to_string()]).success();
    let (mut hazel, (_second, port)) =
        (deployment.start(Mode::Daemons), another(&deployment, "second", "kbs"));
    let client = hazel.connect();
    damage_sector(&deployment, &client, 7);
    hazel.kill(Service::Kbs);
    client.read(7..8).unwrap_err();
    hazel.start(Service::Kbs);
    wait_for("the other broker to know", || {
        let status: Value = serde_json::from_str(&afar(&deployment, &port, "status --json").stdout).unwrap();
        status["volumes"][0]["damage"]["offset"] == 7 * 4096 && status["disks"][0]["state"] == "online"
    });
}

#[test]
fn only_a_volumes_gateway_reports_on_it_and_no_other_tenant_sees_or_clears_that() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let _hazel = deployment.start(Mode::Daemons);
    ok(&deployment, "tenant create alice");
    ok(&deployment, "scrub");
    let [owner, alice] = ["hazel/trusted/tenant.pem", "alice.pem"].map(|file| broker_for(&deployment, file));
    let volume = block_on(owner.health()).unwrap().integrity[0].volume;
    assert_eq!(block_on(alice.health()).unwrap().integrity, []);
    block_on(alice.report_finding(volume, Finding::Cleared)).unwrap_err();
    block_on(owner.report_finding(volume, Finding::Scrubbed { began: 0, damage: None })).unwrap_err();
    block_on(owner.heartbeat(Heartbeat::default())).unwrap_err();
    block_on(owner.report_finding(volume, Finding::Cleared)).unwrap();
    ok(&deployment, "volume delete default --yes");
    assert_eq!(std::fs::read_dir(deployment.dir.join("trusted/kbs/findings")).unwrap().count(), 0);
}
