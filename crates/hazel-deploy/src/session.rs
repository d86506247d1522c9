//! Reaching the broker: through its socket or port while it runs, and else through its store, if that is here.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use hazel_catalog::{Name, Refusal};
use hazel_client::{CallError, Client, Gateway, Server};
use hazel_control::admin::{Channel, Socket};
use hazel_control::{
    AttesterConfig, Broker, BrokerError, Fingerprint, Identity, IdentityConfig, Policy, Role, Trust,
};
use hazel_kbs::Kbs;
use hazel_service::{Address, Failure, OrLog, config};

use crate::deployment::Deployment;
use crate::parse::control_address;

/// Whom a command is for, and in whose name.
#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Options of all commands")]
pub struct Target {
    /// The deployment to act on, for commands other than init and up
    #[arg(long = "dir", id = "deployment", env = "HAZEL_DIR", global = true, value_name = "DIR")]
    pub dir: Option<PathBuf>,
    /// An admin's or a tenant's credential [default: the deployment's own that the command needs]
    #[arg(long, env = "HAZEL_CREDENTIAL", global = true, value_name = "FILE")]
    pub credential: Option<PathBuf>,
    /// A broker on another machine; may be repeated
    #[arg(long, env = "HAZEL_BROKER", global = true, value_name = "ADDR", value_delimiter = ',', value_parser = control_address)]
    pub broker: Vec<Address>,
    /// The control address of a gateway on another machine
    #[arg(long, env = "HAZEL_GATEWAY", global = true, value_name = "ADDR", value_parser = control_address)]
    pub gateway: Option<Address>,
    /// Talk only to services whose evidence this policy accepts
    #[arg(long, env = "HAZEL_POLICY", global = true, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// The one volume that the command needs to see, if it is so.
    #[arg(skip)]
    pub only_volume: Option<Name>,
    /// Where lines for people go.
    #[arg(skip)]
    pub messages: Messages,
}

/// Takes each line in which an operation says what it has done, or warns of something. By default they are logged.
#[derive(Clone, Copy)]
pub struct Messages(pub fn(&dyn Display));

impl Default for Messages {
    fn default() -> Self {
        Self(|line| tracing::info!("{line}"))
    }
}

impl Messages {
    pub(crate) fn say(self, line: impl Display) {
        self.0(&line);
    }
}

/// For commands that show an admin all, and a tenant its own.
pub const ANYONE: &[Role] = &[Role::Admin, Role::Tenant];

/// Those who may ask how a deployment is, best first. A machine with no person's credential asks in a service's name.
pub(crate) const ASKERS: &[Role] = &[Role::Admin, Role::Tenant, Role::Local, Role::Remote];

impl Target {
    pub(crate) fn dir(&self) -> Result<&Path, Failure> {
        self.dir
            .as_deref()
            .ok_or_else(|| Failure::usage("name the deployment with --dir DIR, or set HAZEL_DIR"))
    }

