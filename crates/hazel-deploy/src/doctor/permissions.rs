//! Whether the services' user can reach a deployment's files, and others cannot.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use crate::deployment::{KBS_CONFIG, LOCAL_CONFIG, REMOTE_CONFIG, TRUSTED};
use nix::errno::Errno;
use nix::unistd::{AccessFlags, User, access, geteuid};

use super::finding::{Check, Finding};
use super::site::Site;
use crate::shell_word;

const PERMISSIONS: Check = Check("permissions");
const READ_WRITE: AccessFlags = AccessFlags::R_OK.union(AccessFlags::W_OK);

pub(super) fn user_name() -> String {
    User::from_uid(geteuid()).ok().flatten().map_or_else(|| geteuid().to_string(), |user| user.name)
}

pub(super) fn check(site: &Site, user: &str) -> Vec<Finding> {
    let Some(dir) = &site.dir else { return Vec::new() };
    let trusted = dir.join(TRUSTED);
    let mut findings = Vec::new();

    findings.extend(unreachable(dir, READ_WRITE, user).or_else(|| first_unreachable_in(&trusted, user)));
    findings.extend(site.key_directory.as_ref().and_then(|keys| first_unreachable_in(keys, user)));
    let is_elsewhere = |path: &&Path| !path.starts_with(&trusted) || !path.exists();
    let disks = site.disks.iter().flat_map(|disk| [&*disk.disk, &*disk.anchor]).filter(is_elsewhere);
    findings.extend(disks.filter_map(|path| unreachable(path, READ_WRITE, user)));
    let keys = site.keys.iter().map(AsRef::as_ref).filter(is_elsewhere);
    findings.extend(keys.filter_map(|path| unreachable(path, AccessFlags::R_OK, user)));

    let secrets = site.keys.iter().chain(site.disks.iter().map(|disk| &disk.anchor));
    let secrets =
        secrets.filter(|path| !path.starts_with(&trusted)).chain([&trusted]).chain(&site.key_directory);
    findings.extend(
        secrets.filter_map(|path| too_open(path, 0o077, "holds secrets, and is open to other users", "go=")),
    );
    let settings = [dir.clone(), dir.join(KBS_CONFIG), dir.join(REMOTE_CONFIG), dir.join(LOCAL_CONFIG)];
    findings.extend(
        settings.iter().filter_map(|path| too_open(path, 0o002, "can be changed by any user", "o-w")),
    );

    if findings.is_empty() {
        findings.push(
            PERMISSIONS.ok(format!("user {user:?} can use the files and disks, and the secrets are private")),
        );
    }
    findings
}

/// One finding stands for a whole tree, since one command mends it. Services replace files, and so write to directories.
fn first_unreachable_in(path: &Path, user: &str) -> Option<Finding> {
    let wanted = if path.is_dir() { READ_WRITE | AccessFlags::X_OK } else { AccessFlags::R_OK };
    unreachable(path, wanted, user).or_else(|| {
        let entries = fs::read_dir(path).ok()?.flatten();
        let mut entries = entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()));
        // A running service may have replaced a file since it was listed.
        entries.find_map(|entry| first_unreachable_in(&entry.path(), user).filter(|_| entry.path().exists()))
    })
}

fn unreachable(path: &Path, wanted: AccessFlags, user: &str) -> Option<Finding> {
    let error = access(path, wanted).err()?;
    let (word, owner) = (shell_word(path), shell_word(user));
    let fix = match (error, path.metadata()) {
        (Errno::ENOENT, _) => {
            "put it back, or correct its path in the settings; `hazelctl restore` brings back keys".into()
        }
        (Errno::EROFS, _) => "mount its file system for writing".into(),
        (_, Ok(found)) if found.file_type().is_block_device() || found.file_type().is_char_device() => {
            format!(
                "run `chown {owner} {word}`, and make that last with a rule in /etc/udev/rules.d that sets the device's OWNER"
            )
        }
        (_, Ok(found)) if found.uid() == geteuid().as_raw() => format!("run `chmod u+rwX {word}`"),
        (_, Ok(_)) => {
            format!("if Hazel runs as this user, run `chown -R {owner} {word}`; if not, run this as root")
        }
        (_, Err(_)) => "let that user enter each directory on the way to it".into(),
    };
    Some(PERMISSIONS.failed(format!("user {user:?} cannot use {path:?}: {}", error.desc()), fix))
}

fn too_open(path: &Path, forbidden: u32, fault: &str, mode: &str) -> Option<Finding> {
    let is_open = path.metadata().ok()?.mode() & forbidden != 0;
    is_open.then(|| {
        PERMISSIONS.failed(format!("{path:?} {fault}"), format!("run `chmod {mode} {}`", shell_word(path)))
    })
}
