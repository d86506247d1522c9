//! `hazelctl doctor` finds what is wrong, and its fixes work.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use hazel_tests::{Deployment, Mode, Tmpfs, binaries, command, isolated, run};
use serde_json::Value;

struct Diagnosis(Vec<Value>);

impl Diagnosis {
    fn of(dir: &Path) -> Self {
        Self::by(command("hazelctl").arg("--dir").arg(dir))
    }

    /// Also checks that the status follows the findings, and that each one that needs a fix has one.
    fn by(hazelctl: &mut Command) -> Self {
        let exit = run(hazelctl.args(["doctor", "--json"]));
        let json: Value = serde_json::from_str(&exit.stdout).unwrap_or_else(|_| panic!("{exit:?}"));
        let findings = json["checks"].as_array().expect("a list").clone();
        let passed = findings.iter().all(|finding| finding["state"] != "failed");
        assert_eq!((json["passed"].as_bool(), exit.status.code()), (Some(passed), Some((!passed).into())));
        assert!(findings.iter().all(|it| it["fix"].is_string() == (it["state"] != "ok")), "{json:#}");
        Self(findings)
    }

    fn states(&self, check: &str) -> Vec<&Value> {
        self.0.iter().filter(|finding| finding["check"] == check).map(|finding| &finding["state"]).collect()
    }

    /// The fix of the finding whose detail has `words`.
    #[track_caller]
    fn expect(&self, check: &str, state: &str, words: &str) -> &str {
        let has_words = |finding: &Value| finding["detail"].as_str().is_some_and(|it| it.contains(words));
        let found = self.0.iter().find(|it| it["check"] == check && it["state"] == state && has_words(it));
        let found = found.unwrap_or_else(|| panic!("no {state} {check} with {words:?} in {:#?}", self.0));
        found["fix"].as_str().unwrap_or_default()
    }
}

/// Runs the command that a fix gives between backticks.
fn apply(fix: &str) {
    run(Command::new("bash").args(["-c", fix.split('`').nth(1).expect("a command")])).success();
}

/// Runs `hazelctl` on a deployment, after a line of shell, and without the privileges that root has.
fn unprivileged(dir: &Path, prelude: &str) -> Command {
    let mut shell = Command::new("bash");
    let drop_all = "setpriv --bounding-set=-all --inh-caps=-all";
    shell.args(["-c", &format!("{prelude}; exec {drop_all} \"$@\""), "-"]);
    shell.arg(binaries().join("hazelctl")).arg("--dir").arg(dir);
    shell
}

#[test]
fn the_machine_is_checked_without_a_deployment() {
    isolated(|| {
        let diagnosis = Diagnosis::by(&mut command("hazelctl"));
        diagnosis.expect("io_uring", "ok", "works");
        diagnosis.expect("ports", "ok", "127.0.0.1:4420");
        for check in ["locked memory", "cpu", "modules"] {
            assert_eq!(diagnosis.states(check).len(), 1, "{check}");
        }
        let _squatter = TcpListener::bind("127.0.0.1:4420").unwrap();
        let text = run(command("hazelctl").arg("doctor")).success().stdout;
        assert!(
            text.contains("warning  ports: ") && text.contains("fix: give a new deployment another"),
            "{text}"
        );

        let planned = Deployment::planned();
        let diagnosis = planned.unchanged_by(|| Diagnosis::of(&planned.dir));
        assert!(diagnosis.expect("config", "warning", "holds no deployment").contains("hazelctl init"));
    });
}

#[test]
fn a_port_may_be_held_only_by_its_own_service() {
    let deployment = Deployment::init(&[]);
    assert_eq!(deployment.unchanged_by(|| Diagnosis::of(&deployment.dir)).states("ports"), ["ok"; 3]);
    for mode in Mode::ALL {
        let hazel = deployment.start(mode);
        let diagnosis = Diagnosis::of(&deployment.dir);
        assert_eq!(diagnosis.states("ports"), ["ok"; 3]);
        diagnosis.expect("ports", "ok", &format!("{} in local.toml is open", deployment.listen));
        hazel.stop();
    }
    let _squatter = TcpListener::bind(deployment.remote.address()).unwrap();
    Diagnosis::of(&deployment.dir).expect(
        "ports",
        "failed",
        &format!("{} in remote.toml is in use", deployment.remote),
    );
}