    /// The deployment in its directory.
    pub fn deployment(&self) -> Result<Deployment<'_>, Failure> {
        Deployment::at(self.dir()?)
    }

    /// Absent for a command that works through addresses alone.
    pub fn optional_deployment(&self) -> Result<Option<Deployment<'_>>, Failure> {
        self.dir.as_deref().map(Deployment::at).transpose()
    }

    /// The credential that was given, or else this machine's for the first of `roles` that it has one for.
    pub fn identity(&self, roles: &[Role]) -> Result<Identity, Failure> {
        let identity = Identity::load_any(&self.identity_files(roles)?)?;
        if !roles.contains(&identity.role()) {
            let (needed, found) = (roles[0], identity.role());
            return Err(Failure::usage(format!(
                "this needs a credential of the {needed} role, not of {found}"
            )));
        }
        if let Some(file) = self.policy.as_ref().filter(|_| !identity.role().is_service()) {
            identity.set_trust(&Trust { policy: config::load::<Policy>(file)?, ..Trust::default() })?;
        }
        Ok(identity)
    }

    /// The identity to ask one of this machine's services with. Its own sees all that it has.
    pub(crate) fn operator(&self, service: Role) -> Result<Identity, Failure> {
        match self.credential.is_some() || self.gateway.is_some() {
            true => self.identity(ASKERS),
            false => self.identity(&[Role::Admin, service]),
        }
    }

    fn identity_files(&self, roles: &[Role]) -> Result<IdentityConfig, Failure> {
        if let Some(file) = &self.credential {
            return Ok(IdentityConfig::credential(file));
        }
        if self.dir.is_some() || self.broker.is_empty() {
            for &role in roles {
                if let Some(files) = self.deployment()?.identity(role)? {
                    return Ok(files);
                }
            }
        }
        Err(Failure::usage(format!(
            "this needs a credential of the {} role; give one with --credential FILE",
            roles[0]
        )))
    }

    /// The gateway that was named, or else this machine's, if it has one.
    pub(crate) fn find_gateway(&self, identity: &Identity) -> Result<Option<Gateway>, Failure> {
        if let Some(address) = &self.gateway {
            return Ok(Some(Gateway::at(address, identity)));
        }
        let local = self.optional_deployment()?.map(|deployment| deployment.local()).transpose()?.flatten();
        let Some(local) = local else { return Ok(None) };
        Ok(Some(Gateway::here(
            dial(local.admin_socket(), identity, Role::Local)?,
            key_here(self, Role::Local)?,
        )))
    }

    /// The same, for a command that sees all the volumes of this machine's gateway.
    pub fn operators_gateway(&self) -> Result<Gateway, Failure> {
        self.find_gateway(&self.operator(Role::Local)?)?.ok_or_else(Gateway::missing)
    }

    /// How this machine's server is, if there is one that answers. Being asked has it apply the stored changes at once.
    pub async fn ask_server(&self) -> Option<hazel_control::admin::ServerStatus> {
        self.on_server(async |server| server.status().await).await
    }

    /// What this machine's server says that each snapshot holds alone, if there is one that answers.
    pub async fn measure_snapshots(&self) -> hazel_control::admin::MeasureSnapshotsResponse {
        self.on_server(async |server| server.measure_snapshots().await).await.unwrap_or_default()
    }

    async fn on_server<T>(&self, call: impl AsyncFnOnce(Server) -> Result<T, CallError>) -> Option<T> {
        let asking = async {
            let server = server_here(&self.deployment()?.needed_remote()?, &self.operator(Role::Remote)?)?;
            Ok::<_, Failure>(call(server).await?)
        };
        asking.await.or_log("ask this machine's server")
    }

    /// In the name that [`operators_gateway`](Self::operators_gateway) has.
    pub async fn operators_session(&self) -> Result<Session, Failure> {
        self.session_as(self.operator(Role::Local)?).await
    }

    /// Connects with the credential that was given, or else this machine's for the first of `roles` that it has one for.
    pub async fn session(&self, roles: &[Role]) -> Result<Session, Failure> {
        self.session_as(self.identity(roles)?).await
    }

    /// A tenant's, which does not fetch its other volumes.
    pub async fn session_for(&self, volume: &Name) -> Result<Session, Failure> {
        Self { only_volume: Some(volume.clone()), ..self.clone() }.session(&[Role::Tenant]).await
    }

    pub(crate) async fn session_as(&self, identity: Identity) -> Result<Session, Failure> {
        let session = self.connect(&identity).await?;
        let lifetime = Duration::from_secs(session.view.certificate_seconds);
        if identity.role().is_service() || !identity.is_due(lifetime) {
            return Ok(session);
        }
        if let Err(failure) = session.renew(&identity).await {
            tracing::warn!("this credential expires soon, and cannot be renewed: {failure}");
        }
        // The broker may have been silent only because the old certificate had expired.
        if session.silence.is_some() { self.connect(&identity).await } else { Ok(session) }
    }

    async fn connect(&self, identity: &Identity) -> Result<Session, Failure> {
        let (Session { client, silence }, target) = (self.reach_broker(identity).await?, self.clone());
        let client = client.finding_gateway(move |identity| target.find_gateway(identity));
        Ok(Session { client, silence })
    }

    async fn reach_broker(&self, identity: &Identity) -> Result<Session, Failure> {
        let mut addresses = self.broker.clone();
        if addresses.is_empty() {
            if self.dir.is_none() {
                return Err(Failure::usage(
                    "name the broker with --broker ADDR, or the deployment with --dir DIR",
                ));
            }
            match self.deployment()?.kbs()? {
                Some(kbs) => return self.connect_here(&kbs, identity).await,
                None => addresses = self.deployment()?.brokers()?,
            }
        }
        identity.check_usable()?;
        Ok(self.session_over(Broker::remote(&addresses, identity)?, identity).await?)
    }

    async fn session_over(&self, broker: Broker, identity: &Identity) -> Result<Session, BrokerError> {
        Ok(Session { client: Client::over(broker, identity, self.only_volume.clone()).await?, silence: None })
    }

    async fn connect_here(&self, kbs: &hazel_kbs::Config, identity: &Identity) -> Result<Session, Failure> {
        let socket =
            kbs.admin_socket().ok_or_else(|| Failure::new("cannot tell where the broker answers"))?;
        // Anyone can take the socket's name, so a refusal in the handshake does not show that the broker runs.
        let silence = match self.session_over(Broker::on_socket(socket, identity)?, identity).await {
            Ok(session) => return Ok(session),
            Err(error @ BrokerError::Denied(_)) => return Err(error.into()),
            Err(error @ BrokerError::Refused(_)) if self.policy.is_some() => return Err(error.into()),
            Err(error) => hazel_client::explain_silence(&error),
        };
        let unopened = |error| Failure::new(error).context(format!("the broker cannot be asked ({silence})"));
        let store = Arc::new(Kbs::open_for_tool(kbs).map_err(unopened)?);
        let broker = Broker::in_process_or_on_socket(store, identity.as_peer()?, socket, identity)?;
        Ok(Session { silence: Some(silence), ..self.session_over(broker, identity).await? })
    }
}

