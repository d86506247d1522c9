//! Who a program is, how it proves that, and whom it accepts.

mod create;
mod files;
mod trust_file;
mod verify;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

pub use files::{IdentityConfig, IdentityError, Private};
use files::{Vault, read};
use hazel_attest::{Attester, Binding, Kind};
use hazel_core::{Key, random_bytes};
use hazel_trust::{Peer, PublicKey, Role, Trust};
use parking_lot::RwLock;
use rustls::client::{ResolvesClientCert, Resumption};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{ClientConfig, ServerConfig, SignatureScheme};
use trust_file::TrustFile;
use verify::Root;
use zeroize::Zeroizing;

/// How far apart the clocks of two machines may be without either being wrong.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(60);
const PEM_END: &str = "-----END CERTIFICATE-----";
const PEM_BEGIN: &str = "-----BEGIN CERTIFICATE-----";

/// What a program needs to prove its role, and to judge others. Clones share a renewal.
///
/// Its configurations allow only TLS 1.3 with certificates on both sides. They never resume a session,
/// so every connection checks a certificate.
#[derive(Clone, Debug)]
pub struct Identity(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    config: IdentityConfig,
    vault: Vault,
    provider: Arc<CryptoProvider>,
    root: Root,
    role: Role,
    public_key: PublicKey,
    own: RwLock<Arc<CertifiedKey>>,
    attester: Arc<dyn Attester>,
    trust: RwLock<Arc<Trust>>,
    /// Only a service has one.
    trust_file: Option<TrustFile>,
    /// Whether that is known to be the latest.
    is_trust_latest: AtomicBool,
}

impl Identity {
    /// Reads the files, and checks that they belong together and name `role`. The certificate may have expired.
    pub fn load(config: &IdentityConfig, role: Role) -> Result<Self, IdentityError> {
        let identity = Self::load_any(config)?;
        match identity.role() {
            found if found == role => Ok(identity),
            found => Err(IdentityError::WrongRole { path: config.certificate.clone(), found, needed: role }),
        }
    }

    /// The same, for whichever role they name.
    pub fn load_any(config: &IdentityConfig) -> Result<Self, IdentityError> {
        Self::load_with(config, read)
    }

    /// A person's [credential](IdentityConfig::credential) that is in no file. Errors call it `name`.
    pub fn from_credential(name: &Path, contents: &[u8]) -> Result<Self, IdentityError> {
        Self::load_with(&IdentityConfig::all_in(name), |_| Ok(contents.to_vec().into()))
    }

