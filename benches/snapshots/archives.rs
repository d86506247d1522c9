//! Archives in a directory, beside `restic` on the same image and a plain copy of it.

use crate::Options;
use crate::site::Site;
use crate::tools::{MIB, median, timed};

const RESTIC: &str = "restic --quiet --no-cache --password-file password --repo repository";

pub(crate) fn compare(options: &Options) {
    let (site, bytes) = (Site::start(options.size), options.size.bytes());
    site.ask("snapshot create default@first");
    site.ask("volume export default@first image");
    std::fs::write(site.root().join("password"), "a throwaway password").expect("the directory is writable");
    let cold = |line: &str| site.run_cold(line);
    let round = |round| {
        site.run("rm -rf repository restored copy");
        site.run(&format!("{RESTIC} init"));
        let push = [
            cold(&format!("hazelctl archive push default@first place{round}")),
            cold(&format!("{RESTIC} backup image")),
            // Through the page cache, a copy can be bound by the processor instead.
            cold("dd if=image of=copy bs=4M iflag=direct oflag=direct conv=fsync"),
        ];
        let pull = [
            cold(&format!("hazelctl archive pull place{round} default@first pulled")),
            cold(&format!("{RESTIC} restore latest --target restored")),
            push[2],
        ];
        site.ask("volume delete pulled --yes");
        [push, pull]
    };
    let rounds = Vec::from_iter((0..options.rounds).map(round));
    println!(
        "\n| {} | Hazel, s | `restic`, s | `dd`, s | Times as fast as `restic` |\n|---|--:|--:|--:|--:|",
        options.size
    );
    for (index, name) in ["First push", "Pull"].into_iter().enumerate() {
        let [hazel, restic, dd] = [0, 1, 2].map(|column| median(rounds.iter().map(|it| it[index][column])));
        let ratios = rounds.iter().map(|it| it[index][1] / it[index][0]);
        let (least, most) = (ratios.clone().fold(f64::MAX, f64::min), ratios.clone().fold(0.0, f64::max));
        let ratio = median(ratios);
        println!("| {name} | {hazel:.2} | {restic:.2} | {dd:.2} | {ratio:.2} ({least:.1} to {most:.1}) |");
    }

    timed(
        &mut site
            .fio("hazel", &format!("--rw=randwrite --bs=4k --iodepth=32 --number_ios={}", bytes / 409_600)),
    );
    site.ask("snapshot create default@second");
    let before = site.counter("io", "read_bytes:");
    let (pushed, seconds) = site.ask("archive push default@second place0");
    let (read, sent) =
        (site.counter("io", "read_bytes:") - before, pushed["sent"].as_f64().expect("it says"));
    let [read_percent, sent_percent] = [read, sent].map(|it| 100.0 * it / bytes as f64);
    println!(
        "\nAfter 1% of the sectors changed, a push takes {seconds:.2} s. It reads {:.1} MiB of the disk ({read_percent:.2}%), and \
         sends {:.1} MiB ({sent_percent:.2}%).",
        read / MIB,
        sent / MIB
    );
}
