//! Measures mirrors on disks that are held to a fixed rate: `cargo bench --workspace --bench mirrors -- --help`, as root.
//!
//! Each disk has a server of its own. The load is fio's, over NBD.

#[path = "../common/cloud_disk.rs"]
mod cloud_disk;
mod site;
#[path = "../common/tools.rs"]
mod tools;

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use clap::{Parser, value_parser};
use hazel_nvmf::host;
use hazel_service::Size;
use hazel_tests::{Client, Port};
use nix::sys::signal::Signal;

use crate::cloud_disk::BYTES_A_SECOND;
use crate::site::Site;
use crate::tools::{MIB, median};

const PARTS: [&str; 5] = ["rebuild", "resync", "crash", "rates", "pauses"];
const RANDOM: &str = "--bs=4k --iodepth=32 --norandommap";
const IN_ORDER: &str = "--bs=128k --iodepth=16";

#[derive(Parser)]
struct Options {
    /// The size of each volume, which is filled
    #[arg(long, default_value = "1G")]
    size: Size,
    /// Each disk's share of 3,000 requests and 125 MiB a second
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u64).range(1..=10_000))]
    percent: u64,
    /// How many turns each volume gets at each workload
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u8).range(1..))]
    rounds: u8,
    /// What to measure. Random writes scatter the volumes, so the order matters
    #[arg(long, default_values = PARTS, value_delimiter = ',', value_parser = PARTS)]
    only: Vec<String>,
    /// Cargo passes this to every benchmark.
    #[arg(long, hide = true)]
    bench: bool,
}

fn iops(site: &Site, volume: &str, (pattern, shape): (&str, &str), seconds: u8) -> f64 {
    let options = format!("--rw={pattern} {shape} --time_based --runtime={seconds}s --end_fsync=1");
    site.measure(volume, &options, &format!("{}/iops", pattern.trim_start_matches("rand")))
}

fn rates(site: &Site, options: &Options) {
    println!("\n| Workload | One copy, IOPS | Two copies, IOPS | Ratio |\n|---|--:|--:|--:|");
    for load in [("write", IN_ORDER), ("read", IN_ORDER), ("randread", RANDOM), ("randwrite", RANDOM)] {
        let rounds =
            Vec::from_iter((0..options.rounds).map(|_| ["one", "two"].map(|it| iops(site, it, load, 3))));
        let column = |pick: fn(&[f64; 2]) -> f64| median(rounds.iter().map(pick));
        let (one, two, ratio) = (column(|it| it[0]), column(|it| it[1]), column(|it| it[1] / it[0]));
        println!("| {} {} | {one:.0} | {two:.0} | {ratio:.2} |", load.0, load.1);
    }
}

fn rebuild(site: &Site, options: &Options) {
    let [add, drop] = [2, 1].map(|copies| format!("volume set one --copies {copies} --disks b"));
    let rate = options.size.bytes() as f64 / site.tools.ask(&add).1;
    println!(
        "An idle rebuild: {:.0} MiB/s, {:.2} of the disk's rate",
        rate / MIB,
        rate / (BYTES_A_SECOND * options.percent / 100) as f64
    );
    site.tools.ask(&drop);
    let loads = [("randread", RANDOM), ("read", IN_ORDER), ("write", IN_ORDER)];
    let alone = loads.map(|load| iops(site, "one", load, 3));
    thread::scope(|scope| {
        let rebuilding = scope.spawn(|| site.tools.ask(&add));
        for (load, alone) in loads.into_iter().zip(alone) {
            let share = iops(site, "one", load, 3) / alone;
            assert!(!rebuilding.is_finished(), "the volume is too small for the rebuild to outlast the load");
            println!("During a rebuild, {} {} keeps {share:.2} of its rate", load.0, load.1);
        }
    });
    site.tools.ask(&drop);
}

fn overwrite(site: &Site, bytes: u64, flushes: bool) {
    site.measure(
        "two",
        &format!("--rw=randwrite {RANDOM} --io_size={bytes} --end_fsync={}", u8::from(flushes)),
        "write/iops",
    );
}

