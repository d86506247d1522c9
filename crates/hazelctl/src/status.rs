//! `hazelctl status`, as people read it.

use hazel_client::status::{Damage, Disk, Machine, Refused, State, Status, Volume};
use hazel_deploy::Target;
use hazel_service::{Failure, Size};

use crate::output::say;
use crate::report::{bytes, plain};
use crate::{output, report};

/// Beyond these, only the volumes that need attention are shown, so that all fits a screen.
const SHOWN_VOLUMES: usize = 12;

fn health(state: State, problem: Option<&String>) -> String {
    problem.map_or(state.to_string(), |problem| format!("{state}: {}", plain(problem)))
}

pub(crate) async fn run(target: &Target) -> Result<(), Failure> {
    let status = target.status().await?;
    if output::is_json() {
        output::print_json(&status)?
    } else {
        print(&status)
    }
    status.check()
}

fn print(status: &Status) {
    for service in &status.services {
        let attestation =
            service.attestation.as_ref().map(|kind| format!(", {}", plain(kind))).unwrap_or_default();
        let state =
            service.problem.as_ref().map_or(format!("up{attestation}"), |it| health(State::Down, Some(it)));
        say(format_args!("{:#} {}: {state}", service.role, service.name));
    }
    status.open_leases.inspect(|count| say(format_args!("  {count} open lease(s)")));
    status.machines.iter().for_each(|machine| say(describe_machine(machine)));
    status.disks.iter().for_each(|disk| say(describe_disk(disk)));
    let is_few = status.volumes.len() <= SHOWN_VOLUMES;
    let shown = status
        .volumes
        .iter()
        .filter(|it| {
            is_few
                || it.problem.is_some()
                || it.state == State::Degraded
                || it.refused_reads > 0
                || it.damage.is_some()
                || it.has_failing_schedule()
        })
        .take(SHOWN_VOLUMES);
    shown.for_each(|volume| say(describe_volume("volume", volume)));
    status
        .snapshots
        .iter()
        .take(SHOWN_VOLUMES)
        .for_each(|snapshot| say(describe_volume("snapshot", snapshot)));
    if !is_few {
        let count = |state| status.volumes.iter().filter(|volume| volume.state == state).count();
        let [online, down, hosts] = [
            count(State::Online) + count(State::Degraded),
            count(State::Down),
            status.volumes.iter().map(|it| it.hosts.len()).sum(),
        ];
        say(format_args!(
            "{} volumes: {online} online, {down} down, {hosts} host(s) connected; `hazelctl volume list` shows each",
            status.volumes.len()
        ));
        match status.volumes.iter().filter(|volume| volume.needs_backup == Some(true)).count() {
            0 => {}
            count => say(format_args!(
                "warning: the keys of {count} are in no backup; make one with `hazelctl backup`"
            )),
        }
    }
}

fn describe_machine(machine: &Machine) -> String {
    let heard = machine
        .last_heard
        .as_ref()
        .map_or("not heard since the broker started".into(), |time| format!("last heard at {time}"));

    format!("{:#} {:?}: {}{heard}", machine.role, machine.name, if machine.silent { "SILENT, " } else { "" })
}

fn describe_disk(disk: &Disk) -> String {
    let place = disk
        .path
        .as_ref()
        .map_or_else(|| format!("on machine {:?}", disk.machine), |path| format!("{path:?}"));
    let used = disk.used.map(|used| format!(", {} used", bytes(used))).unwrap_or_default();
    let capacity =
        disk.capacity.map(|capacity| format!(" of {}", bytes(capacity))).filter(|_| disk.used.is_some());
    let (health, provisioned) = (health(disk.state, disk.problem.as_ref()), bytes(disk.provisioned));
    let draining = if disk.draining { ", takes no new volumes" } else { "" };
    let alarm = disk.alarm.as_deref().map_or(String::new(), |cause| {
        format!("\n  ALARM: it was refused and taken back, until `hazelctl disk clear`: {}", plain(cause))
    });
    format!(
        "disk {:?}: {health}\n  {place}{used}{}, {provisioned} provisioned{draining}{alarm}",
        disk.name,
        capacity.unwrap_or_default()
    )
}

fn describe_volume(kind: &str, volume: &Volume) -> String {
    let mut lines =
        vec![format!("{kind} {:?}: {}", volume.name, health(volume.state, volume.problem.as_ref()))];
    if volume.size > 0 {
        let allocated =
            volume.allocated.map(|count| format!(", {} allocated", bytes(count))).unwrap_or_default();
        let flags = [
            (volume.strict, ", strict"),
            (volume.read_only, ", read-only"),
            (volume.shared, ", shared"),
            (volume.reserved == Some(true), ", reserved"),
        ];
        let flags: String = flags.into_iter().filter_map(|(is_set, word)| is_set.then_some(word)).collect();
        let (size, protection, tenant) = (Size::new(volume.size), &volume.protection, &volume.tenant);
        lines.push(format!("size {size}{allocated}, protection {protection}{flags}, tenant {tenant:?}"));
    }
    if let Some((fast, slow)) = volume.fast_reads.zip(volume.slow_reads) {
        lines.push(format!("layout inline, with {fast} fast and {slow} slow reads"));
    }
    lines.extend(
        (volume.state == State::Elsewhere)
            .then(|| format!("attached to {:?}; ask there for its health", volume.attached_to)),
    );
    lines.extend(crate::copies::lines(volume));
    lines.extend(volume.hosts.iter().map(|host| format!("host {host:?} is connected")));
    if let Some(Refused { offset, cause, time }) = &volume.last_refused {
        lines.push(format!(
            "refused reads: {}; the last at {time}, byte {offset}: {}",
            volume.refused_reads,
            plain(cause)
        ));
    }
    if let Some(Damage { time, offset, cause }) = &volume.damage {
        let place = offset.map(|offset| format!(", at byte {offset}")).unwrap_or_default();
        lines.push(format!(
            "DAMAGED since {time}{place}: {}; `hazelctl scrub` lists all that is",
            plain(cause)
        ));
    }
    lines.extend(volume.last_scrub.iter().map(|time| format!("last scrubbed at {time}")));
    lines.extend((volume.snapshots > 0).then(|| format!("{} snapshot(s)", volume.snapshots)));
    lines.extend(volume.schedule.as_ref().map(crate::schedule::describe));
    if volume.reserved == Some(false) {
        lines.push("warning: not all of its disks keep the room that it has asked to reserve".into());
    }
    if volume.needs_backup == Some(true) {
        lines.push("warning: its key is in no backup; make one with `hazelctl backup`".into());
    }
    if let Some(time) = &volume.last_salvage {
        lines.push(format!(
            "salvaged {} time(s), last at {time}: what was written before is not proved fresh",
            volume.salvages
        ));
    }
    lines.join("\n  ")
}

pub(crate) fn details(volume: &Volume) -> String {
    let lines = [
        describe_volume("volume", volume),
        volume.nqn.clone(),
        format!(
            "{}-byte sectors, {} key generation(s), limits: {}",
            volume.sector_size,
            volume.key_generations,
            report::limits(volume.limits)
        ),
        format!("on disks {:?}, attached to {:?}", volume.disks, volume.attached_to),
    ];
    lines.join("\n  ")
}
