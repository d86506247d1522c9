//! `hazelctl volume`: a tenant's volumes, from creation to deletion.

mod export;
mod image;
mod import;
mod keys;
mod lookup;
mod manage;
mod recognise;
mod sparse;

use clap::{Args, Subcommand};
use hazel_catalog::{Limits, Name, Settings, Volume};
use hazel_client::NewVolume;
use hazel_core::Protection;
use hazel_deploy::parse::{ParseError, volume_size};
use hazel_deploy::{Session, Target};
use hazel_service::{Failure, Size};

pub(crate) use self::keys::{describe_keys, warn_of_new_key};
pub(crate) use self::lookup::{find, identify};
pub(crate) use self::manage::announce;
use crate::output::say;
use crate::{output, report};

/// In place of an image's path, standard input or output.
const STREAM: &str = "-";

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Make a volume; one of the deployment's own tenant is served here at once
    Create {
        name: Name,
        /// What hosts see, such as 8G or 1.5T
        #[arg(long, value_parser = volume_size)]
        size: Size,
        /// Let hosts only read it
        #[arg(long)]
        read_only: bool,
        /// Have its disks keep room for all of it, so that no other volume can make its writes fail
        #[arg(long)]
        reserve: bool,
        #[command(flatten)]
        shape: Shape,
    },
    /// Make a volume that starts as a snapshot is, and shares its data
    Clone {
        #[arg(value_name = crate::snapshot::NAME)]
        snapshot: Name,
        new: Name,
        /// Leave it detached, as for use through another gateway
        #[arg(long)]
        detached: bool,
    },
    /// Show the volumes
    List,
    /// Show all that is known of a volume
    Show { name: Name },
    /// Make a volume larger, also while it is in use
    Resize {
        name: Name,
        /// Its new size
        #[arg(long, value_parser = volume_size)]
        size: Size,
    },
    /// Give a volume another name, while no host uses it
    Rename { old: Name, new: Name },
    /// Change how a volume behaves
    #[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
    Set {
        name: Name,
        /// Whether every write is durable before it is acknowledged
        #[arg(long, group = "change", value_name = "on|off", value_parser = clap::builder::BoolishValueParser::new())]
        strict: Option<bool>,
        /// Whether hosts may only read it; this changes only while no host uses it
        #[arg(long, group = "change", value_name = "on|off", value_parser = clap::builder::BoolishValueParser::new())]
        read_only: Option<bool>,
        /// How many copies it has, from 1 to 3; this waits until they are made or dropped
        #[arg(long, group = "change", value_name = "COUNT")]
        copies: Option<u8>,
        /// With --copies, the disks that get a copy or lose theirs [default: the best, or the worst]
        #[arg(long, value_name = "NAME,...", requires = "copies")]
        disks: Vec<String>,
    },
    /// Serve a stale copy as the current one, and give up the writes that it lacks
    Promote {
        name: Name,
        /// The disk that has the copy
        #[arg(long, value_name = "NAME")]
        disk: Name,
        /// Confirm without being asked
        #[arg(long, short)]
        yes: bool,
    },
    /// Limit what a volume may take of each gateway; for admins
    Limit {
        name: Name,
        #[command(flatten)]
        limits: LimitOptions,
    },
    /// Forget the damage that a read or a scrub has found in a volume
    Clear { name: Name },
    /// Free a volume's space, and destroy its keys unless a clone needs them
    Delete {
        name: Name,
        /// Delete its snapshots too
        #[arg(long)]
        with_snapshots: bool,
        /// Confirm without being asked
        #[arg(long, short)]
        yes: bool,
    },
    /// Make a volume from a raw image, or replace what one holds; if that fails, nothing changes
    Import(import::Import),
    /// Copy a volume or a snapshot into a new raw image, which is not encrypted
    Export(export::Export),
    /// Seal a volume's new writes under a new key; what it holds stays readable
    Rotate {
        name: Name,
        /// Then re-seal it
        #[arg(long)]
        reseal: bool,
    },
    /// Seal all that a volume holds under its newest key while it is in use, and destroy the older ones
    Reseal { name: Name },
}

/// What is chosen when a volume is made.
#[derive(Args)]
pub(crate) struct Shape {
    /// freshness, integrity or none [default: freshness]
    #[arg(long, value_name = "LEVEL")]
    protection: Option<Protection>,
    /// Make every write durable before it is acknowledged
    #[arg(long)]
    strict: bool,
    /// The sectors that hosts see: 4096 or 512 [default: 4096]
    #[arg(long = "sector-size", value_name = "BYTES", value_parser = is_small_sector)]
    small_sectors: Option<bool>,
    #[command(flatten)]
    placing: Placing,
}

/// Where a new volume is stored and served.
#[derive(Args)]
pub(crate) struct Placing {
    /// The disk to put it on, or several to stripe it over [default: of those that work, the one with the least provisioned]
    #[arg(long, value_name = "NAME,...")]
    disks: Vec<String>,
    /// How many copies to keep, from 1 to 3; that many of the --disks in a row mirror each other [default: 1]
    #[arg(long, value_name = "COUNT")]
    copies: Option<u8>,
    /// Leave it detached, as for use through another gateway
    #[arg(long)]
    detached: bool,
}

