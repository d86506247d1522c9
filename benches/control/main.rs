//! Measures the key broker on both stores: `cargo bench --workspace --bench control -- --help`.
//!
//! The broker, its clients and the etcd members share this machine and one disk. Every call goes over TLS on
//! loopback, on a connection that is open already.

mod daemons;
#[allow(dead_code, clippy::unwrap_used, reason = "it is written for the broker's tests")]
#[path = "../../crates/hazel-kbs/tests/daemon/etcd.rs"]
mod etcd;
mod measure;
mod site;

use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, value_parser};
use serde_json::json;

use crate::site::Site;

/// The catalog that a large one is compared with.
const FEW: u16 = 10;
const COMMANDS: u16 = 15;

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

#[derive(Parser)]
struct Options {
    /// Where the stores go. Most of a lease's time is flushes, so this should be on a real disk
    #[arg(long, default_value = env!("CARGO_TARGET_TMPDIR"))]
    dir: PathBuf,
    /// Devices in the catalog
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u16).range(1..))]
    devices: u16,
    /// Volumes in the catalog [default: one for each device]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    volumes: Option<u16>,
    /// How many attaches are timed
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u16).range(1..))]
    attaches: u16,
    /// The numbers of clients that take leases at once
    #[arg(long, default_value = "1,64", value_delimiter = ',', value_parser = value_parser!(u8).range(1..))]
    clients: Vec<u8>,
    /// How long each such number takes leases, in milliseconds
    #[arg(long, default_value_t = 5000, value_parser = value_parser!(u64).range(1..))]
    millis: u64,
    /// Members of the etcd cluster
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u8).range(1..))]
    members: u8,
    /// Idle volumes for the three daemons
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u16).range(1..=4096))]
    idle: u16,
    /// What to measure
    #[arg(long, default_value = "sled,etcd,command,idle", value_delimiter = ',', value_parser = ["sled", "etcd", "command", "idle"])]
    only: Vec<String>,
    /// Also writes every figure to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Cargo passes this to every benchmark.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Outcome<()> {
    let options = Options::parse();
    let Options { dir, devices, attaches, members, .. } = &options;
    let (volumes, mut results) = (options.volumes.unwrap_or(*devices), Vec::new());
    println!(
        "{devices} devices and {volumes} volumes in {dir:?}; {attaches} attaches; etcd has {members} member(s)."
    );
    let is_wanted = |part: &str| options.only.iter().any(|it| it == part);
    for store in ["sled", "etcd"].into_iter().filter(|store| is_wanted(store)) {
        let start = |devices, volumes| -> Outcome<_> {
            let cluster = (store == "etcd").then(|| etcd::Cluster::start(dir, usize::from(*members)));
            Ok((Site::start(dir, cluster.as_ref().map(etcd::Cluster::config), devices, volumes)?, cluster))
        };
        let few = measure::attach(&start(FEW, FEW)?.0, *attaches)?;
        let running = start(*devices, volumes)?;
        let site = &running.0;

        let steps = measure::attach(site, *attaches)?;
        println!(
            "\n| Attach on `{store}` | Median with {FEW} volumes, ms | Median, ms | p99, ms |\n|---|--:|--:|--:|"
        );
        for (step, few) in steps.iter().zip(&few) {
            println!("| {} | {:.1} | {:.1} | {:.1} |", step.name, few.median_ms, step.median_ms, step.p99_ms);
        }

        println!("\n| Clients on `{store}` | Leases a second |\n|--:|--:|");
        let mut rates = Vec::new();
        for &clients in &options.clients {
            let rate = measure::leases_a_second(site, clients, Duration::from_millis(options.millis))?;
            println!("| {clients} | {rate:.0} |");
            rates.push(json!({ "clients": clients, "leases_a_second": rate }));
        }
        results.push(json!({ "store": store, "devices": devices, "volumes": volumes, "attach": steps, "attach_with_few": few, "leases": rates }));
    }
    if is_wanted("command") {
        println!("\n| Volumes | `hazelctl attach`, median, ms |\n|--:|--:|");
        for volumes in [FEW, volumes] {
            let median = daemons::attach(volumes, COMMANDS)?;
            println!("| {volumes} | {median:.1} |");
            results.push(json!({ "volumes": volumes, "attach_command_ms": median }));
        }
    }
    if is_wanted("idle") {
        let idle = daemons::idle(options.idle)?;
        println!(
            "\n{} idle volumes are served after {:.2} s.\n\n| Daemon | % of a core | Descriptors |\n|---|--:|--:|",
            options.idle, idle.start_seconds
        );
        idle.daemons
            .iter()
            .for_each(|(name, percent, descriptors)| println!("| {name} | {percent:.2} | {descriptors} |"));
        results.push(json!({ "volumes": options.idle, "idle": idle }));
    }
    if let Some(path) = options.json {
        std::fs::write(path, format!("{:#}", json!(results)))?;
    }
    Ok(())
}
