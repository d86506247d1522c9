//! `hazelctl tenant`: those who own volumes.

use clap::Subcommand;
use hazel_catalog::{Change, Limits, Name, Tenant};
use hazel_control::Role;
use hazel_service::{Failure, announce};
use serde::Serialize;

use crate::credential::Recipient;
use crate::report::{self, Format};
use crate::services;
use crate::session::{ANYONE, Session, Target};
use crate::volume::LimitOptions;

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
    /// Show the tenants
    List(Format),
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
            let (mut admin, limits) = (target.session(&[Role::Admin]).await?, limits.over(Limits::default()));
            let change = |key| Change::CreateTenant { name: name.clone(), key, limits };
            let file = recipient.issue(&mut admin, &name, change).await?;
            announce(format_args!(
                "made tenant {name:?}; hand it {file:?}, to use with --credential, and keep no copy"
            ));
        }
        Command::List(format) => list(&target.session(ANYONE).await?, format)?,
        Command::Revoke { name } => {
            let mut admin = target.session(&[Role::Admin]).await?;
            admin.apply([Change::RevokeTenant { name: name.clone() }]).await?;
            announce(format_args!(
                "tenant {name:?} is revoked; gateways that reach hazel-kbs cut it off within 2 s"
            ));
            services::enforce(target, &admin.identity).await?;
        }
        Command::Confirm => {
            let mut admin = target.session(&[Role::Admin]).await?;
            admin.apply([Change::ConfirmAccess {}]).await?;
            announce("no tenant, gateway or host is suspended");
            services::enforce(target, &admin.identity).await?;
        }
        Command::Recover { name, recipient } => {
            let mut owner = Session::as_owner(&target.deployment()?.needed_kbs()?).await?;
            let change = |key| Change::RecoverTenant { name: name.clone(), key };
            let file = recipient.issue(&mut owner, &name, change).await?;
            announce(format_args!(
                "tenant {name:?} has the new credential {file:?}, and its old one no longer counts"
            ));
        }
    }
    Ok(())
}

#[derive(Serialize)]
struct Entry<'a> {
    name: &'a Name,
    revoked: bool,
    volumes: usize,
    promised: u64,
    limits: Limits,
}

fn list(session: &Session, format: Format) -> Result<(), Failure> {
    let entries = session.view.tenants.iter().map(|Tenant { name, revoked, limits, .. }| {
        let sizes =
            session.view.volumes.iter().filter(|volume| volume.tenant == *name).map(|volume| volume.size);
        Entry {
            name,
            revoked: *revoked,
            volumes: sizes.clone().count(),
            promised: sizes.fold(0, u64::saturating_add),
            limits: *limits,
        }
    });
    report::list(
        format,
        "tenants",
        &entries.collect::<Vec<_>>(),
        ["NAME", "VOLUMES", "PROMISED", "LIMITS", "STATE"],
        |it| {
            [
                it.name.as_str().into(),
                it.volumes.to_string(),
                report::bytes(it.promised).to_string(),
                report::limits(it.limits),
                if it.revoked { "revoked" } else { "active" }.into(),
            ]
        },
    )
}
