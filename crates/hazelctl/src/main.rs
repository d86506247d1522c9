//! The command that sets up and runs Hazel.

mod deployment;
mod init;
mod options;
mod up;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use options::Options;

/// Block storage that stays secret, untampered and fresh on disks and networks that you do not trust.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 success, 1 failure, 2 usage, 3 tampering or rollback found.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make a deployment with one volume, without starting it
    Init(Options),
    /// Serve a deployment from one process until interrupted, making it first if need be
    Up(Options),
}

fn main() -> ExitCode {
    match Arguments::parse().command {
        Command::Init(options) => hazel_service::run_command("hazelctl", async || init::run(&options)),
        Command::Up(options) => {
            hazel_service::run_main("hazelctl", async |shutdown| up::run(&options, &shutdown).await)
        }
    }
}
