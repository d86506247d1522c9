//! Enrols services and admins, and keeps the broker up to date with what they run on.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use hazel_catalog::{Change, Name};
use hazel_client::Applicant;
use hazel_control::{Identity, IdentityConfig, KeySource, Peer, Policy, PrivateKey, Role};
use hazel_service::{Address, Failure, config};

use crate::credential::Recipient;
use crate::deployment::{KBS_CONFIG, SERVICES, TRUSTED, config_name};
use crate::hardware::Hardware;
use crate::keys::STORE_KEY;
use crate::new_files::NewFiles;
use crate::options::dialled;
use crate::parse::{control_address, daemon_address, usable_address};
use crate::session::{Session, Target};
use crate::{hardware, keys};

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Local,
    Remote,
    Kbs,
    Admin,
}

/// A service or an admin to enrol.
#[derive(Args)]
pub struct Enrolment {
    name: Name,
    #[arg(long)]
    role: Kind,
    #[command(flatten)]
    recipient: Recipient,
    /// Where the service listens; for the gateway it may be repeated
    #[arg(long, value_name = "ADDR", value_parser = usable_address)]
    listen: Vec<Address>,
    /// Let a gateway serve NVMe without TLS off loopback, as RDMA and older hosts need
    #[arg(long)]
    allow_plaintext: bool,
    /// The address that gateways dial to reach a server, if it differs
    #[arg(long, value_name = "ADDR", value_parser = daemon_address)]
    advertise: Option<Address>,
    /// Where tenants on other machines reach a gateway
    #[arg(long, value_name = "ADDR", value_parser = control_address)]
    control: Option<Address>,
    /// The tenant whose volumes a gateway may serve without secrets, and over NBD [default: the first]
    #[arg(long, value_name = "NAME")]
    tenant: Option<Name>,
    /// Where the service serves /metrics and /health
    #[arg(long, value_name = "ADDR", value_parser = control_address)]
    metrics: Option<Address>,
    #[command(flatten)]
    hardware: Hardware,
}

/// Enrols a new key, and writes its files. `undo` gets what would take that back.
pub(crate) async fn enrol_service(
    admin: &Session,
    name: Name,
    role: Role,
    files: &IdentityConfig,
    undo: &mut Vec<Change>,
) -> Result<Identity, Failure> {
    if let Some(source @ KeySource::Tpm { .. }) = &files.machine_key {
        let hint = "cannot seal this machine's keys to a TPM; --no-seal keeps them in files";
        source.create_if_missing().map_err(|error| Failure::new(error).context(hint))?;
    }
    let key = PrivateKey::random();
    let machine = hardware::machine(name.clone(), role, key.public().fingerprint(), &files.attestation)?;
    admin.broker.apply([Change::Enrol { machine }]).await?;
    undo.push(Change::RevokeMachine { name });
    files.create(
        &key,
        &admin.broker.certify(&key.public()).await?,
        &admin.identity.authority()?,
        &admin.view.trust,
    )?;
    Ok(Identity::load(files, role)?)
}

impl Enrolment {
    /// Returns an admin's new credential. A service gets a directory instead.
    pub async fn carry_out(&self, target: &Target, admin: &Session) -> Result<Option<PathBuf>, Failure> {
        let name = &self.name;
        let role = match self.role {
            Kind::Local => Role::Local,
            Kind::Remote => Role::Remote,
            Kind::Kbs => Role::Kbs,
            Kind::Admin => {
                let file = self
                    .recipient
                    .issue(target, admin, &Applicant::Machine(name.clone(), Role::Admin, None))
                    .await?;
                target.messages.say(format_args!("enrolled admin {name:?}; its credential is {file:?}"));
                return Ok(Some(file));
            }
        };
        let (Some(dir), None, [_, ..]) = (&self.recipient.out, &self.recipient.public_key, &self.listen[..])
        else {
            return Err(Failure::usage(
                "a service needs --out DIR and --listen ADDR, and takes no --public-key",
            ));
        };
        let (mut made, mut undo, file) = (NewFiles::default(), Vec::new(), dir.join(config_name(role)));
        let _lock = made.claim(dir)?;
        made.trusted(dir)?;
        let files = self.hardware.identity(role, self.hardware.seal && role != Role::Kbs)?;
        self.write_settings(target, admin, role, files.clone(), &file, &mut made)?;
        let owner = owner_if_needed(target, role).await?;
        let enrolled = enrol_service(
            owner.as_ref().unwrap_or(admin),
            name.clone(),
            role,
            &files.resolve(&file),
            &mut undo,
        )
        .await;
        if enrolled.is_err() {
            admin.broker.apply(undo).await?;
        }
        let peer = enrolled?.as_peer()?;
        made.keep();
        target.messages.say(format_args!(
            "enrolled machine {name:?}; start it with `hazel-{role} --config` and {file:?}"
        ));
        if files.machine_key.is_none() {
            target.messages.say(format_args!(
                "note: it has its keys in it until you run `{}` on its machine",
                keys::move_command(dir)
            ));
        }
        if let Err(cause) = admin.view.trust.admit(&peer) {
            target
                .messages
                .say(format_args!("warning: {}; see `hazelctl policy`", hazel_service::Causes(&cause)));
        }
        Ok(None)
    }

