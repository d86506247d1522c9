//! The command that sets up and runs Hazel.

mod archive;
mod attach;
mod audit;
mod backup;
mod checks;
mod copies;
mod disk;
mod handover;
mod host;
mod machine;
mod manual;
mod output;
mod policy;
mod report;
mod salvage;
mod schedule;
mod scrub;
mod snapshot;
mod status;
mod tenant;
mod top;
mod volume;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use hazel_catalog::Name;
use hazel_deploy::{Bundle, Messages, MoveKeys, Options, Target, Up};
use hazel_service::{Failure, run_command, run_service};

const PROGRAM: &str = "hazelctl";

/// Block storage that stays secret, untampered and fresh on disks and networks that you do not trust.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 success, 1 failure, 2 usage, 3 tampering or rollback found.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    target: Target,
    /// Print JSON, and a failure as JSON on standard error
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a deployment from one process until interrupted, making it first if need be
    Up(Box<Up>),
    #[command(flatten)]
    Task(Task),
}

/// The commands that end by themselves.
#[derive(Subcommand)]
enum Task {
    /// Make a deployment with one volume, without starting it; with --broker, it joins a broker elsewhere
    Init(Box<Options>),
    /// Show the services, disks, volumes and hosts; exit with 1 unless all are up, or with 3 if a disk is refused
    Status,
    /// Show each volume's rates and latency, again and again
    Top(top::Top),
    /// Make, change, copy and delete volumes
    #[command(subcommand)]
    Volume(volume::Command),
    /// Keep a volume's state, also while it is in use, and go back to it
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Copy snapshots, encrypted, to a directory or to S3, and bring them back
    #[command(subcommand)]
    Archive(archive::Command),
    /// Take, expire and push snapshots at an interval
    #[command(subcommand)]
    Schedule(schedule::Command),
    /// Attest a gateway, have it serve a volume, and print the command that connects to it
    Attach(attach::Attach),
    /// Cut off a volume's hosts, flush it, and have the gateway erase its keys
    Detach(attach::Detach),
    /// Say which hosts may use a volume
    #[command(subcommand)]
    Host(host::Command),
    /// Add, grow and remove this machine's disks
    #[command(subcommand)]
    Disk(disk::Command),
    /// Add and revoke those who own volumes
    #[command(subcommand)]
    Tenant(tenant::Command),
    /// Enrol and revoke services and admins
    #[command(subcommand)]
    Machine(machine::Command),
    /// Say what evidence is accepted of each service
    #[command(subcommand)]
    Policy(policy::Command),
    /// Split a stopped deployment into a directory for each service's machine
    Bundle(Bundle),
    /// Verify every written sector and all metadata while serving; exit with 3 if any is damaged
    Scrub {
        /// A volume with its snapshots, or one snapshot [default: all volumes that are attached]
        volume: Option<Name>,
        /// The most to read in a second
        #[arg(long, default_value = "200M", value_name = "SIZE", value_parser = scrub::parse_rate)]
        rate: std::num::NonZero<u64>,
    },
    /// Show what a refused disk still holds and, once confirmed, accept that as the latest
    Salvage(salvage::Options),
    /// Save the keys, certificates and settings in a new file, under a passphrase; it holds no volume's data
    Backup {
        #[command(flatten)]
        options: backup::Options,
        /// Keep all earlier backups from opening the keys that are made from now on
        #[arg(long)]
        retire_older: bool,
    },
    /// Bring back from a backup whatever the deployment has lost of its keys, certificates and settings
    Restore {
        #[command(flatten)]
        options: backup::Options,
        /// Replace a catalog that may be good, but whose store key is gone for ever
        #[arg(long)]
        store_key_lost: bool,
        /// The place for a key directory that is gone [default: $XDG_STATE_HOME/hazel]
        #[arg(long, value_name = "DIR", value_parser = hazel_deploy::parse::absolute)]
        keys: Option<PathBuf>,
    },
    /// Take the keys out of a stopped deployment's directory, so that a copy of that gives nothing away
    MoveKeys(MoveKeys),
    /// Renew certificates now; those that are in use renew themselves
    Renew {
        /// [default: all of the deployment's]
        credentials: Vec<PathBuf>,
    },
    /// Show what the broker has given out, changed and refused, oldest first
    Audit,
    /// Check this machine, and the deployment if one is named, and say how to fix what is wrong
    Doctor,
    /// Check and time each cipher that this machine has; exit with 1 if one fails
    Selftest,
    /// Attack a temporary deployment, and show how each attack is caught
    Demo,
    /// Write man pages and shell completions under a directory such as /usr/local/share
    #[command(hide = true)]
    Manual { share: PathBuf },
}

