//! `hazelctl host`: which hosts may use a volume, and what they must prove.

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use hazel_catalog::{Name, Volume};
use hazel_client::Gateway;
use hazel_control::Role;
use hazel_control::admin::Portal;
use hazel_deploy::{Session, Target, key_here};
use hazel_local::HostName;
use hazel_nvmf::target::HostRule;
use hazel_nvmf::{Credentials, Secret};
use hazel_service::{Failure, files};
use serde::Serialize;
use zeroize::Zeroizing;

use crate::handover::{Handover, HostGrant};
use crate::output::say;
use crate::{output, report};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Serve a host that proves its name, and give it its secrets; one that has secrets keeps them
    Allow {
        #[command(flatten)]
        host: Host,
        #[command(flatten)]
        secrets: SecretOptions,
        #[command(flatten)]
        handover: Handover,
    },
    /// Refuse a host, on all of the tenant's volumes unless one is named, and cut it off if it is connected
    Deny(Host),
    /// Take a host off the list, so that local.toml decides about it again
    Forget(Host),
    /// Show the hosts of each volume, without their secrets
    List,
}

#[derive(Args)]
pub(crate) struct Host {
    /// The host's name, from its /etc/nvme/hostnqn
    nqn: HostName,
    /// [default: the first volume, or for `deny`, all]
    #[arg(long, value_name = "NAME")]
    volume: Option<Name>,
}

#[derive(Args, Default)]
pub(crate) struct SecretOptions {
    /// Take the host's secret from a file, such as its /etc/nvme/hostkey
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// Take the secret with which Hazel proves itself from a file
    #[arg(long, value_name = "FILE")]
    ctrl_secret_file: Option<PathBuf>,
    /// Replace the host's secrets, which cuts off whoever is connected with the old ones
    #[arg(long)]
    new_secrets: bool,
    /// Believe whoever gives this name; off loopback, that needs allow_plaintext in local.toml
    #[arg(long, conflicts_with_all = ["secret_file", "ctrl_secret_file", "new_secrets"])]
    no_secrets: bool,
}

impl SecretOptions {
    pub(crate) fn rule(&self, old: Option<&HostRule>) -> Result<HostRule, Failure> {
        if self.no_secrets {
            return Ok(HostRule::Named);
        }
        let kept = old.and_then(HostRule::credentials).filter(|_| !self.new_secrets);
        let choose = |file: &Option<PathBuf>, side: fn(&Credentials) -> &Secret| match file {
            Some(path) => read_secret(path).map_err(|error| error.context(format!("cannot use {path:?}"))),
            None => Ok(kept.map(side).cloned().unwrap_or_else(Secret::random)),
        };
        let host = choose(&self.secret_file, Credentials::host)?;
        let controller = choose(&self.ctrl_secret_file, Credentials::controller)?;
        Credentials::new(host, controller).map(HostRule::Authenticated).map_err(Failure::usage)
    }
}

fn read_secret(path: &Path) -> Result<Secret, Failure> {
    files::read_secret_line(path).map_err(Failure::usage)?.trim().parse().map_err(Failure::usage)
}

pub(crate) async fn run(target: &Target, command: Command) -> Result<(), Failure> {
    hazel_service::harden()?;
    let mut session = target.session(&[Role::Tenant]).await?;
    let home = session.home(target)?;
    let host = match &command {
        Command::List => return list(&session, home.as_ref()),
        Command::Allow { host, .. } | Command::Deny(host) | Command::Forget(host) => host,
    };
    let volume = match &host.volume {
        Some(name) => session.volume(name)?,
        None => session
            .view
            .volumes
            .iter()
            .find(|it| it.snapshot.is_none())
            .cloned()
            .ok_or_else(|| Failure::usage("there is no volume yet"))?,
    };
    let nqn = host.nqn.nqn();
    let volumes = match (&command, &host.volume) {
        (Command::Deny(_), None) => session.volumes_to_deny().cloned().collect(),
        _ => vec![volume.clone()],
    };
    let subject_of = |volume: &Volume| format!("host {nqn:?} of volume {:?}", volume.name);
    let (old, subject) = (volumes.iter().find_map(|volume| volume.hosts.get(nqn)), subject_of(&volume));
    let rule = match &command {
        Command::Allow { secrets, .. } => Some(secrets.rule(old)?),
        Command::Deny(_) => Some(HostRule::Denied),
        _ if old.is_none() => return Err(Failure::new(format!("{subject} is not on the list"))),
        _ => None,
    };
    if rule == Some(HostRule::Named) && home.is_none() && key_here(target, Role::Local)?.is_some() {
        return Err(Failure::new(
            "each host of this tenant must authenticate, since local.toml names another tenant",
        ));
    }
    session.set_host(&Vec::from_iter(volumes.iter().map(|volume| volume.id)), nqn, rule.as_ref()).await?;

    match &rule {
        None => say(format_args!("{subject} is off the list")),
        Some(HostRule::Denied) => {
            volumes.iter().for_each(|it| say(format_args!("{} is denied", subject_of(it))))
        }
        Some(_) => {}
    }
    if let (Command::Allow { handover, .. }, Some(rule)) = (&command, &rule) {
        let grant = HostGrant { name: nqn, rule, subsystem: hazel_client::nqn(&volume) };
        let portals = portals(target, &session, &volume, home.is_some()).await?;
        print_options(target, handover, &grant, &subject, &portals)?;
    }
    let is_configured = home.as_ref().is_some_and(|local| local.allowed_hosts.contains(&host.nqn));
    if rule == Some(HostRule::Denied) && old.is_none() && !is_configured {
        say("note: it was not on the list; `hazelctl host list` shows the names that are");
    }
    let serves_any_host = session.enforce().await?;
    if serves_any_host.is_none() {
        say(
            "note: no gateway runs here; one that runs elsewhere applies this within 2 s of reaching the broker",
        );
    }
    if home.is_some_and(|local| serves_any_host.unwrap_or(local.allow_any_host)) {
        say("warning: any host is allowed, so one that has a rule gets past it by giving another name");
    }
    Ok(())
}

