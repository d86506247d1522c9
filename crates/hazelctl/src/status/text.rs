//! A status as people read it.

use std::fmt;

use hazel_control::Role;
use hazel_service::Size;

use super::{Damage, Disk, Machine, Refused, State, Status, Volume};
use crate::output::say;
use crate::report::{self, bytes, plain};

/// Beyond these, only the volumes that need attention are shown, so that all fits a screen.
const SHOWN_VOLUMES: usize = 12;

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Online => "online",
            Self::Down => "DOWN",
            Self::Refused => "REFUSED",
            Self::Elsewhere => "elsewhere",
            Self::Detached => "detached",
        })
    }
}

fn health(state: State, problem: Option<&String>) -> String {
    problem.map_or(state.to_string(), |problem| format!("{state}: {}", plain(problem)))
}

impl Status {
    pub(super) fn print(&self) {
        for service in &self.services {
            let attestation =
                service.attestation.as_ref().map(|kind| format!(", {}", plain(kind))).unwrap_or_default();
            let state = service
                .problem
                .as_ref()
                .map_or(format!("up{attestation}"), |it| health(State::Down, Some(it)));
            say(format_args!("{}: {state}", service.name));
        }
        self.open_leases.inspect(|count| say(format_args!("  {count} open lease(s)")));
        self.machines.iter().for_each(|machine| say(machine.summary()));
        self.disks.iter().for_each(|disk| say(disk.summary()));
        let is_few = self.volumes.len() <= SHOWN_VOLUMES;
        let shown = self
            .volumes
            .iter()
            .filter(|it| is_few || it.problem.is_some() || it.refused_reads > 0 || it.damage.is_some())
            .take(SHOWN_VOLUMES);
        shown.clone().for_each(|volume| say(volume.summary()));
        if !is_few {
            let count = |state| self.volumes.iter().filter(|volume| volume.state == state).count();
            let [online, down, hosts] = [
                count(State::Online),
                count(State::Down),
                self.volumes.iter().map(|it| it.hosts.len()).sum(),
            ];
            say(format_args!(
                "{} volumes: {online} online, {down} down, {hosts} host(s) connected; `hazelctl volume list` shows each",
                self.volumes.len()
            ));
            match self.volumes.iter().filter(|volume| volume.needs_backup == Some(true)).count() {
                0 => {}
                count => say(format_args!(
                    "warning: the keys of {count} are in no backup; make one with `hazelctl backup`"
                )),
            }
        }
    }
}

impl Machine {
    fn summary(&self) -> String {
        let heard = self
            .last_heard
            .as_ref()
            .map_or("not heard since the broker started".into(), |time| format!("last heard at {time}"));
        let kind = if self.role == Role::Local { "gateway" } else { "server" };
        format!("{kind} {:?}: {}{heard}", self.name, if self.silent { "SILENT, " } else { "" })
    }
}

impl Disk {
    fn summary(&self) -> String {
        let place = self
            .path
            .as_ref()
            .map_or_else(|| format!("on machine {:?}", self.machine), |path| format!("{path:?}"));
        let used = self.used.map(|used| format!(", {} used", bytes(used))).unwrap_or_default();
        let capacity =
            self.capacity.map(|capacity| format!(" of {}", bytes(capacity))).filter(|_| self.used.is_some());
        let (health, provisioned) = (health(self.state, self.problem.as_ref()), bytes(self.promised));
        format!(
            "disk {:?}: {health}\n  {place}{used}{}, {provisioned} provisioned",
            self.name,
            capacity.unwrap_or_default()
        )
    }
}

impl Volume {
    fn summary(&self) -> String {
        let mut lines =
            vec![format!("volume {:?}: {}", self.name, health(self.state, self.problem.as_ref()))];
        if self.size > 0 {
            let allocated =
                self.allocated.map(|count| format!(", {} allocated", bytes(count))).unwrap_or_default();
            let flags =
                [(self.strict, ", strict"), (self.read_only, ", read-only"), (self.shared, ", shared")];
            let flags: String =
                flags.into_iter().filter_map(|(is_set, word)| is_set.then_some(word)).collect();
            let (size, protection, tenant) = (Size::new(self.size), &self.protection, &self.tenant);
            lines.push(format!("size {size}{allocated}, protection {protection}{flags}, tenant {tenant:?}"));
        }
        if let Some((fast, slow)) = self.fast_reads.zip(self.slow_reads) {
            lines.push(format!("layout inline, with {fast} fast and {slow} slow reads"));
        }
        lines.extend(
            (self.state == State::Elsewhere)
                .then(|| format!("attached to {:?}; ask there for its health", self.attached_to)),
        );
        lines.extend(self.hosts.iter().map(|host| format!("host {host:?} is connected")));
        if let Some(Refused { offset, cause, time }) = &self.last_refused {
            lines.push(format!(
                "refused reads: {}; the last at {time}, byte {offset}: {}",
                self.refused_reads,
                plain(cause)
            ));
        }
        if let Some(Damage { time, offset, cause }) = &self.damage {
            let place = offset.map(|offset| format!(", at byte {offset}")).unwrap_or_default();
            lines.push(format!(
                "DAMAGED since {time}{place}: {}; `hazelctl scrub` lists all that is",
                plain(cause)
            ));
        }
        lines.extend(self.last_scrub.iter().map(|time| format!("last scrubbed at {time}")));
        if self.needs_backup == Some(true) {
            lines.push("warning: its key is in no backup; make one with `hazelctl backup`".into());
        }
        if let Some(time) = &self.last_salvage {
            lines.push(format!(
                "salvaged {} time(s), last at {time}: what was written before is not proved fresh",
                self.salvages
            ));
        }
        lines.join("\n  ")
    }

    pub(crate) fn details(&self) -> String {
        let lines = [
            self.summary(),
            self.nqn.clone(),
            format!(
                "{}-byte sectors, {} key generation(s), limits: {}",
                self.sector_size,
                self.key_generations,
                report::limits(self.limits)
            ),
            format!("on disks {:?}, attached to {:?}", self.disks, self.attached_to),
        ];
        lines.join("\n  ")
    }
}
