//! The target against hosts that keep to NVMe/RDMA and hosts that do not, with the test as the device.

use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;
use std::time::{Duration, Instant};

use hazel_verbs::Remote;
use proptest::collection::vec;
use proptest::prelude::*;
use zerocopy::{FromZeros, IntoBytes};

use super::connection::{Connection, Work};
use super::listener::depth_of;
use crate::rdma::{Proposal, refusal};
use crate::spec::command::Sgl;
use crate::spec::fabrics::{ANY_CONTROLLER, CONNECT};
use crate::target::Limits;
use crate::target::driver::Carrier;
use crate::target::port::Port;
use crate::target::queue::Queue;
use crate::target::tcp::lab::{DEPTH, Lab, configure, connect_data};
use crate::tcp::tests::seeded;
use crate::{Command, Status, Transport, opcode};

struct Peer {
    connection: Connection,
    now: Instant,
}

fn remote(len: usize) -> Remote {
    Remote { address: 0x7000, key: 0x1234_5678, len }
}

fn blocks(opcode: u8, count: u32, kind: u8) -> Command {
    Command::new(opcode, 1).with_blocks(0, count).with_sgl(Sgl::keyed(kind, remote(count as usize * 4096)))
}

impl Peer {
    /// A connected queue, and its controller's ID.
    fn connect(lab: &Lab, queue_id: u32, controller_id: u16) -> (Self, u16) {
        let (address, now) = (([192, 0, 2, 1], 4420).into(), Instant::now());
        let port = Port { transport: Transport::Rdma, id: 1, address, is_loopback: false, uses_tls: false };
        let queue = Queue::new(lab.registry.clone(), port, address, Waker::noop().clone(), now);
        let mut peer = Self { connection: Connection::new(queue), now };
        let command = Command::fabrics(CONNECT).with_dword(10, queue_id << 16).with_dword(11, DEPTH - 1);
        peer.send(command.with_sgl(Sgl::keyed(Sgl::KEYED, remote(1024))), &[]);
        peer.supply(connect_data(controller_id).as_bytes());
        let Some(Work::Respond { entry, .. }) = peer.work() else { panic!("no response") };
        assert_eq!(entry.status, 0);
        peer.connection.sent(now);
        (peer, entry.result.get().try_into().unwrap())
    }

    fn controller(lab: &Lab) -> (Self, Self) {
        let (mut admin, id) = Self::connect(lab, 0, ANY_CONTROLLER);
        assert_eq!(admin.send(configure(1), &[]).status(), Status::SUCCESS);
        (admin, Self::connect(lab, 1, id).0)
    }

    fn send(&mut self, command: Command, data: &[u8]) -> &mut Self {
        self.connection.receive(&[command.as_bytes(), data].concat(), self.now);
        self
    }

    fn work(&mut self) -> Option<Work> {
        self.connection.next_work(self.now)
    }

    fn supply(&mut self, data: &[u8]) -> &mut Self {
        assert!(matches!(self.work(), Some(Work::Fetch(from, _)) if from == remote(data.len())));
        self.connection.fetched(|layout| layout.split(data), self.now);
        self
    }

    fn status(&mut self) -> Status {
        let Some(Work::Respond { entry, data: None, .. }) = self.work() else { panic!("no bare response") };
        self.connection.sent(self.now);
        Status::from_wire(entry.status.get())
    }

    fn survives(&mut self, seconds: u64) -> bool {
        self.now += Duration::from_secs(seconds);
        self.connection.review(self.now);
        self.connection.expire(self.now);
        !self.connection.is_closed()
    }
}

