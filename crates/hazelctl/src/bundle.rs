//! `hazelctl bundle`: a directory for each service's machine, with only that machine's secrets.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Component, Path, PathBuf};

use clap::Args;
use hazel_control::{IdentityConfig, KeySource, Role};
use hazel_remote::Place;
use hazel_service::{Address, Failure, announce, config, files};

use crate::deployment::{
    self, Deployment, KBS_CONFIG, LOCAL_CONFIG, REMOTE_CONFIG, SERVICES, TRUSTED, config_name,
};
use crate::made::Made;
use crate::options::{control_address, daemon_address, usable_address};
use crate::session::Target;

/// Ends the name of a config file until the bundle is whole.
const DRAFT: &str = "unfinished";

#[derive(Args)]
pub(crate) struct Bundle {
    /// A new directory, which gets kbs/, remote/ and local/
    out: PathBuf,
    /// Where hazel-kbs listens, and the others reach it [default: as now]
    #[arg(long, value_name = "ADDR", value_parser = control_address)]
    kbs: Option<Address>,
    /// Where hazel-remote listens, and gateways reach it [default: as now]
    #[arg(long, value_name = "ADDR", value_parser = daemon_address)]
    remote: Option<Address>,
    /// Where hosts connect to hazel-local; may be repeated [default: as now]
    #[arg(long, value_name = "ADDR", value_parser = usable_address)]
    listen: Vec<Address>,
}

/// One machine's directory.
struct Part<'a> {
    from: &'a Path,
    to: PathBuf,
}

impl Bundle {
    pub(crate) fn run(&self, target: &Target) -> Result<(), Failure> {
        hazel_service::harden()?;
        let (deployment, dir) = (target.deployment()?, target.dir()?);
        let _locks = (deployment::lock(dir)?, lock_services(deployment)?);
        let mut kbs: hazel_kbs::Config = config::load(&dir.join(KBS_CONFIG))?;
        let mut remote: hazel_remote::Config = config::load(&dir.join(REMOTE_CONFIG))?;
        let mut local: hazel_local::Config = config::load(&dir.join(LOCAL_CONFIG))?;
        let keys =
            [Some(&kbs.store_key), remote.identity.machine_key.as_ref(), local.identity.machine_key.as_ref()];
        if keys.iter().any(|key| matches!(key, Some(KeySource::Tpm { .. }))) {
            return Err(Failure::usage(
                "keys that are sealed to this TPM open on no other machine; use `hazelctl machine enrol` there",
            ));
        }
        if let Some(address) = &self.kbs {
            (kbs.listen, remote.kbs, local.kbs) =
                (address.clone(), vec![address.clone()], vec![address.clone()]);
        }
        if let Some(address) = &self.remote {
            (remote.listen, remote.advertise, local.remote) = (address.clone(), Some(address.clone()), None);
        }
        if !self.listen.is_empty() {
            local.listen.clone_from(&self.listen);
        }
        local.check_listeners()?;

        let mut made = Made::default();
        made.tree(self.out.clone())?;
        let part = self.part(dir, Role::Kbs, &kbs, &kbs.identity)?;
        kbs.store_key
            .file()
            .into_iter()
            .chain((!kbs.is_shared()).then_some(&*kbs.directory))
            .try_for_each(|path| part.copy(path))?;
        part.copy(&Path::new(TRUSTED).join("admin.pem"))?;

        let part = self.part(dir, Role::Local, &local, &local.identity)?;
        part.copy(&Path::new(TRUSTED).join("tenant.pem"))?;
        local.nbd_tls.iter().try_for_each(|path| part.copy(path))?;

        let part = self.part(dir, Role::Remote, &remote, &remote.identity)?;
        [&remote.anchor, &remote.anchor.with_added_extension("removed"), &remote.shelf]
            .iter()
            .try_for_each(|path| part.copy(path))?;
        Place::all(&deployment.needed_remote()?)?.iter().try_for_each(|place| part.link(&place.disk))?;
        // The original loses its settings before the bundle gains them, so wherever this is killed, only one can start.
        for file in SERVICES.map(|role| dir.join(config_name(role))) {
            made.rename(file.clone(), config::bundled(&file))?;
        }
        for file in SERVICES.map(|role| self.out.join(role.to_string()).join(config_name(role))) {
            made.rename(file.with_added_extension(DRAFT), file)?;
        }
        made.keep();

        announce(format_args!(
            "made kbs, remote and local in {:?}; move each to its machine, and run its daemon there",
            self.out
        ));
        if local.kbs.iter().chain(&remote.advertise).any(Address::is_loopback) {
            announce(
                "warning: the services look for each other on loopback; give --kbs and --remote for separate machines",
            );
        }
        if [&kbs.identity, &remote.identity, &local.identity]
            .iter()
            .any(|it| it.attestation != Default::default())
        {
            announce(
                "note: on other hardware, each machine needs `hazelctl machine update` and a place in the policy",
            );
        }
        announce(format_args!(
            "warning: {dir:?} no longer starts, but still has every secret; once the machines run, delete it"
        ));
        Ok(())
    }

