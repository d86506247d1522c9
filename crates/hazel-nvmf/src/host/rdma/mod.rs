//! The host's end of NVMe/RDMA.
//!
//! A command's data is copied through memory of its connection's own, which the target can reach in one direction
//! and only until the command is answered. A caller's buffers are never exposed.

mod connection;
#[cfg(test)]
mod tests;

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;

use futures_lite::FutureExt;
use hazel_rt::serve::Signal;
use hazel_rt::{before_sleep, spawn};
use hazel_verbs::{Access, Batch, ConnectError, Event, QueuePair, Remote, Shape};
use zerocopy::{FromZeros, IntoBytes};

use self::connection::{Connection, Data, Work};
use super::link::{self, OwnedLink};
use super::{Error, Options};
use crate::Command;
use crate::rdma::{Answer, CAPSULE_LEN, Proposal, refusal};
use crate::spec::command::{CompletionEntry, Sgl};
use crate::spec::wire_len;

type Link = link::Link<Connection>;

pub(super) async fn dial(
    address: SocketAddr,
    options: &Options,
    (controller_id, queue_id): (u16, u16),
    depth: u16,
) -> Result<OwnedLink, Error> {
    let mut proposal = Proposal::new_zeroed();
    (proposal.queue_id, proposal.last_send_entry) = (queue_id.into(), depth.into());
    proposal.receive_entries = (depth + 1).into();
    proposal.controller_id = (if queue_id == 0 { 0 } else { controller_id }).into();
    let (send_len, receive_len) = (CAPSULE_LEN, size_of::<CompletionEntry>());
    let shape = Shape { depth: depth + 1, send_len, receive_len, windows: options.memory_windows };
    let queue_pair = match hazel_verbs::connect(address, shape, proposal.as_bytes()).await {
        Ok((queue_pair, answer)) if Answer::value_of(&answer).is_some_and(|room| room >= depth) => queue_pair,
        Ok(_) => return Err(Error::Unsupported("its receive queue is shorter than it was asked to be")),
        Err(ConnectError::Rejected(answer)) => {
            return Err(Error::Rejected(refusal::name(Answer::value_of(&answer).unwrap_or(0))));
        }
        Err(ConnectError::Io(error)) => return Err(error.into()),
    };
    let closed = Rc::new(Signal::default());
    let closing = closed.clone();
    let link = Link::new(Connection::new(depth, queue_id != 0), move || closing.raise());
    let task = spawn(run(link.clone(), queue_pair, closed));
    Ok(OwnedLink::new(link, vec![task]))
}

/// Owns the queue pair, so that closing the link ends every exposure.
async fn run(link: Rc<Link>, queue_pair: QueuePair, closed: Rc<Signal>) {
    let closed = async {
        closed.wait().await;
        Ok(())
    };
    let progress = Signal::default();
    let receive = queue_pair.run(|event| {
        handle(&link, event);
        progress.raise();
    });
    let outcome = closed.or(receive).or(send(&link, &queue_pair, &progress)).await;
    link.close(outcome.map_or_else(Error::from, |()| Error::Disconnected));
}

fn handle(link: &Link, event: Event<'_>) {
    let mut connection = link.exchange.borrow_mut();
    let outcome = match event {
        Event::Received(reply) => connection.receive(reply),
        Event::Withdrawn { slot, bytes } => connection.withdrawn(slot, bytes),
        Event::Sent | Event::Read(_) | Event::Fetched(_) => Ok(()),
    };
    if connection.has_work() {
        link.has_output.raise();
    }
    drop(connection);
    if let Err(error) = outcome {
        link.close(error.into());
    }
}

/// Returns only if sending fails.
async fn send(link: &Link, queue_pair: &QueuePair, progress: &Signal) -> io::Result<()> {
    loop {
        while !link.exchange.borrow().has_work() {
            link.has_output.wait().await;
        }
        before_sleep().await;
        queue_pair.post(|batch| stage(link, batch))?;
        if link.exchange.borrow().has_work() {
            progress.wait().await;
        }
    }
}

/// Adds as much of the connection's work as fits.
fn stage(link: &Link, batch: &mut Batch) -> io::Result<()> {
    let next_work = || link.exchange.borrow_mut().next_work();
    while batch.has_room()
        && let Some(work) = next_work()
    {
        match work {
            Work::Send { slot, command, data } => stage_command(batch, slot, command, &data)?,
            Work::Withdraw(slot) => batch.withdraw(slot, |event| handle(link, event))?,
        }
    }
    Ok(())
}

fn stage_command(batch: &mut Batch, slot: usize, command: Command, data: &Data) -> io::Result<()> {
    let mut expose = |len, access| {
        let remote = batch.expose(slot, len, access, |room| data.fill(room))?;
        // Only a window can be closed by the target's reply.
        io::Result::Ok(Sgl::keyed(if batch.has_windows() { Sgl::KEYED_ONCE } else { Sgl::KEYED }, remote))
    };
    let (sgl, in_capsule) = match data {
        Data::None => (Sgl::keyed(Sgl::KEYED, Remote::default()), 0),
        Data::InCapsule(layout, _) => {
            (Sgl::new(Sgl::IN_CAPSULE, wire_len(layout.wire_len())), layout.wire_len())
        }
        Data::Outgoing(layout, _) => (expose(layout.wire_len(), Access::Read)?, 0),
        Data::Incoming(layout, _) => (expose(layout.wire_len(), Access::Write)?, 0),
    };
    batch.send(size_of::<Command>() + in_capsule, None, |room| {
        let (head, rest) = room.split_at_mut(size_of::<Command>());
        head.copy_from_slice(command.with_sgl(sgl).as_bytes());
        if in_capsule > 0 {
            data.fill(rest);
        }
    })
}