#[test]
fn a_write_comes_in_its_capsule_or_is_fetched() {
    let lab = Lab::new(Limits::default());
    let (_admin, mut io) = Peer::controller(&lab);
    let inline = blocks(opcode::WRITE, 1, 0).with_sgl(Sgl::new(Sgl::IN_CAPSULE, 4096));
    assert_eq!(io.send(inline, &[1; 4096]).status(), Status::SUCCESS);
    assert_eq!(
        io.send(blocks(opcode::WRITE, 2, Sgl::KEYED), &[]).supply(&[2; 8192]).status(),
        Status::SUCCESS
    );
    let sum = crc_fast::crc32_iscsi(&[1; 4096]).wrapping_add(crc_fast::crc32_iscsi(&[2; 8192]));
    assert_eq!(lab.written.load(SeqCst), sum);
}

#[test]
fn a_read_goes_to_its_key_which_is_invalidated_only_on_request() {
    let lab = Lab::new(Limits::default());
    let (_admin, mut io) = Peer::controller(&lab);
    for (kind, expected) in [(Sgl::KEYED, None), (Sgl::KEYED_ONCE, Some(remote(0).key))] {
        let work = io.send(blocks(opcode::READ, 2, kind), &[]).work();
        let Some(Work::Respond { data: Some((to, _, payload)), invalidate, .. }) = work else {
            panic!("no data")
        };
        assert_eq!((to, payload.data.len(), invalidate), (remote(8192), 8192, expected));
    }
}

#[test]
fn a_descriptor_that_does_not_fit_moves_nothing() {
    let lab = Lab::new(Limits::default());
    let (_admin, mut io) = Peer::controller(&lab);
    let (read, write) = (blocks(opcode::READ, 1, Sgl::KEYED), blocks(opcode::WRITE, 1, Sgl::KEYED));
    let inline = Sgl::new(Sgl::IN_CAPSULE, 4096);
    for (command, data_len, status) in [
        (read.with_blocks(0, 2), 0, Status::INVALID_DATA_LENGTH),
        (blocks(opcode::READ, 33, Sgl::KEYED), 0, Status::INVALID_FIELD),
        (read.with_sgl(inline), 4096, Status::INVALID_SGL_TYPE),
        (read.with_sgl(Sgl::new(Sgl::TRANSPORT, 4096)), 0, Status::INVALID_SGL_TYPE),
        (write, 4096, Status::INVALID_DATA_LENGTH),
        (write.with_sgl(inline), 4092, Status::INVALID_DATA_LENGTH),
        (write.with_sgl(inline), 0, Status::INVALID_DATA_LENGTH),
    ] {
        assert_eq!(io.send(command, &vec![0; data_len]).status(), status, "{command:?}");
    }
    assert_eq!(lab.changes.load(SeqCst), 0);
}