    fn load_with(
        config: &IdentityConfig,
        read: impl Fn(&Path) -> Result<zeroize::Zeroizing<Vec<u8>>, IdentityError>,
    ) -> Result<Self, IdentityError> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        // It is read once, so that the authority which is trusted is the one that the machine key is bound to.
        let authority = read(&config.ca)?;
        let ca = CertificateDer::pem_slice_iter(&authority).map_while(Result::ok).last();
        let root = Root::new(ca.ok_or_else(|| no_certificate(&config.ca))?, &provider)
            .map_err(|error| IdentityError::BadAuthority(config.ca.clone(), error))?;
        let (certificate, role) = check_certificate(config, &root, &read(&config.certificate)?)?;
        let public_key =
            PublicKey::in_certificate(&certificate).ok_or_else(|| no_certificate(&config.certificate))?;
        let vault = Vault::open(config, &authority)?;
        if let Some(keys) = config.key_directory().filter(|keys| keys.unfinished_mark().exists()) {
            return Err(IdentityError::Moving(keys.0));
        }
        let key =
            PrivateKeyDer::from_pem_slice(&vault.unseal(Private::Key, &config.key, read(&config.key)?)?)
                .map_err(|_| IdentityError::Malformed(config.key.clone(), "private key in PEM form"))?;
        let own = CertifiedKey::from_der(vec![certificate], key, &provider)
            .map_err(|error| IdentityError::BadKey(config.key.clone(), config.certificate.clone(), error))?;
        let trust_file = role.is_service().then(|| TrustFile::of(config, &vault, role));
        let (trust, is_latest) =
            trust_file.as_ref().map_or(Ok((Trust::default(), true)), |file| file.read(&vault))?;
        Ok(Self(Arc::new(Inner {
            attester: config.attestation.attester(),
            config: config.clone(),
            own: Arc::new(own).into(),
            trust: Arc::new(trust).into(),
            trust_file,
            is_trust_latest: is_latest.into(),
            vault,
            provider,
            root,
            role,
            public_key,
        })))
    }

    /// What its certificate names.
    pub fn role(&self) -> Role {
        self.0.role
    }

    /// The key that its certificate is for.
    pub fn public_key(&self) -> &PublicKey {
        &self.0.public_key
    }

    /// A key for this machine's other files, if its disks are not trusted.
    pub fn machine_key(&self) -> Option<&Key> {
        self.0.vault.0.as_ref()
    }

    /// Where this machine keeps its keys and its records of progress, if it has such a place.
    pub fn key_directory(&self) -> Option<crate::KeyDirectory> {
        self.0.config.key_directory()
    }

    /// The authority's certificate, in PEM form.
    pub fn authority(&self) -> Result<String, IdentityError> {
        let text = read(&self.0.config.ca)?;
        let last =
            str::from_utf8(&text).ok().and_then(|text| text.rsplit(PEM_BEGIN).next()?.split(PEM_END).next());
        last.map(|body| format!("{PEM_BEGIN}{body}{PEM_END}\n"))
            .ok_or_else(|| no_certificate(&self.0.config.ca))
    }

    /// The kind of evidence that it shows, as people are told.
    pub fn attestation(&self) -> String {
        Peer::describe(self.0.config.attestation.kind())
    }

    /// The kind of its evidence, if that is more than its certificate.
    pub fn hardware_evidence(&self) -> Option<hazel_attest::Kind> {
        Some(self.0.config.attestation.kind()).filter(|&kind| kind != hazel_attest::Kind::Certificate)
    }

    /// How long its certificate still holds.
    pub fn time_left(&self) -> Duration {
        self.time_left_of(&self.0.own.read().cert[0])
    }

    fn time_left_of(&self, certificate: &CertificateDer<'_>) -> Duration {
        let end = Duration::from_secs(self.0.root.expiry_of(certificate));
        end.saturating_sub(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
    }

    /// Whether less than half of a new certificate's lifetime is left.
    pub fn is_due(&self, lifetime: Duration) -> bool {
        self.time_left() < lifetime / 2
    }

    /// Fails if no peer would accept its certificate any more, or if it would judge a broker by an old policy.
    pub fn check_usable(&self) -> Result<(), hazel_service::Failure> {
        if let Some(file) =
            self.0.trust_file.as_ref().filter(|_| !self.0.is_trust_latest.load(Ordering::SeqCst))
        {
            return Err(hazel_service::Failure::tampering(IdentityError::OldPolicy(file.path.clone())));
        }
        if self.time_left().is_zero() {
            return Err(IdentityError::Expired(self.0.config.certificate.clone()).into());
        }
        Ok(())
    }

    /// Fails if a certificate that was just issued for `lifetime` has far less left, and also less than its own.
    pub(crate) fn check_renewal(&self, certificate: &str, lifetime: Duration) -> Result<(), IdentityError> {
        let (new, _) = check_certificate(&self.0.config, &self.0.root, certificate.as_bytes())?;
        let left = self.time_left_of(&new);
        if left + CLOCK_TOLERANCE < lifetime / 2 && left <= self.time_left() {
            return Err(IdentityError::BrokerClock(self.0.config.certificate.clone()));
        }
        Ok(())
    }

    /// Uses a new certificate for its key from now on, even if that then cannot be stored.
    pub fn renew(&self, certificate: &str) -> Result<(), IdentityError> {
        let Inner { config, root, role, public_key, own, .. } = &*self.0;
        let (der, named) = check_certificate(config, root, certificate.as_bytes())?;
        if named != *role || PublicKey::in_certificate(&der).as_ref() != Some(public_key) {
            return Err(IdentityError::Malformed(
                config.certificate.clone(),
                "key and role that the new one is for",
            ));
        }
        let key = own.read().key.clone();
        *own.write() = Arc::new(CertifiedKey::new(vec![der], key));
        let old = read(&config.certificate)?;
        let around = str::from_utf8(&old)
            .ok()
            .and_then(|text| Some((text.split_once(PEM_BEGIN)?.0, text.split_once(PEM_END)?.1)));
        let (before, after) = around.ok_or_else(|| no_certificate(&config.certificate))?;
        let new = Zeroizing::new([before, certificate.trim_end(), after].concat());
        Ok(hazel_service::files::replace(&config.certificate, new.as_bytes())?)
    }

    /// Whom it accepts.
    pub fn trust(&self) -> Arc<Trust> {
        self.0.trust.read().clone()
    }

    /// Changes that from now on, even if a service then cannot store its copy.
    pub fn set_trust(&self, trust: &Trust) -> Result<(), IdentityError> {
        let Inner { vault, trust_file, is_trust_latest, .. } = &*self.0;
        *self.0.trust.write() = Arc::new(trust.clone());
        if let Some(file) = trust_file
            && !(is_trust_latest.load(Ordering::SeqCst) && file.has(vault, trust))
        {
            // Until all of the write has succeeded, the next call tries it again.
            is_trust_latest.store(false, Ordering::SeqCst);
            file.write(vault, trust)?;
            is_trust_latest.store(true, Ordering::SeqCst);
        }
        Ok(())
    }

    /// Evidence for one end of one session. It works on any executor, and does not block that.
    pub async fn evidence(&self, binding: Binding) -> Result<Vec<u8>, IdentityError> {
        let attester = self.0.attester.clone();
        if self.0.config.attestation.kind() == Kind::Certificate {
            return Ok(attester.evidence(&binding)?);
        }
        let (done, outcome) = tokio::sync::oneshot::channel();
        let attest = move || drop(done.send(attester.evidence(&binding)));
        let started = std::thread::Builder::new().name("hazel-attest".into()).spawn(attest);
        started.map_err(IdentityError::Thread)?;
        Ok(outcome.await.expect("a thread that panics ends the process")?)
    }

    /// This program as others see it. It blocks while the hardware works.
    pub fn as_peer(&self) -> Result<Peer, IdentityError> {
        let binding = random_bytes();
        let (evidence, own) = (self.0.attester.evidence(&binding)?, self.0.own.read().clone());
        Peer::of(&own.cert[0], &binding, Some(&evidence)).map_err(IdentityError::OwnEvidence)
    }

    /// For connecting to a program of the `expected` role. The name given to the connection plays no
    /// part in the check; [`Role::server_name`] is a good one.
    pub fn client_config(&self, expected: Role) -> Arc<ClientConfig> {
        let mut config = ClientConfig::builder_with_provider(self.0.provider.clone())
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(self.0.root.verifier(&[expected]))
            .with_client_cert_resolver(self.0.clone());
        config.resumption = Resumption::disabled();
        config.enable_sni = false;
        Arc::new(config)
    }

    /// For accepting programs of the `allowed` roles.
    pub fn server_config(&self, allowed: &[Role]) -> Arc<ServerConfig> {
        let mut config = ServerConfig::builder_with_provider(self.0.provider.clone())
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has TLS 1.3")
            .with_client_cert_verifier(self.0.root.verifier(allowed))
            .with_cert_resolver(self.0.clone());
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Arc::new(config)
    }
}

impl ResolvesClientCert for Inner {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.own.read().clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

impl ResolvesServerCert for Inner {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.own.read().clone())
    }
}

fn no_certificate(path: &Path) -> IdentityError {
    IdentityError::Malformed(path.into(), "certificate in PEM form")
}

/// Checks it as of 1970, when each of Hazel's holds.
fn check_certificate(
    config: &IdentityConfig,
    root: &Root,
    pem: &[u8],
) -> Result<(CertificateDer<'static>, Role), IdentityError> {
    let certificate = CertificateDer::from_pem_slice(pem).map_err(|_| no_certificate(&config.certificate))?;
    let role = root.role_of(&certificate, UnixTime::since_unix_epoch(Duration::ZERO)).map_err(|error| {
        IdentityError::BadCertificate(config.certificate.clone(), config.ca.clone(), error)
    })?;
    Ok((certificate, role))
}
