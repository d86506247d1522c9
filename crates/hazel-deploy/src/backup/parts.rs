//! The files that go into a backup beside the keys, and their way back.
//!
//! A backup has each as it would be in a deployment with no key directory, under the name that it would have there.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use hazel_control::{IdentityConfig, KeyDirectory, Private, Role};
use hazel_kbs::Attachments;
use hazel_service::{Failure, files};
use zeroize::Zeroizing;

use crate::deployment::{Deployment, SERVICES, TRUSTED, config_name};
use crate::keys::PEOPLE;
use crate::session::Messages;

const MAX_PART_LEN: usize = 1 << 20;

/// One of the files.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Authority,
    Config(Role),
    Certificate(Role),
    Private(Role, Private),
    Credential(Role),
}

impl Part {
    /// Those that hold no secret, and that say where the others belong.
    fn public() -> impl Iterator<Item = Self> {
        let of_service = |role| [Self::Config(role), Self::Certificate(role)];
        [Self::Authority].into_iter().chain(SERVICES.into_iter().flat_map(of_service))
    }

    fn secret() -> impl Iterator<Item = Self> {
        let of_service = |role| Private::ALL.map(|file| Self::Private(role, file));
        SERVICES.into_iter().flat_map(of_service).chain(PEOPLE.map(Self::Credential))
    }

    fn all() -> impl Iterator<Item = Self> {
        Self::public().chain(Self::secret())
    }

    /// Its name in a backup.
    fn name(self) -> String {
        Site { dir: Path::new(""), messages: Messages::default(), keys: None }
            .path(self)
            .display()
            .to_string()
    }
}

/// Where a deployment has its parts.
pub(super) struct Site<'a> {
    pub(super) dir: &'a Path,
    pub(super) messages: Messages,
    pub(super) keys: Option<&'a KeyDirectory>,
}

impl Site<'_> {
    fn identity(&self, role: Role) -> IdentityConfig {
        let machine_key = self.keys.map(KeyDirectory::machine_key);
        IdentityConfig { machine_key, ..IdentityConfig::in_dir(&self.dir.join(TRUSTED), role) }
    }

    fn path(&self, part: Part) -> PathBuf {
        match (part, self.keys) {
            (Part::Authority, _) => self.identity(Role::Kbs).ca,
            (Part::Config(role), _) => self.dir.join(config_name(role)),
            (Part::Credential(role), Some(keys)) => keys.credential(role),
            (Part::Certificate(role) | Part::Credential(role), _) => self.identity(role).certificate,
            (Part::Private(role, file), _) => self.identity(role).path_of(file),
        }
    }

    /// The file as it is.
    fn read_stored(&self, part: Part) -> Result<Option<Zeroizing<Vec<u8>>>, Failure> {
        let path = self.path(part);
        match files::read_secret(&path, MAX_PART_LEN) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => {
                read.map(Some).map_err(|error| Failure::new(error).context(format!("cannot read {path:?}")))
            }
        }
    }

    fn read(&self, part: Part) -> Result<Option<Zeroizing<Vec<u8>>>, Failure> {
        match (part, self.read_stored(part)?) {
            (Part::Private(role, file), Some(_)) => Ok(Some(self.identity(role).read_private(file)?)),
            (_, stored) => Ok(stored),
        }
    }

    pub(super) fn collect(&self, deployment: Deployment) -> Result<Attachments, Failure> {
        let (mut attachments, mut missing) = (Attachments::new(), Vec::new());
        for part in Part::all() {
            let is_expected = match part {
                Part::Authority | Part::Credential(Role::Admin) => true,
                Part::Credential(_) => deployment.has(Role::Local),
                Part::Config(role) | Part::Certificate(role) | Part::Private(role, _) => deployment.has(role),
            };
            match self.read(part)? {
                Some(contents) => drop(attachments.insert(part.name(), contents)),
                None => missing.extend(is_expected.then(|| self.path(part))),
            }
        }
        for path in missing {
            self.messages.say(format_args!("note: {path:?} is not there, so the backup goes without it"));
        }
        Ok(attachments)
    }

    /// Keys and certificates are random, so one that matches the backup's shows that it is of this deployment.
    pub(super) fn check_belongs(&self, saved: &Attachments) -> Result<(), Failure> {
        let mut matches = Vec::new();
        for part in Part::all().filter(|part| !matches!(part, Part::Config(_))) {
            let is_pem = |stored: &Zeroizing<Vec<u8>>| stored.windows(10).any(|it| it == b"-----BEGIN");
            let present = self.read_stored(part)?.filter(is_pem);
            matches.extend(present.zip(saved.get(&part.name())).map(|(present, saved)| present == *saved));
        }
        if matches.is_empty() || matches.contains(&true) {
            return Ok(());
        }
        let trusted = self.dir.join(TRUSTED);
        Err(Failure::new(format!(
            "the backup is of another deployment than {trusted:?}; nothing was changed"
        )))
    }

    pub(super) fn restore_public(&self, saved: &Attachments) -> Result<(), Failure> {
        files::ensure_dir(&self.dir.join(TRUSTED), 0o700)?;
        Part::public().try_for_each(|part| self.restore(part, saved, 0o644))
    }

    pub(super) fn restore_secrets(&self, saved: &Attachments) -> Result<(), Failure> {
        Part::secret().try_for_each(|part| self.restore(part, saved, 0o600))
    }

    /// Writes a part if it is missing. Only names that this program knows count, so a backup cannot reach elsewhere.
    fn restore(&self, part: Part, saved: &Attachments, mode: u32) -> Result<(), Failure> {
        let (path, Some(contents)) = (self.path(part), saved.get(&part.name())) else { return Ok(()) };
        match (part, self.read_stored(part)?) {
            (Part::Private(role, file), None) => self.identity(role).write_private(file, contents)?,
            (_, None) => files::create(&path, contents, mode)?,
            // A service replaces its copy of the policy by itself.
            (Part::Private(_, Private::Trust), _) => return Ok(()),
            _ if self.read(part).is_ok_and(|present| present.as_ref() == Some(contents)) => return Ok(()),
            _ => {
                self.messages
                    .say(format_args!("kept {path:?}, which differs; move it away to get the backup's"));
                return Ok(());
            }
        }
        self.messages.say(format_args!("restored {path:?}"));
        Ok(())
    }
}
