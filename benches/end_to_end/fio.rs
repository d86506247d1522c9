//! Load over NBD, from fio.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use hazel_tests::{FioReport, run};

use crate::workload::{Sample, Workload};

/// Runs until `time` has passed, or without one, until the workload has gone over the volume once.
pub(crate) fn run_on(socket: &Path, export: &str, workload: Workload, time: Option<Duration>) -> Sample {
    let mut fio = Command::new("fio");
    // From there the URI needs only the socket's name, which has nothing to escape.
    fio.current_dir(socket.parent().expect("the socket is in a directory"));
    fio.args([
        "--name=load",
        "--ioengine=nbd",
        "--output-format=json",
        "--end_fsync=1",
        "--norandommap",
        "--randrepeat=0",
        "--group_reporting",
        "--lat_percentiles=1",
    ]);
    fio.arg(format!(
        "--uri=nbd+unix:///{export}?socket={}",
        socket.file_name().expect("it has a name").display()
    ));
    fio.arg(format!("--rw={}", if workload.random { "randrw" } else { "rw" }));
    fio.arg(format!("--rwmixread={}", workload.read_percent));
    fio.arg(format!("--bs={}", workload.bytes));
    fio.arg(format!("--iodepth={}", workload.depth));
    fio.arg(format!("--numjobs={}", workload.connections));
    fio.arg(format!("--fsync={}", u8::from(workload.flush_each)));
    fio.args(
        time.map(|time| ["--time_based".into(), format!("--runtime={}ms", time.as_millis())])
            .into_iter()
            .flatten(),
    );

    let report = FioReport::parse(&run(&mut fio).success().stdout);
    let figure = |path: &str| report.figure(path).unwrap_or(0.0);
    // fio keeps reads and writes apart, so a mix shows the latency of its larger part.
    let side = if workload.read_percent >= 50 { "read" } else { "write" };
    // It also times flushes apart, so there is no latency for a write and its flush.
    let percentile = |percent| {
        (!workload.flush_each).then(|| figure(&format!("{side}/lat_ns/percentile/{percent}.000000")) / 1e3)
    };
    Sample {
        requests: figure("read/total_ios") + figure("write/total_ios"),
        iops: figure("read/iops") + figure("write/iops"),
        p50: percentile(50),
        p99: percentile(99),
        ..Sample::default()
    }
}