    fn write_settings(
        &self,
        target: &Target,
        admin: &Session,
        role: Role,
        identity: IdentityConfig,
        file: &Path,
        made: &mut NewFiles,
    ) -> Result<(), Failure> {
        let brokers = || match target.broker.is_empty() {
            false => Ok(target.broker.clone()),
            true => match (target.deployment()?.brokers()?, target.deployment()?.kbs()?) {
                (known, Some(kbs)) if known.is_empty() => Ok::<_, Failure>(vec![dialled(&kbs.listen)?]),
                (known, _) => Ok(known),
            },
        };
        match (role, &self.listen[..]) {
            (Role::Local, _) => {
                let mut local = hazel_local::Config::new(self.listen.clone(), brokers()?, identity);
                (local.control, local.metrics) = (self.control.clone(), self.metrics.clone());
                let mut tenants = admin.view.tenants.iter().map(|tenant| &tenant.name);
                let found = tenants.find(|name| self.tenant.as_ref().is_none_or(|wanted| wanted == *name));
                local.tenant = Some(found.cloned().ok_or_else(|| Failure::usage("there is no such tenant"))?);
                local.allow_plaintext = self.allow_plaintext;
                crate::options::check_new_gateway(&local)?;
                made.config(file.into(), &local)
            }
            (Role::Remote, [listen]) => {
                let mut remote =
                    hazel_remote::Config::new(listen.clone(), brokers()?, Path::new(TRUSTED), identity);
                remote.advertise = Some(self.advertise.clone().map_or_else(|| dialled(listen), Ok)?);
                remote.metrics.clone_from(&self.metrics);
                made.config(file.into(), &remote)
            }
            (_, [listen]) => {
                let deployment = target.deployment()?;
                let first = deployment.needed_kbs()?;
                if !first.is_shared() {
                    return Err(Failure::usage(
                        "several brokers need store = \"etcd\", which this deployment does not have",
                    ));
                }
                let mut kbs: hazel_kbs::Config = config::load(&deployment.dir.join(KBS_CONFIG))?;
                (kbs.listen, kbs.metrics, kbs.identity) = (listen.clone(), self.metrics.clone(), identity);
                kbs.store_key = self.hardware.key(Path::new(TRUSTED).join(STORE_KEY), self.hardware.seal)?;
                kbs.store_key.resolve(file).create(&first.store_key.load()?)?;
                made.config(file.into(), &kbs)
            }
            _ => Err(Failure::usage(format!("the {role:#} listens on one address"))),
        }
    }
}

/// Only the store's owner may enrol a broker.
async fn owner_if_needed(target: &Target, role: Role) -> Result<Option<Session>, Failure> {
    if role == Role::Kbs { target.owners_session().await.map(Some) } else { Ok(None) }
}

/// Tells the broker of this machine's TPM after its settings have changed, and fetches the policy.
pub async fn update_machine(target: &Target) -> Result<(), Failure> {
    for role in SERVICES {
        let Some(files) = target.deployment()?.identity(role)? else { continue };

        let (admin, identity) = (&target.session(&[Role::Admin]).await?, Identity::load(&files, role)?);
        let key = identity.public_key().fingerprint();
        let known =
            admin.view.machine(key).ok_or_else(|| Failure::new(format!("this {role:#} is not enrolled")))?;
        let machine = hardware::machine(known.name.clone(), role, key, &files.attestation)?;
        target.messages.say(format_args!("machine {:?}: {}", machine.name, identity.attestation()));
        let is_new = machine.attestation_key != known.attestation_key;
        let owner = if is_new { owner_if_needed(target, role).await? } else { None };
        let author = owner.as_ref().unwrap_or(admin);
        if is_new {
            author.broker.apply([Change::Enrol { machine }]).await?;
        }
        author.renew(&identity).await?;
        identity.set_trust(&admin.view.trust)?;
    }
    target.messages.say("note: restart the services for this to take hold");
    Ok(())
}

impl Target {
    /// Connects as whoever has the store key of this machine's broker.
    pub async fn owners_session(&self) -> Result<Session, Failure> {
        Session::as_owner(&self.deployment()?.needed_kbs()?).await
    }

    /// This machine's services, as others would judge them.
    pub fn services_here(&self) -> Result<Vec<Peer>, Failure> {
        let mut peers = Vec::new();
        for role in SERVICES {
            if let Some(files) =
                self.optional_deployment()?.map(|it| it.identity(role)).transpose()?.flatten()
            {
                peers.push(Identity::load(&files, role)?.as_peer()?);
            }
        }
        Ok(peers)
    }

    /// A policy that accepts what this machine's services run now.
    pub fn measure(&self) -> Result<Policy, Failure> {
        let mut policy = Policy::default();
        for role in SERVICES {
            if let Some(files) = self.deployment()?.identity(role)? {
                policy.add(role, hardware::measure(&files.attestation)?.to_rule());
            }
        }
        Ok(policy)
    }
}
