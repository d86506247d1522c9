//! `hazelctl attach` and `detach`: a tenant's leave for one gateway to have a volume's keys.

use clap::Args;
use hazel_catalog::{Attachment, Change, Name, Volume};
use hazel_control::admin::{DetachRequest, OpenRequest, OpenResponse};
use hazel_control::{Fingerprint, Peer, Role};
use hazel_local::HostName;
use hazel_nvmf::target::HostRule;
use hazel_nvmf::{Nqn, Uuid};
use hazel_service::{Address, Causes, Failure, announce};
use serde::Serialize;
use std::path::PathBuf;

use crate::handover::{Handover, HostGrant, Instructions, OWN_HOST_NAME};
use crate::host::{self, SecretOptions};
use crate::options::daemon_address;
use crate::report::{self, Format};
use crate::services::{Gateway, WORK_TIME, answer};
use crate::session::{Session, Target};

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
    /// Replace the gateways that have it now, and fence them off
    #[arg(long)]
    takeover: bool,
    /// Serve it although its disk may have lost writes that were acknowledged but not flushed
    #[arg(long)]
    accept_loss: bool,
    #[command(flatten)]
    handover: Handover,
    #[command(flatten)]
    format: Format,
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
struct Attached {
    nqn: String,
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

pub(crate) fn nqn(volume: &Volume) -> Nqn {
    Nqn::from_uuid(Uuid::from_bytes(volume.public_id().to_bytes()))
}

/// A tenant's session, and a gateway that the tenant accepts.
pub(crate) struct AttestedGateway {
    pub(crate) session: Session,
    pub(crate) gateway: Gateway,
    peer: Peer,
}

impl AttestedGateway {
    pub(crate) async fn pass(target: &Target) -> Result<Self, Failure> {
        let session = target.session(&[Role::Tenant]).await?;
        let gateway = Gateway::needed(target, &session.identity)?;
        let peer = gateway
            .attest()
            .await
            .map_err(|cause| Failure::new(cause).context("cannot attest hazel-local"))?;
        for service in session.broker.peer().iter().chain([&peer]) {
            let own = |()| session.tenant().map_or(Ok(()), |tenant| tenant.policy.admit(service));
            if let Err(cause) = session.view.trust.admit(service).and_then(own) {
                return Err(Failure::new(format!("refusing hazel-{}: {}", service.role(), Causes(&cause))));
            }
        }
        Ok(Self { session, gateway, peer })
    }

    pub(crate) fn key(&self) -> Fingerprint {
        self.peer.key()
    }

    pub(crate) async fn open(&self, volume: &Volume, accept_loss: bool) -> Result<OpenResponse, Failure> {
        let request = OpenRequest { volume_id: volume.id.to_string(), accept_loss };
        let opened = answer(WORK_TIME, self.gateway.client().open(request)).await;
        opened.map_err(|cause| {
            Failure::new(cause).context(format!("hazel-local cannot serve volume {:?}", volume.name))
        })
    }

    /// Whether somebody has attached or connected to a volume that was only borrowed.
    async fn is_wanted_by_others(&self, volume: &Volume) -> bool {
        let view = self.session.broker.view().await.unwrap_or_default();
        let is_asked_for = view
            .volume(volume.id)
            .and_then(|it| it.attachment_to(self.key()))
            .is_some_and(|it| !it.automatic);
        is_asked_for
            || matches!(self.gateway.status_of(volume, true).await, Ok(Some(status)) if !status.hosts.is_empty())
    }

