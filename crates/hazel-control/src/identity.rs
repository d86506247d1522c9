//! A program's certificate and key, and the TLS configurations that they give.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hazel_service::{config, files};
use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{ClientConfig, ServerConfig};
use serde::{Deserialize, Serialize};

use crate::Role;
use crate::verify::Authority;

pub(crate) const CA_FILE: &str = "ca.pem";
const MAX_PEM_LEN: usize = 64 << 10;

/// The PEM files of an identity, as a section of a configuration file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IdentityPaths {
    /// The deployment's certificate authority.
    pub ca: PathBuf,
    /// This program's certificate.
    pub certificate: PathBuf,
    /// The certificate's private key.
    pub key: PathBuf,
}

impl IdentityPaths {
    /// Where [`create_pki`](crate::create_pki) puts the files of `role`.
    pub fn in_dir(dir: &Path, role: Role) -> Self {
        Self {
            ca: dir.join(CA_FILE),
            certificate: dir.join(format!("{role}.pem")),
            key: dir.join(format!("{role}.key")),
        }
    }

    /// Where these paths point, given that they were written in `config_file`.
    #[must_use]
    pub fn resolve(&self, config_file: &Path) -> Self {
        let [ca, certificate, key] =
            [&self.ca, &self.certificate, &self.key].map(|path| config::resolve(config_file, path));
        Self { ca, certificate, key }
    }
}

/// Why an identity was not loaded.
#[derive(Debug, thiserror::Error)]
pub enum IdentityError {
    /// A file cannot be read.
    #[error("cannot read {0:?}")]
    Read(PathBuf, #[source] io::Error),
    /// A file does not hold what it should. The parser's error is left out, as it may quote a key.
    #[error("{0:?} holds no {1} in PEM form")]
    NotPem(PathBuf, &'static str),
    /// The authority's certificate is malformed.
    #[error("{0:?} is not a usable certificate authority")]
    BadAuthority(PathBuf, #[source] rustls::Error),
    /// The certificate is foreign, malformed or out of date.
    #[error("certificate {:?} is not valid under the authority {:?}", .0.certificate, .0.ca)]
    BadCertificate(Box<IdentityPaths>, #[source] rustls::Error),
    /// The key is unusable or belongs to another certificate.
    #[error("{:?} is not the key of certificate {:?}", .0.key, .0.certificate)]
    BadKey(Box<IdentityPaths>, #[source] rustls::Error),
    /// The certificate is another program's.
    #[error("certificate {path:?} is for the {found} role, but this program needs {needed}")]
    WrongRole {
        /// The certificate's file.
        path: PathBuf,
        /// The role that it names.
        found: Role,
        /// The role of this program.
        needed: Role,
    },
}

/// What a program needs to prove its role, and to check the roles of others.
///
/// Its configurations allow only TLS 1.3 with certificates on both sides. They never resume a session,
/// so every connection checks a certificate.
#[derive(Clone, Debug)]
pub struct Identity {
    provider: Arc<CryptoProvider>,
    authority: Authority,
    own: Arc<SingleCertAndKey>,
}

impl Identity {
    /// Reads the files, and checks that they belong together and name `role`.
    pub fn load(paths: &IdentityPaths, role: Role) -> Result<Self, IdentityError> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let authority = Authority::new(read_pem(&paths.ca, "certificate")?, &provider)
            .map_err(|error| IdentityError::BadAuthority(paths.ca.clone(), error))?;
        let certificate: CertificateDer<'static> = read_pem(&paths.certificate, "certificate")?;
        let found = authority
            .role_of(&certificate, UnixTime::now())
            .map_err(|error| IdentityError::BadCertificate(paths.clone().into(), error))?;
        if found != role {
            return Err(IdentityError::WrongRole { path: paths.certificate.clone(), found, needed: role });
        }
        let key: PrivateKeyDer<'static> = read_pem(&paths.key, "private key")?;
        let own = CertifiedKey::from_der(vec![certificate], key, &provider)
            .map_err(|error| IdentityError::BadKey(paths.clone().into(), error))?;
        Ok(Self { provider, authority, own: Arc::new(own.into()) })
    }

    /// For connecting to a program of the `expected` role. The name given to the connection plays no
    /// part in the check; [`Role::server_name`] is a good one.
    pub fn client_config(&self, expected: Role) -> Arc<ClientConfig> {
        let mut config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(self.authority.verifier(&[expected]))
            .with_client_cert_resolver(self.own.clone());
        config.resumption = Resumption::disabled();
        config.enable_sni = false;
        Arc::new(config)
    }

    /// For accepting programs of the `allowed` roles.
    pub fn server_config(&self, allowed: &[Role]) -> Arc<ServerConfig> {
        let mut config = ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has TLS 1.3")
            .with_client_cert_verifier(self.authority.verifier(allowed))
            .with_cert_resolver(self.own.clone());
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Arc::new(config)
    }
}

fn read_pem<T: PemObject>(path: &Path, kind: &'static str) -> Result<T, IdentityError> {
    let text =
        files::read_secret(path, MAX_PEM_LEN).map_err(|error| IdentityError::Read(path.into(), error))?;
    T::from_pem_slice(&text).map_err(|_: pem::Error| IdentityError::NotPem(path.into(), kind))
}
