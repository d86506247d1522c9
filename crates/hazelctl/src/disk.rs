//! `hazelctl disk`: the disks of this machine's server.

use std::path::PathBuf;

use clap::Subcommand;
use hazel_catalog::Name;
use hazel_deploy::{Target, disk};
use hazel_service::{Failure, Size};

use crate::{output, report};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Format a file, block device or NVMe namespace that holds nothing, and serve it
    Add {
        path: PathBuf,
        /// [default: disk1, disk2 and so on]
        #[arg(long)]
        name: Option<Name>,
        /// How much a file is expected to hold, which sizes its journal
        #[arg(long, default_value = "16G")]
        size: Size,
        /// For tests: make the file emulate an SSD with 4096+64 sectors
        #[arg(long)]
        emulate_metadata: bool,
    },
    /// Show the disks
    List,
    /// Use the room that a device has gained, and try disks that have failed again
    Grow {
        /// Its name or path
        disk: String,
    },
    /// Serve a disk again that was missing, has failed or was refused
    Online {
        /// Its name or path
        disk: String,
        /// Where it is now; this is recorded once the disk there shows its ID
        #[arg(long)]
        path: Option<PathBuf>,
    },
    /// Stop serving a disk that holds no volume; what is on it stays
    Remove {
        /// Its name or path
        disk: String,
    },
}

pub(crate) async fn run(target: &Target, command: Command) -> Result<(), Failure> {
    match command {
        Command::Add { path, name, size, emulate_metadata } => {
            disk::add(target, &path, name, size, emulate_metadata).await
        }
        Command::List => list(target).await,
        Command::Grow { disk } => disk::grow(target, &disk).await,
        Command::Online { disk, path } => {
            let online = disk::online(target, &disk, path.as_deref()).await?;
            if output::is_json() { output::print_json(&online) } else { Ok(()) }
        }
        Command::Remove { disk } => disk::remove(target, &disk).await,
    }
}

async fn list(target: &Target) -> Result<(), Failure> {
    let status = target.status_of(&target.status_session().await?).await?;
    let headings = ["NAME", "MACHINE", "PATH", "SIZE", "USED", "PROVISIONED", "STATE"];
    report::list("disks", &status.disks, headings, |it| {
        [
            it.name.clone(),
            it.machine.clone(),
            report::or_dash(it.path.as_ref()),
            report::or_dash(it.capacity.map(report::bytes)),
            report::or_dash(it.used.map(report::bytes)),
            report::bytes(it.provisioned).to_string(),
            it.state.to_string(),
        ]
    })
}
