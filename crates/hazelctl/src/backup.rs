//! `hazelctl backup` and `restore`: all that a deployment needs besides its disk and its anchor.

use std::io::{ErrorKind, IsTerminal};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use clap::Args;
use hazel_control::{IdentityConfig, Role};
use hazel_kbs::{Attachments, Backup, Restored};
use hazel_service::{Failure, announce, files};
use zeroize::Zeroizing;

use crate::deployment::{self, Deployment, SERVICES, TRUSTED, config_name};

const MIN_PASSPHRASE_CHARS: usize = 12;
const MAX_PART_LEN: usize = 1 << 20;

#[derive(Args)]
pub(crate) struct Options {
    /// The backup
    file: PathBuf,
    /// Read the passphrase from a file of one line, instead of asking for it
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
}

impl Options {
    fn passphrase(&self) -> Result<Zeroizing<String>, Failure> {
        let Some(path) = &self.passphrase_file else { return ask("Passphrase: ") };
        files::read_secret_line(path)
            .map_err(|error| Failure::usage(error).context(format!("cannot use {path:?}")))
    }

    fn new_passphrase(&self) -> Result<Zeroizing<String>, Failure> {
        let passphrase = self.passphrase()?;
        if passphrase.chars().count() < MIN_PASSPHRASE_CHARS || passphrase.contains(char::is_control) {
            return Err(Failure::usage(format!(
                "the passphrase must be one line of at least {MIN_PASSPHRASE_CHARS} printable characters"
            )));
        }
        if self.passphrase_file.is_none() && ask("The same again: ")? != passphrase {
            return Err(Failure::usage("the two passphrases differ"));
        }
        Ok(passphrase)
    }
}

fn ask(prompt: &str) -> Result<Zeroizing<String>, Failure> {
    if !std::io::stdin().is_terminal() {
        return Err(Failure::usage("there is no terminal to ask for the passphrase; give --passphrase-file"));
    }
    Ok(rpassword::prompt_password(prompt)?.into())
}

/// The files that go with the keys, relative to the deployment, and whose each is.
fn parts() -> Vec<(String, Role)> {
    let mut parts = Vec::new();
    for role in SERVICES {
        let files = IdentityConfig::in_dir(Path::new(TRUSTED), role).files().into_iter();
        parts.extend(
            files.map(|path| path.display().to_string()).chain([config_name(role)]).map(|name| (name, role)),
        );
    }
    parts.extend([Role::Admin, Role::Tenant].map(|role| (format!("{TRUSTED}/{role}.pem"), role)));
    parts.sort_by(|one, other| one.0.cmp(&other.0));
    parts.dedup_by(|one, other| one.0 == other.0);
    parts
}

fn read_part(path: &Path) -> Result<Option<Zeroizing<Vec<u8>>>, Failure> {
    match files::read_secret(path, MAX_PART_LEN) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(|error| Failure::new(error).context(format!("cannot read {path:?}"))),
    }
}

pub(crate) fn create(dir: &Path, options: &Options, retire_older: bool) -> Result<(), Failure> {
    hazel_service::harden()?;
    let deployment = Deployment::at(dir)?;
    let (kbs, file) = (deployment.needed_kbs()?, &options.file);
    if file.symlink_metadata().is_ok() {
        return Err(Failure::new(format!("{file:?} exists, and a backup never overwrites a file")));
    }
    let (passphrase, mut attachments) = (options.new_passphrase()?, Attachments::new());
    for (name, role) in parts() {
        match read_part(&dir.join(&name))? {
            Some(contents) => drop(attachments.insert(name, contents)),
            None if role != Role::Admin && !deployment.has(role) => {}
            None => announce(format_args!(
                "note: {:?} is not there, so the backup goes without it",
                dir.join(name)
            )),
        }
    }
    Backup::create(&kbs, attachments, file, &passphrase, retire_older)?;
    announce(format_args!(
        "saved the keys, certificates and settings in {file:?}; only its passphrase opens it\n\
         note: with the disks, it also brings back every volume and key that is made later"
    ));
    if file.metadata()?.dev() == dir.metadata()?.dev() {
        announce("warning: it is on the same file system as the keys; copy it to another machine");
    }
    Ok(())
}

