//! `hazelctl archive`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use hazel_archive::{Archive, Entry, Intent, Place, Pushed, Registry, Snapshot};
use hazel_catalog::{Name, Refusal};
use hazel_control::Role;
use hazel_deploy::Target;
use hazel_service::{Failure, Size};
use serde_json::json;

use crate::output::say;
use crate::snapshot::NAME;
use crate::volume::{Placing, announce, identify};
use crate::{backup, output, report};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Send a snapshot: only what has changed since one that the archive has, and only what a push that was cut has not sent
    Push {
        #[arg(value_name = NAME)]
        snapshot: Name,
        #[command(flatten)]
        at: At,
        /// Send all of it, so that it depends on nothing that the archive has
        #[arg(long)]
        full: bool,
    },
    /// Take a snapshot out of an archive, and free what no other one needs
    Forget {
        #[command(flatten)]
        at: At,
        #[arg(value_name = NAME)]
        snapshot: Name,
        /// Confirm without being asked
        #[arg(long, short)]
        yes: bool,
    },
    #[command(flatten)]
    Read(Reading),
}

/// The commands that a backup of the keys is enough for.
#[derive(Subcommand)]
pub(crate) enum Reading {
    /// Show an archive's snapshots
    List(Opening),
    /// Read all that an archive holds; exit with 3 if an object is changed, missing or old
    Verify {
        #[command(flatten)]
        opening: Opening,
        /// [default: all]
        #[arg(value_name = NAME)]
        snapshot: Option<Name>,
    },
    /// Make a volume from a snapshot in an archive; if that is cut, run it again to go on
    Pull {
        #[command(flatten)]
        opening: Opening,
        #[arg(value_name = NAME)]
        snapshot: Name,
        /// The new volume's name
        new: Name,
        #[command(flatten)]
        placing: Placing,
    },
}

#[derive(Args)]
pub(crate) struct At {
    /// A directory, or s3://BUCKET/PREFIX with the usual AWS_ variables
    place: Place,
    /// Go on although the place holds an older state of the archive than the broker has recorded, another archive, or none
    #[arg(long)]
    accept_older: bool,
}

#[derive(Args)]
pub(crate) struct Opening {
    #[command(flatten)]
    at: At,
    /// For another deployment's archive, any backup of that one's keys
    #[arg(long, value_name = "FILE")]
    backup: Option<PathBuf>,
    /// Read the backup's passphrase from a file of one line, instead of asking for it
    #[arg(long, value_name = "FILE", requires = "backup")]
    passphrase_file: Option<PathBuf>,
}

impl At {
    fn intent(&self, create: bool) -> Intent {
        Intent { create, accept_older: self.accept_older }
    }
}

pub(crate) async fn run(target: &Target, command: Command) -> Result<(), Failure> {
    hazel_service::harden()?;
    match command {
        Command::Push { snapshot, at, full } => push(target, &snapshot, &at, full).await,
        Command::Forget { at, snapshot, yes } => forget(target, &at, &snapshot, yes).await,
        Command::Read(reading) => {
            let (Reading::List(opening) | Reading::Verify { opening, .. } | Reading::Pull { opening, .. }) =
                &reading;
            let Opening { at, backup, passphrase_file } = opening;
            match backup {
                Some(file) => {
                    let keys = hazel_deploy::backup::archive_keys(file, || {
                        backup::passphrase(passphrase_file.as_deref())
                    })?;
                    reading.run(target, Archive::open(&at.place, keys, at.intent(false)).await?).await
                }
                None => {
                    let archive = target
                        .session(&[Role::Tenant])
                        .await?
                        .open_archive(&at.place, at.intent(false))
                        .await?;
                    reading.run(target, archive).await
                }
            }
        }
    }
}

async fn push(target: &Target, name: &Name, at: &At, is_full: bool) -> Result<(), Failure> {
    let mut session = target.session(&[Role::Tenant]).await?;
    let snapshot = session.snapshot(name).inspect(identify)?;
    let gateway = session.attest().await?;
    let mut archive = gateway.client.open_archive(&at.place, at.intent(true)).await?;
    let bar = report::progress(name.as_str(), snapshot.size)?;
    let Pushed { base, read, sent, resumed, was_there } =
        gateway.push(&snapshot, &mut archive, is_full, move |offset| bar.set_position(offset)).await?;
    output::set("base", base.as_ref().map(|base| &base.name));
    [("read", read), ("sent", sent), ("resumed", resumed)]
        .into_iter()
        .for_each(|(key, bytes)| output::set(key, bytes));
    let (name, place) = (&snapshot.name, at.place.to_string());
    if was_there {
        say(format_args!("{place:?} has {name:?} already"));
        return Ok(());
    }
    let base = base.map(|base| format!(", which differ from {:?}", base.name)).unwrap_or_default();
    say(format_args!(
        "pushed {name:?} to {place:?}: read {}{base}, and sent {}",
        report::bytes(read),
        report::bytes(sent)
    ));
    if resumed > 0 {
        say(format_args!("an earlier push had sent {}", report::bytes(resumed)));
    }
    if is_full {
        // It may have replaced an earlier copy of the snapshot, which damage to another must not keep it from doing.
        if let Err(failure) = archive.prune().await {
            say(format_args!("warning: no space was freed: {failure}"));
        }
    }
    Ok(())
}