/// A client, and how it has reached the broker.
pub struct Session {
    client: Client,
    /// Why the store was opened in the broker's place, if so.
    pub silence: Option<String>,
}

impl std::ops::Deref for Session {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl std::ops::DerefMut for Session {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}

impl Session {
    pub(crate) async fn over(broker: Broker, identity: &Identity) -> Result<Self, BrokerError> {
        Target::default().session_over(broker, identity).await
    }

    /// In the name of whoever has the store key, which needs no evidence.
    pub(crate) async fn as_owner(kbs: &hazel_kbs::Config) -> Result<Self, Failure> {
        let files = IdentityConfig { attestation: AttesterConfig::default(), ..kbs.identity.clone() };
        let identity = Identity::load(&files, Role::Kbs)?;
        let broker = Broker::in_process(Arc::new(Kbs::open_for_tool(kbs)?), identity.as_peer()?)?;
        Ok(Self::over(broker, &identity).await?)
    }

    /// Its client, for work that is of no use unless the broker runs.
    pub fn into_running(self, work: &str) -> Result<Client, Refusal> {
        match self.silence {
            Some(cause) => Err(Refusal::unavailable(format!("{work} need the broker, but {cause}"))),
            None => Ok(self.client),
        }
    }

    pub(crate) async fn renew(&self, identity: &Identity) -> Result<(), Failure> {
        self.broker.renew(identity, Duration::from_secs(self.view.certificate_seconds)).await
    }

    /// The disks in some lists with commas. What is the name of one disk is that disk, even if it has commas.
    pub fn disks(&self, lists: &[String]) -> Result<Vec<Name>, Failure> {
        let is_disk = |text: &str| self.view.devices.iter().any(|device| device.name.as_str() == text);
        let mut disks = Vec::new();
        for list in lists {
            let mut rest = Some(list.as_str());
            while let Some(text) = rest {
                let ends = text.match_indices(',').map(|(at, _)| at).chain([text.len()]);
                let end = ends.clone().rfind(|&end| is_disk(&text[..end])).or(ends.min()).unwrap_or_default();
                disks.push(text[..end].parse().map_err(Failure::usage)?);
                rest = text.get(end + 1..);
            }
        }
        Ok(disks)
    }

    /// The settings of this machine's gateway, if that is meant and this tenant is at home there.
    pub fn home(&self, target: &Target) -> Result<Option<hazel_local::Config>, Failure> {
        let here = target.optional_deployment()?.filter(|_| target.gateway.is_none());
        let local = here.map(|deployment| deployment.local()).transpose()?.flatten();
        Ok(local
            .filter(|local| self.tenant().is_some_and(|tenant| local.tenant.as_ref() == Some(&tenant.name))))
    }
}

/// The key of one of this machine's services. It reads no secret.
pub fn key_here(target: &Target, service: Role) -> Result<Option<Fingerprint>, Failure> {
    let Some(deployment) = target.optional_deployment()? else { return Ok(None) };
    let certificate = deployment.identity(service)?.and_then(|files| std::fs::read(files.certificate).ok());
    Ok(certificate.and_then(|pem| hazel_control::PublicKey::from_pem(&pem)).map(|key| key.fingerprint()))
}

fn dial(socket: Option<&Socket>, identity: &Identity, service: Role) -> Result<Channel, Failure> {
    let socket = socket.ok_or_else(|| Failure::new(format!("cannot tell where the {service:#} answers")))?;
    Ok(socket.dial(identity, service)?)
}

pub(crate) fn server_here(config: &hazel_remote::Config, identity: &Identity) -> Result<Server, Failure> {
    Ok(Server::over(dial(config.admin_socket(), identity, Role::Remote)?))
}
