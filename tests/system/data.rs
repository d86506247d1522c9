//! What is written is what is read, however Hazel is run.

use std::fs;

use hazel_nvmf::Status;
use hazel_tests::{
    Deployment, Disk, Hazel, MARKER, Mode, Model, Service, Snapshot, Tmpfs, isolated, refusal, wait_for,
};

/// Alternates between `up` and the daemons, and between a stop and a kill.
fn matches_the_model_across_restarts(deployment: &Deployment, seed: u64) {
    let model = Model::new(seed, 4096);
    for (mode, stops) in [(Mode::Up, true), (Mode::Daemons, false), (Mode::Up, false), (Mode::Daemons, true)]
    {
        let hazel = deployment.start(mode);
        let client = hazel.connect();
        model.check(&client);
        model.exercise(&client, 2000);
        if stops {
            hazel.stop();
        }
    }
    model.check(&deployment.start(Mode::Up).connect());
}

fn has_plaintext(disk: &Disk) -> bool {
    disk.blocks().values().any(|block| crate::contains(block, MARKER))
}

#[test]
fn freshness_matches_the_model_and_stores_no_plaintext() {
    let deployment = Deployment::init(&["--size", "16M"]);
    matches_the_model_across_restarts(&deployment, 1);
    assert!(!has_plaintext(&deployment.disk()));
}

#[test]
fn integrity_matches_the_model_and_stores_no_plaintext() {
    let deployment = Deployment::init(&["--size", "16M", "--protection", "integrity"]);
    matches_the_model_across_restarts(&deployment, 2);
    assert!(!has_plaintext(&deployment.disk()));
}

#[test]
fn no_protection_matches_the_model_and_says_that_it_stores_plaintext() {
    let deployment = Deployment::init(&["--size", "16M", "--protection", "none"]);
    matches_the_model_across_restarts(&deployment, 3);
    assert!(has_plaintext(&deployment.disk()));
    assert!(deployment.start(Mode::Up).gateway().stdout().contains("stored as plaintext"));
}

#[test]
fn a_strict_volume_matches_the_model() {
    matches_the_model_across_restarts(&Deployment::init(&["--size", "16M", "--strict"]), 4);
}

#[test]
fn tiny_budgets_and_leases_match_the_model() {
    let deployment = Deployment::init(&["--size", "16M"]);
    deployment.set("remote.toml", "cache_budget", "16K");
    deployment.set("remote.toml", "pending_budget", "64K");
    deployment.set("local.toml", "resend_budget", "256K");
    deployment.set("kbs.toml", "lease_size", 200);
    matches_the_model_across_restarts(&deployment, 5);
}

#[test]
fn a_disk_on_tmpfs_matches_the_model() {
    isolated(|| {
        let tmpfs = Tmpfs::mount("512M");
        let disk = tmpfs.path().join("disk");
        let deployment = Deployment::init(&["--size", "16M", "--disk", disk.to_str().unwrap()]);
        matches_the_model_across_restarts(&deployment, 6);
        assert!(!has_plaintext(&Disk::at(disk)) && !deployment.disk().path().exists());
    });
}

#[test]
fn each_cipher_opens_what_the_other_sealed() {
    let (deployment, model) = (Deployment::init(&["--size", "16M"]), Model::new(7, 4096));
    for cipher in ["aws-lc", "aes-gcm", "ring", "aws-lc"] {
        deployment.set("local.toml", "cipher", cipher);
        let hazel = deployment.start(Mode::Up);
        let client = hazel.connect();
        model.check(&client);
        model.exercise(&client, 500);
        hazel.stop();
    }
}

