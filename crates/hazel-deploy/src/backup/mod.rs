//! Backups of all that a deployment needs besides its disk and its anchor.

mod parts;

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hazel_client::archive::BackupKeys;
use hazel_control::KeyDirectory;
use hazel_kbs::{Backup, Restored};
use hazel_service::{Failure, files};
use zeroize::Zeroizing;

use self::parts::Site;
use crate::deployment::Deployment;
use crate::session::Target;
use crate::{deployment, keys};

const MIN_PASSPHRASE_CHARS: usize = 12;

/// Refuses one that a new backup may not have.
pub fn check_passphrase(passphrase: &str) -> Result<(), Failure> {
    if passphrase.chars().count() < MIN_PASSPHRASE_CHARS || passphrase.contains(char::is_control) {
        return Err(Failure::usage(format!(
            "the passphrase must be one line of at least {MIN_PASSPHRASE_CHARS} printable characters"
        )));
    }
    Ok(())
}

/// Saves the keys, certificates and settings in a new file. With `retire_older`, no earlier backup opens the keys that are
/// made from now on.
pub fn create(
    target: &Target,
    file: &Path,
    passphrase: impl FnOnce() -> Result<Zeroizing<String>, Failure>,
    retire_older: bool,
) -> Result<(), Failure> {
    let (dir, messages) = (target.dir()?, target.messages);
    hazel_service::harden()?;
    let deployment = Deployment::at(dir)?;
    let kbs = deployment.needed_kbs()?;
    if file.symlink_metadata().is_ok() {
        return Err(Failure::new(format!("{file:?} exists, and a backup never overwrites a file")));
    }
    let passphrase = passphrase()?;
    check_passphrase(&passphrase)?;
    let attachments =
        Site { dir, messages, keys: kbs.identity.key_directory().as_ref() }.collect(deployment)?;
    Backup::create(&kbs, attachments, file, &passphrase, retire_older)?;
    target.messages.say(format_args!(
        "saved the keys, certificates and settings in {file:?}; only its passphrase opens it\n\
         note: with the disks, it also brings back every volume and key that is made later"
    ));
    let device = file.metadata()?.dev();
    if kbs
        .store_key
        .file()
        .into_iter()
        .chain([dir])
        .any(|path| path.metadata().is_ok_and(|it| it.dev() == device))
    {
        target.messages.say("warning: it is on the same file system as the keys; copy it to another machine");
    }
    Ok(())
}

/// Brings back whatever a deployment has lost of them. `key_is_lost` gives up a catalog whose store key is gone, and
/// `place` is for a key directory that is gone.
pub fn restore(
    target: &Target,
    file: &Path,
    passphrase: impl FnOnce() -> Result<Zeroizing<String>, Failure>,
    key_is_lost: bool,
    place: Option<&Path>,
) -> Result<(), Failure> {
    let (dir, messages) = (target.dir()?, target.messages);
    hazel_service::harden()?;
    // The settings that it would bring back were taken away on purpose.
    deployment::refuse_bundled(dir)?;

    let backup = read(file, passphrase)?;
    if !dir.exists() {
        files::create_dir(dir, 0o755)?;
    }
    let _lock = deployment::lock(dir)?;
    check_owner(dir)?;
    let (site, saved) = (Site { dir, messages, keys: None }, backup.attachments());
    site.check_belongs(saved)?;
    site.restore_public(saved)?;
    let deployment = Deployment::at(dir)?;
    let keys = keys::named(deployment)
        .map(|named| restore_keys(target, named, &backup, key_is_lost, place))
        .transpose()?;
    Site { dir, messages, keys: keys.as_ref() }.restore_secrets(saved)?;
    // Settings that do not load are reported when their service starts, and must not keep the keys from coming back.
    let readable = deployment::SERVICES.into_iter().filter(|&role| deployment.identity(role).is_ok());
    keys.map(|keys| keys::point_at(deployment, readable, &keys)).transpose()?;

    match backup.restore(&deployment.needed_kbs()?, key_is_lost)? {
        Restored::Intact => target.messages.say("the key store is in order, and was left as it is"),
        Restored::Merged => target.messages.say("added what the backup has to the key store"),
        Restored::Written { old_catalog, new_key } => {
            old_catalog.inspect(|path| {
                target.messages.say(format_args!("kept the catalog that does not open as {path}"))
            });
            new_key.inspect(|path| {
                target
                    .messages
                    .say(format_args!("made a new store key in {path:?}, which must outlive a reboot"))
            });
            target.messages.say(
                "restored the keys; start Hazel, and the disks' labels bring volumes, tenants and hosts up to date",
            );
            if !backup.opens_labels() {
                target.messages.say(
                    "warning: this backup is older than labels, and opens no key that was made after it; make a new one",
                );
            }
        }
    }
    let places = deployment.needed_remote().and_then(|remote| hazel_remote::DiskPaths::all(&remote));
    for hazel_remote::DiskPaths { disk, anchor } in places.unwrap_or_default() {
        if !disk.exists() {
            target.messages.say(format_args!(
                "note: the disk {disk:?} is not on this machine, and no backup holds its data"
            ));
        }
        if !anchor.exists() {
            target.messages.say(format_args!(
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

/// Makes the key directory and its machine key again, if they are gone. On another machine that may be in a new place.
fn restore_keys(
    target: &Target,
    named: KeyDirectory,
    backup: &Backup,
    key_is_lost: bool,
    place: Option<&Path>,
) -> Result<KeyDirectory, Failure> {
    let deployment = target.deployment()?;
    let is_whole = |keys: &KeyDirectory| keys.machine_key().file().is_some_and(Path::exists);
    let is_in_reach = named
        .0
        .parent()
        .is_some_and(|parent| nix::unistd::access(parent, nix::unistd::AccessFlags::W_OK).is_ok());
    let keys = match place {
        _ if named.0.exists() => named,
        None if is_in_reach => named,
        place => keys::choose(deployment.dir, place, named.0.file_name())?,
    };
    if !is_whole(&keys) && !key_is_lost {
        // Its file system may only not be mounted.
        Backup::check_store_key(&deployment.needed_kbs()?)?;
    }
    keys.ensure()
        .map_err(|error| Failure::new(error).context("name another place for the keys with --keys DIR"))?;
    if !is_whole(&keys) {
        keys.machine_key().create(&backup.machine_key())?;
        target.messages.say(format_args!("restored the machine key in {:?}", keys.0));
    }
    Ok(keys)
}

fn read(
    file: &Path,
    passphrase: impl FnOnce() -> Result<Zeroizing<String>, Failure>,
) -> Result<Backup, Failure> {
    file.metadata()
        .map_err(|error| Failure::new(error).context(format!("cannot use the backup {file:?}")))?;
    Backup::read(file, &passphrase()?)
}

/// What opens the archives of the deployment that a backup was made of.
pub fn archive_keys(
    file: &Path,
    passphrase: impl FnOnce() -> Result<Zeroizing<String>, Failure>,
) -> Result<BackupKeys, Failure> {
    Ok(BackupKeys(read(file, passphrase)?.archive_secret()))
}
