//! The command that sets up and runs Hazel.

mod admin;
mod audit;
mod backup;
mod broker;
mod demo;
mod deployment;
mod host;
mod init;
mod options;
mod report;
mod salvage;
mod scrub;
mod selftest;
mod status;
mod up;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use hazel_service::{Failure, Size, run_command, run_main};
use options::Options;

const PROGRAM: &str = "hazelctl";

/// Block storage that stays secret, untampered and fresh on disks and networks that you do not trust.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 success, 1 failure, 2 usage, 3 tampering or rollback found.")]
struct Arguments {
    /// The deployment to act on, for commands other than init and up
    #[arg(long = "dir", id = "deployment", env = "HAZEL_DIR", global = true, value_name = "DIR")]
    dir: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make a deployment with one volume, without starting it
    Init(Options),
    /// Serve a deployment from one process until interrupted, making it first if need be
    Up(Options),
    /// Say which hosts may use a volume
    #[command(subcommand)]
    Host(host::Command),
    /// Show the services and volumes; exit with 1 unless all are up
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Verify every written sector and all metadata while serving; exit with 3 if any is damaged
    Scrub {
        /// The most to read in a second
        #[arg(long, default_value = "200M", value_name = "SIZE", value_parser = scrub::parse_rate)]
        rate: Size,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show what a refused disk still holds and, once confirmed, accept that as the latest
    Salvage {
        /// Confirm without being asked
        #[arg(long, short)]
        yes: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Save the keys, certificates and settings in a new file, under a passphrase; it holds no volume's data
    Backup(backup::Options),
    /// Bring back from a backup whatever the deployment has lost of its keys, certificates and settings
    Restore {
        #[command(flatten)]
        options: backup::Options,
        /// Replace a catalog that may be good, but whose store key is gone for ever
        #[arg(long)]
        store_key_lost: bool,
    },
    /// Show what the broker has given out, changed and refused, oldest first
    Audit {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Check and time each cipher that this machine has; exit with 1 if one fails
    Selftest {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Attack a temporary deployment, and show how each attack is caught
    Demo,
}

fn main() -> ExitCode {
    let Arguments { dir, command } = Arguments::parse();
    let dir = || {
        dir.as_deref().ok_or_else(|| Failure::usage("name the deployment with --dir DIR, or set HAZEL_DIR"))
    };
    match command {
        Command::Init(options) => run_command(PROGRAM, async || init::run(&options)),
        Command::Up(options) => run_main(PROGRAM, async |shutdown| up::run(&options, &shutdown).await),
        Command::Host(command) => run_command(PROGRAM, async || host::run(dir()?, command).await),
        Command::Status { json } => run_command(PROGRAM, async || status::run(dir()?, json).await),
        Command::Scrub { rate, json } => run_command(PROGRAM, async || scrub::run(dir()?, rate, json).await),
        Command::Salvage { yes, json } => run_command(PROGRAM, async || salvage::run(dir()?, yes, json)),
        Command::Backup(options) => run_command(PROGRAM, async || backup::create(dir()?, &options)),
        Command::Restore { options, store_key_lost } => {
            run_command(PROGRAM, async || backup::restore(dir()?, &options, store_key_lost))
        }
        Command::Audit { json } => run_command(PROGRAM, async || audit::run(dir()?, json)),
        Command::Selftest { json } => run_command(PROGRAM, async || selftest::run(json)),
        Command::Demo => run_command(PROGRAM, async || demo::run()),
    }
}
