//! Connections on a virtual clock, fed by hand.

use std::sync::atomic::Ordering::SeqCst;

use proptest::collection::vec;
use proptest::prelude::*;
use zerocopy::IntoBytes;

use super::lab::{BLOCKS, Counter, DEPTH, Lab, capsule, configure, connect_data, flush, name, transfer};
use crate::spec::admin_opcode;
use crate::spec::command::{DEALLOCATE, DatasetRange, Sgl};
use crate::spec::fabrics::{ANY_CONTROLLER, CONNECT, ConnectData, PROPERTY_GET, property};
use crate::target::driver::Carrier;
use crate::target::{Access, Limits, Namespace, Others, Presentation, Subsystem};
use crate::tcp::lab::encode;
use crate::tcp::pdu::{Extent, Pdu, fatal};
use crate::tcp::tests::seeded;
use crate::{Command, Digests, Status, Uuid, opcode};

#[test]
fn an_io_connect_must_match_its_controller() {
    let lab = Lab::new(Limits::default());
    let _controller = lab.controller();
    let changes: [fn(&mut ConnectData); 4] = [
        |data| data.host_id[0] = 1,
        |data| data.host_nqn = name(3).to_field(),
        |data| data.subsystem_nqn = name(3).to_field(),
        |data| data.controller_id += 1,
    ];
    for change in changes {
        let mut data = connect_data(1);
        change(&mut data);
        assert_eq!(lab.dial().connect(2, &data), Err(Status::INVALID_CONNECT_PARAMETERS));
    }
    assert_eq!(lab.dial().connect(65, &connect_data(1)), Err(Status::INVALID_CONNECT_PARAMETERS));
    assert_eq!(lab.dial().call(transfer(opcode::READ, 1), &[]), Err(Status::COMMAND_SEQUENCE_ERROR));
    assert_eq!(lab.dial().connect(2, &connect_data(1)), Ok(1));
}

#[test]
fn a_host_without_a_name_goes_by_its_id() {
    let lab = Lab::new(Limits::default());
    let subsystem = Subsystem::add(lab.registry.clone(), name(4), Access::only([name(5)])).unwrap();
    let namespace = Namespace { uuid: Uuid::from_u128(4), blocks: 8, metadata_size: 0 };
    subsystem.serve_blocks(namespace, Counter::default()).unwrap();
    let connect = |subsystem, id: u128| {
        let mut data = connect_data(ANY_CONTROLLER);
        (data.subsystem_nqn, data.host_nqn, data.host_id) =
            (name(subsystem).to_field(), [0; _], id.to_be_bytes());
        lab.dial().connect(0, &data).map(drop)
    };
    assert_eq!(
        [connect(1, 0), connect(4, 5), connect(4, 6)],
        [Ok(()), Ok(()), Err(Status::HOST_NOT_ALLOWED)]
    );
}

#[test]
fn a_controller_lives_only_while_keep_alives_come() {
    let lab = Lab::new(Limits::default());
    let (mut admin, mut io) = lab.controller();
    assert!(admin.survives(4));
    admin.keep_alive();
    assert!(admin.survives(4) && io.survives(8));
    assert!(!admin.survives(1) && !io.survives(0));
}

#[test]
fn a_reset_stops_io_at_once_and_for_good() {
    let lab = Lab::new(Limits::default());
    let (mut admin, mut io) = lab.controller();
    admin.call(configure(0), &[]).unwrap();
    io.feed(&capsule(transfer(opcode::WRITE, 1), &[0; 4096]));
    assert_eq!((lab.changes.load(SeqCst), io.survives(0)), (0, false));
    admin.call(configure(1), &[]).unwrap();
    let status = admin.call(Command::fabrics(PROPERTY_GET).with_dword(11, property::STATUS), &[]);
    assert_eq!(status, Ok(property::STATUS_FATAL.into()));
    assert!(admin.survives(0) && admin.survives(4));
    admin.keep_alive();
    assert!(!admin.survives(1));
}

#[test]
fn a_successor_waits_for_a_silent_predecessor_to_expire_and_drain() {
    let lab = Lab::new(Limits::default());
    let (mut old_admin, mut old_io) = lab.controller();
    let (mut admin, mut io) = lab.controller();
    io.feed(&capsule(transfer(opcode::READ, 1), &[]));
    let mut still_waits = || {
        admin.keep_alive();
        io.feed(&[]);
        io.read().is_empty()
    };
    old_io.feed(&flush());
    assert!(still_waits());
    assert!(!old_admin.survives(5) && !old_io.survives(0) && still_waits());
    old_io.connection.poll_commands();
    drop(old_io);
    assert!(!still_waits());
}

#[test]
fn a_keep_alive_from_the_predecessor_releases_the_successor() {
    let lab = Lab::new(Limits::default());
    let (mut old_admin, _old_io) = lab.controller();
    let (_admin, mut io) = lab.controller();
    io.feed(&capsule(transfer(opcode::READ, 1), &[]));
    assert!(io.read().is_empty());
    old_admin.keep_alive();
    io.feed(&[]);
    assert_eq!(io.response(), Ok(0));
}

