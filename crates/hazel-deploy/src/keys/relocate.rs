//! Takes the keys out of a deployment's directory, and puts what stays there under a machine key.
//!
//! Each step can be repeated. A mark in the key directory keeps the services from starting half-way. Only while it is
//! there is a file without the machine key believed, so that none can be slipped in later.

use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;
use hazel_control::{IdentityConfig, KeyDirectory, KeySourceError, Private, Role};
use hazel_core::Key;
use hazel_kbs::Kbs;
use hazel_remote::DiskPaths;
use hazel_service::{Failure, files};

use super::{PEOPLE, STORE_KEY, read, reference_file};
use crate::deployment::{self, Deployment, SERVICES, TRUSTED};
use crate::parse::absolute;
use crate::session::Target;

/// Where a stopped deployment's keys are to go.
#[derive(Args)]
pub struct MoveKeys {
    /// The place that gets a directory for them, or that you have moved theirs to [default: $XDG_STATE_HOME/hazel]
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    pub keys: Option<PathBuf>,
}

impl MoveKeys {
    /// Moves them.
    pub fn run(&self, target: &Target) -> Result<(), Failure> {
        let deployment = target.deployment()?;
        let dir = deployment.dir;
        deployment::become_owner(dir)?;
        hazel_service::harden()?;
        let _locks = deployment.lock_stopped()?;
        let keys = match super::named(deployment) {
            Some(keys) if keys.unfinished_mark().exists() => keys,
            Some(keys) => return self.follow(target, deployment, keys),
            None => self.begin(target, deployment)?,
        };
        super::point_at(deployment, SERVICES, &keys)?;
        seal_files(deployment)?;
        let left = dir.join(TRUSTED).join(STORE_KEY);
        if read(&left).is_ok_and(|left| read(&keys.0.join(STORE_KEY)).is_ok_and(|moved| moved == left)) {
            remove(&left)?;
        }
        remove(&keys.unfinished_mark())?;
        target.messages.say(format_args!(
            "the keys are now in {:?}, and {dir:?} is useless without them; your backups stay good\n\
             warning: each earlier copy of {dir:?} still has the keys, and so may its file system's free blocks",
            keys.0
        ));
        Ok(())
    }

    /// Makes a key directory with copies of the keys. Nothing names it yet.
    fn begin(&self, target: &Target, deployment: Deployment) -> Result<KeyDirectory, Failure> {
        let dir = deployment.dir;
        for role in SERVICES {
            if deployment.identity(role)?.is_some_and(|identity| identity.machine_key.is_some()) {
                return Err(Failure::usage(format!(
                    "the {role:#} has a machine key of its own, so there is nothing to move"
                )));
            }
        }
        let (keys, kbs) = (super::choose(dir, self.keys.as_deref(), None)?, deployment.kbs()?);
        let machine_key =
            kbs.as_ref().map(Kbs::open_for_tool).transpose()?.map_or_else(Key::random, |it| it.machine_key());
        keys.ensure().map_err(|error| Failure::new(error).context("name another place with --keys DIR"))?;
        files::create(&keys.unfinished_mark(), &[], 0o600)?;
        keys.machine_key().create(&machine_key)?;
        let store_key =
            kbs.as_ref().and_then(|kbs| kbs.store_key.file()).filter(|file| super::is_inside(file, dir));
        let credentials = PEOPLE.map(|role| (reference_file(dir, role), keys.credential(role)));
        let secrets =
            credentials.into_iter().chain(store_key.map(|file| (file.into(), keys.0.join(STORE_KEY))));
        for (from, to) in secrets.filter(|(from, _)| from.exists()) {
            files::create(&to, &read(&from)?, 0o600)?;
        }
        if let Some(file) = store_key.filter(|&file| file != dir.join(TRUSTED).join(STORE_KEY)) {
            target.messages.say(format_args!("note: delete {file:?} once this has finished"));
        }
        Ok(keys)
    }

    /// For keys that are apart already, and that their owner may have moved.
    fn follow(&self, target: &Target, deployment: Deployment, named: KeyDirectory) -> Result<(), Failure> {
        let is_there =
            |keys: &KeyDirectory| !matches!(keys.machine_key().load(), Err(KeySourceError::Missing(_)));
        let keys = match &self.keys {
            None if is_there(&named) => named.clone(),
            place => super::choose(deployment.dir, place.as_deref(), named.0.file_name())?,
        };
        if !is_there(&keys) {
            return Err(Failure::new(format!(
                "there are no keys in {:?}; move {:?} there first",
                keys.0, named.0
            )));
        }
        // Two of them would let two copies of the deployment serve.
        if is_there(&named) && super::real(&named.0) != super::real(&keys.0) {
            return Err(Failure::new(format!("{:?} is still there; move it, and keep no copy", named.0)));
        }
        super::point_at(deployment, SERVICES, &keys)?;
        target.messages.say(format_args!("the keys are in {:?}", keys.0));
        Ok(())
    }
}

fn remove(path: &Path) -> Result<(), Failure> {
    let removed = fs::remove_file(path).and_then(|()| files::sync_parent(path));
    removed.map_err(|error| Failure::new(error).context(format!("cannot remove {path:?}")))
}

/// Puts each service's files under the machine key that its settings now name.
fn seal_files(deployment: Deployment) -> Result<(), Failure> {
    for role in SERVICES {
        let Some(sealed) = deployment.identity(role)? else { continue };
        let plain = IdentityConfig { machine_key: None, ..sealed.clone() };
        for file in Private::ALL {
            if sealed.read_private(file).is_err() {
                sealed.write_private(file, &plain.read_private(file)?)?;
            }
            let old = plain.path_of(file);
            if old != sealed.path_of(file) && old.exists() {
                remove(&old)?;
            }
        }
        match role {
            Role::Local => hazel_local::reseal_logs(&deployment.needed_local()?.resend_dir, &plain, &sealed)?,
            Role::Remote => DiskPaths::anchor_files(&deployment.needed_remote()?)
                .iter()
                .try_for_each(|anchor| hazel_remote::reseal_anchor(anchor, &plain, &sealed))?,
            _ => {}
        }
    }
    Ok(())
}
