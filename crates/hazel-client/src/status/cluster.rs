//! Adds what the broker has heard of other machines, and what reads and scrubs have found.

use std::collections::BTreeMap;

use hazel_catalog::View;
use hazel_control::{DamageReport, Fingerprint, Health, MachineHealth};

use super::{Damage, Disk, Machine, State, Volume};
use crate::{format_time, machine_name};

pub(super) struct Cluster<'a> {
    pub(super) view: &'a View,
    pub(super) health: &'a Health,
    pub(super) is_admin: bool,
    /// The gateway that was asked directly.
    pub(super) asked: Option<Fingerprint>,
}

impl Cluster<'_> {
    pub(super) fn machines(&self) -> Vec<Machine> {
        let shown = |health: &MachineHealth| {
            let listed = self.view.machine(health.key)?;
            let (name, last_heard) = (listed.name.as_str().into(), health.last_heard.map(format_time));
            Some(Machine { name, role: listed.role, last_heard, silent: health.is_silent })
        };
        self.health.machines.iter().filter_map(shown).collect()
    }

    /// Why a machine cannot be serving anything, if the broker knows that.
    fn absence(&self, key: Fingerprint) -> Option<String> {
        let name = machine_name(self.view, key);
        if self.is_admin && self.view.machine(key).is_some_and(|it| it.revoked) {
            return Some(format!("machine {name:?} is revoked"));
        }
        let silent = self.health.machines.iter().find(|it| it.key == key && it.is_silent)?;
        let since = silent.last_heard.map_or("the broker started".into(), format_time);
        Some(format!("machine {name:?} has not been heard since {since}"))
    }

    /// Whether a machine's last heartbeat was made from the catalog as it is now.
    fn is_up_to_date(&self, key: Fingerprint) -> bool {
        self.health.machines.iter().any(|it| it.key == key && it.heartbeat.serial == self.view.serial)
    }

    pub(super) fn complete_disks(&self, disks: &mut [Disk]) {
        let listed: BTreeMap<_, _> = self.view.devices.iter().map(|it| (it.id.to_string(), it)).collect();
        let heard = self
            .health
            .machines
            .iter()
            .flat_map(|it| it.heartbeat.disks.iter().map(|disk| ((it.key, disk.id), disk)));
        let heard: BTreeMap<_, _> = heard.collect();
        for disk in disks.iter_mut().filter(|disk| disk.state == State::Elsewhere) {
            let Some(device) = listed.get(&disk.id) else { continue };
            if let Some(cause) = self.absence(device.server) {
                (disk.state, disk.problem) = (State::Down, Some(cause));
            } else if let Some(heard) = heard.get(&(device.server, device.id)) {
                (disk.state, disk.problem) =
                    (State::of(heard.problem.as_ref(), heard.is_refused), heard.problem.clone());
                (disk.used, disk.capacity) = (heard.problem.is_none().then_some(heard.used), heard.capacity);
            }
        }
    }

    pub(super) fn complete_volumes(&self, volumes: &mut [Volume]) {
        let listed: BTreeMap<_, _> = self.view.volumes.iter().map(|it| (it.id.to_string(), it)).collect();
        let integrity: BTreeMap<_, _> = self.health.integrity.iter().map(|it| (it.volume, it)).collect();
        let mut heard = BTreeMap::new();
        for machine in &self.health.machines {
            for group in &machine.heartbeat.volumes {
                let state = (State::of(group.problem.as_ref(), group.is_refused), group.problem.as_ref());
                heard.extend(group.ids.iter().map(|&id| ((machine.key, id), state)));
            }
        }
        for volume in volumes {
            let Some(listed) = listed.get(&volume.id) else { continue };
            if let Some(known) = integrity.get(&listed.id) {
                let shown =
                    |DamageReport { time, offset, cause }| Damage { time: format_time(time), offset, cause };
                (volume.last_scrub, volume.damage) =
                    (known.last_scrub.map(format_time), known.damage.clone().map(shown));
            }
            let state_at = |gateway| match self.absence(gateway) {
                Some(cause) => Some((State::Down, Some(cause))),
                None => match heard.get(&(gateway, listed.id)) {
                    Some(&(state, problem)) => Some((state, problem.cloned())),
                    None => self.is_up_to_date(gateway).then(|| {
                        let name = machine_name(self.view, gateway);
                        (
                            State::Down,
                            Some(format!("gateway {name:?} does not serve it; run `hazelctl status` there")),
                        )
                    }),
                },
            };
            // Of the gateways that share it, the one that fares worst counts.
            let others =
                listed.active_attachments().map(|it| it.machine).filter(|&key| Some(key) != self.asked);
            if let Some(worst) = others.filter_map(state_at).max()
                && (volume.state == State::Elsewhere || worst.0 > volume.state)
            {
                (volume.state, volume.problem) = worst;
            }
            if listed.placement.is_degraded() && matches!(volume.state, State::Online | State::Elsewhere) {
                volume.state = State::Degraded;
            }
        }
    }
}
