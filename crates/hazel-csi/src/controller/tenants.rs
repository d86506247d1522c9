//! A connection to the deployment for each credential.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use clap::Args;
use hazel_client::{Client, Gateway, Provisioner};
use hazel_control::{Broker, Identity, Policy, Role, Trust};
use hazel_service::{Address, Failure, config, files};
use parking_lot::Mutex;
use zeroize::Zeroizing;

/// The entry of a Secret that holds a tenant's credential.
const SECRET_KEY: &str = "credential";
const MAX_CREDENTIAL_LEN: usize = 1 << 20;
/// With more, all are dialled afresh.
const MAX_CONNECTIONS: usize = 256;

#[derive(Args)]
pub(crate) struct Options {
    /// A broker; may be repeated
    #[arg(long, value_name = "ADDR", required = true)]
    broker: Vec<Address>,
    /// A gateway's control address; may be repeated. The first that answers serves a volume, and the next is its standby
    #[arg(long, value_name = "ADDR", required = true)]
    gateway: Vec<Address>,
    /// A tenant's credential, for calls that come without a Secret
    #[arg(long, value_name = "FILE")]
    credential: Option<PathBuf>,
    /// Talk only to services whose evidence this policy accepts
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
}

/// What a call has brought to prove whose it is.
pub(super) struct Secret(Option<Zeroizing<String>>);

impl TryFrom<HashMap<String, String>> for Secret {
    type Error = tonic::Status;

    fn try_from(mut entries: HashMap<String, String>) -> Result<Self, tonic::Status> {
        match entries.remove(SECRET_KEY) {
            // The default credential would put the volume under another tenant than was meant.
            None if !entries.is_empty() => {
                Err(tonic::Status::invalid_argument(format!("the Secret has no entry called {SECRET_KEY:?}")))
            }
            credential => Ok(Self(credential.map(Zeroizing::new))),
        }
    }
}

#[derive(Clone)]
struct Connection {
    identity: Identity,
    broker: Broker,
    gateways: Vec<Gateway>,
}

pub(super) struct Tenants {
    options: Options,
    policy: Option<Policy>,
    /// By the hashes of their credentials.
    connections: Mutex<HashMap<blake3::Hash, Connection>>,
}

impl Tenants {
    pub(super) fn new(options: Options) -> Result<Self, Failure> {
        let policy = options.policy.as_deref().map(config::load).transpose()?;
        let tenants = Self { options, policy, connections: Mutex::default() };
        if tenants.has_default() {
            tenants.connection(&Secret(None))?;
        }
        Ok(tenants)
    }

    pub(super) fn has_default(&self) -> bool {
        self.options.credential.is_some()
    }

    /// It sees the catalog as of now.
    pub(super) async fn provisioner(&self, secret: &Secret) -> Result<Provisioner, Failure> {
        let Connection { identity, broker, gateways } = self.connection(secret)?;
        identity.check_usable()?;
        Provisioner::new(Client::over(broker, &identity, None).await?, gateways)
    }

    fn connection(&self, secret: &Secret) -> Result<Connection, Failure> {
        // The file is read each time, since Kubernetes replaces it when the credential is renewed.
        let (name, credential) = match (&secret.0, &self.options.credential) {
            (Some(text), _) => (Path::new("the Secret"), Zeroizing::new(text.as_bytes().to_vec())),
            (None, Some(file)) => {
                let read = files::read_secret(file, MAX_CREDENTIAL_LEN);
                (&**file, read.map_err(|error| Failure::new(error).context(format!("cannot read {file:?}")))?)
            }
            (None, None) => {
                return Err(Failure::usage("the class names no Secret, and the driver has no credential"));
            }
        };
        let (hash, mut connections) = (blake3::hash(&credential), self.connections.lock());
        if let Some(known) = connections.get(&hash) {
            return Ok(known.clone());
        }
        let identity = Identity::from_credential(name, &credential).map_err(Failure::usage)?;
        if identity.role() != Role::Tenant {
            return Err(Failure::usage(format!(
                "{name:?} holds a credential of the {} role, not a tenant's",
                identity.role()
            )));
        }
        if let Some(policy) = self.policy.clone() {
            identity.set_trust(&Trust { policy, ..Trust::default() })?;
        }
        let gateways = self.options.gateway.iter().map(|address| Gateway::at(address, &identity)).collect();
        let connection =
            Connection { broker: Broker::remote(&self.options.broker, &identity)?, identity, gateways };
        if connections.len() >= MAX_CONNECTIONS {
            connections.clear();
        }
        connections.insert(hash, connection.clone());
        Ok(connection)
    }
}
