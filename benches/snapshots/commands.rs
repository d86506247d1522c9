//! The commands that go over a whole volume, beside `dd` on its image.

use crate::Options;
use crate::site::Site;
use crate::tools::{MIB, median};

const READ: &str = "dd if=image of=/dev/null bs=4M iflag=direct";
const COPY: &str = "dd if=image of=copy bs=4M iflag=direct oflag=direct conv=fsync";
/// Each, and what it is compared with.
const COMMANDS: [(&str, &str); 5] = [
    ("volume export default image", COPY),
    ("volume import imported image", COPY),
    ("scrub default --rate 1T", READ),
    ("volume reseal default", COPY),
    ("salvage --yes", READ),
];

pub(crate) fn compare(options: &Options) {
    let round = |_| {
        let mut site = Site::start(options.size);
        site.ask("volume rotate default");
        COMMANDS.map(|(command, plain)| {
            if command.starts_with("salvage") {
                site.ask("volume delete imported --yes");
                site.stop();
            }
            site.run("rm -f copy");
            [site.run_cold(&format!("hazelctl {command}")), site.run_cold(plain)]
        })
    };
    let rounds = Vec::from_iter((0..options.rounds).map(round));
    println!("\n| {} | Seconds | MiB/s | `dd` | Beside `dd` |\n|---|--:|--:|---|--:|", options.size);
    for (index, (command, plain)) in COMMANDS.into_iter().enumerate() {
        let seconds = median(rounds.iter().map(|it| it[index][0]));
        let ratio = median(rounds.iter().map(|it| it[index][1] / it[index][0]));
        let (rate, work) =
            (options.size.bytes() as f64 / MIB / seconds, if plain == READ { "reads" } else { "copies" });
        println!("| `{command}` | {seconds:.2} | {rate:.0} | {work} | {ratio:.2} |");
    }
}
