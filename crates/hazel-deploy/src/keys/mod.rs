//! A deployment's keys, which lie apart from its directory: where they go, and how its settings name them.

pub(crate) mod relocate;

use std::env;
use std::path::{Path, PathBuf};

use hazel_control::{KeyDirectory, KeySource, Role};
use hazel_core::random_bytes;
use hazel_service::{Failure, files};

use crate::deployment::{self, Deployment, SERVICES, TRUSTED, config_name};
use crate::session::Target;
use crate::shell::shell_word;

pub(crate) const STORE_KEY: &str = "store.key";
/// Those whose credentials `init` leaves on the machine.
pub(crate) const PEOPLE: [Role; 2] = [Role::Admin, Role::Tenant];
/// The deployment that the package's units serve.
pub const PACKAGED_DIR: &str = "/var/lib/hazel";
/// The package makes it, and its units may write there.
const PACKAGED_KEYS: &str = "/var/lib/hazel-keys";

/// A path with the links resolved in as much of it as exists.
fn real(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let resolve = |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.clone())
}

/// Whether a path leads into a directory, through links too.
pub fn is_inside(path: &Path, dir: &Path) -> bool {
    real(path).starts_with(real(dir))
}

/// Where this user keeps secrets that go with the deployment in `dir`. `option` is the way to name another place.
pub fn usual_place(dir: Option<&Path>, option: &str) -> Result<PathBuf, Failure> {
    if dir.is_some_and(|dir| real(dir) == real(PACKAGED_DIR.as_ref())) {
        return Ok(PACKAGED_KEYS.into());
    }
    let named = |variable| env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let state = named("XDG_STATE_HOME")
        .or_else(|| Some(named("HOME").filter(|home| home.is_dir())?.join(".local/state")));
    match state.map(|state| state.join("hazel")) {
        None => Err(Failure::usage(format!(
            "there is no home directory to keep secrets in; name a place with {option}"
        ))),
        Some(place) if dir.is_some_and(|dir| is_inside(&place, dir)) => Err(Failure::usage(format!(
            "the usual place for secrets, {place:?}, is inside the deployment; name another with {option}"
        ))),
        Some(place) => Ok(place),
    }
}

/// The key directory with this `name`, or a new one, in the `given` place or else the usual one.
pub(crate) fn choose(
    dir: &Path,
    given: Option<&Path>,
    name: Option<&std::ffi::OsStr>,
) -> Result<KeyDirectory, Failure> {
    let place = given.map_or_else(|| usual_place(Some(dir), "--keys DIR"), |given| Ok(given.into()))?;
    if is_inside(&place, dir) {
        return Err(Failure::usage(format!(
            "--keys {place:?} is inside the deployment, so a copy of that would have them too"
        )));
    }
    if place.to_str().is_none_or(|text| text.contains(char::is_control)) {
        return Err(Failure::usage(format!(
            "{place:?} is not plain UTF-8 text, as a setting must be; give another --keys"
        )));
    }
    let random = format!("{:016x}", u64::from_le_bytes(random_bytes()));
    Ok(KeyDirectory(place.join(name.unwrap_or(random.as_ref()))))
}

/// Reads a key or a credential.
pub(crate) fn read(path: &Path) -> Result<zeroize::Zeroizing<Vec<u8>>, Failure> {
    files::read_secret(path, 1 << 20)
        .map_err(|error| Failure::new(error).context(format!("cannot read {path:?}")))
}

fn reference_file(dir: &Path, role: Role) -> PathBuf {
    dir.join(TRUSTED).join(format!("{role}.pem"))
}

/// Leaves a file where a credential is looked for, which says where that is.
pub(crate) fn refer(dir: &Path, keys: &KeyDirectory, role: Role) -> Result<(), Failure> {
    Ok(files::put(&reference_file(dir, role), keys.reference(role).as_bytes(), 0o600)?)
}

/// The key directory that a deployment's settings name, or else its credentials. It may not exist.
pub fn named(deployment: Deployment) -> Option<KeyDirectory> {
    let in_settings = |role| KeyDirectory::named_by(&deployment.identity(role).ok()??.machine_key?);
    let in_credential = |role| {
        let credential = KeyDirectory::referred_to_by(&reference_file(deployment.dir, role))?;
        Some(KeyDirectory(credential.parent()?.into()))
    };
    let found =
        SERVICES.into_iter().find_map(in_settings).or_else(|| PEOPLE.into_iter().find_map(in_credential));
    found.filter(|keys| !is_inside(&keys.0, deployment.dir))
}

/// Whether a store key belongs in the key directory, and not where its owner has put it.
fn is_ours(store_key: &Path, dir: &Path, keys: &KeyDirectory) -> bool {
    is_inside(store_key, dir) || store_key.parent().and_then(Path::file_name) == keys.0.file_name()
}

/// Has a deployment's credentials, and the settings of these services, name this key directory where they do not yet.
pub(crate) fn point_at(
    deployment: Deployment,
    services: impl IntoIterator<Item = Role>,
    keys: &KeyDirectory,
) -> Result<(), Failure> {
    let (dir, machine_key) = (deployment.dir, keys.machine_key());
    for role in services {
        let mut settings = Vec::<(&[&str], PathBuf)>::new();
        if deployment
            .identity(role)?
            .is_some_and(|identity| identity.machine_key.as_ref() != Some(&machine_key))
        {
            settings.extend(
                machine_key.file().map(|file| (&["identity", "machine_key", "file"][..], file.into())),
            );
        }
        if role == Role::Kbs
            && let Some(kbs) = deployment.kbs()?
            && kbs
                .store_key
                .file()
                .is_some_and(|file| is_ours(file, dir, keys) && file != keys.0.join(STORE_KEY))
        {
            let is_sealed = matches!(kbs.store_key, KeySource::Tpm { .. });
            let key: &[&str] = if is_sealed { &["store_key", "tpm", "file"] } else { &["store_key", "file"] };
            settings.push((key, keys.0.join(STORE_KEY)));
        }
        deployment::set_paths(&dir.join(config_name(role)), &settings)?;
    }
    for role in PEOPLE.into_iter().filter(|&role| keys.credential(role).exists()) {
        if KeyDirectory::referred_to_by(&reference_file(dir, role)) != Some(keys.credential(role)) {
            refer(dir, keys, role)?;
        }
    }
    Ok(())
}

/// The command that takes a deployment's keys out of its directory.
pub fn move_command(dir: &Path) -> String {
    format!("hazelctl --dir {} move-keys", shell_word(dir))
}

/// Says what to save of a new deployment.
pub(crate) fn advise(target: &Target, dir: &Path, keys: Option<&KeyDirectory>, has_broker: bool) {
    if let Some(KeyDirectory(place)) = keys {
        target.messages.say(format_args!(
            "keys: in {place:?}, apart from the deployment, which is useless without them"
        ));
    }
    target.messages.say(match has_broker {
        true => format!(
            "save them once, and keep that on another machine: hazelctl --dir {} backup FILE",
            shell_word(dir)
        ),
        false => "save the data's keys once, with `hazelctl backup FILE` on the broker's machine".into(),
    });
}
