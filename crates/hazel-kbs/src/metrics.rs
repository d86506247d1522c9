//! The broker's metrics, which cover what only it knows of the whole deployment.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use hazel_catalog::Catalog;
use hazel_control::Identity;
use hazel_control::monitor::Report;
use hazel_service::{Causes, unix_time};

use crate::{Kbs, StoreError};

pub(crate) fn report(kbs: &Kbs, identity: &Identity) -> Report {
    let mut report = Report::new(identity);
    if let Err(error) = kbs.vault.current().and_then(|(_, catalog)| add_catalog(&mut report, kbs, &catalog)) {
        report.problem(Causes(&error));
    }
    report.gauge(
        "hazel_kbs_open_leases",
        "Leases of this run that were not returned.",
        &[],
        kbs.open_leases(),
    );
    let refusals = kbs.refused.load(Ordering::Relaxed);
    report.counter("hazel_kbs_refusals_total", "Calls and connections refused.", &[], refusals);
    kbs.own_problems().iter().for_each(|cause| report.problem(cause));
    report
}

fn add_catalog(report: &mut Report, kbs: &Kbs, catalog: &Catalog) -> Result<(), StoreError> {
    let (awaited, unsaved) = (catalog.awaited().count(), catalog.unsaved(&kbs.receipts()?).count());
    let snapshots = catalog.volumes.iter().filter(|volume| volume.snapshot.is_some()).count();
    report.gauge("hazel_kbs_volumes", "Volumes in the catalog.", &[], catalog.volumes.len() - snapshots);
    report.gauge("hazel_kbs_snapshots", "Snapshots in the catalog.", &[], snapshots);
    report.gauge(
        "hazel_kbs_awaited_labels",
        "Disks that have not shown their labels since a restore.",
        &[],
        awaited,
    );
    report.gauge("hazel_kbs_unsaved_volumes", "Volumes with a key that is in no backup.", &[], unsaved);
    let mut held = BTreeMap::<_, u64>::new();
    for size in kbs.snapshot_sizes(catalog, |_| true)? {
        let sum = held.entry(catalog.volumes.get(&size.id).map(|it| &it.tenant)).or_default();
        *sum = sum.saturating_add(size.bytes);
    }
    for tenant in catalog.tenants.iter().filter(|tenant| !tenant.revoked) {
        let (labels, provisioned) =
            (&[("tenant", tenant.name.as_str())], tenant.provisioned(&catalog.volumes));
        report.gauge("hazel_tenant_provisioned_bytes", "The sum of its volumes' sizes.", labels, provisioned);
        let held = held.get(&Some(&tenant.name)).copied().unwrap_or(0);
        report.gauge("hazel_tenant_snapshot_bytes", "What its snapshots hold alone.", labels, held);
        if let Some(quota) = tenant.quota {
            report.gauge(
                "hazel_tenant_quota_bytes",
                "The most that its volumes and snapshots may add up to.",
                labels,
                quota,
            );
        }
    }
    add_integrity(report, kbs, catalog)?;
    add_machines(report, kbs, catalog)
}

fn add_integrity(report: &mut Report, kbs: &Kbs, catalog: &Catalog) -> Result<(), StoreError> {
    let known = kbs.integrity(catalog.volumes.iter().map(|volume| volume.id).collect())?;
    let known: BTreeMap<_, _> = known.into_iter().map(|it| (it.volume, it)).collect();
    for volume in catalog.volumes.iter() {
        let (labels, known) =
            (&[("tenant", volume.tenant.as_str()), ("volume", volume.name.as_str())], known.get(&volume.id));
        let is_damaged = known.is_some_and(|it| it.damage.is_some());
        if volume.snapshot.is_some() && !is_damaged {
            continue;
        }
        if let Some(schedule) = &volume.schedule {
            let help = "Whether its schedule has failed, or has fallen behind.";
            report.gauge(
                "hazel_volume_schedule_failing",
                help,
                labels,
                schedule.problem(unix_time()).is_some(),
            );
        }
        report.gauge(
            "hazel_volume_damaged",
            "Whether it has damage that is neither mended nor cleared.",
            labels,
            is_damaged,
        );
        if let Some(time) = known.and_then(|it| it.last_scrub) {
            report.gauge(
                "hazel_volume_last_scrub_timestamp_seconds",
                "When a scrub last got to its end.",
                labels,
                time,
            );
        }
    }
    Ok(())
}

/// A machine with nothing to serve may well be off.
fn add_machines(report: &mut Report, kbs: &Kbs, catalog: &Catalog) -> Result<(), StoreError> {
    for health in kbs.machines(catalog)? {
        let is_needed = catalog.devices.iter().any(|device| device.server == health.key)
            || catalog.volumes.iter().any(|volume| volume.attachment_to(health.key).is_some());
        if let Some(name) = catalog.name_of(health.key).filter(|_| is_needed) {
            let help = "Whether a machine that has disks or volumes has stopped sending heartbeats.";
            report.gauge("hazel_machine_silent", help, &[("machine", name.as_str())], health.is_silent);
        }
    }
    Ok(())
}