    fn part<'a>(
        &self,
        from: &'a Path,
        role: Role,
        settings: &impl serde::Serialize,
        identity: &IdentityConfig,
    ) -> Result<Part<'a>, Failure> {
        let part = Part { from, to: self.out.join(role.to_string()) };
        files::create_dir(&part.to, 0o755)?;
        files::create_dir(&part.to.join(TRUSTED), 0o700)?;
        config::create(&part.to.join(config_name(role)).with_added_extension(DRAFT), settings)?;
        identity.files().iter().try_for_each(|path| part.copy(path))?;
        Ok(part)
    }
}

/// A copy of a store or an anchor that is in use would be stale at once.
fn lock_services(deployment: Deployment) -> Result<Vec<fs::File>, Failure> {
    let (kbs, places) = (deployment.needed_kbs()?, Place::all(&deployment.needed_remote()?)?);
    let paths =
        places.into_iter().map(|place| place.anchor).chain((!kbs.is_shared()).then_some(kbs.directory));
    let lock = |path: PathBuf| {
        let file = fs::File::open(&path)
            .map_err(|error| Failure::new(error).context(format!("cannot open {path:?}")))?;
        hazel_service::lock(&file, &path)
            .map_err(|error| Failure::new(error).context("stop the deployment first"))?;
        Ok(file)
    };
    paths.map(lock).collect()
}

fn is_inside(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

impl Part<'_> {
    fn leave(&self, path: &Path) {
        announce(format_args!(
            "note: the machine of {:?} also needs {path:?}, which is not in the deployment",
            self.to
        ));
    }

    /// Copies a file or a tree, if it is there, given its path as the settings have it.
    fn copy(&self, path: &Path) -> Result<(), Failure> {
        let (from, to) = (self.from.join(path), self.to.join(path));
        let Ok(found) = from.symlink_metadata() else { return Ok(()) };
        if !is_inside(path) {
            self.leave(path);
            return Ok(());
        }
        fs::create_dir_all(to.with_file_name("."))?;
        if found.is_dir() {
            files::ensure_dir(&to, found.mode() & 0o777)?;
            return fs::read_dir(&from)?.try_for_each(|entry| self.copy(&path.join(entry?.file_name())));
        }
        let copied = match found.is_symlink() {
            true => from.read_link().and_then(|target| symlink(target, &to)),
            false => fs::copy(&from, &to).and_then(|_| fs::File::open(&to)?.sync_all()),
        };
        copied
            .and_then(|()| files::sync_parent(&to))
            .map_err(|error| Failure::new(error).context(format!("cannot copy {from:?}")))
    }

    /// A disk gets a second name, since a copy could take hours.
    fn link(&self, disk: &Path) -> Result<(), Failure> {
        let whole = disk.canonicalize().unwrap_or_else(|_| disk.into());
        let Some(path) = whole.strip_prefix(self.from.canonicalize()?).ok().filter(|_| whole.exists()) else {
            self.leave(disk);
            return Ok(());
        };
        let to = self.to.join(path);
        let linked = fs::create_dir_all(to.with_file_name(".")).and_then(|()| fs::hard_link(&whole, &to));
        let context = format!("cannot link {whole:?} into the bundle, which must be on its file system");
        linked.and_then(|()| files::sync_parent(&to)).map_err(|error| Failure::new(error).context(context))
    }
}
