//! The server's end of each connection: what the NVMe target does around the real sessions.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use hazel_buf::{Buf, SharedBuf};
use hazel_core::Key;
use hazel_link::{Hello, SessionRefusal, Welcome};
use hazel_nvmf::{Payload, Status, opcode};
use hazel_remote::{Arrival, Session};

use super::{Capsule, Connection, RESEND_QUEUE};
use crate::anchor::SimAnchor;
use crate::disk::SimDisk;
use crate::executor::note;
use crate::gateway::MACHINE;
use crate::totals::Event;
use crate::world::World;

/// By the ID of their connection.
#[derive(Default)]
pub(crate) struct Controllers(RefCell<BTreeMap<u64, Rc<Controller>>>);

struct Controller {
    connection: Rc<Connection>,
    arrival: Arrival,
    established: OnceCell<(Session<SimDisk, SimAnchor>, Key)>,
    queues: RefCell<BTreeMap<u16, Rc<hazel_link::Server>>>,
}

pub(super) fn copy_of(payload: &Payload<SharedBuf>) -> Payload {
    Payload { data: Buf::copy_from(&payload.data), metadata: Buf::copy_from(&payload.metadata) }
}

impl World {
    fn controller(&self, id: u64) -> Option<Rc<Controller>> {
        self.server.borrow().as_ref()?.serving.get()?.controllers.0.borrow().get(&id).cloned()
    }

    pub(super) fn accept(&self, connection: Rc<Connection>) -> Option<()> {
        let server = self.server.borrow();
        let serving = server.as_ref()?.serving.get()?;
        let controller = Controller {
            connection,
            arrival: serving.sessions.arrival(),
            established: OnceCell::new(),
            queues: RefCell::default(),
        };
        serving.controllers.0.borrow_mut().insert(controller.connection.id, Rc::new(controller));
        Some(())
    }

    pub(super) async fn greet(
        &self,
        id: u64,
        mut hello: Hello,
        secret: [u8; 32],
    ) -> Option<Result<Welcome, SessionRefusal>> {
        let (controller, server) = (self.controller(id)?, self.server.borrow().clone()?);
        let Some(machine) =
            self.doorkeeper.borrow().as_ref().map_or(Some(MACHINE), |admit| admit(&mut hello))
        else {
            return Some(Err(SessionRefusal::NotAllowed));
        };
        let admitted = server.serving.get()?.sessions.admit(controller.arrival, machine, hello).await;
        note!(
            self.sim,
            "server: answers connection {id} with {:?}",
            admitted.as_ref().map(|(_, it)| it.mark)
        );
        Some(admitted.map(|(session, welcome)| {
            controller.established.get_or_init(|| (session, Key::from_bytes(&secret)));
            welcome
        }))
    }

    pub(super) fn receive(self: &Rc<Self>, capsule: Capsule) {
        if let Some(controller) = self.controller(capsule.connection.id) {
            self.spawn(self.server_owner(), async move |world| world.execute(&controller, capsule).await);
        }
    }

    async fn execute(self: &Rc<Self>, controller: &Controller, capsule: Capsule) {
        let Some((session, secret)) = controller.established.get() else { return };
        let (id, command) = (capsule.connection.id, &capsule.command);
        let open = || Rc::new(hazel_link::Server::new(secret, capsule.queue));
        let queue = controller.queues.borrow_mut().entry(capsule.queue).or_insert_with(open).clone();

        let what = (id, capsule.queue, command.opcode(), command.lba());
        note!(self.sim, "server: receives (connection, queue, opcode, sector) {what:?}");
        match session.execute(&queue, command, copy_of(&capsule.payload)).await {
            Ok(reply) => {
                note!(self.sim, "server: answers {what:?} with {}", reply.status);
                self.inspect(&reply.payload);
                self.watch_resend(&capsule, reply.status);
                self.intercept_reply(&capsule, reply);
            }
            Err(violation) => {
                note!(self.sim, "server: ends connection {id}: {violation}");
                if !self.plan.faults.hostile_network {
                    self.sim.fail(format!("a false alarm: {violation}"));
                }
                self.sim.count(Event::Violation);
                if let Some(serving) = self.server.borrow().as_ref().and_then(|server| server.serving.get()) {
                    serving.controllers.0.borrow_mut().remove(&id);
                }
                self.hang_up(&capsule.connection);
            }
        }
    }

    /// A resend that the disk refuses may cost its reads, but only a faulty or full disk has cause to refuse one.
    fn watch_resend(&self, Capsule { connection, queue, command, .. }: &Capsule, status: Status) {
        let faults = self.plan.faults;
        if *queue == RESEND_QUEUE
            && [Status::WRITE_FAULT, Status::CAPACITY_EXCEEDED].contains(&status)
            && (faults.failing_disk
                || faults.full_disk
                || faults.hostile_disk
                || self.plan.is_overcommitted())
        {
            let count =
                if command.opcode() == opcode::WRITE { command.block_count() } else { command.dword(13) };
            self.checker
                .resend_was_refused(connection.volume, command.lba()..command.lba() + u64::from(count));
        }
    }

    pub(super) fn inspect(&self, payload: &Payload<SharedBuf>) {
        self.checker.secrecy.inspect(&payload.data, "the link");
        self.checker.secrecy.inspect(&payload.metadata, "the link");
    }

    pub(crate) fn hang_up_all(self: &Rc<Self>, controllers: &Controllers) {
        for controller in controllers.0.take().values().filter(|it| !it.connection.closed.get()) {
            self.hang_up(&controller.connection);
        }
    }
}
