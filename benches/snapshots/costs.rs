//! What a snapshot and a clone cost in time, memory and space.

use std::thread::sleep;
use std::time::Duration;

use hazel_service::Size;
use hazel_tests::Process;
use nix::sys::signal::Signal;

use crate::Options;
use crate::site::Site;
use crate::tools::{MIB, figure, median, timed};

const SAMPLES: usize = 21;
/// Servers fetch a burst of changes only five times a second.
const PAUSE: Duration = Duration::from_millis(300);
/// By then, the store has come to rest.
const SETTLING_TIME: Duration = Duration::from_secs(10);

pub(crate) fn times(options: &Options) {
    println!(
        "\n| Volume | `snapshot create`, ms | `volume clone`, ms | Under load, ms | Writes held, median, ms | Longest, ms | fio's slowest write, ms | Without snapshots |"
    );
    println!("|--:|--:|--:|--:|--:|--:|--:|--:|");
    for size in [1, 10].map(|factor| Size::new(factor * options.size.bytes())) {
        let site = Site::start(size);
        let each = |line: fn(usize) -> String| {
            Vec::from_iter((0..SAMPLES).inspect(|_| sleep(PAUSE)).map(|it| site.ask(&line(it))))
        };
        let idle = each(|it| format!("snapshot create default@idle{it}"));
        let clones = each(|it| format!("volume clone default@idle{it} clone{it}"));
        let load = |time| {
            site.fio(
                "hazel",
                &format!("--rw=randwrite --bs=4k --iodepth=32 --norandommap --time_based --runtime={time}"),
            )
        };
        let slowest = |output: &str| figure(output, "write/lat_ns/max") / 1e6;
        let (usual, mut load) = (slowest(&timed(&mut load("10s")).0), Process::spawn(&mut load("1h")));
        sleep(Duration::from_secs(2));
        let busy = each(|it| format!("snapshot create default@busy{it}"));
        assert!(load.is_running());
        // A kill would leave its job running.
        load.signal(Signal::SIGTERM);
        let slowest = slowest(&load.wait().stdout);
        let held = busy.iter().map(|(answer, _)| 1e3 * answer["held_seconds"].as_f64().expect("it says"));
        let [idle, clone, loaded] =
            [&idle, &clones, &busy].map(|all| 1e3 * median(all.iter().map(|it| it.1)));
        let (typical, longest) = (median(held.clone()), held.fold(0.0, f64::max));
        println!(
            "| {size} | {idle:.0} | {clone:.0} | {loaded:.0} | {typical:.1} | {longest:.1} | {slowest:.0} | {usual:.0} |"
        );
    }
}

pub(crate) fn idle(options: &Options) {
    let site = Site::start(options.size);
    let usage = || {
        sleep(SETTLING_TIME);
        [site.counter("status", "VmRSS:") * 1024.0 / MIB, site.disk_bytes() / MIB]
    };
    let before = usage();
    (0..options.many).for_each(|it| _ = site.ask(&format!("snapshot create default@{it}")));
    let after = usage();
    let [memory, disk] = [0, 1].map(|it| after[it] - before[it]);
    let [list, scrub, delete] =
        ["snapshot list", "scrub --rate 100G", "volume delete default --with-snapshots --yes"]
            .map(|it| site.ask(it).1);
    println!(
        "\n{} snapshots of an idle volume add {memory:.1} MiB of memory and {disk:.1} MiB of disk. \
         Listing them takes {list:.2} s, scrubbing them {scrub:.2} s, and deleting them {delete:.2} s.",
        options.many
    );
}
