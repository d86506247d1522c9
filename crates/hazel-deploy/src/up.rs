//! Runs this machine's services in one process, with no network between them.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use futures_lite::future::or;
use hazel_control::{Broker, CatalogWatcher, Identity, IdentityConfig, Role};
use hazel_in_process::InProcess;
use hazel_kbs::Running;
use hazel_local::Ports;
use hazel_remote::DiskPaths;
use hazel_service::{Address, Failure, Shutdown, Size, config};

use crate::deployment::{self, Deployment, config_name};
use crate::init::Plan;
use crate::options::Options;
use crate::session::Target;

/// A deployment to serve from one process, which is made first if need be.
#[derive(clap::Args)]
pub struct Up {
    /// Fail if DIR holds no deployment, instead of making one
    #[arg(long)]
    no_init: bool,
    /// Leave the volumes' schedules to a `hazelctl schedule run` that is started in another way
    #[arg(long)]
    no_schedules: bool,
    #[command(flatten)]
    options: Options,
}

impl Up {
    /// Serves it until `shutdown`.
    pub async fn run(&self, target: &Target, shutdown: &Shutdown) -> Result<(), Failure> {
        let files =
            [Role::Local, Role::Remote, Role::Kbs].map(|role| self.options.dir.join(config_name(role)));
        serve(self, target, shutdown).await.map_err(|failure| config::trace(failure, &files))
    }
}

async fn serve(
    Up { no_init, no_schedules, options }: &Up,
    target: &Target,
    shutdown: &Shutdown,
) -> Result<(), Failure> {
    hazel_service::harden()?;
    // The ports are opened before anything is written, so that a start which cannot serve changes nothing.
    let (_lock, ports) = if *no_init || Deployment::find_part(&options.dir).is_some() {
        Deployment::at(&options.dir)?;
        (deployment::lock(&options.dir)?, None)
    } else {
        let (lock, ports) = Plan::new(options, target)?.carry_out(Ports::open).await?;
        (lock, Some(ports))
    };
    let deployment = Deployment::at(&options.dir)?;
    let (kbs, remote, mut local) =
        (deployment.kbs()?, deployment.needed_remote()?, deployment.needed_local()?);
    hazel_service::create_files_for_owner_of(&remote.identity.key)?;
    check_settings(options, target, kbs.as_ref(), &remote, &local)?;
    check_first_volume(options).await?;
    options.set_access(&mut local);
    let ports = ports.map_or_else(|| Ports::open(&local), Ok)?;

    let (mut running, mut colocated) = (None, Vec::new());
    if let Some(kbs) = &kbs {
        let identity = Identity::load(&kbs.identity, Role::Kbs)?;
        colocated.push(identity.as_peer()?);
        running = Running::start(kbs, identity, shutdown).await?;
        if running.is_none() {
            return Ok(());
        }
    }
    let server = watcher(running.as_ref(), &remote.identity, Role::Remote, &remote.kbs)
        // Both files have a `kbs`.
        .map_err(|failure| config::trace(failure, &[options.dir.join(config_name(Role::Remote))]))?;
    let gateway = watcher(running.as_ref(), &local.identity, Role::Local, &local.kbs)?;
    colocated.push(server.identity().as_peer()?);
    let load_config = || {
        let mut local = deployment.needed_local()?;
        options.set_access(&mut local);
        Ok(local)
    };
    let services = InProcess {
        remote: &remote,
        server: server.clone(),
        local: &local,
        load_config: &load_config,
        gateway,
        ports,
        colocated: &colocated,
    };
    let serving = services.serve(shutdown);
    let runs_schedules = !no_schedules && deployment.identity(Role::Tenant).is_ok_and(|it| it.is_some());
    let serving = async {
        if runs_schedules {
            or(serving, crate::schedules::supervise(&options.dir, &server)).await
        } else {
            serving.await
        }
    };
    match &running {
        Some(running) => or(serving, running.attend(shutdown)).await,
        None => serving.await,
    }
}

