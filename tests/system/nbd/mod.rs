//! The NBD front end, against clients that other people wrote.

mod clients;
mod faults;
mod kernel;
mod options;
mod reconnects;
mod tls;

use std::process::Command;

use hazel_tests::{Deployment, Exit, Hazel, run};

const MIB: u64 = 1 << 20;

/// A deployment that serves NBD on a port of the system's choosing.
fn with_nbd(options: &[&str]) -> Deployment {
    Deployment::init(&[options, &["--nbd", "127.0.0.1:0"]].concat())
}

/// The URI in the `ready` message.
#[track_caller]
fn uri(hazel: &Hazel) -> String {
    let find = || {
        let stdout = hazel.gateway().stdout();
        stdout.lines().find_map(|line| Some(line.strip_prefix("nbdinfo '")?.strip_suffix('\'')?.to_owned()))
    };
    hazel_tests::wait_for("an NBD URI", || find().is_some());
    find().expect("it was just there")
}

fn tool(program: &str, arguments: &[&str]) -> Exit {
    run(Command::new(program).args(arguments))
}

/// Runs commands such as `write -P 7 0 4k`. The status is 1 if any fails, or reads another pattern.
fn qemu_io(uri: &str, commands: &[&str]) -> Exit {
    let commands = commands.iter().flat_map(|command| ["-c", command]);
    run(Command::new("qemu-io").args(["-f", "raw", "-t", "writeback", "-d", "unmap"]).args(commands).arg(uri))
}

/// The offset and length of each extent that is not a hole.
#[track_caller]
fn data_extents(uri: &str) -> Vec<(u64, u64)> {
    let extent = |line: &str| {
        let mut numbers = line.split_whitespace().map(|word| word.parse::<u64>().expect("a number"));
        let [offset, len, state] = [(); 3].map(|()| numbers.next().expect("three columns"));
        (state != 3).then_some((offset, len))
    };
    tool("nbdinfo", &["--map", uri]).success().stdout.lines().filter_map(extent).collect()
}
