//! `hazelctl backup` and `restore`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hazel_tests::{Deployment, Exit, Mode, Model, Tmpfs, isolated};
use serde_json::Value;

use crate::admin::{first_volume, hazelctl};

const PASSPHRASE: &str = "a long passphrase\n";

fn with(deployment: &Deployment, verb: &str, file: &Path, passphrase: &str) -> Exit {
    let elsewhere = tempfile::NamedTempFile::new().expect("a temporary file");
    fs::write(&elsewhere, passphrase).expect("it is writable");
    let [file, passphrase] = [file, elsewhere.path()].map(|path| path.to_str().expect("UTF-8"));
    hazelctl(deployment, &verb.split(' ').chain([file, "--passphrase-file", passphrase]).collect::<Vec<_>>())
}

fn backup(deployment: &Deployment) -> Exit {
    with(deployment, "backup", &deployment.root().join("backup"), PASSPHRASE)
}

fn restore(deployment: &Deployment) -> Exit {
    with(deployment, "restore", &deployment.root().join("backup"), &PASSPHRASE.replace('\n', "\r\n"))
}

fn needs_backup(deployment: &Deployment) -> Value {
    first_volume(hazelctl(deployment, &["status", "--json"]))["needs_backup"].take()
}

#[test]
fn hazel_warns_until_there_is_a_backup() {
    for mode in Mode::ALL {
        let deployment = Deployment::init(&["--size", "4M"]);
        assert_eq!(needs_backup(&deployment), true);
        let hazel = deployment.start(mode);
        assert!(hazel.log().contains("in no backup"));
        assert!(hazelctl(&deployment, &["status"]).success().stdout.contains("in no backup"));
        assert!(backup(&deployment).success().stdout.contains("same file system"));
        assert_eq!(needs_backup(&deployment), false);
        hazel.stop();
        assert!(!deployment.start(mode).log().contains("in no backup"));
    }
    assert_eq!(needs_backup(&Deployment::init(&["--size", "4M", "--protection", "none"])), false);
}

#[test]
fn all_data_comes_back_after_each_kind_of_loss() {
    let (deployment, model) = (Deployment::init(&["--size", "16M"]), Model::new(11, 2048));
    backup(&deployment).success();
    let (store, key) = (deployment.dir.join("trusted/kbs"), deployment.keys().join("store.key"));
    let catalog = store.join("catalog");
    let losses: [(&dyn Fn() -> std::io::Result<()>, bool); 5] = [
        (&|| fs::remove_dir_all(deployment.state()), true),
        (&|| fs::remove_dir_all(&store), false),
        (&|| fs::write(&catalog, "HAZELKBS and then nonsense"), false),
        (&|| fs::remove_file(&key), true),
        (&|| fs::write(&key, "0".repeat(64)), true),
    ];
    for (lose, is_of_the_key) in losses {
        model.exercise(&deployment.start(Mode::Up).connect(), 100);
        lose().unwrap();
        deployment.spawn(hazel_tests::Service::Up).wait().failure(1, &["hazelctl restore"]);
        let old = fs::read(&catalog).ok();
        if is_of_the_key {
            deployment.unchanged_by(|| restore(&deployment)).failure(1, &["--store-key-lost"]);
            with(&deployment, "restore --store-key-lost", &deployment.root().join("backup"), PASSPHRASE)
                .success();
        }
        restore(&deployment).success();
        let mut kept = fs::read_dir(&store).unwrap().map(|entry| fs::read(entry.unwrap().path()).ok());
        assert!(old.is_none() || kept.any(|contents| contents == old));
        assert_eq!(needs_backup(&deployment), false);
        model.check(&deployment.start(Mode::Daemons).connect());
    }
}

