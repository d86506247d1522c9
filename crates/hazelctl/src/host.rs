//! `hazelctl host`: which hosts may use a volume, and what they must prove.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Subcommand};
use hazel_control::Volume;
use hazel_control::admin::ReloadHostsRequest;
use hazel_local::HostName;
use hazel_nvmf::target::HostRule;
use hazel_nvmf::{Credentials, Nqn, Secret};
use hazel_service::{Failure, announce, files};
use serde::Serialize;
use zeroize::Zeroizing;

use crate::broker::Catalog;
use crate::deployment::Deployment;
use crate::{admin, report};

/// On top of the time for which the last command of a host may wait.
const RELOAD_TIME: Duration = Duration::from_secs(5);

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Serve a host that proves its name, and print its secrets; one that has secrets keeps them
    Allow {
        #[command(flatten)]
        host: Host,
        #[command(flatten)]
        secrets: SecretOptions,
    },
    /// Refuse a host, and cut it off if it is connected
    Deny(Host),
    /// Take a host off the list, so that local.toml decides about it again
    Forget(Host),
    /// Show the hosts of each volume, without their secrets
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
pub(crate) struct Host {
    /// The host's name, from its /etc/nvme/hostnqn
    nqn: HostName,
    /// [default: the first volume]
    #[arg(long, value_name = "NAME")]
    volume: Option<String>,
}

#[derive(Args)]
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
    /// Believe whoever gives this name
    #[arg(long, conflicts_with_all = ["secret_file", "ctrl_secret_file", "new_secrets"])]
    no_secrets: bool,
}

impl SecretOptions {
    fn rule(&self, old: Option<&HostRule>) -> Result<HostRule, Failure> {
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

pub(crate) async fn run(dir: &Path, command: Command) -> Result<(), Failure> {
    hazel_service::harden()?;
    let deployment = Deployment::load(dir)?;
    let mut catalog = Catalog::reach(dir, &deployment.kbs).await?;
    let host = match &command {
        Command::List { json } => return list(&catalog, &deployment, *json).await,
        Command::Allow { host, .. } | Command::Deny(host) | Command::Forget(host) => host,
    };
    let (nqn, volume) = (host.nqn.nqn(), find_volume(catalog.volumes().await?, host.volume.as_deref())?);
    let old = catalog.hosts().await?.by_volume.remove(&volume.id).and_then(|mut hosts| hosts.remove(nqn));
    let subject = format!("host {nqn:?} of volume {:?}", volume.name);
    let rule = match &command {
        Command::Allow { secrets, .. } => Some(secrets.rule(old.as_ref())?),
        Command::Deny(_) => Some(HostRule::Denied),
        _ if old.is_none() => return Err(Failure::new(format!("{subject} is not on the list"))),
        _ => None,
    };
    catalog.set_host(volume.id, nqn, rule.as_ref()).await?;
    drop(catalog);

    match &rule {
        None => announce(format_args!("{subject} is off the list")),
        Some(HostRule::Denied) => announce(format_args!("{subject} is denied")),
        Some(rule) => {
            announce(format_args!("{subject} is allowed. Add these options to its `nvme connect` command:"));
            announce(&*connect_options(nqn, rule));
        }
    }
    if rule == Some(HostRule::Denied) && old.is_none() && !deployment.local.allowed_hosts.contains(&host.nqn)
    {
        announce("note: it was not on the list; `hazelctl host list` shows the names that are");
    }
    if enforce(dir, &deployment).await? {
        announce("warning: any host is allowed, so one that has a rule gets past it by giving another name");
    }
    Ok(())
}

fn find_volume(volumes: Vec<Volume>, name: Option<&str>) -> Result<Volume, Failure> {
    let found = volumes.into_iter().find(|volume| name.is_none_or(|name| volume.name == name));
    found.ok_or_else(|| Failure::usage(format!("there is no volume {:?}", name.unwrap_or_default())))
}

fn connect_options(nqn: &Nqn, rule: &HostRule) -> Zeroizing<String> {
    let name = format!("--hostnqn '{}'", nqn.as_str().replace('\'', r"'\''"));
    Zeroizing::new(match rule.credentials().map(|it| (it.host().expose(), it.controller().expose())) {
        Some((host, controller)) => {
            [&name, " --dhchap-secret ", &host, " --dhchap-ctrl-secret ", &controller].concat()
        }
        None => name,
    })
}

/// Has this machine's `hazel-local` apply the change now. Returns whether it serves hosts that have no rule.
async fn enforce(dir: &Path, deployment: &Deployment) -> Result<bool, Failure> {
    let mut client = admin::client(dir, deployment)?;
    let time = deployment.local.patience() + RELOAD_TIME;
    match admin::answer(time, client.reload_hosts(ReloadHostsRequest {})).await {
        Ok(answer) => Ok(answer.serves_any_host),
        Err(cause) if cause == admin::NOT_RUNNING => {
            announce(
                "note: no hazel-local runs here; one that runs elsewhere applies this within 2 s of reaching hazel-kbs",
            );
            Ok(deployment.local.allow_any_host)
        }
        Err(cause) => {
            Err(Failure::new(cause).context("the change is stored, but hazel-local has not applied it yet"))
        }
    }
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

async fn list(catalog: &Catalog, deployment: &Deployment, json: bool) -> Result<(), Failure> {
    let (volumes, mut lists) = (catalog.volumes().await?, catalog.hosts().await?);
    let mut listing = Listing { hosts: Vec::new(), allow_any_host: deployment.local.allow_any_host };
    for Volume { id, name, .. } in &volumes {
        let hosts = lists.by_volume.remove(id).unwrap_or_default();
        let configured = deployment.local.allowed_hosts.iter().map(HostName::nqn);
        let configured = configured.filter(|nqn| !hosts.contains_key(nqn)).map(|nqn| (nqn, &HostRule::Named));
        listing.hosts.extend(hosts.iter().chain(configured).map(|(nqn, rule)| Entry {
            volume: name,
            nqn: nqn.to_string(),
            rule: rule.name(),
            configured: !hosts.contains_key(nqn),
        }));
    }
    if json {
        return report::print_json(&listing);
    }
    for Entry { volume, nqn, rule, configured } in &listing.hosts {
        let source = if *configured { ", in local.toml" } else { "" };
        announce(format_args!("volume {volume:?}: host {nqn:?} is {rule}{source}"));
    }
    let place = if listing.allow_any_host { "on every address" } else { "only on loopback" };
    announce(format_args!("by local.toml, any other host is served {place}"));
    Ok(())
}
