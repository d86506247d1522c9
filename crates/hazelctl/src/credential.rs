//! A person's credential: one file with a certificate, the authority's, and a private key.

use std::path::{Path, PathBuf};

use hazel_control::{Change, Fingerprint, Identity, IdentityConfig, Name, PrivateKey, PublicKey, Role};
use hazel_service::{Failure, announce, files};
use zeroize::Zeroizing;

use crate::deployment::SERVICES;
use crate::session::{ANYONE, Session, Target};

const MAX_PUBLIC_KEY_LEN: usize = 64 << 10;

pub(crate) fn text(certificate: &str, authority: &str, key: Option<&PrivateKey>) -> Zeroizing<String> {
    [certificate, authority, &key.map(PrivateKey::to_pem).unwrap_or_default()].concat().into()
}

#[derive(clap::Args, Default)]
pub(crate) struct Recipient {
    /// Where to write the credential [default: NAME.pem]
    #[arg(long, value_name = "PATH")]
    pub(crate) out: Option<PathBuf>,
    /// Certify its holder's own P-256 key, in PEM form, so that nobody else ever has the private half
    #[arg(long, value_name = "FILE")]
    pub(crate) public_key: Option<PathBuf>,
}

impl Recipient {
    /// Has the broker take a key by `change`, and writes its credential. Returns where.
    pub(crate) async fn issue(
        &self,
        session: &mut Session,
        name: &Name,
        change: impl FnOnce(Fingerprint) -> Change,
    ) -> Result<PathBuf, Failure> {
        let path =
            self.out.clone().unwrap_or_else(|| format!("{}.pem", name.as_str().replace('/', "_")).into());
        let (public, private) = match &self.public_key {
            Some(file) => (read_public_key(file)?, None),
            None => {
                let key = PrivateKey::random();
                (key.public(), Some(key))
            }
        };
        // The key is stored first, so that the broker never knows one that nobody has.
        files::create(&path, text("", "", private.as_ref()).as_bytes(), 0o600)?;
        if let Err(error) = session.broker.apply([change(public.fingerprint())]).await {
            if !matches!(error, hazel_control::BrokerError::Unreachable(_)) || private.is_none() {
                std::fs::remove_file(&path)?;
            }
            return Err(error.into());
        }
        let (certificate, authority) =
            (session.broker.certify(&public).await?, session.identity.authority()?);
        files::replace(&path, text(&certificate, &authority, private.as_ref()).as_bytes())?;
        if private.is_none() {
            announce(format_args!("note: its holder must append the private key to {path:?}"));
        }
        Ok(path)
    }
}

fn read_public_key(file: &Path) -> Result<PublicKey, Failure> {
    let text = files::read_secret(file, MAX_PUBLIC_KEY_LEN);
    let text = text.map_err(|error| Failure::usage(error).context(format!("cannot read {file:?}")))?;
    PublicKey::from_pem(&text)
        .ok_or_else(|| Failure::usage(format!("{file:?} holds no P-256 public key in PEM form")))
}

/// Renews these credentials, or else all that the deployment has.
pub(crate) async fn renew(target: &Target, credentials: &[PathBuf]) -> Result<(), Failure> {
    let deployment = target.optional_deployment()?;
    let mut all: Vec<_> = credentials.iter().map(|file| IdentityConfig::credential(file)).collect();
    match deployment {
        _ if !all.is_empty() => {}
        None => all.extend(target.credential.as_deref().map(IdentityConfig::credential)),
        Some(deployment) => {
            for role in SERVICES.iter().chain(ANYONE) {
                all.extend(deployment.identity(*role)?);
            }
        }
    }
    let session = match deployment.map(|deployment| deployment.kbs()).transpose()?.flatten() {
        Some(kbs) => Some(Session::as_owner(&kbs).await?),
        None if target.credential.is_some() || all.is_empty() => Some(target.session(ANYONE).await?),
        None => None,
    };
    for files in all {
        let identity = Identity::load_any(&files)?;
        let renewed = match &session {
            Some(session) => session.renew(&identity).await,
            None => async { target.session_as(identity.clone()).await?.renew(&identity).await }.await,
        };
        let hint = if session.is_none() && identity.role() != Role::Admin {
            " without an admin's --credential"
        } else {
            ""
        };
        renewed.map_err(|failure| failure.context(format!("cannot renew {:?}{hint}", files.certificate)))?;
        announce(format_args!(
            "renewed {:?}, for {} day(s)",
            files.certificate,
            identity.time_left().as_secs().div_ceil(86_400)
        ));
    }
    Ok(())
}