#[test]
fn a_disk_and_a_backup_are_enough_on_a_new_machine() {
    let (mut deployment, model) = (Deployment::init(&["--size", "16M"]), Model::new(12, 2048));
    backup(&deployment).success();
    let saved = fs::read(deployment.root().join("backup")).unwrap();
    assert!(!crate::contains(&saved, b"PRIVATE KEY") && !crate::contains(&saved, b"default"));
    let hazel = deployment.start(Mode::Up);
    model.exercise(&hazel.connect(), 300);
    hazel.stop();

    let keys = deployment.keys();
    fs::rename(deployment.state(), deployment.root().join("lost")).unwrap();
    let new = deployment.root().join("new");
    let old = std::mem::replace(&mut deployment.dir, new);
    let printed = restore(&deployment).success().stdout;
    assert!(
        printed.contains("no backup holds its data") && printed.contains("hazelctl salvage"),
        "{printed}"
    );
    for name in [
        "trusted",
        "trusted/kbs/catalog",
        "trusted/admin.pem",
        "trusted/local.key",
        "trusted/ca.pem",
        "kbs.toml",
    ] {
        let [before, after] = [&old, &deployment.dir].map(|dir| dir.join(name).metadata().unwrap().mode());
        assert_eq!(before, after, "{name}");
    }
    for name in ["store.key", "machine.key", "admin.pem"] {
        assert_eq!(keys.join(name).metadata().unwrap().mode() & 0o777, 0o600, "{name}");
    }
    fs::rename(old.join("disk.img"), deployment.disk().path()).unwrap();
    fs::remove_dir_all(old).unwrap();
    hazelctl(&deployment, &["salvage", "--yes"]).success();
    model.check(&deployment.start(Mode::Daemons).connect());
}

#[test]
fn a_restore_undoes_nothing_that_came_after_the_backup() {
    let deployment = Deployment::init(&["--size", "4M"]);
    backup(&deployment).success();
    hazelctl(&deployment, &["host", "deny", "nqn.2026-01.test:other"]).success();
    deployment.set("local.toml", "patience_seconds", 7);
    fs::write(deployment.dir.join("remote.toml"), "being edited").unwrap();
    with(&deployment, "backup", &deployment.root().join("second"), PASSPHRASE).success();
    let printed = deployment.unchanged_by(|| restore(&deployment)).success().stdout;
    assert!(
        printed.contains("local.toml\", which differs") && printed.contains("left as it is"),
        "{printed}"
    );
}

#[test]
fn mistakes_are_named_and_change_nothing() {
    let [deployment, other] = [(); 2].map(|()| Deployment::init(&["--size", "4M"]));
    backup(&deployment).success();
    backup(&other).success();
    let [good, new, cut] = ["backup", "new", "cut"].map(|name| deployment.root().join(name));
    fs::write(&cut, &fs::read(&good).unwrap()[..500]).unwrap();
    let (foreign, config) = (other.root().join("backup"), deployment.dir.join("kbs.toml"));
    fs::remove_file(deployment.dir.join("trusted/remote.pem")).unwrap();
    let mistakes = [
        ("backup", &good, PASSPHRASE, 1, "never overwrites"),
        ("backup", &new, "hunter2", 2, "at least 12"),
        ("backup", &new, "hunter2 on two\nlines", 2, "one line"),
        ("backup", &new.join("inside"), PASSPHRASE, 1, "cannot create"),
        ("restore", &new, PASSPHRASE, 1, "No such file"),
        ("restore", &good, "hunter2", 1, "another passphrase"),
        ("restore", &cut, PASSPHRASE, 1, "damaged"),
        ("restore", &config, PASSPHRASE, 1, "other kind of file"),
        ("restore", &foreign, PASSPHRASE, 1, "another deployment"),
    ];
    for (verb, file, passphrase, status, words) in mistakes {
        let exit =
            deployment.unchanged_by(|| with(&deployment, verb, file, passphrase)).failure(status, &[words]);
        assert!(!exit.stderr.contains("hunter2"));
    }
    hazelctl(&deployment, &["backup", new.to_str().unwrap()]).failure(2, &["--passphrase-file"]);

    fs::copy(deployment.dir.join("trusted/kbs/catalog"), other.dir.join("trusted/kbs/catalog")).unwrap();
    fs::copy(deployment.keys().join("store.key"), other.keys().join("store.key")).unwrap();
    other.unchanged_by(|| restore(&other)).failure(1, &["other keys than the backup"]);
}

#[test]
fn a_backup_that_does_not_fit_leaves_no_file_and_does_not_count() {
    isolated(|| {
        let (deployment, tmpfs) = (Deployment::init(&["--size", "4M"]), Tmpfs::mount("1M"));
        let (_filler, file) = (tmpfs.fill("filler"), tmpfs.path().join("backup"));
        with(&deployment, "backup", &file, PASSPHRASE).failure(1, &["No space left"]);
        assert!(!file.exists());
        assert_eq!(needs_backup(&deployment), true);
    });
}
