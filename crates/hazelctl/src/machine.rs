//! `hazelctl machine`: the services and admins that belong to a deployment.

use clap::Subcommand;
use hazel_catalog::Name;
use hazel_control::Role;
use hazel_deploy::{Enrolment, Session, Target};
use hazel_service::{Address, Failure};
use serde::Serialize;

use crate::output::say;
use crate::{output, report};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Add a service, in a new directory that --out names, or an admin; one with a TPM is enrolled on its own machine
    #[command(alias = "enroll")]
    Enrol(Box<Enrolment>),
    /// Tell the broker of this machine's TPM after its settings have changed, and fetch the policy
    Update,
    /// Shut a service or an admin out for good
    Revoke { name: Name },
    /// Show the services and admins
    List,
}

pub(crate) async fn run(target: &Target, command: Command) -> Result<(), Failure> {
    hazel_service::harden()?;
    let mut admin = target.session(&[Role::Admin]).await?;
    match command {
        Command::Enrol(enrolment) => {
            let credential = enrolment.carry_out(target, &admin).await?;
            credential.inspect(|file| output::set("credential", file.to_string_lossy()));
            Ok(())
        }
        Command::Update => hazel_deploy::update_machine(target).await,
        Command::List => list(&admin),
        Command::Revoke { name } => {
            admin.revoke_machine(&name).await?;
            say(format_args!(
                "machine {name:?} is revoked; services that reach the broker refuse it within 2 s"
            ));

            Ok(())
        }
    }
}

#[derive(Serialize)]
struct Entry<'a> {
    name: &'a Name,
    role: Role,
    key: hazel_control::Fingerprint,
    attestation_key: Option<hazel_control::Fingerprint>,
    address: Option<&'a Address>,
    revoked: bool,
}

fn list(admin: &Session) -> Result<(), Failure> {
    let machines = admin.view.machines.iter().map(|it| Entry {
        name: &it.name,
        role: it.role,
        key: it.key,
        attestation_key: it.attestation_key,
        address: it.address.as_ref(),
        revoked: it.revoked,
    });
    report::list(
        "machines",
        &machines.collect::<Vec<_>>(),
        ["NAME", "ROLE", "KEY", "TPM", "ADDRESS", "STATE"],
        |it| {
            [
                it.name.as_str().into(),
                it.role.to_string(),
                format!("{:.16}", it.key),
                report::or_dash(it.attestation_key.map(|key| format!("{key:.16}"))),
                report::or_dash(it.address),
                if it.revoked { "revoked" } else { "enrolled" }.into(),
            ]
        },
    )
}
