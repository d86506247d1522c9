//! `hazelctl policy`: the evidence that a deployment, or a tenant, accepts of each service.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use hazel_control::{Policy, Role};
use hazel_deploy::deployment::SERVICES;
use hazel_deploy::{ANYONE, Target};
use hazel_service::{Failure, config};

use crate::output::{self, say};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Print the policy: the deployment's for an admin, and its own for a tenant
    Show,
    /// Print a policy that accepts what this machine's services run now
    Measure,
    /// Replace the policy
    Set {
        file: PathBuf,
        /// Go on even if it refuses the broker or a service of this machine
        #[arg(long)]
        force: bool,
    },
}

pub(crate) async fn run(target: &Target, command: Command) -> Result<(), Failure> {
    match command {
        Command::Show => {
            let session = target.session(ANYONE).await?;
            print(session.tenant().map_or(&session.view.trust.policy, |tenant| &tenant.policy))
        }
        Command::Measure => print(&target.measure()?),
        Command::Set { file, force } => set(target, &file, force).await,
    }
}

fn print(policy: &Policy) -> Result<(), Failure> {
    if output::is_json() {
        return output::print_json(policy);
    }
    say(config::to_text(policy)?.trim_end());
    Ok(())
}

async fn set(target: &Target, file: &Path, force: bool) -> Result<(), Failure> {
    let (policy, mut session) = (config::load::<Policy>(file)?, target.session(ANYONE).await?);
    if !force && session.identity.role() == Role::Admin {
        session.check_policy(&policy, &target.services_here()?)?;
    }
    session.set_policy(policy.clone()).await?;
    say("the policy is stored; services that reach the broker follow it within 2 s");
    for role in SERVICES.into_iter().filter(|&role| policy.accepts_unattested(role)) {
        say(format_args!("note: it accepts the {role:#} unattested"));
    }

    Ok(())
}
