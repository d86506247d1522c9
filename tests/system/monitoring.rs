//! Metrics, health, alerts and `hazelctl top`.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use hazel_tests::{Deployment, Mix, Mode, Model, Process, Service, isolated, repository, run, wait_for};
use serde_json::Value;

use crate::ctl::{json, ok, shell, typed};

const PORTS: [u16; 3] = [9420, 9421, 9422];

fn get(port: u16, path: &str) -> (u16, String) {
    let (mut stream, mut answer) =
        (TcpStream::connect(("127.0.0.1", port)).expect("it listens"), String::new());
    write!(stream, "GET {path} HTTP/1.1\r\nHost: test\r\n\r\n")
        .and_then(|()| stream.read_to_string(&mut answer))
        .expect("an answer");
    (answer[9..12].parse().expect("a status"), answer.split_once("\r\n\r\n").expect("a body").1.into())
}

#[test]
fn each_service_has_metrics_that_promtool_accepts_and_a_health_that_follows_its_peers() {
    isolated(|| {
        let deployment = Deployment::init(&["--size", "4M", "--metrics", "127.0.0.1:9420"]);
        run(typed(&deployment, "volume create --size 4M").arg("odd \"name\"} \\ 1")).success();
        ok(&deployment, "disk add second.img --size 16M");
        ok(&deployment, "volume create scheduled --size 4M --copies 2");
        ok(&deployment, "schedule set scheduled --every 1d");
        let alerts = std::fs::read_to_string(repository().join("deploy/alerts.yml")).unwrap();
        for mode in Mode::ALL {
            let mut hazel = deployment.start(mode);
            let client = hazel.connect();
            let (number, _) = deployment.disk().written_by(|| client.write(0..8, 1).unwrap()).remove(0);
            deployment.disk().put(number, &[1; 4096]);
            client.read(0..8).unwrap_err();
            wait_for("health", || PORTS.iter().all(|&port| get(port, "/health").0 == 200));
            let used = "\nhazel_volume_used_bytes{tenant=\"default\",volume=\"default\"} 32768\n";
            wait_for("overwritten blocks to be freed", || get(PORTS[0], "/metrics").1.contains(used));
            let damaged = "\nhazel_volume_damaged{tenant=\"default\",volume=\"default\"} 1\n";
            wait_for("the broker to hear of it", || get(PORTS[2], "/metrics").1.contains(damaged));
            let all = PORTS.map(|port| get(port, "/metrics").1);
            for text in &all {
                std::fs::write(deployment.root().join("metrics"), text).unwrap();
                shell(&deployment, "promtool check metrics <metrics");
            }
            for line in [
                r#"hazel_volume_refused_reads_total{tenant="default",volume="default"} 1"#,
                r#"hazel_volume_bytes_total{tenant="default",volume="default",operation="write"} 32768"#,
                r#"hazel_volume_latency_seconds_count{tenant="default",volume="default",operation="write"} 1"#,
                r#"hazel_volume_size_bytes{tenant="default",volume="default"} 4194304"#,
                r#"hazel_volume_up{tenant="default",volume="odd \"name\"} \\ 1"} 1"#,
            ] {
                assert!(all[0].lines().any(|found| found == line), "{line} is not in {}", all[0]);
            }
            crate::ctl::ctl(&deployment, "scrub").failure(3, &[]);
            let all = PORTS.map(|port| get(port, "/metrics").1).concat();
            // A file has no capacity.
            let names = alerts
                .split(|c: char| !c.is_ascii_lowercase() && c != '_')
                .filter(|word| word.starts_with("hazel_"));
            names
                .filter(|name| !name.contains("capacity"))
                .for_each(|name| assert!(all.contains(&format!("# TYPE {name} ")), "{name}"));
            if mode == Mode::Daemons {
                hazel.kill(Service::Remote);
                wait_for(
                    "the gateway to say so",
                    || matches!(get(PORTS[0], "/health"), (503, cause) if cause.contains("\"default\"")),
                );
                hazel.start(Service::Remote);
                hazel.kill(Service::Kbs);
                wait_for(
                    "the server to say so",
                    || matches!(get(PORTS[1], "/health"), (503, cause) if cause.contains("broker")),
                );
            }
        }
    });
}

