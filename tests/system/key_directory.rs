//! A deployment's directory alone gives nothing away, since its keys lie elsewhere.

use hazel_tests::{Deployment, Mode, Process, Service, run};

use crate::ctl::{ctl, ok, shell, typed, with_passphrase};

fn written() -> Deployment {
    let deployment = Deployment::init(&["--size", "4M"]);
    write(&deployment, 1);
    deployment
}

fn write(deployment: &Deployment, stamp: u64) {
    let hazel = deployment.start(Mode::Up);
    hazel.connect().write(0..8, stamp).expect("a write");
    hazel.stop();
}

#[test]
fn without_its_keys_a_directory_reveals_nothing_and_names_the_way_back() {
    let deployment = written();
    assert_eq!(
        shell(&deployment, "grep -rl 'PRIVATE KEY' hazel || true; find hazel -name store.key -o -type l"),
        ""
    );
    assert_eq!(shell(&deployment, "find state -perm /077 -mindepth 2"), "");
    with_passphrase(&deployment, "backup saved");
    shell(&deployment, "mv state away");
    deployment.unchanged_by(|| {
        for service in [Service::Up, Service::Kbs, Service::Remote, Service::Local] {
            deployment.spawn(service).wait().failure(1, &["machine.key", "move-keys", "hazelctl restore"]);
        }
        for line in ["volume export default -", "salvage --yes", "volume list"] {
            let exit = ctl(&deployment, line);
            assert!(!exit.status.success() && exit.stdout.is_empty(), "{line}: {exit:?}");
        }
    });

    ok(&deployment, "move-keys --keys away/hazel");
    deployment.start(Mode::Daemons).connect().assert_holds(0..8, 1);
    shell(&deployment, "rm -r away");
    with_passphrase(&deployment, "restore saved --store-key-lost --keys new");
    assert!(deployment.keys().starts_with(deployment.root().join("new")));
    deployment.start(Mode::Up).connect().assert_holds(0..8, 1);
}

#[test]
fn an_old_copy_is_refused_until_it_is_salvaged_and_then_the_newer_one_is() {
    let mut deployment = written();
    shell(&deployment, "cp -a hazel old");
    write(&deployment, 2);
    let old = deployment.root().join("old");
    let new = std::mem::replace(&mut deployment.dir, old);
    for service in [Service::Up, Service::Remote] {
        deployment.only_noted(|| deployment.spawn(service).wait()).failure(3, &["older copy"]);
    }
    for line in ["status", "volume export default -"] {
        assert!(!ctl(&deployment, line).status.success(), "{line}");
    }
    ok(&deployment, "salvage --yes");
    deployment.start(Mode::Up).connect().assert_holds(0..8, 1);
    deployment.dir = new;
    deployment.spawn(Service::Up).wait().failure(3, &["older copy"]);
}

#[test]
fn two_copies_never_serve_the_same_volume() {
    let deployment = written();
    shell(&deployment, "cp -a hazel twin; sed -i 's/127.0.0.1:/127.0.0.2:/' twin/*.toml");
    let start_twin = || Process::spawn(&mut typed(&deployment, "up twin")).wait();
    let hazel = deployment.start(Mode::Up);
    start_twin().failure(1, &["another copy of this deployment"]);
    hazel.connect().write(0..8, 2).unwrap();
    drop(hazel);
    start_twin().failure(3, &["older copy"]);
    deployment.start(Mode::Up).connect().assert_holds(0..8, 2);
}

#[test]
fn the_directory_can_be_moved() {
    let mut deployment = written();
    shell(&deployment, "mkdir deeper; mv hazel deeper/moved");
    deployment.dir = deployment.root().join("deeper/moved");
    for mode in Mode::ALL {
        let hazel = deployment.start(mode);
        hazel.connect().assert_holds(0..8, 1);
        ok(&deployment, "volume list");
    }
}

#[test]
fn init_says_what_to_save_and_asks_for_a_place_if_there_is_no_home() {
    let deployment = Deployment::planned();
    let homeless = |options: &[&str]| {
        run(deployment.making("init", options).env_remove("XDG_STATE_HOME").env("HOME", "/nonexistent"))
    };
    let [inside, outside] =
        [&deployment.dir, deployment.root()].map(|it| it.join("keys").display().to_string());
    deployment.unchanged_by(|| homeless(&[])).failure(2, &["no home directory", "--keys"]);
    deployment.unchanged_by(|| homeless(&["--keys", &inside])).failure(2, &["inside the deployment"]);
    let printed = homeless(&["--keys", &outside]).success().stdout;
    assert!(printed.contains(&outside) && printed.contains("backup FILE"), "{printed}");
    write(&deployment, 1);
}
