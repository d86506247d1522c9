//! Measures the key broker on both stores: `cargo bench --workspace --bench control -- --help`.
//!
//! The broker, its clients and the etcd members share this machine and one disk. Every call goes over TLS on
//! loopback, on a connection that is open already.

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
    for store in ["sled", "etcd"] {
        let cluster = (store == "etcd").then(|| etcd::Cluster::start(dir, usize::from(*members)));
        let site = Site::start(dir, cluster.as_ref().map(etcd::Cluster::config), *devices, volumes)?;

        let steps = measure::attach(&site, *attaches)?;
        println!("\n| Attach on `{store}` | Median, ms | p99, ms |\n|---|--:|--:|");
        for step in &steps {
            println!("| {} | {:.1} | {:.1} |", step.name, step.median_ms, step.p99_ms);
        }

        println!("\n| Clients on `{store}` | Leases a second |\n|--:|--:|");
        let mut rates = Vec::new();
        for &clients in &options.clients {
            let rate = measure::leases_a_second(&site, clients, Duration::from_millis(options.millis))?;
            println!("| {clients} | {rate:.0} |");
            rates.push(json!({ "clients": clients, "leases_a_second": rate }));
        }
        results.push(json!({ "store": store, "devices": devices, "volumes": volumes, "attach": steps, "leases": rates }));
    }
    if let Some(path) = options.json {
        std::fs::write(path, format!("{:#}", json!(results)))?;
    }
    Ok(())
}
