//! `hazelctl up`: all three services in one process, with no network between them.

use std::fmt::Display;
use std::sync::Arc;

use futures_lite::future::or;
use hazel_control::{Broker, Identity, Role, Volume};
use hazel_kbs::Kbs;
use hazel_local::{Gateway, Ports, VolumeFailure};
use hazel_remote::{Device, LockedDevice};
use hazel_service::{Failure, Shutdown, Size};

use crate::deployment::{self, Deployment};
use crate::init::Plan;
use crate::options::Options;

pub(crate) async fn run(options: &Options, shutdown: &Shutdown) -> Result<(), Failure> {
    hazel_service::harden()?;
    // The ports are opened before anything is written, so that a start which cannot serve changes nothing.
    let (_lock, ports) = if Deployment::find_part(&options.dir).is_some() {
        (deployment::lock(&options.dir)?, None)
    } else {
        let (lock, ports) = Plan::new(options)?.carry_out(Ports::open)?;
        (lock, Some(ports))
    };
    let mut deployment = Deployment::load(&options.dir)?;
    check_options(options, &deployment)?;
    override_for_this_run(options, &mut deployment.local);
    let Deployment { kbs, remote, local } = &deployment;
    let identity = Identity::load(&kbs.identity, Role::Kbs)?;
    let locked = LockedDevice::lock(remote)?;
    same("--emulate-metadata", options.emulate_metadata.then_some(&true), &locked.emulates_metadata())?;
    let ports = ports.map_or_else(|| Ports::open(local), Ok)?;

    let serve = async |device: &Device| {
        let backend = Arc::new(Kbs::open(kbs)?);
        let broker = Broker::in_process(backend.clone())?;
        let connect = async |volume: &Volume, expected| {
            let failure =
                |cause: String| Failure::new(cause).context(format!("cannot serve volume {:?}", volume.name));
            let (stored, found) =
                device.volume(volume.id).ok_or_else(|| failure("the disk does not have it".into()))?;
            if found != expected {
                return Err(failure(VolumeFailure::Mismatch { expected, found }.to_string()));
            }
            let patience = local.patience();
            Ok(move || stored.attach(patience))
        };
        let operators = backend.serve_operators(&identity, shutdown);
        or(operators, Gateway::new(local, broker).serve(ports, connect, shutdown)).await
    };
    locked.serve(serve).await
}

/// An option that asks for something else than what exists is a mistake, and is never silently ignored.
fn check_options(options: &Options, deployment: &Deployment) -> Result<(), Failure> {
    let (volume, Deployment { kbs, remote, local }) = (deployment.first_volume()?, deployment);
    same("--size", options.size.as_ref(), &Size::new(volume.size))?;
    same("--protection", options.protection.as_ref(), &volume.protection)?;
    same("--strict", options.strict.then_some(&true), &volume.strict)?;
    same("--kbs-listen", options.kbs_listen.as_ref(), &kbs.listen)?;
    same("--remote-listen", options.remote_listen.as_ref(), &remote.listen)?;
    same("--remote-advertise", options.remote_advertise.as_ref(), &local.remote)?;
    let resolved = |path: &std::path::Path| {
        format!(
            "{:?}",
            path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_else(|_| path.into())
        )
    };
    same("--disk", options.disk.as_deref().map(resolved).as_ref(), &resolved(&remote.disk))
}

fn same<T: PartialEq + Display>(flag: &str, given: Option<&T>, stored: &T) -> Result<(), Failure> {
    match given.filter(|given| *given != stored) {
        Some(given) => Err(Failure::usage(format!(
            "{flag} is {given}, but this deployment has {stored}; leave the option out, or use a new directory"
        ))),
        None => Ok(()),
    }
}

/// Where to listen, and so whom to serve there, may differ from run to run.
fn override_for_this_run(options: &Options, local: &mut hazel_local::Config) {
    if !options.listen.is_empty() {
        local.listen.clone_from(&options.listen);
    }
    if options.nbd.is_some() {
        local.nbd.clone_from(&options.nbd);
    }
    if options.nbd_tls.is_some() {
        local.nbd_tls.clone_from(&options.nbd_tls);
    }
    if !options.allow_host.is_empty() || options.allow_any_host {
        local.allowed_hosts.clone_from(&options.allow_host);
        local.allow_any_host = options.allow_any_host;
    }
}
