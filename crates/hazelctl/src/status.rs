//! `hazelctl status`: what the services and volumes answer now.

use std::path::Path;

use hazel_control::admin::{RefusedRead, VolumeStatus};
use hazel_core::Layout;
use hazel_service::{Causes, Failure, Size, announce};
use serde::Serialize;

use crate::deployment::Deployment;
use crate::{admin, report};

#[derive(Serialize)]
struct Status {
    healthy: bool,
    services: Vec<Service>,
    volumes: Vec<Volume>,
}

#[derive(Serialize)]
struct Service {
    name: &'static str,
    problem: Option<String>,
}

#[derive(Serialize)]
struct Volume {
    name: String,
    id: String,
    size: u64,
    protection: String,
    strict: bool,
    problem: Option<String>,
    allocated: Option<u64>,
    layout: Option<String>,
    /// These two are counted only on the `inline` layout.
    fast_reads: Option<u64>,
    slow_reads: Option<u64>,
    refused_reads: u64,
    last_refused: Option<Refused>,
    salvages: u64,
    last_salvage: Option<String>,
    /// Unknown while the broker does not answer.
    needs_backup: Option<bool>,
}

#[derive(Serialize)]
struct Refused {
    offset: u64,
    cause: String,
    time: String,
}

pub(crate) async fn run(dir: &Path, json: bool) -> Result<(), Failure> {
    let deployment = Deployment::load(dir)?;
    let (services, volumes) = match admin::status(&mut admin::client(dir, &deployment)?).await {
        Ok(status) => (vec![("hazel-local", None), ("hazel-kbs", status.broker_problem)], status.volumes),
        Err(problem) => (vec![("hazel-local", Some(problem))], stored_volumes(&deployment)),
    };
    let services: Vec<_> = services.into_iter().map(|(name, problem)| Service { name, problem }).collect();
    let volumes: Vec<_> = volumes.into_iter().map(|volume| Volume::new(volume, &deployment)).collect();
    let healthy =
        services.iter().all(|it| it.problem.is_none()) && volumes.iter().all(|it| it.problem.is_none());
    let status = Status { healthy, services, volumes };
    if json {
        report::print_json(&status)?
    } else {
        status.print()
    }
    if healthy { Ok(()) } else { Err(Failure::new("the deployment is not fully up")) }
}

/// What can be said with nothing running, if the broker's store is on this machine.
fn stored_volumes(deployment: &Deployment) -> Vec<VolumeStatus> {
    let store = hazel_kbs::Snapshot::read(&deployment.kbs);
    let Ok(store) = store.inspect_err(|error| eprintln!("note: no volume can be shown: {}", Causes(error)))
    else {
        return Vec::new();
    };
    let unsaved = store.unsaved();
    let status = |volume: hazel_control::Volume| VolumeStatus {
        needs_backup: Some(unsaved.contains(&volume.id)),
        id: volume.id.to_string(),
        name: volume.name,
        size: volume.size,
        protection: volume.protection.to_string(),
        strict: volume.strict,
        problem: Some("nothing serves it".into()),
        ..VolumeStatus::default()
    };
    store.volumes().into_iter().map(status).collect()
}

impl Volume {
    fn new(mut status: VolumeStatus, deployment: &Deployment) -> Self {
        if status.problem.is_some()
            && let Ok(record) = hazel_remote::read_salvages(&deployment.remote)
        {
            (status.salvages, status.last_salvage) = (record.count, record.last);
        }
        let refused =
            |RefusedRead { offset, cause, time }| Refused { offset, cause, time: report::time(time) };
        let is_inline = status.layout == Layout::Inline.to_string();
        Self {
            layout: status.problem.is_none().then_some(status.layout),
            fast_reads: is_inline.then_some(status.fast_reads),
            slow_reads: is_inline.then_some(status.slow_reads),
            allocated: status.problem.is_none().then_some(status.allocated),
            last_salvage: (status.salvages > 0).then(|| report::time(status.last_salvage)),
            last_refused: status.last_refused.map(refused),
            name: status.name,
            id: status.id,
            size: status.size,
            protection: status.protection,
            strict: status.strict,
            problem: status.problem,
            refused_reads: status.refused_reads,
            salvages: status.salvages,
            needs_backup: status.needs_backup,
        }
    }
}

impl Status {
    fn print(&self) {
        let state = |problem: &Option<String>, well: &str| {
            problem.as_ref().map_or(well.into(), |problem| format!("DOWN: {problem}"))
        };
        for service in &self.services {
            announce(format_args!("{}: {}", service.name, state(&service.problem, "up")));
        }
        for volume in &self.volumes {
            announce(format_args!("volume {:?}: {}", volume.name, state(&volume.problem, "online")));
            let strict = if volume.strict { ", strict" } else { "" };
            let allocated = volume
                .allocated
                .map(|bytes| format!(", {} allocated", report::bytes(bytes)))
                .unwrap_or_default();
            announce(format_args!(
                "  size {}{allocated}, protection {}{strict}",
                Size::new(volume.size),
                volume.protection
            ));
            if let Some(layout) = &volume.layout {
                let reads = volume.fast_reads.zip(volume.slow_reads);
                let reads = reads.map(|(fast, slow)| format!(", with {fast} fast and {slow} slow reads"));
                announce(format_args!("  layout {layout}{}", reads.unwrap_or_default()));
            }
            if let Some(Refused { offset, cause, time }) = &volume.last_refused {
                let count = volume.refused_reads;
                announce(format_args!(
                    "  refused reads: {count}; the last at {time}, byte {offset}: {cause}"
                ));
            }
            if volume.needs_backup == Some(true) {
                announce("  warning: its key is in no backup; make one with `hazelctl backup`");
            }
            if let Some(time) = &volume.last_salvage {
                let count = volume.salvages;
                announce(format_args!(
                    "  salvaged {count} time(s), last at {time}: what was written before is not proved fresh"
                ));
            }
        }
    }
}