#[test]
fn addresses_that_cannot_be_opened_are_named() {
    isolated(|| {
        let deployment = Deployment::init(&[]);
        deployment.set(
            "local.toml",
            "listen",
            vec!["192.0.2.1:4420", "127.0.0.1:80", "rdma://192.0.2.1:4420"],
        );
        let diagnosis = Diagnosis::by(&mut unprivileged(&deployment.dir, "ulimit -l 4096"));
        diagnosis.expect("ports", "failed", "192.0.2.1:4420 in local.toml cannot be opened");
        diagnosis.expect(
            "ports",
            "failed",
            "127.0.0.1:80 in local.toml is a port that this user may not open",
        );
        assert!(diagnosis.expect("locked memory", "warning", "4.00 MiB, and RDMA").contains("ulimit -l"));
        assert_eq!((diagnosis.states("modules").len(), diagnosis.states("rdma").len()), (4, 1));
    });
}

#[test]
fn only_the_config_files_that_are_there_are_checked() {
    let deployment = Deployment::init(&[]);
    fs::remove_file(deployment.dir.join("remote.toml")).unwrap();
    fs::remove_file(deployment.dir.join("disk.img")).unwrap();
    let diagnosis = Diagnosis::of(&deployment.dir);
    assert_eq!(diagnosis.states("config"), ["ok"; 2]);
    assert_eq!(diagnosis.states("permissions"), ["ok"]);
    assert!(diagnosis.states("anchor").is_empty());

    deployment.set("kbs.toml", "lisen", 1);
    let diagnosis = Diagnosis::of(&deployment.dir);
    diagnosis.expect("config", "failed", "unknown field `lisen`");
    diagnosis.expect("ports", "ok", "local.toml");
}

#[test]
fn wrong_permissions_are_mended_by_the_commands_given() {
    isolated(|| {
        let mut deployment = Deployment::planned();
        deployment.dir.set_file_name("it's $(here)");
        deployment.try_init(&[]).success();
        let diagnose = || Diagnosis::by(&mut unprivileged(&deployment.dir, ":"));
        for (path, mode, words) in [
            ("trusted", 0o755, "open to other users"),
            ("local.toml", 0o666, "changed by any user"),
            ("disk.img", 0o400, "disk.img\": Permission denied"),
            ("trusted/local.key", 0o000, "local.key\": Permission denied"),
        ] {
            fs::set_permissions(deployment.dir.join(path), Permissions::from_mode(mode)).unwrap();
            apply(diagnose().expect("permissions", "failed", words));
            assert_eq!(diagnose().states("permissions"), ["ok"], "{path}");
        }
        fs::remove_file(deployment.dir.join("disk.img")).unwrap();
        diagnose().expect("permissions", "failed", "disk.img\": No such file");
    });
}

#[test]
fn an_anchor_belongs_on_a_disk_of_its_own() {
    isolated(|| {
        Diagnosis::of(&Deployment::init(&[]).dir).expect("anchor", "warning", "shares a disk");

        let memory = Tmpfs::mount("256M");
        let apart =
            Deployment::init(&["--size", "8M", "--disk", memory.path().join("disk").to_str().unwrap()]);
        Diagnosis::of(&apart.dir).expect("anchor", "ok", "on another disk");

        let mut fleeting = Deployment::planned();
        fleeting.dir = memory.path().join("hazel");
        let elsewhere = Tmpfs::mount("256M");
        fleeting
            .try_init(&["--size", "8M", "--disk", elsewhere.path().join("disk").to_str().unwrap()])
            .success();
        Diagnosis::of(&fleeting.dir).expect("anchor", "ok", "on another disk");
        let mut fleeting = Deployment::planned();
        fleeting.dir = memory.path().join("other");
        let [disk, keys] =
            [fleeting.root().join("disk"), memory.path().join("keys")].map(|it| it.display().to_string());
        fleeting.try_init(&["--size", "8M", "--disk", &disk, "--keys", &keys]).success();
        Diagnosis::of(&fleeting.dir).expect("anchor", "warning", "refused after a reboot");
    });
}
