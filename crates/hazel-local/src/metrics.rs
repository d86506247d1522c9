//! The gateway's metrics.

use std::time::Duration;

use hazel_control::admin::{CopyStatus, Traffic, VolumeStatus};
use hazel_control::monitor::Report;

use crate::meter::latency_bounds;
use crate::stack::Part;
use crate::volumes::Volumes;

impl<D: Part> Volumes<D> {
    pub(crate) async fn report(&self) -> Report {
        let (status, mut report) =
            (self.status(false, self.all()).await, Report::new(self.watcher.identity()));
        report.broker(status.broker_problem);
        status.withheld.iter().for_each(|cause| report.problem(cause));
        status.volumes.into_iter().for_each(|volume| add_volume(&mut report, volume));
        report
    }
}

fn add_volume(report: &mut Report, volume: VolumeStatus) {
    let labels @ [tenant, name] = &[("tenant", &*volume.tenant), ("volume", &*volume.name)];
    report.gauge("hazel_volume_up", "Whether the volume is served.", labels, volume.problem.is_none());
    report.gauge("hazel_volume_hosts", "Hosts that are connected.", labels, volume.hosts.len());
    report.gauge("hazel_volume_size_bytes", "The size that hosts see.", labels, volume.size);
    match &volume.problem {
        None => {
            report.gauge("hazel_volume_used_bytes", "How much of it holds data.", labels, volume.allocated)
        }
        Some(cause) => report.problem(format_args!("volume {:?}: {cause}", volume.name)),
    }
    for (metric, help, count) in [
        ("hazel_volume_refused_reads_total", "Reads that failed a check.", volume.refused_reads),
        ("hazel_volume_failed_requests_total", "Requests that failed otherwise.", volume.failed_requests),
        ("hazel_volume_scrubbed_bytes_total", "The data that scrubs have checked.", volume.scrubbed),
    ] {
        report.counter(metric, help, labels, count);
    }
    for copy in &volume.copies {
        add_copy(report, &[*tenant, *name, ("disk", &copy.disk)], copy);
    }
    if volume.is_standby {
        report.gauge(
            "hazel_volume_standby",
            "Present while this gateway only waits to take over.",
            labels,
            true,
        );
    }
    let throttled = Duration::from_nanos(volume.throttled_nanoseconds);
    report.seconds(
        "hazel_volume_throttled_seconds_total",
        "How long its limits held up any request.",
        labels,
        throttled,
    );
    for (operation, traffic) in [("read", volume.reads), ("write", volume.writes), ("flush", volume.flushes)]
    {
        let Traffic { requests, bytes, nanoseconds, mut latencies } = traffic.unwrap_or_default();
        let (labels, time) = (&[*tenant, *name, ("operation", operation)], Duration::from_nanos(nanoseconds));
        report.counter("hazel_volume_requests_total", "Requests that succeeded.", labels, requests);
        report.counter("hazel_volume_bytes_total", "The data that they moved.", labels, bytes);
        report.seconds("hazel_volume_request_seconds_total", "The time that they took.", labels, time);
        latencies.resize(latency_bounds().count(), 0);
        let buckets = latency_bounds().zip(latencies).collect();
        report.histogram("hazel_volume_latency_seconds", "The time that each took.", labels, time, buckets);
    }
}

fn add_copy(report: &mut Report, labels: &[(&'static str, &str); 3], copy: &CopyStatus) {
    report.gauge(
        "hazel_copy_current",
        "Whether the copy has every acknowledged write.",
        labels,
        copy.is_current,
    );
    report.counter(
        "hazel_copy_mended_bytes_total",
        "Damage that was mended from another copy.",
        labels,
        copy.mended,
    );
    report.counter(
        "hazel_copy_resynced_bytes_total",
        "What resyncs have written there.",
        labels,
        copy.resynced,
    );
    let left = copy.progress.filter(|it| !it.is_check).map_or(0, |it| it.total - it.done);
    report.gauge("hazel_copy_resync_left_bytes", "About what its resync has yet to compare.", labels, left);
}