pub(crate) fn restore(dir: &Path, options: &Options, key_is_lost: bool) -> Result<(), Failure> {
    hazel_service::harden()?;
    // The settings that it would bring back were taken away on purpose.
    deployment::refuse_bundled(dir)?;
    let file = &options.file;
    file.metadata()
        .map_err(|error| Failure::new(error).context(format!("cannot use the backup {file:?}")))?;
    let backup = Backup::read(file, &options.passphrase()?)?;
    if !dir.exists() {
        files::create_dir(dir, 0o755)?;
    }
    let _lock = deployment::lock(dir)?;
    check_owner(dir)?;
    check_deployment(dir, backup.attachments())?;
    restore_parts(dir, backup.attachments())?;

    match backup.restore(&Deployment::at(dir)?.needed_kbs()?, key_is_lost)? {
        Restored::Intact => announce("the key store is in order, and was left as it is"),
        Restored::Merged => announce("added what the backup has to the key store"),
        Restored::Written { old_catalog, new_key } => {
            old_catalog
                .inspect(|path| announce(format_args!("kept the catalog that does not open as {path}")));
            new_key.inspect(|path| {
                announce(format_args!("made a new store key in {path:?}, which must outlive a reboot"))
            });
            announce(
                "restored the keys; start Hazel, and the disks' labels bring volumes, tenants and hosts up to date",
            );
            if !backup.opens_labels() {
                announce(
                    "warning: this backup is older than labels, and opens no key that was made after it; make a new one",
                );
            }
        }
    }
    let places = Deployment::at(dir)?.needed_remote().and_then(|remote| hazel_remote::Place::all(&remote));
    for hazel_remote::Place { disk, anchor } in places.unwrap_or_default() {
        if !disk.exists() {
            announce(format_args!(
                "note: the disk {disk:?} is not on this machine, and no backup holds its data"
            ));
        }
        if !anchor.exists() {
            announce(format_args!(
                "note: the anchor {anchor:?} is not on this machine; if it is lost, run `hazelctl salvage`"
            ));
        }
    }
    Ok(())
}

/// Hazel could not read the secrets that another user restored.
fn check_owner(dir: &Path) -> Result<(), Failure> {
    let Some(part) = Deployment::find_part(dir) else { return Ok(()) };
    match part.metadata().map(|metadata| metadata.uid()) {
        Ok(owner) if owner != nix::unistd::geteuid().as_raw() => {
            Err(Failure::new(format!("{part:?} belongs to user {owner}; run this as that user")))
        }
        _ => Ok(()),
    }
}

/// Certificates are random, so one that matches the backup's shows that it is of this deployment.
fn check_deployment(dir: &Path, saved: &Attachments) -> Result<(), Failure> {
    let mut matches = Vec::new();
    for (name, _) in parts().iter().filter(|(name, _)| name.ends_with(".pem") || name.ends_with(".key")) {
        matches.extend(
            read_part(&dir.join(name))?.zip(saved.get(name)).map(|(present, saved)| present == *saved),
        );
    }
    if matches.is_empty() || matches.contains(&true) {
        return Ok(());
    }
    Err(Failure::new(format!(
        "the backup is of another deployment than {:?}; nothing was changed",
        dir.join(TRUSTED)
    )))
}

/// Writes those that are missing. Only names that this program knows count, so a backup cannot reach elsewhere.
fn restore_parts(dir: &Path, saved: &Attachments) -> Result<(), Failure> {
    files::ensure_dir(&dir.join(TRUSTED), 0o700)?;
    for (name, role) in parts() {
        let (path, Some(contents)) = (dir.join(&name), saved.get(&name)) else { continue };
        match read_part(&path)? {
            // A service replaces its copy of the policy by itself.
            Some(present) if present == *contents || name.ends_with(".trust") => {}
            Some(_) => {
                announce(format_args!("kept {path:?}, which differs; move it away to get the backup's"))
            }
            None => {
                let is_public = role.is_service() && (name.ends_with(".pem") || name.ends_with(".toml"));
                files::create(&path, contents, if is_public { 0o644 } else { 0o600 })?;
                announce(format_args!("restored {path:?}"));
            }
        }
    }
    Ok(())
}
