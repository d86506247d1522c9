//! SPDK's target with AES-XTS on a file, and its load generator, from the build that `SPDK_DIR` names.

use std::fs::File;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use hazel_nvmf::Endpoint;
use hazel_service::Size;
use hazel_tests::{Port, Process, SECTOR, run, wait_for};
use serde_json::json;

use crate::nvme::{HOST, Target};
use crate::workload::{Sample, Workload};

const SUBSYSTEM: &str = "nqn.2016-06.io.spdk:xts";

pub(crate) fn build() -> Option<PathBuf> {
    std::env::var_os("SPDK_DIR").map(PathBuf::from)
}

/// Each program pins itself, so the two get the first core and the last.
fn command(program: &str, core_flag: &str, core: usize) -> Command {
    let mut command = Command::new(build().expect("SPDK_DIR names a build").join("build/bin").join(program));
    command.args(["--no-huge", "-s", "1024", core_flag, &format!("[{core}]")]);
    command
}

/// Serves a new `file`, through the AIO device and the crypto device on its software engine.
pub(crate) fn start_target(dir: &Path, file: &Path, size: Size) -> (Process, Target) {
    File::create_new(file).and_then(|it| it.set_len(size.bytes())).expect("the directory is writable");
    // The data is throwaway, so these protect nothing.
    let [key, key2] = ["1", "2"].map(|digit| digit.repeat(64));
    let port = Port::free();
    let address = port.address();
    let listener = json!({"trtype": "TCP", "adrfam": "IPv4", "traddr": address.ip(), "trsvcid": address.port().to_string()});
    let call = |method, params| json!({"method": method, "params": params});
    let config = json!({"subsystems": [
        {"subsystem": "accel", "config": [
            call("accel_crypto_key_create", json!({"name": "key", "cipher": "AES_XTS", "key": key, "key2": key2})),
        ]},
        {"subsystem": "bdev", "config": [
            call("bdev_aio_create", json!({"name": "file", "filename": file, "block_size": SECTOR})),
            call("bdev_crypto_create", json!({"name": "xts", "base_bdev_name": "file", "key_name": "key"})),
        ]},
        {"subsystem": "nvmf", "config": [
            call("nvmf_create_transport", json!({"trtype": "TCP"})),
            call("nvmf_create_subsystem", json!({"nqn": SUBSYSTEM, "allow_any_host": true})),
            call("nvmf_subsystem_add_ns", json!({"nqn": SUBSYSTEM, "namespace": {"bdev_name": "xts"}})),
            call("nvmf_subsystem_add_listener", json!({"nqn": SUBSYSTEM, "listen_address": listener})),
        ]},
    ]});
    std::fs::write(dir.join("spdk.json"), config.to_string()).expect("the directory is writable");
    let mut target = command("nvmf_tgt", "-m", 0);
    target
        .args(["--no-pci", "--num-trace-entries", "0"])
        .arg("-c")
        .arg(dir.join("spdk.json"))
        .arg("-r")
        .arg(dir.join("spdk.sock"));
    let mut process = Process::spawn(&mut target);
    wait_for("SPDK's port", || !process.is_running() || TcpStream::connect(address).is_ok());
    assert!(process.is_running(), "SPDK's target has ended");
    (
        process,
        Target { endpoint: address.into(), subsystem: SUBSYSTEM.parse().expect("it is an NQN"), tls: None },
    )
}

/// Fails unless the run is clean: status 0, and nothing logged as an error.
pub(crate) fn run_perf(target: &Target, workload: Workload, time: Duration) -> Sample {
    let Target { endpoint: Endpoint { transport, address }, subsystem, .. } = target;
    let last_core = std::thread::available_parallelism().map_or(0, |cores| cores.get() - 1);
    let mut perf = command("spdk_nvme_perf", "-c", last_core);
    let family = if address.is_ipv4() { "IPv4" } else { "IPv6" };
    let (ip, port) = (address.ip(), address.port());
    // On loopback it runs as people would type it, with no name.
    let host = if ip.is_loopback() { String::new() } else { format!(" hostnqn:{HOST}") };
    perf.arg("-r");
    perf.arg(format!(
        "trtype:{transport} adrfam:{family} traddr:{ip} trsvcid:{port} subnqn:{subsystem}{host}"
    ));
    perf.args(["-L", "-w", if workload.random { "randrw" } else { "rw" }]);
    for (flag, value) in [
        ("-q", workload.depth.to_string()),
        ("-o", workload.bytes.to_string()),
        ("-M", workload.read_percent.to_string()),
        ("-P", workload.connections.to_string()),
        ("-t", time.as_secs().max(1).to_string()),
    ] {
        perf.args([flag, &value]);
    }
    let exit = run(&mut perf).success();
    assert!(!exit.stderr.contains("*ERROR*"), "spdk_nvme_perf did not run clean:\n{}", exit.stderr);
    let figure = |label| crate::number_after(&exit.stdout, label);
    let iops = figure("\nTotal");
    let requests = iops * time.as_secs().max(1) as f64;
    Sample {
        requests,
        iops,
        p50: Some(figure("50.00000%")),
        p99: Some(figure("99.00000%")),
        ..Sample::default()
    }
}
