//! YCSB's own client and its six core workloads, on RocksDB.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use hazel_tests::{repository, run};

use super::{FileSystem, Rates};
use crate::number_after;

const JARS: [&str; 4] = [
    "site.ycsb:core:0.17.0",
    "org.apache.htrace:htrace-core4:4.1.0-incubating",
    "org.hdrhistogram:HdrHistogram:2.1.12",
    "org.rocksdb:rocksdbjni:10.2.1:jar:linux64",
];
/// As in the paper, a record is one field of 1 KiB. The paper has a hundred times as many.
const RECORDS: &str =
    "workload=site.ycsb.workloads.CoreWorkload recordcount=100000 fieldcount=1 fieldlength=1024";
const MIXES: [(&str, &str); 6] = [
    ("A", "readproportion=0.5 updateproportion=0.5"),
    ("B", "readproportion=0.95 updateproportion=0.05"),
    ("C", "readproportion=1"),
    ("D", "readproportion=0.95 insertproportion=0.05 requestdistribution=latest"),
    ("E", "scanproportion=0.95 insertproportion=0.05 maxscanlength=100"),
    ("F", "readproportion=0.5 readmodifywriteproportion=0.5"),
];
/// What a mix has unless it says otherwise.
const DEFAULTS: &str =
    "readproportion=0 updateproportion=0 requestdistribution=zipfian operationcount=200000";

/// The directory with the jars, and the class that joins YCSB to RocksDB.
static CLASSES: LazyLock<PathBuf> = LazyLock::new(|| {
    hazel_tests::install(&["default-jdk-headless", "maven"]);
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ycsb");
    for jar in JARS {
        let options = [format!("-Dartifact={jar}"), format!("-DoutputDirectory={}", dir.display())];
        run(Command::new("mvn").args(["--quiet", "dependency:copy"]).args(options)).success();
    }
    let source = repository().join("benches/end_to_end/applications/RocksDbStore.java");
    run(Command::new("javac")
        .args(["-Xlint:all", "-Werror", "-cp", "*", "-d", "."])
        .arg(source)
        .current_dir(&dir))
    .success();
    dir
});

/// Returns the operations a second.
fn client(file_system: &FileSystem, phase: &str, properties: &str) -> f64 {
    let mut java = Command::new("java");
    java.current_dir(&*CLASSES).args(["-XX:TieredStopAtLevel=1", "-cp", ".:*", "site.ycsb.Client", phase]);
    java.args(["-db", "RocksDbStore", "-threads", "4"]);
    java.arg("-p").arg(format!("dir={}", file_system.root().join("rocksdb").display()));
    java.args([RECORDS, properties].into_iter().flat_map(str::split_whitespace).flat_map(|it| ["-p", it]));
    let report = run(&mut java).success().stdout;
    let outcomes = Vec::from_iter(report.lines().filter(|line| line.contains("Return=")));
    assert!(!outcomes.is_empty() && outcomes.iter().all(|line| line.contains("Return=OK")), "{report}");
    number_after(&report, "Throughput(ops/sec)")
}

pub(super) fn load(file_system: &FileSystem) {
    client(file_system, "-load", "");
}

pub(super) fn run_mixes(file_system: &FileSystem, time: Duration) -> Rates {
    let seconds = time.as_secs().max(1);
    let rate = |mix| client(file_system, "-t", &format!("{DEFAULTS} {mix} maxexecutiontime={seconds}"));
    MIXES.map(|(name, mix)| (name.into(), rate(mix))).into()
}
