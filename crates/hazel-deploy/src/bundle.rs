//! Splits a deployment into a directory for each service's machine, with only that machine's secrets.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Component, Path, PathBuf};

use clap::Args;
use hazel_control::{IdentityConfig, KeySource, Private, Role};
use hazel_remote::DiskPaths;
use hazel_service::{Address, Failure, config, files};

use crate::deployment::{KBS_CONFIG, LOCAL_CONFIG, REMOTE_CONFIG, SERVICES, TRUSTED, config_name};
use crate::keys::{self, STORE_KEY};
use crate::new_files::NewFiles;
use crate::parse::{control_address, daemon_address, usable_address};
use crate::session::{Messages, Target};

/// Ends the name of a config file until the bundle is whole.
const DRAFT: &str = "unfinished";

/// How to split a stopped deployment.
#[derive(Args)]
pub struct Bundle {
    /// A new directory, which gets kbs/, remote/ and local/
    out: PathBuf,
    /// Where the broker listens, and the others reach it [default: as now]
    #[arg(long, value_name = "ADDR", value_parser = control_address)]
    kbs: Option<Address>,
    /// Where the server listens, and gateways reach it [default: as now]
    #[arg(long, value_name = "ADDR", value_parser = daemon_address)]
    remote: Option<Address>,
    /// Where hosts connect to the gateway; may be repeated [default: as now]
    #[arg(long, value_name = "ADDR", value_parser = usable_address)]
    listen: Vec<Address>,
    /// Let the gateway serve NVMe without TLS off loopback, as RDMA and older hosts need
    #[arg(long)]
    allow_plaintext: bool,
}

/// One machine's directory.
struct Part<'a> {
    from: &'a Path,
    to: PathBuf,
    messages: Messages,
    /// Its service's files there.
    identity: IdentityConfig,
}