impl Task {
    async fn run(self, target: &Target) -> Result<(), Failure> {
        match self {
            Self::Init(options) => hazel_deploy::init(&options, target).await,
            Self::Status => status::run(target).await,
            Self::Top(top) => top.run(target).await,
            Self::Volume(command) => volume::run(target, command).await,
            Self::Snapshot(command) => snapshot::run(target, command).await,
            Self::Archive(command) => archive::run(target, command).await,
            Self::Schedule(command) => schedule::run(target, command).await,
            Self::Attach(attach) => attach.run(target).await,
            Self::Detach(detach) => detach.run(target).await,
            Self::Host(command) => host::run(target, command).await,
            Self::Disk(command) => disk::run(target, command).await,
            Self::Tenant(command) => tenant::run(target, command).await,
            Self::Machine(command) => machine::run(target, command).await,
            Self::Policy(command) => policy::run(target, command).await,
            Self::Bundle(bundle) => bundle.run(target),
            Self::Scrub { volume, rate } => scrub::run(target, volume.as_ref(), rate).await,
            Self::Salvage(options) => salvage::run(target, &options).await,
            Self::Backup { options, retire_older } => backup::create(target, &options, retire_older),
            Self::Restore { options, store_key_lost, keys } => {
                backup::restore(target, &options, store_key_lost, keys.as_deref())
            }
            Self::MoveKeys(command) => command.run(target),
            Self::Renew { credentials } => hazel_deploy::renew(target, &credentials).await,
            Self::Audit => audit::run(target, output::is_json()).await,
            Self::Doctor => checks::doctor(target.dir.as_deref()),
            Self::Selftest => checks::selftest(),
            Self::Demo => hazel_deploy::demo(&std::env::current_exe()?, target.messages),
            Self::Manual { share } => manual::write(Arguments::command(), &share),
        }
    }
}

/// Lets the options that refer to something by its name take one that starts with a dash. Those that give a new name
/// do not, since they would take the next option for it when their value is forgotten.
fn with_any_names(command: clap::Command) -> clap::Command {
    const REFERENCES: [&str; 5] = ["disk", "disks", "machine", "tenant", "volume"];
    let refers = |option: &clap::Arg| {
        let is_path = option.get_value_parser().type_id() == std::any::TypeId::of::<PathBuf>();
        !is_path && option.get_long().is_some_and(|long| REFERENCES.contains(&long))
    };
    command
        .mut_args(|option| if refers(&option) { option.allow_hyphen_values(true) } else { option })
        .mut_subcommands(with_any_names)
}

fn main() -> ExitCode {
    let matches = with_any_names(Arguments::command()).try_get_matches();
    let Arguments { command, target, json } = match matches.and_then(|it| Arguments::from_arg_matches(&it)) {
        Ok(arguments) => arguments,
        Err(error) if error.use_stderr() && std::env::args_os().any(|word| word == "--json") => {
            let text = error.to_string();
            let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            return output::report(&Failure::usage(Vec::from_iter(cause.split_whitespace()).join(" ")), true);
        }
        Err(error) => error.exit(),
    };
    let target = Target { messages: Messages(|line| output::say(line)), ..target };
    let outcome = match command {
        // It runs until it is stopped, so it has no result, and its lines cannot wait for one.
        Command::Up(options) => run_service(async |shutdown| options.run(&target, &shutdown).await),
        Command::Task(Task::Schedule(schedule::Command::Run(runner))) if !runner.once => {
            run_service(async |shutdown| runner.serve(&target, &shutdown).await)
        }
        Command::Task(task) => {
            if json {
                output::use_json();
            }
            run_command(async || task.run(&target).await.and_then(|()| output::finish()))
        }
    };
    outcome.map_or_else(|failure| output::report(&failure, json), |()| ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_options_clash() {
        Arguments::command().debug_assert();
    }
}
