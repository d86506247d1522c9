//! `hazelctl backup` and `restore`: all that a deployment needs besides its disk and its anchor.

use std::io::{ErrorKind, IsTerminal};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use clap::Args;
use hazel_kbs::{Attachments, Backup, Restored};
use hazel_service::{Failure, announce, files};
use zeroize::Zeroizing;

use crate::deployment::{self, Deployment, KBS_CONFIG, LOCAL_CONFIG, REMOTE_CONFIG, TRUSTED};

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

/// The files that go with the keys, relative to the deployment.
fn parts() -> Vec<String> {
    let certificates =
        hazel_control::pki_files(Path::new(TRUSTED)).into_iter().map(|path| path.display().to_string());
    certificates.chain([KBS_CONFIG, REMOTE_CONFIG, LOCAL_CONFIG].map(String::from)).collect()
}

fn read_part(path: &Path) -> Result<Option<Zeroizing<Vec<u8>>>, Failure> {
    match files::read_secret(path, MAX_PART_LEN) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(|error| Failure::new(error).context(format!("cannot read {path:?}"))),
    }
}

pub(crate) fn create(dir: &Path, options: &Options) -> Result<(), Failure> {
    hazel_service::harden()?;
    let (kbs, file) = (Deployment::load_broker(dir)?, &options.file);
    if file.symlink_metadata().is_ok() {
        return Err(Failure::new(format!("{file:?} exists, and a backup never overwrites a file")));
    }
    let (passphrase, mut attachments) = (options.new_passphrase()?, Attachments::new());
    for name in parts() {
        match read_part(&dir.join(&name))? {
            Some(contents) => drop(attachments.insert(name, contents)),
            None => announce(format_args!(
                "note: {:?} is not there, so the backup goes without it",
                dir.join(name)
            )),
        }
    }
    Backup::create(&kbs, attachments, file, &passphrase)?;
    announce(format_args!(
        "saved the keys, certificates and settings in {file:?}; only its passphrase opens it"
    ));
    if file.metadata()?.dev() == kbs.store.metadata()?.dev() {
        announce("warning: it is on the same file system as the keys; copy it to another machine");
    }
    Ok(())
}

pub(crate) fn restore(dir: &Path, options: &Options, key_is_lost: bool) -> Result<(), Failure> {
    hazel_service::harden()?;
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

    match backup.restore(&Deployment::load_broker(dir)?, key_is_lost)? {
        Restored::Intact => announce("the key store is in order, and was left as it is"),
        Restored::Written { old_catalog, new_key } => {
            old_catalog
                .inspect(|path| announce(format_args!("kept the catalog that does not open as {path:?}")));
            new_key.inspect(|path| {
                announce(format_args!("made a new store key in {path:?}, which must outlive a reboot"))
            });
            announce(
                "restored the keys, and the hosts as they were then; check those with `hazelctl host list`",
            );
        }
    }
    if let Ok(hazel_remote::Config { disk, anchor, .. }) =
        hazel_remote::Config::load(&dir.join(REMOTE_CONFIG))
    {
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
    for name in parts().iter().filter(|name| name.starts_with(TRUSTED)) {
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
    for name in parts() {
        let (path, Some(contents)) = (dir.join(&name), saved.get(&name)) else { continue };
        match read_part(&path)? {
            Some(present) if present == *contents => {}
            Some(_) => {
                announce(format_args!("kept {path:?}, which differs; move it away to get the backup's"))
            }
            None => {
                files::create(&path, contents, if name.ends_with(".key") { 0o600 } else { 0o644 })?;
                announce(format_args!("restored {path:?}"));
            }
        }
    }
    Ok(())
}