#[test]
fn a_successor_does_not_wait_for_a_predecessor_that_promised_no_keep_alives() {
    let lab = Lab::new(Limits::default());
    let (mut old_admin, mut old_io) = (lab.dial(), lab.dial());
    let connect = Command::fabrics(CONNECT).with_dword(11, DEPTH - 1);
    let id = old_admin.call(connect, connect_data(ANY_CONTROLLER).as_bytes()).unwrap();
    old_admin.call(configure(1), &[]).unwrap();
    old_io.connect(1, &connect_data(id.try_into().unwrap())).unwrap();
    let (_admin, mut io) = lab.controller();
    assert_eq!(io.call(transfer(opcode::READ, 1), &[]), Ok(0));
}

#[test]
fn an_unlisted_host_is_served_only_on_loopback() {
    let lab = Lab::new(Limits::default());
    let subsystem = Subsystem::add(
        lab.registry.clone(),
        name(3),
        Access { others: Others::OnLoopback, ..Access::ANY_HOST },
    )
    .unwrap();
    let namespace = Namespace { uuid: Uuid::from_u128(3), blocks: 1, metadata_size: 0 };
    subsystem.serve_blocks(namespace, Counter::default()).unwrap();
    let data = |id| {
        let mut data = connect_data(id);
        data.subsystem_nqn = name(3).to_field();
        data
    };
    assert_eq!(lab.dial().connect(0, &data(ANY_CONTROLLER)), Err(Status::HOST_NOT_ALLOWED));
    let mut admin = lab.dial_port(true);
    let id = admin.connect(0, &data(ANY_CONTROLLER)).unwrap();
    admin.call(configure(1), &[]).unwrap();
    let io = data(id.try_into().unwrap());
    assert_eq!(lab.dial().connect(1, &io), Err(Status::INVALID_CONNECT_PARAMETERS));
    assert_eq!(lab.dial_port(true).connect(1, &io), Ok(id));
}

#[test]
fn a_host_that_stalls_is_cut_off() {
    let lab = Lab::new(Limits::default());
    let mut unconnected = lab.dial();
    assert!(unconnected.survives(9) && !unconnected.survives(1));

    let lab = Lab::new(Limits::default());
    let (_admin, mut dripping) = lab.controller();
    assert!(dripping.survives(100));
    dripping.feed(&flush()[..1]);
    assert!(dripping.survives(9));
    dripping.feed(&flush()[1..2]);
    assert!(!dripping.survives(1));

    let lab = Lab::new(Limits::default());
    let (_admin, mut withholding) = lab.controller();
    withholding.feed(&capsule(transfer(opcode::WRITE, 1), &[]));
    assert!(withholding.survives(9) && !withholding.survives(1));

    let lab = Lab::new(Limits::default());
    let (_admin, mut deaf) = lab.controller();
    deaf.feed(&capsule(transfer(opcode::READ, 1), &[]));
    deaf.connection.take_output(Vec::new(), deaf.now);
    assert!(deaf.survives(19) && !deaf.survives(1));
}

#[test]
fn unread_replies_stop_the_intake_until_they_are_sent() {
    let lab = Lab::new(Limits { queue_buffered_bytes: 300 << 10, ..Limits::default() });
    let (_admin, mut io) = lab.controller();
    let reads = capsule(transfer(opcode::READ, 32), &[]).repeat(4);
    let mut input = &reads[..];
    io.connection.receive(&mut input, io.now);
    assert!(io.connection.is_blocked());
    assert_eq!(io.read().len(), 4);
    io.connection.receive(&mut input, io.now);
    assert_eq!((io.read().len(), input.len()), (4, 0));
}

/// More than the host asks for, as Linux may send that many after it has reconnected.
const DEEPEST: u16 = 12;

#[test]
fn commands_start_together_and_may_not_outnumber_the_deepest_queue() {
    let lab = Lab::new(Limits { queue_depth: DEEPEST, ..Limits::default() });
    let (_admin, mut io) = lab.controller();
    io.feed(&flush().repeat(usize::from(DEEPEST) + 1));
    assert_eq!((lab.changes.load(SeqCst), io.termination()), (0, fatal::LIMIT_EXCEEDED));
    io.connection.poll_commands();
    assert_eq!((lab.changes.load(SeqCst), io.read().len()), (usize::from(DEEPEST), 0));
}

#[test]
fn replies_that_have_not_left_still_fill_the_queue() {
    let lab = Lab::new(Limits { queue_depth: DEEPEST, ..Limits::default() });
    let (_admin, mut io) = lab.controller();
    io.feed(&capsule(Command::new(0x80, 1), &[]).repeat(usize::from(DEEPEST) + 1));
    assert_eq!(io.termination(), fatal::LIMIT_EXCEEDED);
}

