//! A deployment that is split over three machines, each in a network namespace of its own.

use std::process::Command;

use hazel_tests::{Deployment, Mode, Model, Process, Service, binaries, isolated};

use crate::ctl::{connect, ctl, json, ok, open, shell, with_passphrase};

/// A script that joins a namespace of each name to a switch. Their addresses are 192.0.2.1, 192.0.2.2 and so on.
pub(crate) fn network(names: &str) -> String {
    format!(
        "mount -t tmpfs tmpfs /run
        ip link add switch up type bridge
        ip address add 192.0.2.100/24 dev switch
        number=0
        for name in {names}; do
            ip netns add $name
            ip link add to-$name up master switch type veth peer name wire netns $name
            ip -n $name address add 192.0.2.$((++number))/24 dev wire
            ip -n $name link set wire up
            ip -n $name link set lo up
        done"
    )
}

#[test]
fn the_original_starts_only_if_no_bundle_of_it_can() {
    let deployment = Deployment::init(&["--size", "4M"]);
    deployment.start(Mode::Up).connect().write(0..8, 1).unwrap();
    with_passphrase(&deployment, "backup saved");
    shell(&deployment, "mkdir taken hazel/local.toml.bundled");
    deployment.unchanged_by(|| ctl(&deployment, "bundle taken")).failure(1, &["exists"]);
    // This one fails at the last of the original's files.
    deployment.unchanged_by(|| ctl(&deployment, "bundle out")).failure(1, &["cannot rename"]);
    shell(&deployment, "rmdir hazel/local.toml.bundled");

    ok(&deployment, "bundle out");
    let words = ["`hazelctl bundle` has split", ".bundled"];
    for service in [Service::Up, Service::Kbs, Service::Remote, Service::Local] {
        deployment.unchanged_by(|| deployment.spawn(service).wait()).failure(2, &words);
    }
    for line in [
        "status",
        "salvage --yes",
        "volume delete default --yes",
        "restore saved --passphrase-file passphrase",
    ] {
        deployment.unchanged_by(|| ctl(&deployment, line)).failure(2, &words);
    }
    assert!(ctl(&deployment, "doctor").failure(1, &[]).stdout.contains(words[0]));

    shell(&deployment, r#"rm -r out; for file in hazel/*.bundled; do mv "$file" "${file%.bundled}"; done"#);
    deployment.start(Mode::Up).connect().assert_holds(0..8, 1);
}

#[test]
fn each_machine_gets_only_its_own_secrets_and_together_they_serve() {
    isolated(|| {
        let (deployment, model) = (Deployment::init(&["--size", "16M"]), Model::new(1, 2048));
        ok(&deployment, "disk add hazel/more.img --size 16M");
        ok(&deployment, "volume create wide --size 16M --disks disk0,disk1");
        let hazel = deployment.start(Mode::Daemons);
        model.exercise(&open(&deployment, "wide"), 300);
        let line = "bundle out --kbs 192.0.2.1:7000 --remote 192.0.2.2:4421 --listen 192.0.2.3:4420";
        ctl(&deployment, line).failure(1, &["stop the deployment first"]);
        hazel.stop();
        ok(&deployment, line);
        ctl(&deployment, line).failure(2, &["has split this deployment"]);
        let secrets = shell(
            &deployment,
            "rm -r hazel; cd out; { grep -rl 'PRIVATE KEY' .; find . -name store.key -o -name catalog -o -name anchor; } | sort",
        );
        let expected = [
            "kbs/trusted/admin.pem",
            "kbs/trusted/kbs.key",
            "kbs/trusted/kbs/catalog",
            "kbs/trusted/store.key",
        ]
        .into_iter()
        .chain([
            "local/trusted/local.key",
            "local/trusted/tenant.pem",
            "remote/trusted/anchor",
            "remote/trusted/remote.key",
        ]);
        assert_eq!(
            secrets.replace("./", "").lines().collect::<std::collections::BTreeSet<_>>(),
            expected.collect()
        );

        shell(&deployment, &network("kbs remote local"));
        let on = |machine: &str, program: &str| {
            let mut command = Command::new("nsenter");
            command.arg(format!("--net=/run/netns/{machine}")).arg(binaries().join(program));
            command
                .current_dir(deployment.root().join("out").join(machine))
                .env("HAZEL_DIR", ".")
                .env("XDG_STATE_HOME", deployment.state());
            command
        };
        let start = |role| {
            Process::spawn(on(role, &format!("hazel-{role}")).args(["--config", &format!("{role}.toml")]))
        };
        let mut daemons = ["local", "remote", "kbs"].map(start);
        daemons.iter_mut().for_each(Process::wait_ready);
        let attached = hazel_tests::run(on("local", "hazelctl").args([
            "attach",
            "wide",
            "--host",
            "nqn.2026-01.test:host",
            "--json",
        ]));
        let client = connect(&serde_json::from_str(&attached.success().stdout).unwrap()).unwrap();
        model.check(&client);
        model.exercise(&client, 300);
        for machine in ["kbs", "remote", "local"] {
            hazel_tests::wait_for("a healthy status", || {
                hazel_tests::run(on(machine, "hazelctl").arg("status")).status.success()
            });
        }
        let records = json(&deployment, "--dir out/kbs --broker 192.0.2.1:7000 audit")["records"].take();
        assert!(
            records
                .as_array()
                .unwrap()
                .iter()
                .all(|it| it["event"] != "keys_released" || it["role"] == "local")
        );
    });
}
