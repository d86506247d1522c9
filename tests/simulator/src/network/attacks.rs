//! Somebody who owns the network: alters, repeats and redirects commands, and alters and forges replies.

use std::collections::BTreeMap;
use std::rc::Rc;

use hazel_buf::{Buf, SharedBuf};
use hazel_core::SECTOR_SIZE;
use hazel_nvmf::host::Completion;
use hazel_nvmf::target::Reply;
use hazel_nvmf::{Command, Payload, Status, opcode};
use zerocopy::IntoBytes;

use super::Capsule;
use super::controller::copy_of;

use crate::executor::note;
use crate::totals::Event;
use crate::world::World;

/// What the adversary has overheard.
#[derive(Default)]
pub(super) struct Recorded {
    commands: Vec<(Command, Payload<SharedBuf>)>,
    /// The first successful reply to each kind of request.
    replies: BTreeMap<(u8, u64, u32), (u64, Payload<SharedBuf>)>,
}

const MAX_RECORDED_COMMANDS: usize = 32;

fn kind_of(command: &Command) -> (u8, u64, u32) {
    (command.opcode(), command.lba(), command.block_count())
}

impl World {
    pub(super) fn intercept(self: &Rc<Self>, mut capsule: Capsule) {
        let random = &self.sim.random;
        if self.plan.faults.hostile_network {
            let commands = &mut self.network.recorded.borrow_mut().commands;
            if commands.len() == MAX_RECORDED_COMMANDS {
                commands.swap_remove(random.index(MAX_RECORDED_COMMANDS));
            }
            commands.push((capsule.command, capsule.payload.clone()));
        }
        if !self.network.attacks.strikes(&self.sim) {
            return self.send(capsule);
        }
        let attack = random.within(0..8);
        note!(self.sim, "network: attack {attack} on the command {:?}", kind_of(&capsule.command));
        match attack {
            0 | 1 => self.repeat(capsule.clone()),
            2 => {
                // A command of any session and queue, into this one.
                let (command, payload) = random.pick(&self.network.recorded.borrow().commands);
                self.repeat(Capsule { command, payload, ..capsule.clone() });
            }
            3 | 4 => return self.forge_reply(&capsule),
            _ => self.alter(&mut capsule),
        }
        self.send(capsule);
    }

    fn repeat(self: &Rc<Self>, capsule: Capsule) {
        self.sim.count(Event::Repeated);
        let delay = self.sim.random.duration(64 * (self.plan.network_latency + self.plan.disk_latency));
        self.after(delay, |world| world.receive(capsule));
    }

    /// Swallows a command, and answers it as the server answered one like it.
    fn forge_reply(self: &Rc<Self>, capsule: &Capsule) {
        self.sim.count(Event::Forged);
        let recorded = self.network.recorded.borrow().replies.get(&kind_of(&capsule.command)).cloned();
        let (result, payload) = recorded.unwrap_or_default();
        self.send_reply(capsule, Completion { status: Status::SUCCESS, result, payload: copy_of(&payload) });
    }

    fn alter(&self, capsule: &mut Capsule) {
        let random = &self.sim.random;
        self.sim.count(Event::Altered);
        let mut payload = copy_of(&capsule.payload);
        match random.within(0..if capsule.command.opcode() == opcode::WRITE { 5 } else { 2 }) {
            0 => random.flip_bit(capsule.command.as_mut_bytes()),
            1 => capsule.command = capsule.command.with_qword(10, capsule.command.lba() ^ 1),
            2 => random.flip_bit(&mut payload.metadata),
            _ => {
                let start = random.index(payload.data.len() / SECTOR_SIZE) * SECTOR_SIZE;
                let sector = &mut payload.data[start..start + SECTOR_SIZE];
                random.flip_bit(sector);
            }
        }
        capsule.payload = payload.freeze();
    }

    pub(super) fn intercept_reply(self: &Rc<Self>, capsule: &Capsule, reply: Reply) {
        let random = &self.sim.random;
        let mut completion =
            Completion { status: reply.status, result: reply.result, payload: copy_of(&reply.payload) };
        if self.plan.faults.hostile_network && reply.status.is_success() {
            let replies = &mut self.network.recorded.borrow_mut().replies;
            replies.entry(kind_of(&capsule.command)).or_insert((reply.result, reply.payload));
        }

        if self.network.attacks.strikes(&self.sim) {
            note!(self.sim, "network: alters the reply to {:?}", kind_of(&capsule.command));
            self.sim.count(Event::Altered);
            let Payload { data, metadata } = &mut completion.payload;
            match random.within(0..7) {
                0 => completion.status = random.pick(&[Status::SUCCESS, Status::UNRECOVERED_READ_ERROR]),
                1 => completion.result ^= 1 << random.within(0..64),
                2 => random.flip_bit(metadata),
                3 => data.truncate(data.len() / 2),
                4 => *data = Buf::zeroed(data.len()),
                _ => random.flip_bit(data),
            }
        }
        self.send_reply(capsule, completion);
    }
}