#[test]
fn a_bad_transfer_fails_only_its_command() {
    let lab = Lab::new(Limits::default());
    let (_admin, mut io) = lab.controller();
    assert_eq!(io.call(transfer(opcode::READ, 33), &[]), Err(Status::INVALID_FIELD));
    assert_eq!(io.call(transfer(opcode::WRITE, 2), &[0; 4096]), Err(Status::INVALID_DATA_LENGTH));
    assert_eq!(io.call(transfer(opcode::READ, 1), &[0; 4096]), Err(Status::INVALID_SGL_TYPE));
    let mut damaged = capsule(transfer(opcode::WRITE, 1), &[0; 4096]);
    damaged[100] ^= 1;
    io.feed(&damaged);
    assert_eq!((io.response(), lab.changes.load(SeqCst)), (Err(Status::TRANSIENT_TRANSPORT_ERROR), 0));
    assert_eq!(io.call(transfer(opcode::WRITE, 1), &[0; 4096]), Ok(0));
}

#[test]
fn solicited_data_must_come_in_order() {
    let lab = Lab::new(Limits::default());
    let (_admin, mut io) = lab.controller();
    let part = |tag, offset| {
        encode(
            Digests::ALL,
            &Pdu::HostData { extent: Extent::new(0, tag, offset, 4096), last: offset > 0 },
            &[0; 4096],
        )
    };
    io.feed(&capsule(transfer(opcode::WRITE, 2), &[]).repeat(2));
    assert_eq!(io.read(), [0, 1].map(|tag| Pdu::ReadyToTransfer(Extent::new(0, tag, 0, 8192))));
    io.feed(&[part(1, 0), part(1, 4096)].concat());
    assert_eq!(io.response(), Ok(0));
    io.feed(&part(0, 4096));
    assert_eq!((io.termination(), lab.changes.load(SeqCst)), (fatal::OUT_OF_RANGE, 1));
}

#[test]
fn a_long_deallocate_reaches_the_application_in_parts() {
    let lab = Lab::new(Limits::default());
    let (_admin, mut io) = lab.controller();
    let mut ranges = [0; 4096];
    ranges[4..8].copy_from_slice(&((1u32 << 20) + 1).to_le_bytes());
    io.call(Command::new(opcode::DATASET_MANAGEMENT, 1).with_dword(11, DEALLOCATE), &ranges).unwrap();
    assert_eq!(lab.changes.load(SeqCst), 3);
}

#[test]
fn a_long_unaligned_deallocate_is_patched_only_at_its_ends() {
    let (lab, counter) = (Lab::new(Limits::default()), Counter::default());
    lab.registry.remove_subsystem(&name(1));
    let subsystem = Subsystem::add(lab.registry.clone(), name(1), Access::ANY_HOST).unwrap();
    let namespace = Namespace { uuid: Uuid::from_u128(1), blocks: BLOCKS, metadata_size: 0 };
    let presentation = Presentation { small_blocks: true, ..Presentation::default() };
    subsystem.serve_blocks_as(namespace, presentation, counter.clone()).unwrap();
    let (_admin, mut io) = lab.controller();
    let range = DatasetRange { attributes: 0.into(), count: (3 << 22).into(), lba: 1.into() };
    io.call(Command::new(opcode::DATASET_MANAGEMENT, 1).with_dword(11, DEALLOCATE), range.as_bytes())
        .unwrap();
    assert_eq!(counter.changes.load(SeqCst), 3 + 2);
}

/// Mostly small values, which is where the meaningful ones are.
fn any_command() -> impl Strategy<Value = (Command, usize)> {
    let opcode = prop_oneof![0..0x0du8, Just(0x18), 0x7f..0x83u8];
    let dword = prop_oneof![4 => Just(0), 4 => 0..0x20u32, 1 => Just(0x03ff_0002), 1 => Just(u32::MAX), 1 => any::<u32>()];
    let len = prop::sample::select(vec![0u32, 4, 512, 4096, 8192, u32::MAX]);
    (opcode, 0..5u32, vec(dword, 4), len, any::<bool>()).prop_map(
        |(opcode, namespace, dwords, len, in_capsule)| {
            let command = Command::new(opcode, namespace).with_sgl(Sgl::new(Sgl::TRANSPORT, len));
            let command =
                (10..).zip(dwords).fold(command, |command, (index, dword)| command.with_dword(index, dword));
            (command, if in_capsule { len.min(8192) as usize } else { 0 })
        },
    )
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_command_gets_at_most_one_well_formed_answer(commands in vec(any_command(), 1..30), to_admin: bool) {
        let lab = Lab::new(Limits::default());
        let (admin, io) = &mut lab.controller();
        let peer = if to_admin { admin } else { io };
        for (command, len) in commands {
            peer.feed(&capsule(command, &vec![0; len]));
            peer.connection.poll_commands();
            match peer.read()[..] {
                [Pdu::TargetData { extent, .. }, Pdu::Response(entry)] => {
                    prop_assert_eq!((extent.len(), entry.status.get()), (command.transfer_len(), 0));
                }
                [Pdu::Response(_) | Pdu::ReadyToTransfer(_) | Pdu::TargetTerminate(_)] => {}
                [] => prop_assert!(peer.connection.is_closed() || command.opcode() == admin_opcode::ASYNC_EVENT_REQUEST),
                ref other => prop_assert!(false, "{other:?}"),
            }
        }
    }
}
