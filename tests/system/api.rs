//! What programs rely on: `hazel-client`, and `--json` with its codes.

use hazel_client::{AttachOptions, Client, Code, DetachOptions, Identity, IdentityConfig, NewVolume};
use hazel_tests::{Deployment, Mode, Port, repository};
use serde_json::{Value, json};

use crate::ctl::{ctl, json, ok, open};

#[path = "api_example.rs"]
mod example;

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime").block_on(work)
}

/// A deployment with the tenant alice, and the control address of its gateway.
fn with_alice() -> (Deployment, Port) {
    let control = Port::free();
    let deployment = Deployment::init(&["--size", "4M", "--control", &control.to_string()]);
    ok(&deployment, "tenant create alice");
    (deployment, control)
}

/// The exit status and the code of a command that fails.
#[track_caller]
fn failure(deployment: &Deployment, line: &str) -> (i32, String) {
    let exit = ctl(deployment, &format!("{line} --json"));
    let last: Value = serde_json::from_str(exit.stderr.lines().last().expect("a failure")).expect("JSON");
    assert!(last["error"]["message"].as_str().is_some_and(|it| !it.is_empty()), "{last}");
    (exit.status.code().expect("it has exited"), last["error"]["code"].as_str().expect("a code").into())
}

#[test]
fn the_manuals_example_works_and_can_be_repeated() {
    let manual = std::fs::read_to_string(repository().join("docs/api.md")).unwrap();
    assert!(manual.contains(include_str!("api_example.rs")));
    let (deployment, control) = with_alice();
    let _hazel = deployment.start(Mode::Daemons);
    let provision = || {
        let [broker, gateway] = [&deployment.kbs, &control].map(|port| port.to_string().parse().unwrap());
        block_on(example::provision(&deployment.root().join("alice.pem"), broker, gateway)).unwrap()
    };
    let (first, second) = (provision(), provision());
    assert_eq!((&first.nqn, &first.endpoints), (&second.nqn, &second.endpoints));
    assert_eq!(first.endpoints[0].port, u32::from(deployment.listen.address().port()));
    assert_eq!(json(&deployment, "volume show alice/data")["state"], "online");
}

#[test]
fn each_call_can_be_repeated() {
    let (deployment, control) = with_alice();
    let _hazel = deployment.start(Mode::Daemons);
    block_on(async {
        let identity =
            Identity::load_any(&IdentityConfig::credential(&deployment.root().join("alice.pem"))).unwrap();
        let [broker, gateway] = [&deployment.kbs, &control].map(|port| port.to_string().parse().unwrap());
        let mut client = Client::connect(&[broker], &identity).await.unwrap().with_gateway(&gateway);
        let new = NewVolume::new("data".parse().unwrap(), 4 << 20);
        let (id, volume) = (new.id, client.create_volume(&new).await.unwrap());
        assert_eq!(client.create_volume(&new).await.unwrap(), volume);
        client.rotate_key(&volume).await.unwrap();
        assert_eq!(client.rotate_key(&volume).await.unwrap_err().code(), Code::Conflict);
        for is_repeat in [false, true] {
            client.resize_volume(id, 8 << 20).await.unwrap();
            client.rename_volume(id, &"other".parse().unwrap()).await.unwrap();
            assert_eq!(client.reseal(id, |_, _| {}).await.unwrap().is_none(), is_repeat);
        }
        for _ in 0..2 {
            client.attach(id, &AttachOptions::default()).await.unwrap();
        }
        assert_eq!(client.delete_volume(id).await.unwrap_err().code(), Code::InUse);
        for is_repeat in [false, true] {
            assert_eq!(client.detach(id, &DetachOptions::default()).await.unwrap().is_none(), is_repeat);
        }
        for _ in 0..2 {
            client.delete_volume(id).await.unwrap();
        }
        assert_eq!(client.view.volumes.first(), None);
    });
}

#[test]
fn commands_that_change_something_print_one_object() {
    let (deployment, _) = with_alice();
    let _hazel = deployment.start(Mode::Up);
    let made = json(&deployment, "volume create data --size 4M");
    assert_eq!(made["id"], json(&deployment, "volume show data")["id"]);
    let port = deployment.listen.address().port();
    assert_eq!(
        made["endpoints"],
        json!([{"transport": "tcp", "host": "127.0.0.1", "port": port, "needs_tls": false}])
    );
    assert_eq!(json(&deployment, "attach data")["endpoints"], made["endpoints"]);
    assert_eq!(json(&deployment, "detach data")["flushed"], true);
    std::fs::write(deployment.root().join("phrase"), "correct horse battery staple").unwrap();
    for line in [
        "volume resize data --size 8M",
        "volume set data --read-only off",
        "volume limit data --iops 100",
        "volume rotate data --reseal",
        "volume export data image",
        "volume import copy image",
        "volume rename copy other",
        "volume delete other --yes",
        "host allow nqn.2026-01.test:a",
        "host deny nqn.2026-01.test:a",
        "tenant create bob",
        "tenant set bob --quota 1G",
        "tenant revoke bob",
        "disk add second.img --name second",
        "disk remove second",
        "backup keys --passphrase-file phrase",
        "renew",
    ] {
        assert!(json(&deployment, line)["messages"][0].is_string(), "{line}");
    }
}

#[test]
fn a_script_can_tell_failures_apart() {
    let (deployment, _) = with_alice();
    let hazel = deployment.start(Mode::Daemons);
    let _host = open(&deployment, "default");
    ok(&deployment, "tenant set alice --quota 8M");
    ok(&deployment, "tenant create bob");
    ok(&deployment, "tenant revoke bob");
    let check = |line: &str, status: i32, code: &str| {
        assert_eq!(failure(&deployment, line), (status, code.into()), "{line}")
    };
    check("volume show absent", 2, "not_found");
    check("volume create new --size 4M --disks absent", 1, "not_found");
    check("volume create default --size 4M", 1, "exists");
    check("volume delete default --yes", 1, "in_use");
    check("volume rename default other", 1, "in_use");
    check("detach default", 1, "in_use");
    check("disk remove disk0", 1, "in_use");
    check("--credential alice.pem volume create big --size 9M", 1, "no_space");
    check("--credential bob.pem volume list", 1, "denied");
    check("volume resize default --size 4K", 1, "invalid");
    check("volume create --size banana", 2, "invalid");
    drop(hazel);
    check("scrub", 1, "unavailable");
    check(&format!("--credential alice.pem --broker {} volume list", deployment.kbs), 1, "unavailable");
}