fn resync(site: &mut Site, options: &Options) {
    let (size, device) = (options.size.bytes(), site.disks[1].device.display().to_string());
    let bring_back = |site: &mut Site, what: &str| {
        let (before, began) = (site.traffic(1), Instant::now());
        site.start_server(1);
        site.await_copy("current");
        let [read, written] = [0, 1].map(|it| 100.0 * (site.traffic(1)[it] - before[it]) / size as f64);
        println!(
            "1% changed, after {what}: writes {written:.2}% and reads {read:.2}% there, in {:.1?}",
            began.elapsed()
        );
    };
    site.stop_server(1);
    overwrite(site, size / 100, true);
    site.await_copy("stale");
    bring_back(site, "an absence");

    site.stop_server(1);
    site.tools.run(&format!("dd if={device} of=old.img bs=4M iflag=direct conv=sparse"));
    site.start_server(1);
    site.await_copy("current");
    overwrite(site, size / 100, true);
    site.stop_server(1);
    site.tools.run(&format!("dd if=old.img of={device} bs=4M oflag=direct"));
    site.await_copy("stale");
    bring_back(site, "a rollback");
}

/// Servers that have just started have no set sector in their caches.
fn restart_servers(site: &mut Site) {
    for index in [0, 1] {
        site.stop_server(index);
        site.start_server(index);
    }
}

fn crash(site: &mut Site, with_servers: bool) {
    restart_servers(site);
    for _ in 0..4 {
        sleep(Duration::from_secs(1));
        overwrite(site, 1 << 18, false);
    }
    site.gateway.take();
    if with_servers {
        restart_servers(site);
    }
    let who = if with_servers { "the gateway and the servers" } else { "the gateway" };
    let (before, began) = (site.traffic(1), Instant::now());
    site.start_gateway();
    site.tools.ask("attach two");
    let serving = began.elapsed();
    let mut last = [0.0; 2];
    while std::mem::replace(&mut last, site.traffic(1)) != last {
        sleep(Duration::from_secs(2));
    }
    let [read, written] = [0, 1].map(|it| (last[it] - before[it]) / MIB);
    println!(
        "After a crash of {who}: serves in {serving:.1?}; a copy is read for {read:.1} MiB, and written for {written:.1}"
    );
}

fn pauses(site: &mut Site) {
    let port = Port::free();
    site.tools.ask(&format!("machine enrol second --role local --out second --listen {port}"));
    let (shown, _) = site.tools.ask("volume show two");
    site.tools.0.set("../second/local.toml", "tenant", shown["tenant"].as_str().expect("a name"));
    let _second = site.daemon("second", "local");
    site.tools.ask("--dir second --credential hazel/trusted/tenant.pem attach two --standby");
    let nqn = || shown["nqn"].as_str().and_then(|it| it.parse().ok()).expect("an NQN");
    let [first, second] = [site.tools.0.listen.address(), port.address()]
        .map(|address| Client::connect(address, host::Options::new(nqn())).expect("it is served"));
    let pause = |client: &Client| {
        let began = Instant::now();
        client.write(0..1, 1).expect("the write succeeds");
        began.elapsed()
    };
    site.servers[1].take();
    println!("A server is killed: a write takes {:.1?}", pause(&first));
    site.start_server(1);
    site.await_copy("current");
    site.servers[1].as_mut().expect("it runs").signal(Signal::SIGSTOP);
    println!("A server freezes: a write takes {:.1?}", pause(&first));
    site.servers[1].as_mut().expect("it runs").signal(Signal::SIGCONT);
    site.await_copy("current");
    site.gateway.take();
    println!("The gateway is killed: a write through the standby takes {:.1?}", pause(&second));
}

fn main() {
    let options = Options::parse();
    hazel_tests::install(&["fio"]);
    let mut site = Site::start(options.size, options.percent);
    for part in PARTS.into_iter().filter(|part| options.only.iter().any(|it| it == part)) {
        match part {
            "rebuild" => rebuild(&site, &options),
            "resync" => resync(&mut site, &options),
            "crash" => [false, true].into_iter().for_each(|with_servers| crash(&mut site, with_servers)),
            "rates" => rates(&site, &options),
            _ => pauses(&mut site),
        }
    }
}
