//! Measures snapshots, clones, archives and the bulk commands as users call them:
//! `cargo bench --workspace --bench snapshots -- --help`.
//!
//! Hazel runs as `hazelctl up`, in a file beside the build. The load is fio's, over NBD.

mod archives;
mod commands;
mod costs;
mod rates;
mod site;
#[path = "../common/tools.rs"]
mod tools;

use clap::{Parser, value_parser};
use hazel_service::Size;

#[derive(Parser)]
struct Options {
    /// The size of a volume, which is filled. Snapshots and clones are also timed at ten times this
    #[arg(long, default_value = "1G")]
    size: Size,
    /// How many snapshots count as many
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u16).range(1..4000))]
    many: u16,
    /// How many turns each contestant gets
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u8).range(1..))]
    rounds: u8,
    /// What to measure
    #[arg(long, default_value = "times,idle,writes,reads,archives,commands", value_delimiter = ',', value_parser = ["times", "idle", "writes", "reads", "archives", "commands"])]
    only: Vec<String>,
    /// Cargo passes this to every benchmark.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let options = Options::parse();
    hazel_tests::install(&["fio", "qemu-utils", "restic"]);
    for part in &options.only {
        match part.as_str() {
            "times" => costs::times(&options),
            "idle" => costs::idle(&options),
            "writes" => rates::writes(&options),
            "reads" => rates::reads(&options),
            "archives" => archives::compare(&options),
            _ => commands::compare(&options),
        }
    }
}
