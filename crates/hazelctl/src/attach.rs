//! `hazelctl attach` and `detach`.

use std::path::PathBuf;

use clap::Args;
use hazel_catalog::{Name, Volume};
use hazel_client::{AttachOptions, Attached, DetachOptions, Detached, Endpoint};
use hazel_deploy::Target;
use hazel_deploy::parse::daemon_address;
use hazel_local::HostName;
use hazel_nvmf::Nqn;
use hazel_nvmf::target::HostRule;
use hazel_service::{Address, Failure};
use serde::Serialize;

use crate::handover::{Handover, HostGrant, Instructions, OWN_HOST_NAME};
use crate::host::SecretOptions;
use crate::output::say;
use crate::{host, output, report};

#[derive(Args)]
pub(crate) struct Attach {
    volume: Name,
    /// Allow this host, with secrets [default: this machine, where hosts must authenticate]
    #[arg(long, value_name = "NQN")]
    host: Option<HostName>,
    /// Where the gateway is to look for the volume's disks; may be repeated [default: where their servers say]
    #[arg(long, value_name = "ADDR", value_parser = daemon_address)]
    server: Vec<Address>,
    /// Let other gateways attach it like this too; every write is then durable at once
    #[arg(long)]
    shared: bool,
    /// Make this gateway a second path, which takes over when hosts can no longer use the active one
    #[arg(long, conflicts_with_all = ["shared", "takeover", "accept_loss"])]
    standby: bool,
    /// Replace the gateways that have it now, and fence them off
    #[arg(long)]
    takeover: bool,
    /// Serve it although its disk may have lost writes that were acknowledged but not flushed
    #[arg(long)]
    accept_loss: bool,
    #[command(flatten)]
    handover: Handover,
}

#[derive(Args)]
pub(crate) struct Detach {
    volume: Name,
    /// Go on even if a host is connected, or the gateway cannot be reached or cannot flush, which may lose unflushed writes
    #[arg(long)]
    force: bool,
    /// With --force, the gateway to detach it from, if several have it
    #[arg(long, value_name = "NAME", requires = "force")]
    machine: Option<Name>,
}

#[derive(Serialize)]
struct Report {
    nqn: String,
    endpoints: Vec<Endpoint>,
    gateway: String,
    attestation: String,
    /// The words of each command that the host runs first.
    prepare: Vec<Vec<String>>,
    /// Those with the host's secrets.
    files: Vec<PathBuf>,
    /// The words of a command for each address.
    connect: Vec<Vec<String>>,
    /// Absent unless it was taken from another gateway.
    may_have_lost_writes: Option<bool>,
    notes: Vec<String>,
}

impl Attach {
    pub(crate) async fn run(&self, target: &Target) -> Result<(), Failure> {
        hazel_service::harden()?;
        let mut session = target.session_for(&self.volume).await?;
        let volume = session.volume(&self.volume)?;
        let options = AttachOptions {
            host: self.host_rule(session.home(target)?.is_some(), &volume)?,
            servers: self.server.clone(),
            shared: self.shared,
            standby: self.standby,
            takeover: self.takeover,
            accept_loss: self.accept_loss,
        };
        let Attached { nqn, endpoints, gateway, attestation, may_have_lost_writes, mut notes } =
            session.attach(volume.id, &options).await?;

        let mut connect: Vec<_> = endpoints.iter().map(|it| hazel_local::connect_command(it, &nqn)).collect();
        let mut instructions = Instructions::default();
        if let Some((name, rule)) = &options.host {
            instructions = self.handover.instruct(
                target,
                &HostGrant { name, rule, subsystem: nqn.clone() },
                &endpoints,
            )?;
            notes.extend(instructions.notes.drain(..).chain(host::kernel_warning(rule)));
            connect
                .iter_mut()
                .zip(&*instructions.options)
                .for_each(|(words, options)| words.extend_from_slice(options));
        }
        let (nqn, Instructions { prepare, files, .. }) = (nqn.to_string(), instructions);
        let report = Report {
            nqn,
            endpoints,
            gateway,
            attestation,
            prepare,
            files,
            connect,
            may_have_lost_writes,
            notes,
        };
        if output::is_json() { output::print_json(&report) } else { report.print(&volume) }
    }

    fn host_rule(&self, is_at_home: bool, volume: &Volume) -> Result<Option<(Nqn, HostRule)>, Failure> {
        let own = || std::fs::read_to_string(OWN_HOST_NAME).ok()?.parse::<HostName>().ok();
        let is_unlisted_or_allowed =
            |host: &HostName| volume.hosts.get(host.nqn()) != Some(&HostRule::Denied);
        let Some(host) =
            self.host.clone().or_else(|| own().filter(|host| !is_at_home && is_unlisted_or_allowed(host)))
        else {
            return Ok(None);
        };
        Ok(Some((host.nqn().clone(), SecretOptions::default().rule(volume.hosts.get(host.nqn()))?)))
    }
}

impl Report {
    fn print(&self, volume: &Volume) -> Result<(), Failure> {
        let Self { gateway, attestation, .. } = self;
        say(format_args!(
            "volume {:?} is attached to machine {gateway:?} ({attestation}). Connect to it, as root, with",
            volume.name
        ));
        self.prepare.iter().chain(&self.connect).for_each(|words| say(report::command(words)));
        self.notes.iter().for_each(|note| say(report::plain(note)));
        match self.may_have_lost_writes {
            Some(true) => say(
                "warning: the old gateway is fenced off, and writes that it had not flushed may have been lost; check the file system",
            ),
            Some(false) => {
                say("note: the old gateway is fenced off, and no write that it acknowledged was lost")
            }
            None => {}
        }
        Ok(())
    }
}

impl Detach {
    pub(crate) async fn run(&self, target: &Target) -> Result<(), Failure> {
        let (mut session, name) = (target.session_for(&self.volume).await?, &self.volume);
        let (volume, options) =
            (session.volume(name)?, DetachOptions { force: self.force, machine: self.machine.clone() });
        let detached = session.detach(volume.id, &options).await?;
        output::set("flushed", detached.as_ref().map(|it| it.flushed));
        let Some(Detached { gateway, flushed }) = detached else {
            say(format_args!("volume {name:?} is not attached"));
            return Ok(());
        };
        say(format_args!("volume {name:?} is detached from machine {gateway:?}"));
        say(if flushed {
            "all its writes are durable, and its keys are erased there"
        } else {
            "warning: writes that were not flushed may be lost; the gateway erases the keys once it reaches the broker"
        });
        Ok(())
    }
}