    /// Does some work on a volume that no other gateway may write to, attaching it for that long if need be.
    pub(crate) async fn borrow<T>(
        &mut self,
        volume: &Volume,
        work: impl AsyncFnOnce(&mut Self, &Attachment, OpenResponse) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let rival = volume.attachments.iter().find(|it| it.machine != self.key());
        if let Some(rival) = rival.filter(|rival| !(volume.settings.read_only && rival.shared)) {
            let (name, machine) = (&volume.name, self.session.machine_name(rival.machine));
            return Err(Failure::new(format!(
                "volume {name:?} is attached to machine {machine:?}, which may be writing to it"
            )));
        }
        let present = volume.attachment_to(self.key());
        let attachment = present.cloned().unwrap_or_else(|| Attachment {
            automatic: true,
            ..Attachment::new(self.key(), rival.is_some(), Vec::new())
        });
        if present.is_none() {
            self.session
                .apply([Change::Attach {
                    volume: volume.id,
                    attachment: attachment.clone(),
                    takeover: false,
                }])
                .await?;
        }
        let outcome = match self.open(volume, false).await {
            Ok(opened) => work(self, &attachment, opened).await,
            Err(failure) => Err(failure),
        };
        if present.is_none() && !self.is_wanted_by_others(volume).await {
            let ended =
                end(&mut self.session, &self.gateway, volume, &attachment, outcome.is_err(), Vec::new())
                    .await;
            return outcome.and_then(|value| ended.map(|_| value));
        }
        outcome
    }
}

/// Flushes a volume and erases its keys at a gateway, and then ends its attachment. Returns whether it was flushed.
///
/// The broker makes the changes in `then` in the same step. If it takes none, the gateway soon serves the volume again.
pub(crate) async fn end(
    session: &mut Session,
    gateway: &Gateway,
    volume: &Volume,
    attachment: &Attachment,
    force: bool,
    then: Vec<Change>,
) -> Result<bool, Failure> {
    drop(gateway.refresh().await);
    let request = DetachRequest { volume_id: volume.id.to_string(), force, visit: None };
    let flushed = match answer(WORK_TIME, gateway.client().detach(request)).await {
        Ok(answer) => answer.flushed,
        Err(_) if force => false,
        Err(cause) => {
            return Err(
                Failure::new(cause).context(format!("hazel-local cannot let go of volume {:?}", volume.name))
            );
        }
    };
    let stored = session
        .apply([vec![Change::Detach { volume: volume.id, attachment: attachment.id }], then].concat())
        .await;
    stored.map_err(|failure| {
        failure.context("the volume is paused for 10 s, and its attachment stays as it was")
    })?;
    drop(gateway.refresh().await);
    Ok(flushed)
}

impl Attach {
    pub(crate) async fn run(&self, target: &Target) -> Result<(), Failure> {
        hazel_service::harden()?;
        let mut gate = AttestedGateway::pass(target).await?;
        let (volume, key) = (gate.session.volume(&self.volume)?, gate.key());
        let present = volume.attachment_to(key);
        // What is left out stays as it was, so that a unit can run this at every boot.
        let shared = self.shared || present.is_some_and(|it| it.shared) && !self.takeover;
        let servers =
            present.filter(|_| self.server.is_empty()).map_or(&self.server, |it| &it.servers).clone();
        let (attachment, host) = (
            Attachment::new(key, shared, servers),
            self.host_rule(gate.session.home(target)?.is_some(), &volume)?,
        );
        let mut changes = vec![Change::Attach {
            volume: volume.id,
            attachment: attachment.clone(),
            takeover: self.takeover,
        }];
        changes.extend(host.clone().map(|(host, rule)| Change::SetHost {
            volume: volume.id,
            host,
            rule: Some(rule),
        }));
        match present.filter(|it| it.shared != shared) {
            Some(present) => {
                self.check_idle(&gate, &volume).await?;
                end(&mut gate.session, &gate.gateway, &volume, present, false, changes).await?;
            }
            None => gate.session.apply(changes).await?,
        }

        let took_over = self.takeover && volume.attachments.iter().any(|it| it.machine != key);
        let opened = gate.open(&volume, self.accept_loss).await;
        if opened.is_err() && present.is_none() && !took_over {
            end(&mut gate.session, &gate.gateway, &volume, &attachment, true, Vec::new()).await?;
        }
        let OpenResponse { portals, mut notes, kept_all, .. } = opened?;
        let (subsystem, mut instructions) = (nqn(&volume), Instructions::default());
        let mut connect: Vec<_> =
            portals.iter().map(|portal| hazel_local::connect_command(portal, &subsystem)).collect();
        if let Some((name, rule)) = &host {
            instructions = self.handover.instruct(target, &HostGrant { name, rule, subsystem }, &portals)?;
            notes.extend(instructions.notes.drain(..).chain(host::kernel_warning(rule)));
            connect
                .iter_mut()
                .zip(&*instructions.options)
                .for_each(|(words, options)| words.extend_from_slice(options));
        }
        let was_durable = volume.settings.strict
            || volume.settings.read_only
            || volume.attachments.iter().all(|it| it.shared);
        let attached = Attached {
            nqn: nqn(&volume).to_string(),
            gateway: gate.session.machine_name(key),
            attestation: gate.peer.attestation(),
            prepare: instructions.prepare,
            files: instructions.files,
            connect,
            may_have_lost_writes: took_over.then_some(!kept_all && !was_durable),
            notes,
        };
        if self.format.json { report::print_json(&attached) } else { attached.print(&volume) }
    }

