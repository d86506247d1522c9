//! What snapshots do to a volume's rates, beside qcow2 with internal snapshots.

use hazel_tests::{Process, wait_for};
use nix::sys::signal::Signal;

use crate::Options;
use crate::site::Site;
use crate::tools::{figure, median, timed};

/// An image that is full, and that `qemu-nbd` serves with direct I/O, as Hazel does. Its socket is `NAME.sock`.
struct Qcow2<'a> {
    site: &'a Site,
    name: &'static str,
}

impl<'a> Qcow2<'a> {
    fn create(site: &'a Site, name: &'static str, options: &Options) -> Self {
        site.run(&format!("qemu-img create -f qcow2 {name} {}", options.size.bytes()));
        let image = Self { site, name };
        image.serving(|| site.fill(name));
        image
    }

    /// `qemu-img` cannot take a snapshot while the image is served.
    fn serving<T>(&self, work: impl FnOnce() -> T) -> T {
        let socket = self.site.root().join(format!("{}.sock", self.name));
        let line = format!("qemu-nbd --cache=none --aio=io_uring --persistent --format=qcow2 {}", self.name);
        let mut server = Process::spawn(self.site.tool(&line).arg("--socket").arg(&socket));
        wait_for("qemu-nbd", || socket.exists());
        let result = work();
        server.stop_with(Signal::SIGTERM);
        result
    }
}

fn rate(site: &Site, server: &str, direction: &str) -> f64 {
    let options = format!(
        "--rw=rand{direction} --bs=4k --iodepth=32 --norandommap --time_based --runtime=2s --end_fsync=1"
    );
    figure(&timed(&mut site.fio(server, &options)).0, &format!("{direction}/iops"))
}

/// Each round has the rates without snapshots and with them, for Hazel and for qcow2.
fn print(with: &str, rounds: &[[[f64; 2]; 2]]) {
    println!("\n| | No snapshot, IOPS | {with}, IOPS | Ratio |\n|---|--:|--:|--:|");
    for (index, name) in ["Hazel", "qcow2"].into_iter().enumerate() {
        let column = |pick: fn([f64; 2]) -> f64| median(rounds.iter().map(|round| pick(round[index])));
        println!(
            "| {name} | {:.0} | {:.0} | {:.2} |",
            column(|it| it[0]),
            column(|it| it[1]),
            column(|it| it[1] / it[0])
        );
    }
}

pub(crate) fn writes(options: &Options) {
    let sites = [(); 2].map(|()| Site::start(options.size));
    let images = sites.each_ref().map(|site| Qcow2::create(site, "image", options));
    // The first overwrites grow the files.
    sites.iter().for_each(|site| _ = rate(site, "hazel", "write"));
    let round = |round| {
        let without = rate(&sites[0], "hazel", "write");
        sites[1].ask(&format!("snapshot create default@{round}"));
        let hazel = [without, rate(&sites[1], "hazel", "write")];
        sites[1].run(&format!("qemu-img snapshot -c {round} image"));
        [hazel, images.each_ref().map(|it| it.serving(|| rate(it.site, it.name, "write")))]
    };
    print("4K random writes just after one", &Vec::from_iter((0..options.rounds).map(round)));
}

/// Between two snapshots, one random sector is written. The volumes without any get the same writes.
pub(crate) fn reads(options: &Options) {
    let sites = [(); 2].map(|()| Site::start(options.size));
    let images = sites.each_ref().map(|site| Qcow2::create(site, "image", options));
    for snapshot in 0..options.many {
        let write = format!("write {} 4k", fastrand::u64(..options.size.bytes() / 4096) * 4096);
        for (site, target) in
            sites.iter().flat_map(|it| [(it, "raw nbd+unix:///?socket=hazel.sock"), (it, "qcow2 image")])
        {
            timed(site.tool(&format!("qemu-io -f {target} -c")).arg(&write));
        }
        sites[1].ask(&format!("snapshot create default@{snapshot}"));
        sites[1].run(&format!("qemu-img snapshot -c {snapshot} image"));
    }
    let round = |_| {
        let hazel = sites.each_ref().map(|site| rate(site, "hazel", "read"));
        [hazel, images.each_ref().map(|it| it.serving(|| rate(it.site, it.name, "read")))]
    };
    print(
        &format!("4K random reads under {}", options.many),
        &Vec::from_iter((0..options.rounds).map(round)),
    );
}
