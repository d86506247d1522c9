//! `hazelctl tenant`: those who own volumes.

use clap::Subcommand;
use hazel_catalog::{Limits, Name, Refusal, Tenant};
use hazel_client::Applicant;
use hazel_control::Role;
use hazel_deploy::{ANYONE, Recipient, Session, Target};
use hazel_service::{Failure, Size};
use serde::Serialize;

use crate::output::say;
use crate::volume::LimitOptions;
use crate::{output, report};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Add a tenant, and write its credential; limits are those that each of its volumes gets
    Create {
        name: Name,
        #[command(flatten)]
        recipient: Recipient,
        #[command(flatten)]
        limits: LimitOptions,
    },
    /// Change a tenant's quota, or the limits that its new volumes get
    #[command(group = clap::ArgGroup::new("change").args(["quota", "iops", "bandwidth"]).required(true).multiple(true))]
    Set {
        name: Name,
        /// The most that its volumes' sizes, and what its snapshots hold alone, may add up to; 0 is no quota
        #[arg(long, value_name = "SIZE")]
        quota: Option<Size>,
        #[command(flatten)]
        limits: LimitOptions,
    },
    /// Show the tenants
    List,
    /// Shut a tenant out and detach its volumes, whose data stays
    Revoke { name: Name },
    /// After a restore, say that each tenant, machine and host that the catalog lets in may come
    Confirm,
    /// Give a tenant a new credential in place of its old one; this needs the broker's store
    Recover {
        name: Name,
        #[command(flatten)]
        recipient: Recipient,
    },
}

pub(crate) async fn run(target: &Target, command: Command) -> Result<(), Failure> {
    hazel_service::harden()?;
    match command {
        Command::Create { name, recipient, limits } => {
            let (admin, limits) = (target.session(&[Role::Admin]).await?, limits.over(Limits::default()));

            let file = recipient.issue(target, &admin, &Applicant::Tenant(name.clone(), limits)).await?;
            output::set("credential", file.to_string_lossy());
            say(format_args!(
                "made tenant {name:?}; hand it {file:?}, to use with --credential, and keep no copy"
            ));
        }
        Command::List => list(&target.session(ANYONE).await?)?,
        Command::Set { name, quota, limits } => set(target, &name, quota, &limits).await?,
        Command::Revoke { name } => {
            target.session(&[Role::Admin]).await?.revoke_tenant(&name).await?;
            say(format_args!(
                "tenant {name:?} is revoked; gateways that reach the broker cut it off within 2 s"
            ));
        }
        Command::Confirm => {
            target.session(&[Role::Admin]).await?.confirm_access().await?;
            say("no tenant, gateway or host is suspended");
        }
        Command::Recover { name, recipient } => {
            let owner = target.owners_session().await?;
            let file = recipient.issue(target, &owner, &Applicant::RecoveredTenant(name.clone())).await?;
            output::set("credential", file.to_string_lossy());
            say(format_args!(
                "tenant {name:?} has the new credential {file:?}, and its old one no longer counts"
            ));
        }
    }
    Ok(())
}

async fn set(
    target: &Target,
    name: &Name,
    quota: Option<Size>,
    limits: &LimitOptions,
) -> Result<(), Failure> {
    let mut admin = target.session(&[Role::Admin]).await?;
    let old = admin.view.tenants.iter().find(|tenant| tenant.name == *name);
    let old = old.ok_or_else(|| Refusal::not_found(format!("there is no tenant {name:?}")))?;
    let (limits, provisioned) = (limits.over(old.limits), old.provisioned(&admin.view.volumes));
    let quota = quota.map_or(old.quota, |size| Some(size.bytes()).filter(|&bytes| bytes > 0));
    admin.set_tenant(name, limits, quota).await?;
    let (shown, limits) =
        (quota.map_or("none".into(), |it| Size::new(it).to_string()), report::limits(limits));
    say(format_args!("tenant {name:?}: quota {shown}, limits of new volumes: {limits}"));
    if quota.is_some_and(|quota| provisioned > quota) {
        say(format_args!(
            "note: its volumes have {} already; they stay, but none can grow",
            Size::new(provisioned)
        ));
    }
    Ok(())
}

#[derive(Serialize)]
struct Entry<'a> {
    name: &'a Name,
    revoked: bool,
    volumes: usize,
    #[serde(rename = "promised")]
    provisioned: u64,
    quota: Option<u64>,
    limits: Limits,
}

fn list(session: &Session) -> Result<(), Failure> {
    let volumes = &session.view.volumes;
    let entries =
        session.view.tenants.iter().map(|tenant @ Tenant { name, revoked, limits, quota, .. }| Entry {
            name,
            revoked: *revoked,
            volumes: volumes.iter().filter(|it| it.tenant == *name && it.snapshot.is_none()).count(),
            provisioned: tenant.provisioned(volumes),
            quota: *quota,
            limits: *limits,
        });
    report::list(
        "tenants",
        &entries.collect::<Vec<_>>(),
        ["NAME", "VOLUMES", "PROVISIONED", "LIMITS", "STATE", "QUOTA"],
        |it| {
            [
                it.name.as_str().into(),
                it.volumes.to_string(),
                report::bytes(it.provisioned).to_string(),
                report::limits(it.limits),
                if it.revoked { "revoked" } else { "active" }.into(),
                report::or_dash(it.quota.map(report::bytes)),
            ]
        },
    )
}
