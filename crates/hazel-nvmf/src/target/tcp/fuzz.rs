//! The target against a host that sends anything.

use std::sync::atomic::Ordering::SeqCst;

use arbitrary::{Result, Unstructured};
use zerocopy::IntoBytes;

use super::lab::{Lab, Peer, configure, connect_data, transfer};
use crate::fuzz::{self, Delivery};
use crate::spec::admin_opcode::ASYNC_EVENT_REQUEST;
use crate::spec::command::{Direction, Sgl};
use crate::spec::fabrics::{ANY_CONTROLLER, CONNECT};
use crate::target::Limits;
use crate::target::driver::Carrier;
use crate::tcp::lab::{Decoded, encode};
use crate::tcp::pdu::{Handshake, Pdu, kind};
use crate::{Command, Digests, Nqn, Status, opcode};

const LEFTOVER: u8 = 0xee;

/// Its budget is small enough for a few commands to use up.
fn lab(digests: Digests) -> Lab {
    let mut lab =
        Lab::new(Limits { transfer_bytes: 16 << 10, queue_buffered_bytes: 40 << 10, ..Limits::default() });
    lab.digests = digests;
    lab
}

/// Feeds all of `bytes`, and reads replies only when that is what the target waits for.
fn deliver(peer: &mut Peer, delivery: Delivery, mut bytes: &[u8], replies: &mut Decoded) {
    if delivery.is_direct {
        peer.connection.receive_directly(&mut bytes);
    }
    for _ in 0..1000 {
        peer.connection.receive(&mut bytes, peer.now);
        if !peer.connection.is_blocked() {
            return;
        }
        collect(peer, replies);
    }
    panic!("the target takes no more, though all its replies were read");
}

fn collect(peer: &mut Peer, replies: &mut Decoded) {
    peer.connection.poll_commands();
    replies.extend(peer.read_with_data());
}

/// Returns all that the target sent, and the checksum of all that it wrote.
pub(crate) fn pdus(
    script: &mut Unstructured<'_>,
    digests: Digests,
    delivery: Delivery,
) -> Result<(Decoded, u32)> {
    let lab = lab(digests);
    let (admin, io) = lab.controller();
    let mut peers = [io, admin, lab.accept(false)];
    let (peer, mut replies) = (&mut peers[script.choose_index(3)?], Decoded::new());
    while !script.is_empty() && !peer.connection.is_closed() {
        let bytes = fuzz::stream(script, digests, &[kind::COMMAND, kind::COMMAND, kind::HOST_DATA], &[0, 1])?;
        // A handshake for other digests would make the replies unreadable here.
        if bytes.first() == Some(&kind::IC_REQUEST)
            && bytes.get(11).is_none_or(|&bits| bits != digests.bits())
        {
            continue;
        }
        delivery.soil_buffers();
        delivery.split(&bytes).for_each(|piece| deliver(peer, delivery, piece, &mut replies));
        if script.arbitrary()? {
            collect(peer, &mut replies);
        }
    }
    collect(peer, &mut replies);
    assert!(replies.iter().all(|(_, data)| data.is_some()), "a reply fails its digest");
    let end = replies.iter().position(|(pdu, _)| matches!(pdu, Pdu::TargetTerminate(_)));
    assert!(end.is_none_or(|end| end + 1 == replies.len()), "something follows a termination request");
    Ok((replies, lab.written.load(SeqCst)))
}

pub(crate) fn commands(script: &mut Unstructured<'_>) -> Result<()> {
    let lab = lab(Digests::default());
    let (admin, io) = lab.controller();
    let mut peers = [io, admin, discovery(&lab), lab.dial()];
    for id in 0..200 {
        let index = script.choose_index(peers.len())?;
        let peer = &mut peers[index];
        match script.arbitrary::<u8>()? {
            _ if script.is_empty() => break,
            0..224 => {
                let (command, data) = fuzz::command(script)?;
                call(&lab, script, peer, command.with_id(id), &data)?;
            }
            224..248 => {
                let (command, data) = connect(script)?;
                call(&lab, script, peer, command.with_id(id), &data)?;
            }
            seconds => drop(peer.survives(u64::from(seconds - 248))),
        }
        if peer.connection.is_closed() || peer.connection.is_blocked() {
            *peer = lab.dial();
        }
    }
    drop(peers);
    let (_admin, mut io) = lab.controller();
    assert_eq!(io.call(transfer(opcode::READ, 1), &[]), Ok(0));
    Ok(())
}