fn watcher(
    broker: Option<&Running>,
    files: &IdentityConfig,
    role: Role,
    elsewhere: &[Address],
) -> Result<Arc<CatalogWatcher>, Failure> {
    let identity = Identity::load(files, role)?;
    let broker = match broker {
        Some(running) => Broker::in_process(running.kbs(), identity.as_peer()?)?,
        None => {
            identity.check_usable()?;
            Broker::remote(elsewhere, &identity).map_err(Failure::usage)?
        }
    };
    Ok(CatalogWatcher::new(broker, identity))
}

/// An option that asks for something else than what exists is a mistake, and is never silently ignored.
fn check_settings(
    options: &Options,
    target: &Target,
    kbs: Option<&hazel_kbs::Config>,
    remote: &hazel_remote::Config,
    local: &hazel_local::Config,
) -> Result<(), Failure> {
    same("--kbs-listen", options.kbs_listen.as_ref(), kbs.map(|kbs| &kbs.listen))?;
    same("--remote-listen", options.remote_listen.as_ref(), Some(&remote.listen))?;
    same("--remote-advertise", options.remote_advertise.as_ref(), remote.advertise.as_ref())?;
    let quoted = |name: &hazel_catalog::Name| format!("{name:?}");
    same("--name", options.name.as_ref().map(quoted), local.tenant.as_ref().map(quoted))?;
    same("--control", options.control.as_ref(), local.control.as_ref())?;
    same("--metrics", options.metrics_addresses()?[0].as_ref(), local.metrics.as_ref())?;
    same("--broker", target.broker.first(), local.kbs.first().filter(|_| kbs.is_none()))?;
    same(
        "--etcd",
        (!options.etcd.is_empty()).then_some("a cluster"),
        kbs.is_some_and(|kbs| kbs.is_shared()).then_some("a cluster"),
    )?;
    same("--attestation", options.hardware.attestation, Some(local.identity.attestation.kind()))?;
    let sealed_key = kbs.map_or(local.identity.machine_key.as_ref(), |kbs| Some(&kbs.store_key));
    let is_sealed = matches!(sealed_key, Some(hazel_control::KeySource::Tpm { .. }));
    same("--seal", options.hardware.seal.then_some(true), Some(is_sealed))?;
    let resolved = |path: &Path| format!("{:?}", crate::disk::whole(path));
    let keys = local.identity.key_directory();
    same(
        "--keys",
        options.keys.as_deref().map(resolved),
        keys.as_ref().and_then(|keys| keys.0.parent()).map(resolved),
    )?;
    same("--disk", options.disk.as_deref().map(resolved), remote.disk.as_deref().map(resolved))?;
    if options.emulate_metadata {
        same(
            "--emulate-metadata",
            Some(true),
            DiskPaths::all(remote)?.first().map(DiskPaths::emulates_metadata),
        )?;
    }
    Ok(())
}

async fn check_first_volume(options: &Options) -> Result<(), Failure> {
    if options.size.is_none() && options.protection.is_none() && !options.strict {
        return Ok(());
    }
    let session =
        Target { dir: Some(options.dir.clone()), ..Target::default() }.session(&[Role::Tenant]).await?;
    let volume = session.volume(&hazel_local::FIRST_VOLUME.parse()?).ok();
    same("--size", options.size, volume.as_ref().map(|volume| Size::new(volume.size)))?;
    same("--protection", options.protection, volume.as_ref().map(|volume| volume.settings.protection))?;
    same("--strict", options.strict.then_some(true), volume.map(|volume| volume.settings.strict))
}

fn same<T: PartialEq + Display>(flag: &str, given: Option<T>, stored: Option<T>) -> Result<(), Failure> {
    match given.filter(|given| Some(given) != stored.as_ref()) {
        Some(given) => Err(Failure::usage(format!(
            "{flag} is {given}, but this deployment has {}; leave the option out, or use a new directory",
            stored.map_or("none".into(), |stored| stored.to_string())
        ))),
        None => Ok(()),
    }
}
