//! `hazelctl snapshot`.

use clap::Subcommand;
use hazel_catalog::Name;
use hazel_client::{NewSnapshot, Taken, VolumeId};
use hazel_control::Role;
use hazel_deploy::parse::ParseError;
use hazel_deploy::{ANYONE, Target};
use hazel_service::{Failure, Size};
use serde_json::json;

use crate::output::say;
use crate::volume::{describe_keys, identify, warn_of_new_key};
use crate::{output, report};

pub(crate) const NAME: &str = "VOLUME@NAME";

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Take a snapshot, or those of several volumes at one instant
    Create {
        #[arg(required = true, value_name = NAME, value_parser = split)]
        snapshots: Vec<(Name, Name)>,
    },
    /// Show when each snapshot was taken, and what deleting it would free
    List {
        /// [default: all]
        volume: Option<Name>,
    },
    /// Delete a snapshot; its volume, its clones and the other snapshots stay as they are
    Delete {
        #[arg(value_name = NAME)]
        snapshot: Name,
        /// Confirm without being asked
        #[arg(long, short)]
        yes: bool,
    },
    /// Put a volume that no host uses back to a snapshot; all its snapshots stay
    Rollback {
        #[arg(value_name = NAME)]
        snapshot: Name,
        /// Confirm without being asked
        #[arg(long, short)]
        yes: bool,
    },
}

/// A volume's name may have an `@` of its own.
fn split(text: &str) -> Result<(Name, Name), ParseError> {
    let parts = text.rsplit_once('@').filter(|(volume, name)| !volume.is_empty() && !name.is_empty());
    let (volume, name) = parts.ok_or("a snapshot is named VOLUME@NAME, such as db@monday")?;
    Ok((volume.parse()?, name.parse()?))
}

pub(crate) async fn run(target: &Target, command: Command) -> Result<(), Failure> {
    match command {
        Command::Create { snapshots } => create(target, snapshots).await,
        Command::List { volume } => list(target, volume.as_ref()).await,
        Command::Delete { snapshot, yes } => delete(target, &snapshot, yes).await,
        Command::Rollback { snapshot, yes } => roll_back(target, &snapshot, yes).await,
    }
}

async fn create(target: &Target, names: Vec<(Name, Name)>) -> Result<(), Failure> {
    let (mut session, mut wanted) = (target.session(&[Role::Tenant]).await?, Vec::<NewSnapshot>::new());
    for (volume, name) in names {
        let id = session.volume(&volume)?.id;
        if wanted.iter().any(|other| other.volume == id) {
            return Err(Failure::usage(format!("volume {volume:?} is named twice")));
        }
        wanted.push(NewSnapshot { volume: id, name });
    }
    let Taken { snapshots, held } = session.create_snapshots(&wanted).await?;
    output::set(
        "snapshots",
        Vec::from_iter(snapshots.iter().map(|it| json!({ "name": it.name, "id": it.id }))),
    );
    output::set("held_seconds", held.as_secs_f64());
    let names = report::quoted(snapshots.iter().map(|it| &it.name));
    say(format_args!("took {names}; writes were held for {:.1} ms", held.as_secs_f64() * 1e3));
    Ok(())
}

async fn list(target: &Target, volume: Option<&Name>) -> Result<(), Failure> {
    let session =
        target.session(if volume.is_some() { &[Role::Tenant, Role::Admin] } else { ANYONE }).await?;
    let volume = volume.map(|name| session.volume(name)).transpose()?;
    let volume = volume.map(|it| session.volume_of(&it).unwrap_or(it));
    let snapshots = session.list_snapshots(volume.as_ref(), &target.measure_snapshots().await).await?;
    report::list("snapshots", &snapshots, ["NAME", "TENANT", "TAKEN", "SIZE", "USED", "CLONES"], |it| {
        [
            it.name.as_str().into(),
            it.tenant.as_str().into(),
            it.time.clone().unwrap_or("unfinished".into()),
            Size::new(it.size).to_string(),
            report::bytes(it.used).to_string(),
            report::names(&Vec::from_iter(it.clones.iter().map(Name::as_str))),
        ]
    })
}

async fn delete(target: &Target, name: &Name, yes: bool) -> Result<(), Failure> {
    let mut session = target.session(&[Role::Tenant, Role::Admin]).await?;
    let snapshot = session.any_snapshot(name).inspect(identify)?;
    session.check_deletable(&snapshot, false)?;
    report::require_consent(
        yes,
        format_args!("destroy snapshot {:?}", snapshot.name),
        "nothing was deleted",
    )?;
    session.delete_volume(snapshot.id).await?;
    target.ask_server().await;
    say(format_args!("deleted snapshot {:?}{}", snapshot.name, describe_keys(&session, &snapshot)));
    Ok(())
}

async fn roll_back(target: &Target, name: &Name, yes: bool) -> Result<(), Failure> {
    let mut session = target.session(&[Role::Tenant]).await?;
    let snapshot = session.snapshot(name)?;
    let (old, time) = (session.volume_of(&snapshot)?, report::or_dash(snapshot.taken_at().map(report::time)));
    session.check_unused(&old).await?;
    let purpose =
        format_args!("put volume {:?} back to {time}, and destroy what no snapshot holds of it", old.name);
    report::require_consent(yes, purpose, "nothing was rolled back")?;
    let volume = session.roll_back(snapshot.id, VolumeId::random()).await.inspect(identify)?;
    say(format_args!("volume {:?} is as it was at {time}; its NQN and its snapshots stay", volume.name));
    if let Err(failure) = async { session.attest().await?.await_service(&volume).await }.await {
        say(format_args!("warning: it is not served yet: {failure}"));
    }
    warn_of_new_key(&session, &volume).await;
    Ok(())
}
