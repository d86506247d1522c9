//! `hazelctl schedule`.

use hazel_tests::{Deployment, Mode, Process, wait_for};
use nix::sys::signal::Signal;
use serde_json::json;

use super::{after, listed, stamps};
use crate::ctl::{column, ctl, json, ok, shell, typed};

fn names(deployment: &Deployment, line: &str) -> Vec<String> {
    let snapshots = json(deployment, line)["snapshots"].take();
    let names = snapshots.is_array().then(|| serde_json::from_value(column(&snapshots, "name")));
    names.unwrap_or(Ok(Vec::new())).expect("names are text")
}

#[test]
fn a_schedule_takes_pushes_and_expires_its_own_snapshots_and_no_others() {
    for mode in Mode::ALL {
        let deployment = Deployment::init(&["--size", "1M"]);
        let hazel = deployment.start(mode);
        hazel.connect().write(0..8, 1).unwrap();
        ok(&deployment, "snapshot create default@mine");
        ok(&deployment, "archive push default@mine place");
        ok(&deployment, "schedule set default --every 1s --keep-last 2 --archive place");
        let runner = (mode == Mode::Daemons).then(|| Process::spawn(&mut typed(&deployment, "schedule run")));

        wait_for("a push", || names(&deployment, "archive list place").len() > 1);
        let first = names(&deployment, "archive list place").remove(1);
        for list in ["snapshot list", "archive list place"] {
            wait_for("the first to expire", || {
                let names = names(&deployment, list);
                names.len() == 3 && names[0] == "default@mine" && !names.contains(&first)
            });
        }
        assert!(ok(&deployment, "status").contains("schedule: every 1s"));
        ok(&deployment, "schedule clear default");
        runner.into_iter().for_each(|mut runner| drop(runner.stop_with(Signal::SIGTERM).success()));
        hazel.stop();

        let _hazel = deployment.start(mode);
        ok(&deployment, "archive verify place");
        let kept = json(&deployment, "archive list place")["snapshots"].take();
        let newest = kept.as_array().unwrap().iter().rfind(|it| it["added"].is_u64()).unwrap();
        ok(&deployment, &format!("archive pull place {} back", newest["name"].as_str().unwrap()));
        assert!(stamps(&deployment, "back") == after(256, &[(0..8, 1)]));
    }
}

#[test]
fn a_schedule_that_fails_or_falls_behind_shows_in_the_status_until_it_works_again() {
    let deployment = Deployment::init(&["--size", "1M"]);
    let _hazel = deployment.start(Mode::Daemons);
    let problem = || json(&deployment, "status")["volumes"][0]["schedule"]["problem"].take();
    shell(&deployment, "touch place");
    assert!(ok(&deployment, "schedule set default --every 1d --archive place").contains("warning"));
    ctl(&deployment, "schedule run --once").failure(2, &["no directory"]);
    assert!(ctl(&deployment, "status").failure(1, &[]).stdout.contains("FAILING: it cannot push"));
    shell(&deployment, "rm place");
    ok(&deployment, "schedule run --once");
    ok(&deployment, "status");
    assert_eq!((problem(), listed(&deployment, "scheduled")), (json!(null), json!([true])));

    ok(&deployment, "schedule set default --every 1s");
    wait_for("it to be missed", || problem().as_str().is_some_and(|it| it.contains("schedule run")));
    for every in ["0s", "1", "1M", "1.5s", "daily"] {
        ctl(&deployment, &format!("schedule set default --every {every}")).failure(2, &["interval"]);
    }
}