#[test]
fn a_host_that_breaks_the_rules_or_stalls_is_cut_off() {
    let lab = Lab::new(Limits::default());
    let (read, write) = (blocks(opcode::READ, 1, Sgl::KEYED), blocks(opcode::WRITE, 1, Sgl::KEYED));
    type Fault<'a> = &'a dyn Fn(&mut Peer);
    let faults: [(Fault<'_>, u64); 5] = [
        (&|io| io.connection.receive(&[0; 63], io.now), 0),
        (&|io| _ = io.send(write, &[0; 4097]), 0),
        (&|io| (0..=DEPTH).for_each(|_| _ = io.send(write, &[])), 0),
        (&|io| drop(io.send(write, &[]).work()), 10),
        (&|io| drop(io.send(read, &[]).work()), 20),
    ];
    for (fault, seconds) in faults {
        let (_admin, mut io) = Peer::controller(&lab);
        fault(&mut io);
        assert!(seconds == 0 || io.survives(seconds - 1));
        assert!(!io.survives(seconds.min(1)) && io.work().is_none());
    }
}

#[test]
fn data_that_arrives_after_its_controller_is_lost_is_not_written() {
    let lab = Lab::new(Limits::default());
    let (mut admin, mut io) = Peer::controller(&lab);
    io.send(blocks(opcode::WRITE, 1, Sgl::KEYED), &[]);
    admin.connection.close();
    assert!(io.supply(&[1; 4096]).work().is_none());
    assert_eq!(lab.changes.load(SeqCst), 0);
}

#[test]
fn commands_past_the_budget_wait_until_replies_have_arrived() {
    let lab = Lab::new(Limits { queue_buffered_bytes: 200 << 10, ..Limits::default() });
    let (_admin, mut io) = Peer::controller(&lab);
    (0..3).for_each(|_| _ = io.send(blocks(opcode::READ, 32, Sgl::KEYED), &[]));
    for _ in 0..3 {
        assert!(io.work().is_some() && io.work().is_none());
        io.connection.sent(io.now);
    }
    assert!(io.connection.waiting().next().is_none());
}

#[test]
fn a_proposal_is_held_to_the_limits() {
    let depth = |format: u16, queue_id: u16, receives: u16, last_entry: u16| {
        let mut proposal = Proposal::new_zeroed();
        (proposal.format, proposal.queue_id) = (format.into(), queue_id.into());
        (proposal.receive_entries, proposal.last_send_entry) = (receives.into(), last_entry.into());
        depth_of(proposal.as_bytes(), &Limits::default())
    };
    assert_eq!((depth(0, 0, 32, 31), depth(0, 64, 128, 127)), (Ok(32), Ok(128)));
    assert_eq!(depth_of(&[0; 31], &Limits::default()), Err(refusal::LENGTH));
    assert_eq!(depth(1, 0, 32, 31), Err(refusal::FORMAT));
    assert_eq!(depth(0, 65, 32, 31), Err(refusal::QUEUE_ID));
    assert_eq!(depth(0, 1, 2, 31), Err(refusal::RECEIVE_ENTRIES));
    for last_entry in [0, 128, u16::MAX] {
        assert_eq!(depth(0, 1, u16::MAX, last_entry), Err(refusal::SEND_ENTRIES));
    }
}

#[test]
fn a_peer_at_its_limit_does_not_keep_others_out() {
    let lab = Lab::new(Limits { rdma_connections_per_peer: 2, ..Limits::default() });
    let enter = |peer: &str| {
        lab.registry.rdma_peers.admit(peer.parse().unwrap(), lab.registry.limits.rdma_connections_per_peer)
    };
    let [first, second] = ["192.0.2.1", "::ffff:192.0.2.1"].map(enter);
    assert!(second.is_some() && enter("192.0.2.1").is_none() && enter("192.0.2.2").is_some());
    drop(first);
    assert!(enter("192.0.2.1").is_some());
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn whatever_a_host_sends_transfers_are_as_long_as_their_descriptors(
        commands in vec((0..12u8, 1..40u32, prop::sample::select(&[1, 0x40, 0x4f, 0x5a]), 0..4usize, 0..2usize), 1..12),
    ) {
        let lab = Lab::new(Limits::default());
        let (_admin, mut io) = Peer::controller(&lab);
        for (opcode, count, kind, pages, inline_pages) in commands {
            let sgl = Sgl::keyed(kind, Remote { len: pages * 4096, ..Remote::default() });
            io.send(blocks(opcode, count % 3 + 1, kind).with_sgl(sgl), &vec![0; inline_pages * 4096]);
            io.connection.poll_commands();
            while let Some(work) = io.work() {
                match work {
                    Work::Fetch(from, layout) => {
                        prop_assert!(kind & 0xf0 == 0x40 && from.len == layout.wire_len());
                        io.connection.fetched(|layout| layout.split(&vec![0; from.len]), io.now);
                    }
                    Work::Respond { data, .. } => {
                        if let Some((to, layout, payload)) = data {
                            prop_assert!(kind & 0xf0 == 0x40 && to.len == layout.wire_len() && layout.describes(&payload));
                        }
                        io.connection.sent(io.now);
                    }
                }
            }
            prop_assert!(!io.connection.is_closed());
        }
    }
}