async fn forget(target: &Target, at: &At, name: &Name, yes: bool) -> Result<(), Failure> {
    let mut archive =
        target.session(&[Role::Tenant]).await?.open_archive(&at.place, at.intent(false)).await?;
    let named =
        Vec::from_iter(archive.entries().iter().filter(|entry| entry.snapshot.name == *name).cloned());
    if named.is_empty() {
        return Err(Failure::usage(Refusal::not_found(format!("the archive has no snapshot {name:?}"))));
    }
    report::require_consent(
        yes,
        format_args!("destroy the archive's copy of {name:?}"),
        "nothing was forgotten",
    )?;
    archive.forget(&named).await?;
    let freed = archive.prune().await;
    let freed = freed.map_err(|it| {
        it.context(format!("{name:?} is forgotten, but its space is freed only by a later forget"))
    })?;
    output::set("freed", freed);
    say(format_args!("forgot {name:?}, and freed {}", report::bytes(freed)));
    Ok(())
}

impl Reading {
    async fn run(&self, target: &Target, mut archive: Archive<impl Registry>) -> Result<(), Failure> {
        output::set("proved_latest", archive.is_proved_latest());
        match self {
            Self::List(_) => list(archive.entries()),
            Self::Verify { snapshot, .. } => verify(&mut archive, snapshot.as_ref()).await?,
            Self::Pull { snapshot, new, placing, .. } => {
                pull(target, &mut archive, snapshot, new, placing).await?
            }
        }
        if !archive.is_proved_latest() {
            say(
                "note: the archive is authentic, but only the broker of the deployment that wrote it can prove that it is the latest",
            );
        }
        Ok(())
    }
}

fn list(entries: &[Entry]) {
    let shown =
        |Entry { snapshot: Snapshot { name, id, time, size, is_scheduled, .. }, added, .. }: &Entry| json!({ "name": name, "id": id, "time": report::time(*time), "size": size, "scheduled": is_scheduled, "added": added });
    output::set("snapshots", Vec::from_iter(entries.iter().map(shown)));
    let row = |Entry { snapshot, added, .. }: &Entry| {
        let added = added.map_or("unfinished".into(), |bytes| report::bytes(bytes).to_string());
        [
            snapshot.name.as_str().into(),
            report::time(snapshot.time),
            Size::new(snapshot.size).to_string(),
            added,
        ]
    };
    if !output::is_json() {
        say(report::table(["NAME", "TAKEN", "SIZE", "ADDED"], entries.iter().map(row)));
    }
}

async fn verify(archive: &mut Archive<impl Registry>, only: Option<&Name>) -> Result<(), Failure> {
    let entries = match only {
        Some(name) => vec![archive.find(name)?.clone()],
        None => archive.entries().iter().filter(|entry| entry.is_finished()).cloned().collect(),
    };
    let bar = report::progress("archive", 0)?;
    let progress = move |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    };
    let found = archive.verify(&entries, progress).await?;
    output::set("checked", found.checked);
    output::set("damage", &found.damage);
    say(format_args!("{} snapshot(s): {} are whole", found.snapshots, report::bytes(found.checked)));
    for damage in &found.damage {
        say(format_args!("  {}; this affects {}", damage.problem, report::quoted(&damage.snapshots)));
    }
    match found.damage.len() {
        0 => Ok(()),
        count => output::finish()
            .and(Err(Failure::tampering(format!("{count} object(s) of the archive are damaged")))),
    }
}

async fn pull(
    target: &Target,
    archive: &mut Archive<impl Registry>,
    name: &Name,
    new: &Name,
    placing: &Placing,
) -> Result<(), Failure> {
    let (entry, mut session) = (archive.find(name)?.clone(), target.session(&[Role::Tenant]).await?);
    let Snapshot { size, settings, time, .. } = entry.snapshot;
    let (planned, bar) = (
        placing.plan(target, &session, new.clone(), size, settings).await?,
        report::progress(name.as_str(), size)?,
    );
    let progress = move |offset: u64| bar.set_position(offset.max(bar.position()));
    let (id, resumed) = session.attest().await?.pull(archive, &entry, planned, progress).await?;
    output::set("resumed", resumed);
    if resumed > 0 {
        say(format_args!("an earlier pull had written {}", report::bytes(resumed)));
    }
    say(format_args!("pulled {name:?}, which was taken at {}", report::time(time)));
    session.refresh().await?;
    announce(&session, &session.volume(&id.to_string().parse()?)?).await
}
