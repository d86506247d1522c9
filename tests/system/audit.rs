//! `hazelctl audit`.

use std::fs;
use std::os::unix::fs::FileExt;

use futures_lite::future::block_on;
use hazel_control::{Broker, Identity, Role};
use hazel_core::VolumeId;
use hazel_tests::{Deployment, Mode, Service, wait_for};
use serde_json::{Value, json};

use crate::admin::{first_volume, hazelctl};

const HOST: &str = "nqn.2026-01.test:host";

fn records(deployment: &Deployment) -> Vec<Value> {
    let listing = hazelctl(deployment, &["audit", "--json"]).success().stdout;
    assert!(!listing.contains("DHHC"));
    serde_json::from_value(serde_json::from_str::<Value>(&listing).expect("JSON")["records"].take())
        .expect("a list")
}

fn fields(deployment: &Deployment, event: &str, names: &[&str]) -> Value {
    let matching = records(deployment).into_iter().filter(|record| record["event"] == event);
    matching.map(|record| names.iter().map(|name| record[name].clone()).collect::<Value>()).collect()
}

#[test]
fn keys_leases_and_changes_are_recorded_and_outlive_a_kill() {
    for mode in Mode::ALL {
        let deployment = Deployment::init(&["--size", "4M"]);
        let volume = first_volume(hazelctl(&deployment, &["status", "--json"]))["id"].take();
        hazelctl(&deployment, &["host", "allow", HOST]).success();
        let hazel = deployment.start(mode);
        hazel.connect().write(0..1, 1).unwrap();
        hazelctl(&deployment, &["host", "deny", HOST]).success();
        drop(hazel);
        let earlier = records(&deployment);
        assert_eq!(fields(&deployment, "keys_released", &["volume", "role"]), json!([[volume, "local"]]));
        assert_eq!(
            fields(&deployment, "host_changed", &["host", "rule", "role"]),
            json!([[HOST, "authenticated", "tenant"], [HOST, "denied", "tenant"]])
        );
        assert_eq!(fields(&deployment, "leased", &["counters"])[0], json!([1 << 28]));
        let address = &fields(&deployment, "leased", &["address"])[0][0];
        assert_eq!(address.as_str().is_some_and(|it| it.starts_with("127.0.0.1:")), mode == Mode::Daemons);

        deployment.start(mode).stop();
        assert!(records(&deployment).starts_with(&earlier));
        assert_eq!(hazelctl(&deployment, &["audit"]).success().stdout.matches(" started key=").count(), 2);
    }
}

#[test]
fn a_trail_of_hundreds_of_pages_is_shown_to_its_end() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let (path, before) = (deployment.dir.join("trusted/kbs/audit"), records(&deployment).len());
    let trail = fs::read(&path).unwrap();
    // A hole reads as one long line, which costs neither space nor parsing.
    let file = fs::File::create(path).unwrap();
    file.write_all_at(&[b"\n", &trail[..]].concat(), 200 << 20).unwrap();
    assert_eq!(records(&deployment).len(), 1 + before);
}

#[test]
fn refusals_are_recorded_with_their_cause() {
    let [deployment, other] = [(); 2].map(|()| Deployment::init(&["--size", "4M"]));
    let mut broker = deployment.spawn(Service::Kbs);
    broker.wait_ready();
    let ask = |of: &Deployment, role| {
        let identity = Identity::load(&of.identity(role), role).unwrap();
        let client = Broker::remote(&[deployment.kbs.to_string().parse().unwrap()], &identity).unwrap();
        block_on(client.volume_keys(VolumeId::random())).unwrap_err();
    };
    let cases = [
        (&deployment, Role::Local, json!(["local", "get volume keys"]), "no volume"),
        (&deployment, Role::Remote, json!(["remote", "get volume keys"]), "may not"),
        (&other, Role::Local, json!([null, "connect"]), ""),
    ];
    for (index, (of, role, expected, cause)) in cases.into_iter().enumerate() {
        ask(of, role);
        wait_for("the record", || fields(&deployment, "refused", &["role", "action"])[index] == expected);
        assert!(fields(&deployment, "refused", &["cause"])[index][0].as_str().unwrap().contains(cause));
    }
    assert_eq!(fields(&deployment, "keys_released", &[]), json!([]));
}

#[test]
fn without_a_trail_volumes_are_served_but_no_rule_changes() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let trail = deployment.dir.join("trusted/kbs/audit");
    fs::remove_file(&trail).and_then(|()| fs::create_dir(&trail)).unwrap();
    let hazel = deployment.start(Mode::Up);
    hazel.connect().write(0..1, 1).unwrap();
    assert!(hazel.log().contains("keys_released"));
    hazelctl(&deployment, &["host", "deny", HOST]).failure(1, &["audit trail"]);
    assert!(!hazelctl(&deployment, &["host", "list"]).success().stdout.contains(HOST));

    fs::remove_dir(&trail).unwrap();
    hazel.stop();
    let events: Vec<_> = records(&deployment).into_iter().map(|mut record| record["event"].take()).collect();
    assert!(events[0] == "started" && events.contains(&json!("keys_released")), "{events:?}");
    assert!(events.contains(&json!("lease_returned")) && !events.contains(&json!("host_changed")));
}