#[test]
fn the_daemons_start_in_any_order() {
    use Service::{Kbs, Local, Remote};
    let (deployment, model) = (Deployment::init(&["--size", "16M"]), Model::new(8, 2048));
    for order in [
        [Local, Kbs, Remote],
        [Local, Remote, Kbs],
        [Kbs, Local, Remote],
        [Remote, Local, Kbs],
        [Kbs, Remote, Local],
        [Remote, Kbs, Local],
    ] {
        let mut hazel = Hazel::stopped(&deployment);
        for service in order {
            let process = hazel.adopt(service, deployment.spawn(service));
            if service == Local && service != order[2] {
                process.wait_log(&["waiting for"]);
                assert!(!process.is_ready(), "it is ready without its peers");
            } else {
                process.wait_ready();
            }
        }
        let client = hazel.connect();
        model.check(&client);
        model.exercise(&client, 200);
        order.into_iter().for_each(|service| hazel.terminate(service));
    }
}

#[test]
fn a_deployment_can_be_moved_and_keeps_its_identifiers() {
    let (mut deployment, model) = (Deployment::init(&["--size", "16M"]), Model::new(9, 2048));
    let identifiers = |hazel: &Hazel| {
        (hazel.export().1, hazel.connect().run(async |connection| connection.controller.namespace().uuid))
    };
    let hazel = deployment.start(Mode::Up);
    let before = identifiers(&hazel);
    model.exercise(&hazel.connect(), 500);
    hazel.stop();

    let moved = deployment.root().join("moved \"away\" \u{e9}");
    let old = std::mem::replace(&mut deployment.dir, moved);
    fs::rename(&old, &deployment.dir).unwrap();
    for mode in Mode::ALL {
        let hazel = deployment.start(mode);
        model.check(&hazel.connect());
        assert_eq!(identifiers(&hazel), before);
        hazel.stop();
    }
    assert!(!old.exists());
}

#[test]
fn a_broker_restored_from_a_backup_still_opens_and_seals_everything() {
    let (deployment, model) = (Deployment::init(&["--size", "16M"]), Model::new(10, 2048));
    let (store, backup) = (deployment.dir.join("trusted/kbs"), deployment.root().join("backup"));
    hazel_tests::run(std::process::Command::new("cp").arg("-a").args([&store, &backup])).success();
    let unused = Snapshot::of(&store);
    model.exercise(&deployment.start(Mode::Daemons).connect(), 500);
    assert!(!unused.differences(&Snapshot::of(&store)).is_empty());

    fs::remove_dir_all(&store).unwrap();
    fs::rename(backup, store).unwrap();
    let hazel = deployment.start(Mode::Daemons);
    let client = hazel.connect();
    model.exercise(&client, 500);
    model.check(&client);
}

#[test]
fn a_trim_gives_space_back() {
    let deployment = Deployment::init(&["--size", "64M"]);
    let (hazel, disk) = (deployment.start(Mode::Up), deployment.disk());
    let (client, empty) = (hazel.connect(), disk.allocated());
    client.write(0..8192, 1).unwrap();
    client.flush().unwrap();
    assert!(disk.allocated() >= empty + (32 << 20));

    client.trim(1..8191).unwrap();
    client.flush().unwrap();
    wait_for("the space to be released", || disk.allocated() < empty + (4 << 20));
    client.assert_holds(1..8191, 0);
    assert_eq!([client.read(0..1).unwrap(), client.read(8191..8192).unwrap()], [[1], [1]]);
}

#[test]
fn a_volume_ends_where_its_size_says() {
    let deployment = Deployment::init(&["--size", "1004K"]);
    for mode in Mode::ALL {
        let hazel = deployment.start(mode);
        let client = hazel.connect();
        let namespace = client.run(async |connection| *connection.controller.namespace());
        assert_eq!((namespace.blocks, namespace.block_size, namespace.metadata_size), (251, 4096, 0));
        client.write(250..251, 1).unwrap();
        assert_eq!(refusal(client.write(250..252, 2)), Status::LBA_OUT_OF_RANGE);
        assert_eq!(refusal(client.trim(250..252)), Status::LBA_OUT_OF_RANGE);
        assert_eq!(refusal(client.read(251..252)), Status::LBA_OUT_OF_RANGE);
        client.assert_holds(250..251, 1);
        hazel.stop();
    }
}