fn discovery(lab: &Lab) -> Peer {
    let (mut peer, mut data) = (lab.accept(true), connect_data(ANY_CONTROLLER));
    peer.feed(&encode(lab.digests, &Pdu::IcRequest(Handshake::new(lab.digests, 0)), &[]));
    data.subsystem_nqn = Nqn::discovery().to_field();
    peer.connect(0, &data).and_then(|_| peer.call(configure(1), &[])).expect("anyone may discover");
    peer
}

fn connect(script: &mut Unstructured<'_>) -> Result<(Command, Vec<u8>)> {
    let mut data = connect_data(*script.choose(&[ANY_CONTROLLER, 1, 2, 3])?).as_bytes().to_vec();
    fuzz::alter(script, &mut data)?;
    let command = Command::fabrics(CONNECT)
        .with_sgl(Sgl::new(Sgl::IN_CAPSULE, 1024))
        .with_dword(10, fuzz::dword(script)?.rotate_left(16))
        .with_dword(11, fuzz::dword(script)?)
        .with_dword(12, fuzz::dword(script)?);
    Ok((command, data))
}

/// Sends one command and any data that is asked for, and checks the answer.
fn call(
    lab: &Lab,
    script: &mut Unstructured<'_>,
    peer: &mut Peer,
    command: Command,
    data: &[u8],
) -> Result<()> {
    let changes = lab.changes.load(SeqCst);
    let is_fenced = peer.connection.queue.controller().is_some_and(|controller| controller.is_fenced());
    fuzz::soil_buffers(LEFTOVER);
    let mut replies = Decoded::new();
    peer.feed(&encode(lab.digests, &Pdu::Command(command), data));
    collect(peer, &mut replies);
    if let [(Pdu::ReadyToTransfer(extent), _)] = replies[..] {
        assert_eq!((extent.offset(), extent.len()), (0, command.transfer_len()));
        replies.clear();
        peer.feed(&encode(
            lab.digests,
            &Pdu::HostData { extent, last: true },
            &fuzz::data(script, extent.len())?,
        ));
        collect(peer, &mut replies);
    }
    let changed = lab.changes.load(SeqCst) != changes;
    assert!(!(changed && is_fenced), "a controller that was reset changed the namespace");
    // An event may complete an earlier request at any time.
    replies.retain(|(pdu, _)| !matches!(pdu, Pdu::Response(entry) if entry.command_id != command.id()));
    let owes_data = command.direction() == Direction::ToHost && command.transfer_len() > 0;
    match &replies[..] {
        [(Pdu::TargetData { .. }, Some(data)), (Pdu::Response(entry), _)] => {
            assert!(owes_data && data.len() == command.transfer_len() && entry.status == 0 && !changed);
            assert!(
                !data.chunks_exact(64).any(|run| run == [LEFTOVER; 64]),
                "a reply leaks a recycled buffer"
            );
        }
        [(Pdu::Response(entry), _)] if Status::from_wire(entry.status.get()).is_success() => {
            assert!(!owes_data)
        }
        [(Pdu::Response(_) | Pdu::TargetTerminate(_), _)] => {
            assert!(!changed, "a failed command changed the namespace")
        }
        [] => {
            let waits = command.opcode() == ASYNC_EVENT_REQUEST || peer.connection.queue.is_paused();
            assert!(!changed && (waits || !peer.survives(0)), "{command:?} got no answer");
        }
        other => panic!("{command:?} got {other:?}"),
    }
    Ok(())
}
