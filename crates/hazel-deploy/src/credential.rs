//! A person's credential: one file with a certificate, the authority's, and a private key.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hazel_catalog::Name;
use hazel_client::{Applicant, NotAdmitted};
use hazel_control::{Identity, IdentityConfig, PrivateKey, PublicKey, Role};
use hazel_service::{Failure, files};
use nix::unistd::geteuid;
use zeroize::Zeroizing;

use crate::deployment::SERVICES;
use crate::session::{ANYONE, Session, Target};

const MAX_KEY_FILE_LEN: usize = 64 << 10;
/// The first line of a credential. It tells an unfinished one from a key that belongs to something else.
const HEADING: &str = "A credential for Hazel.\n";
/// Leaves room for `.pem`, and for the `.new` of a renewal, in the 255 bytes of a file's name.
const MAX_STEM_LEN: usize = 240;

pub(crate) fn text(certificate: &str, authority: &str, key: Option<&PrivateKey>) -> Zeroizing<String> {
    [certificate, authority, &key.map(PrivateKey::to_pem).unwrap_or_default()].concat().into()
}

/// Who gets a new credential.
#[derive(clap::Args, Default)]
pub struct Recipient {
    /// Where to write the credential [default: NAME.pem]
    #[arg(long, value_name = "PATH")]
    pub out: Option<PathBuf>,
    /// Certify its holder's own P-256 key, in PEM form, so that nobody else ever has the private half
    #[arg(long, value_name = "FILE")]
    pub public_key: Option<PathBuf>,
}

impl Recipient {
    /// Has the broker take a key, and writes its credential. Returns where.
    ///
    /// If the broker does not take the key, no file is left. If it goes away half-way, or this is killed, the key
    /// stays in the file, and the same command goes on with it.
    pub async fn issue(
        &self,
        target: &Target,
        session: &Session,
        applicant: &Applicant,
    ) -> Result<PathBuf, Failure> {
        let (path, authority) = (
            self.out.clone().unwrap_or_else(|| default_path(applicant.name())),
            session.identity.authority()?,
        );
        let (public, is_resumed) = self.begin(&path)?;
        let certificate = match session.admit(applicant, &public).await {
            Ok(certificate) => certificate,
            Err(NotAdmitted::Unfinished(error)) => {
                return Err(Failure::new(error)
                    .context(format!("{path:?} is unfinished; run this again to finish it")));
            }
            // A key that the broker has from an earlier try must stay, whatever this one asked for.
            Err(NotAdmitted::KeyInUse(error)) if is_resumed => return Err(error.into()),
            Err(refused) => {
                std::fs::remove_file(&path)?;
                return Err(refused.into());
            }
        };
        // All of it fits the block that the file has already, so a full file system cannot stop it now.
        files::append(&path, text(&certificate, &authority, None).as_bytes())?;

        if self.public_key.is_some() {
            target.messages.say(format_args!("note: its holder must append the private key to {path:?}"));
        }
        Ok(path)
    }

    /// Stores a new key, so that the broker never knows one that nobody has. Also says whether it found an
    /// unfinished credential instead.
    fn begin(&self, path: &Path) -> Result<(PublicKey, bool), Failure> {
        let given = self.public_key.as_deref().map(read_public_key).transpose()?;
        match (given, unfinished_key(path).as_deref()) {
            (Some(public), Some(key)) if key.is_empty() => Ok((public, true)),
            (None, Some(key)) if let Some(key) = PrivateKey::from_pem(key) => Ok((key.public(), true)),
            (Some(public), _) => {
                Ok(files::create(path, HEADING.as_bytes(), 0o600).map(|()| (public, false))?)
            }
            (None, _) => {
                let key = PrivateKey::random();
                files::create(path, Zeroizing::new([HEADING, &key.to_pem()].concat()).as_bytes(), 0o600)?;
                Ok((key.public(), false))
            }
        }
    }
}

/// `NAME.pem`, as far as that can be a file's name and an option's value.
fn default_path(name: &Name) -> PathBuf {
    let stem = name.as_str().replace('/', "_");
    let directory = if stem.starts_with('-') { "./" } else { "" };
    format!("{directory}{}.pem", &stem[..stem.floor_char_boundary(MAX_STEM_LEN)]).into()
}

/// What follows the heading of a credential that has no certificate yet. A file that another user could have
/// put there, or read, does not count.
fn unfinished_key(path: &Path) -> Option<Zeroizing<String>> {
    let is_private =
        |found: &Metadata| found.is_file() && found.uid() == geteuid().as_raw() && found.mode() & 0o077 == 0;
    path.symlink_metadata().ok().filter(is_private)?;
    let text = files::read_secret(path, MAX_KEY_FILE_LEN).ok()?;
    let key = str::from_utf8(&text).ok()?.strip_prefix(HEADING)?;
    (!key.contains("-----BEGIN CERTIFICATE")).then(|| String::from(key).into())
}

fn read_public_key(file: &Path) -> Result<PublicKey, Failure> {
    let text = files::read_secret(file, MAX_KEY_FILE_LEN);
    let text = text.map_err(|error| Failure::usage(error).context(format!("cannot read {file:?}")))?;
    PublicKey::from_pem(&text)
        .ok_or_else(|| Failure::usage(format!("{file:?} holds no P-256 public key in PEM form")))
}

/// Renews these credentials, or else all that the deployment has.
pub async fn renew(target: &Target, credentials: &[PathBuf]) -> Result<(), Failure> {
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
        target.messages.say(format_args!(
            "renewed {:?}, for {} day(s)",
            files.certificate,
            identity.time_left().as_secs().div_ceil(86_400)
        ));
    }
    Ok(())
}