impl Placing {
    pub(crate) async fn plan(
        &self,
        target: &Target,
        session: &Session,
        name: Name,
        size: u64,
        settings: Settings,
    ) -> Result<NewVolume, Failure> {
        let copies = self.copies.unwrap_or(1);
        let disks = match self.disks.is_empty() {
            true if copies > 1 => Vec::new(),
            true => Vec::from_iter(hazel_deploy::disk::emptiest_here(target, session).await?),
            false => session.disks(&self.disks)?,
        };
        let gateway = manage::home_gateway(target, session, self.detached)?;
        Ok(NewVolume { settings, disks, copies, gateway, ..NewVolume::new(name, size) })
    }
}

impl Shape {
    /// Whether all that was given is true of a volume.
    fn fits(&self, volume: &Volume, session: &Session) -> bool {
        let (settings, disks) = (
            volume.settings,
            volume.placement.devices().filter_map(|id| Some(&session.view.device(id)?.name)),
        );
        self.protection.is_none_or(|it| it == settings.protection)
            && self.small_sectors.is_none_or(|it| it == settings.small_sectors)
            && self.placing.copies.is_none_or(|it| it == volume.placement.wanted)
            && (!self.strict || settings.strict)
            && (self.placing.disks.is_empty()
                || session.disks(&self.placing.disks).is_ok_and(|given| disks.eq(&given)))
    }

    fn settings(&self, read_only: bool) -> Settings {
        let (protection, small_sectors) =
            (self.protection.unwrap_or_default(), self.small_sectors == Some(true));
        Settings { protection, strict: self.strict, read_only, small_sectors }
    }
}

fn is_small_sector(text: &str) -> Result<bool, ParseError> {
    match text.parse::<Size>()?.bytes() {
        512 => Ok(true),
        4096 => Ok(false),
        _ => Err("a sector has 512 or 4096 bytes".into()),
    }
}

#[derive(Args)]
pub(crate) struct LimitOptions {
    /// The most requests in a second; 0 is no limit
    #[arg(long, value_name = "COUNT")]
    iops: Option<u64>,
    /// The most to read and write in a second, such as 200M; 0 is no limit
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| text.trim_end_matches("/s").parse::<Size>())]
    bandwidth: Option<Size>,
}

impl LimitOptions {
    pub(crate) fn over(&self, old: Limits) -> Limits {
        Limits {
            iops: self.iops.unwrap_or(old.iops),
            bandwidth: self.bandwidth.map_or(old.bandwidth, Size::bytes),
        }
    }
}

pub(crate) async fn run(target: &Target, command: Command) -> Result<(), Failure> {
    match command {
        Command::Create { name, size, read_only, reserve, shape } => {
            manage::create(target, name, size, shape.settings(read_only), &shape, reserve).await
        }
        Command::Clone { snapshot, new, detached } => manage::clone(target, &snapshot, &new, detached).await,
        Command::List => list(target).await,
        Command::Show { name } => show(target, &name).await,
        Command::Resize { name, size } => manage::resize(target, &name, size).await,
        Command::Set { name, strict, read_only, copies, disks } => {
            if strict.or(read_only).is_some() {
                manage::set(target, &name, strict, read_only).await?;
            }
            match copies {
                Some(copies) => manage::set_copies(target, &name, copies, &disks).await,
                None => Ok(()),
            }
        }
        Command::Promote { name, disk, yes } => manage::promote(target, &name, &disk, yes).await,
        Command::Rename { old, new } => manage::rename(target, &old, &new).await,
        Command::Limit { name, limits } => manage::limit(target, &name, &limits).await,
        Command::Clear { name } => manage::clear(target, &name).await,
        Command::Delete { name, with_snapshots, yes } => {
            manage::delete(target, &name, with_snapshots, yes).await
        }
        Command::Import(import) => import.run(target).await,
        Command::Export(export) => export.run(target).await,
        Command::Rotate { name, reseal } => keys::rotate(target, &name, reseal).await,
        Command::Reseal { name } => keys::reseal(target, &name).await,
    }
}

async fn list(target: &Target) -> Result<(), Failure> {
    let status = target.status_of(&target.status_session().await?).await?;
    let headings = ["NAME", "TENANT", "SIZE", "ALLOCATED", "PROTECTION", "DISKS", "STATE"];
    report::list("volumes", &status.volumes, headings, |it| {
        [
            it.name.clone(),
            it.tenant.clone(),
            Size::new(it.size).to_string(),
            report::or_dash(it.allocated.map(report::bytes)),
            it.protection.clone(),
            report::names(&it.disks),
            it.state.to_string(),
        ]
    })
}

async fn show(target: &Target, name: &Name) -> Result<(), Failure> {
    let mut session = target.status_session().await?;
    // An admin means the deployment's own volume, if other tenants use its name too.
    let volume = match session.volume(name) {
        Err(failure) => target
            .session(&[hazel_control::Role::Tenant])
            .await
            .and_then(|own| own.volume(name))
            .map_err(|_| failure)?,
        Ok(volume) => volume,
    };
    if volume.snapshot.is_some() {
        return Err(Failure::usage(format!("{name:?} is a snapshot; `hazelctl snapshot list` shows those")));
    }
    session.view.volumes = session.view.snapshots_of(&volume).chain([&volume]).cloned().collect();
    for volume in target.status_of(&session).await?.volumes {
        if output::is_json() { output::print_json(&volume)? } else { say(crate::status::details(&volume)) }
    }
    Ok(())
}