impl Bundle {
    /// Splits it.
    pub fn run(&self, target: &Target) -> Result<(), Failure> {
        hazel_service::harden()?;
        let (deployment, dir) = (target.deployment()?, target.dir()?);
        let _locks = deployment.lock_stopped()?;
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
        local.allow_plaintext |= self.allow_plaintext;
        crate::options::check_new_gateway(&local)?;

        let mut made = NewFiles::default();
        made.tree(self.out.clone())?;
        // A bundle has to carry its keys to its machine.
        let key_directory = deployment.needed_kbs()?.identity.key_directory();
        let stored_key = kbs.store_key.resolve(&dir.join(KBS_CONFIG));
        let has_our_key = key_directory
            .as_ref()
            .is_some_and(|keys| stored_key.file().is_some_and(|it| keys::is_inside(it, &keys.0)));
        if has_our_key {
            kbs.store_key = KeySource::File(Path::new(TRUSTED).join(STORE_KEY));
        }
        let sealed = [&mut kbs.identity, &mut local.identity, &mut remote.identity].map(|identity| {
            let sealed = identity.resolve(&dir.join(KBS_CONFIG));
            identity.machine_key = None;
            sealed
        });

        let part = self.part(target, Role::Kbs, &kbs, &kbs.identity, &sealed[0])?;
        match kbs.store_key.file() {
            Some(_) if has_our_key => {
                kbs.store_key.resolve(&part.to.join(KBS_CONFIG)).create(&stored_key.load()?)?
            }
            file => file.into_iter().try_for_each(|path| part.copy(path))?,
        }
        (!kbs.is_shared()).then(|| part.copy(&kbs.directory)).transpose()?;
        part.copy_credential(Role::Admin)?;

        let part = self.part(target, Role::Local, &local, &local.identity, &sealed[1])?;
        part.copy_credential(Role::Tenant)?;
        local.nbd_tls.iter().chain([&local.resend_dir]).try_for_each(|path| part.copy(path))?;
        if is_inside(&local.resend_dir) {
            hazel_local::reseal_logs(&part.to.join(&local.resend_dir), &sealed[1], &part.identity)?;
        }

        let part = self.part(target, Role::Remote, &remote, &remote.identity, &sealed[2])?;
        [&remote.anchor, &remote.anchor.with_added_extension("removed"), &remote.pool_dir]
            .iter()
            .try_for_each(|path| part.copy(path))?;
        for anchor in DiskPaths::anchor_files(&remote.resolve(&part.to.join(REMOTE_CONFIG))) {
            if sealed[2].machine_key.is_some() && !anchor.starts_with(&part.to) {
                return Err(Failure::usage(format!(
                    "{anchor:?} is under this machine's key; move it into the deployment first"
                )));
            }
            sealed[2]
                .machine_key
                .as_ref()
                .map(|_| hazel_remote::reseal_anchor(&anchor, &sealed[2], &part.identity))
                .transpose()?;
        }
        DiskPaths::all(&deployment.needed_remote()?)?.iter().try_for_each(|place| part.link(&place.disk))?;
        // The original loses its settings before the bundle gains them, so wherever this is killed, only one can start.
        for file in SERVICES.map(|role| dir.join(config_name(role))) {
            made.rename(file.clone(), config::bundled(&file))?;
        }
        for file in SERVICES.map(|role| self.out.join(role.to_string()).join(config_name(role))) {
            made.rename(file.with_added_extension(DRAFT), file)?;
        }
        made.keep();

        target.messages.say(format_args!(
            "made kbs, remote and local in {:?}; move each to its machine, and run its daemon there\n\
             note: each has its keys in it until you run `hazelctl move-keys` there",
            self.out
        ));
        if local.kbs.iter().chain(&remote.advertise).any(Address::is_loopback) {
            target.messages.say(
                "warning: the services look for each other on loopback; give --kbs and --remote for separate machines",
            );
        }
        if [&kbs.identity, &remote.identity, &local.identity]
            .iter()
            .any(|it| it.attestation != Default::default())
        {
            target.messages.say(
                "note: on other hardware, each machine needs `hazelctl machine update` and a place in the policy",
            );
        }
        let with_keys = key_directory.map(|keys| format!(" and {:?}", keys.0)).unwrap_or_default();
        target.messages.say(format_args!(
            "warning: {dir:?} no longer starts, but still has every secret; once the machines run, delete it{with_keys}"
        ));
        Ok(())
    }

    fn part<'a>(
        &self,
        target: &'a Target,
        role: Role,
        settings: &impl serde::Serialize,
        identity: &IdentityConfig,
        sealed: &IdentityConfig,
    ) -> Result<Part<'a>, Failure> {
        let to = self.out.join(role.to_string());
        let part = Part {
            from: target.dir()?,
            messages: target.messages,
            identity: identity.resolve(&to.join(config_name(role))),
            to,
        };
        files::create_dir(&part.to, 0o755)?;
        files::create_dir(&part.to.join(TRUSTED), 0o700)?;
        config::create(&part.to.join(config_name(role)).with_added_extension(DRAFT), settings)?;
        [&identity.ca, &identity.certificate].iter().try_for_each(|path| part.copy(path))?;
        for file in Private::ALL {
            match identity.path_of(file) {
                path if is_inside(&path) => {
                    fs::create_dir_all(part.to.join(&path).with_file_name("."))?;
                    part.identity.write_private(file, &sealed.read_private(file)?)?;
                }
                path => part.leave(&path),
            }
        }
        Ok(part)
    }
}

fn is_inside(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

impl Part<'_> {
    fn leave(&self, path: &Path) {
        self.messages.say(format_args!(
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

    /// Copies the credential itself, wherever the deployment keeps it.
    fn copy_credential(&self, role: Role) -> Result<(), Failure> {
        let path = IdentityConfig::in_dir(Path::new(TRUSTED), role).certificate;
        match hazel_control::KeyDirectory::referred_to_by(&self.from.join(&path)) {
            Some(kept) => Ok(files::create(&self.to.join(path), &keys::read(&kept)?, 0o600)?),
            None => self.copy(&path),
        }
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