/// Where the gateway serves a volume or will, as far as that can be told from here.
async fn portals(
    target: &Target,
    session: &Session,
    volume: &Volume,
    is_at_home: bool,
) -> Result<Vec<Portal>, Failure> {
    if let Some(address) = &target.gateway {
        let opened = Gateway::at(address, &session.identity).open(volume, false).await;
        return Ok(opened.map(|opened| opened.portals).unwrap_or_default());
    }
    match target.optional_deployment()?.map(|deployment| deployment.local()).transpose()?.flatten() {
        Some(local) => Ok(local.portals(is_at_home).await),
        None => Ok(Vec::new()),
    }
}

fn print_options(
    target: &Target,
    handover: &Handover,
    grant: &HostGrant,
    subject: &str,
    portals: &[Portal],
) -> Result<(), Failure> {
    // The options for TLS are the same wherever the gateway is.
    let anywhere = [Portal { needs_tls: true, ..Portal::default() }];
    let shown = if portals.is_empty() { &anywhere } else { portals };
    let instructions = handover.instruct(target, grant, shown)?;
    if instructions.prepare.is_empty() {
        say(format_args!("{subject} is allowed. Add these options to its `nvme connect` command:"));
    } else {
        say(format_args!("{subject} is allowed. As root there, run"));
        instructions.prepare.iter().for_each(|words| say(report::command(words)));
        say("and add these options to its `nvme connect` command:");
    }
    for (Portal { transport, host, port, needs_tls }, options) in shown.iter().zip(&*instructions.options) {
        if shown.len() > 1 {
            say(report::plain(&format!("for -t {transport} -a {host} -s {port},")));
        }
        let tls = if *needs_tls && grant.rule.credentials().is_some() { " --tls" } else { "" };
        say(format_args!("{}{tls}", *Zeroizing::new(report::command(options))));
    }
    instructions.notes.iter().chain(&kernel_warning(grant.rule)).for_each(say);
    if portals.is_empty() {
        say(
            "note: `hazelctl attach VOLUME --host NQN` gives the whole command, also for loopback or plaintext",
        );
    } else if grant.rule.credentials().is_none() && portals.iter().any(|portal| portal.needs_tls) {
        say(
            "warning: without secrets it cannot use TLS, so off loopback it is refused unless local.toml has allow_plaintext = true",
        );
    }
    Ok(())
}

#[derive(Serialize)]
struct Listing<'a> {
    hosts: Vec<Entry<'a>>,
    allow_any_host: bool,
}

#[derive(Serialize)]
struct Entry<'a> {
    volume: &'a str,
    nqn: String,
    rule: &'static str,
    /// Whether the rule comes from `local.toml`, and not from the broker.
    configured: bool,
}

/// For a rule that this machine's own kernel may be unable to meet.
pub(crate) fn kernel_warning(rule: &HostRule) -> Option<String> {
    let warning = "warning: a host needs DH-HMAC-CHAP or TLS for this, and Debian's Linux 6.1 has neither; on such a host, boot a newer kernel, or use NBD with TLS";
    (rule.credentials().is_some() && hazel_rt::kernel_is_before(6, 2)).then(|| warning.into())
}

fn list(session: &Session, home: Option<&hazel_local::Config>) -> Result<(), Failure> {
    let mut listing =
        Listing { hosts: Vec::new(), allow_any_host: home.is_some_and(|local| local.allow_any_host) };
    for Volume { name, hosts, .. } in session.view.volumes.iter() {
        let configured = home.iter().flat_map(|local| &local.allowed_hosts).map(HostName::nqn);
        let configured = configured.filter(|nqn| !hosts.contains_key(nqn)).map(|nqn| (nqn, &HostRule::Named));
        listing.hosts.extend(hosts.iter().chain(configured).map(|(nqn, rule)| Entry {
            volume: name.as_str(),
            nqn: nqn.to_string(),
            rule: rule.name(),
            configured: !hosts.contains_key(nqn),
        }));
    }
    if output::is_json() {
        return output::print_json(&listing);
    }
    for Entry { volume, nqn, rule, configured } in &listing.hosts {
        let source = if *configured { ", in local.toml" } else { "" };
        say(format_args!("volume {volume:?}: host {nqn:?} is {rule}{source}"));
    }
    say(match home {
        Some(local) if local.allow_any_host => "by local.toml, any other host is served on every address",
        Some(local) if local.open_on_loopback => "by local.toml, any other host is served only on loopback",
        Some(_) => "by local.toml, any other host is refused",
        None => "any other host is refused by each gateway whose local.toml does not name this `tenant`",
    });
    Ok(())
}