#[test]
fn prometheus_has_an_answer_to_each_query_of_the_dashboard() {
    isolated(|| {
        let deployment = Deployment::init(&["--size", "16M", "--metrics", "127.0.0.1:9420"]);
        let hazel = deployment.start(Mode::Up);
        for line in ["tenant set default --quota 1G", "volume limit default --iops 200", "scrub"] {
            ok(&deployment, line);
        }
        let (client, model) = (hazel.connect(), Model::new(1, 2048));
        let load = model.load(&client, Mix::Everything);
        let targets = PORTS.map(|port| format!("127.0.0.1:{port}"));
        let config = format!(
            "scrape_configs: [{{job_name: hazel, scrape_interval: 1s, static_configs: [{{targets: {targets:?}}}]}}]"
        );
        std::fs::write(deployment.root().join("prometheus.yml"), config).unwrap();
        let options = [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=series",
            "--web.listen-address=127.0.0.1:9090",
        ];
        let prometheus =
            Process::spawn(Command::new("prometheus").args(options).current_dir(deployment.root()));
        prometheus.wait_log(&["ready to receive web requests"]);

        let dashboard: Value =
            serde_json::from_slice(&std::fs::read(repository().join("deploy/dashboard.json")).unwrap())
                .unwrap();
        let targets = dashboard["panels"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|panel| panel["targets"].as_array().unwrap());
        let mut highest = std::collections::BTreeMap::new();
        for query in targets.map(|target| target["expr"].as_str().unwrap()) {
            let filled = query
                .replace("$__rate_interval", "10s")
                .replace("$tenant", "default")
                .replace("$volume", ".*");
            wait_for(query, || {
                let ask = ["query", "instant", "--format=json", "http://127.0.0.1:9090", &filled];
                let series: Vec<Value> =
                    serde_json::from_str(&run(Command::new("promtool").args(ask)).success().stdout).unwrap();
                let values = series.iter().map(|it| it["value"][1].as_str().unwrap().parse::<f64>().unwrap());
                highest.insert(query, values.fold(0.0, f64::max));
                // A file has no capacity.
                !series.is_empty() || query.contains("capacity")
            });
        }
        let value = |part| highest.iter().find(|(query, _)| query.contains(part)).map(|(_, value)| *value);

        assert!(value("throttled") > Some(0.0) && value("histogram_quantile") > Some(0.0), "{highest:?}");
        assert_eq!(value("quota"), Some(f64::from(1 << 30)));
        load.finish_without_errors();
    });
}

#[test]
fn the_alerts_fire_when_they_should_and_the_manual_explains_each() {
    let rules = repository().join("deploy/alerts.yml");
    run(Command::new("promtool").args(["check", "rules"]).arg(&rules)).success();
    run(Command::new("promtool").args(["test", "rules"]).arg(repository().join("tests/alerts.yml")))
        .success();
    let [rules, manual] =
        [rules, repository().join("docs/operating.md")].map(|path| std::fs::read_to_string(path).unwrap());
    let names: Vec<_> = rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert!(!names.is_empty() && names.iter().all(|name| manual.contains(&format!("`{name}`"))), "{names:?}");
}

#[test]
fn top_shows_the_busiest_volume_first() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let _hazel = deployment.start(Mode::Up);
    ok(&deployment, "volume create busy --size 16M");
    let (client, model) = (crate::ctl::open(&deployment, "busy"), Model::new(1, 2048));
    let load = model.load(&client, Mix::Writes);
    wait_for("a rate", || {
        let first = json(&deployment, "top -n 1 --interval 0.2")["volumes"][0].take();
        first["name"] == "busy"
            && first["writes"]["mean_microseconds"].is_u64()
            && first["reads"]["requests_per_second"] == 0
    });
    assert_eq!(ok(&deployment, "top -n 2 --interval 0.1").matches("WRITES/S").count(), 2);
    load.finish_without_errors();
}
