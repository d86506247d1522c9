//! `hazelctl disk`: the disks of this machine's server.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use hazel_catalog::Name;
use hazel_deploy::{Target, disk};
use hazel_service::{Failure, Size};

use crate::output::say;
use crate::{copies, output, report};

const USUAL_FILE_SIZE: Size = Size::new(16 << 30);

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Format a file, block device or NVMe namespace that holds nothing, and serve it
    Add {
        path: PathBuf,
        /// [default: disk1, disk2 and so on]
        #[arg(long)]
        name: Option<Name>,
        /// How much a file is expected to hold, which sizes its journal
        #[arg(long, default_value_t = USUAL_FILE_SIZE)]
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
    /// Move every volume off a disk while it is in use, and give the disk no new ones
    Drain {
        /// Its name or path
        disk: String,
    },
    /// Add a disk, move all that another holds onto it, and remove that one
    Replace {
        /// The old one's name or path; it may be dead
        disk: String,
        /// A file, block device or NVMe namespace that holds nothing
        path: PathBuf,
        /// The new one's [default: disk1, disk2 and so on]
        #[arg(long)]
        name: Option<Name>,
    },
    /// Clear a disk's alarm, and let one that was drained take volumes again
    Clear {
        /// Its name or path
        disk: String,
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
        Command::Drain { disk } => {
            let (mut session, id) = disk::operate(target, &disk).await?;
            output::set("id", id);
            session.drain_disk(id, None, copies::progress(&disk)?).await?;
            say(format_args!("disk {disk:?} holds no volume; `hazelctl disk remove` takes it out"));
            Ok(())
        }
        Command::Replace { disk, path, name } => replace(target, &disk, &path, name).await,
        Command::Clear { disk } => {
            let (mut session, id) = disk::operate(target, &disk).await?;
            output::set("id", id);
            session.clear_disk(id).await?;
            say(format_args!("disk {disk:?} has no alarm, and takes new volumes"));
            Ok(())
        }
        Command::Remove { disk } => disk::remove(target, &disk).await,
    }
}

/// Each step is skipped if an earlier run has made it.
async fn replace(target: &Target, old: &str, path: &Path, name: Option<Name>) -> Result<(), Failure> {
    let (mut session, id) = disk::operate(target, old).await?;
    session.check_drainable(id).await?;
    if disk::device_at(target, path).await?.is_none() {
        let size = Size::new(session.view.provisioned(id).max(USUAL_FILE_SIZE.bytes()));
        disk::add(target, path, name, size, false).await?;
    }
    let new = disk::device_at(target, path).await?.filter(|new| *new != id);
    let new =
        new.ok_or_else(|| Failure::usage(format!("{path:?} is disk {old:?} itself; give a new one")))?;
    output::set("id", new);
    session.drain_disk(id, Some(new), copies::progress(old)?).await?;
    disk::remove(target, old).await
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