    async fn check_idle(&self, gate: &AttestedGateway, volume: &Volume) -> Result<(), Failure> {
        match gate.gateway.status_of(volume, true).await?.and_then(|status| status.hosts.into_iter().next()) {
            Some(host) => Err(Failure::new(format!(
                "host {host:?} is connected; disconnect it before the volume's sharing changes"
            ))),
            None => Ok(()),
        }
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

impl Attached {
    fn print(&self, volume: &Volume) -> Result<(), Failure> {
        let Self { gateway, attestation, .. } = self;
        announce(format_args!(
            "volume {:?} is attached to machine {gateway:?} ({attestation}). Connect to it, as root, with",
            volume.name
        ));
        self.prepare.iter().chain(&self.connect).for_each(|words| announce(report::command(words)));
        self.notes.iter().for_each(|note| announce(report::plain(note)));
        match self.may_have_lost_writes {
            Some(true) => announce(
                "warning: the old gateway is fenced off, and writes that it had not flushed may have been lost; check the file system",
            ),
            Some(false) => {
                announce("note: the old gateway is fenced off, and no write that it acknowledged was lost")
            }
            None => {}
        }
        Ok(())
    }
}

impl Detach {
    pub(crate) async fn run(&self, target: &Target) -> Result<(), Failure> {
        let mut session = target.session(&[Role::Tenant]).await?;
        let (volume, name) = (session.volume(&self.volume)?, &self.volume);
        let (gateway, mut silence) = (Gateway::find(target, &session.identity)?, None);
        let mut reached = None;
        if let Some(gateway) = &gateway {
            reached =
                gateway.attest().await.map_err(|cause| silence = Some(cause)).ok().map(|peer| peer.key());
        }
        let here = reached.and_then(|key| volume.attachment_to(key));
        let attachment = match (&self.machine, here, &volume.attachments[..]) {
            (_, _, []) => {
                announce(format_args!("volume {name:?} is not attached"));
                return Ok(());
            }
            (Some(machine), _, all) => {
                all.iter().find(|it| session.machine_name(it.machine) == machine.as_str())
            }
            (None, Some(one), _) | (None, None, [one]) => Some(one),
            (None, None, _) => None,
        };
        let attachment = attachment.ok_or_else(|| {
            Failure::usage("say which of its gateways is meant, with --gateway or with --force and --machine")
        })?;
        let machine = session.machine_name(attachment.machine);
        let flushed = match gateway.filter(|_| reached == Some(attachment.machine)) {
            Some(gateway) => end(&mut session, &gateway, &volume, attachment, self.force, Vec::new()).await?,
            None if self.force => {
                session.apply([Change::Detach { volume: volume.id, attachment: attachment.id }]).await?;
                false
            }
            None => {
                let cause = silence.map_or("it is another machine".into(), |cause| cause.to_string());
                return Err(Failure::new(format!(
                    "cannot ask gateway {machine:?} to flush volume {name:?}: {cause}; name it with --gateway, or give --force"
                )));
            }
        };
        announce(format_args!("volume {name:?} is detached from machine {machine:?}"));
        announce(if flushed {
            "all its writes are durable, and its keys are erased there"
        } else {
            "warning: writes that were not flushed may be lost; the gateway erases the keys once it reaches hazel-kbs"
        });
        Ok(())
    }
}
