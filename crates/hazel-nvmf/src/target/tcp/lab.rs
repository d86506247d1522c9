//! Connections on a virtual clock, for tests and fuzzers to feed by hand.

#![allow(clippy::unwrap_used, reason = "this is test code")]
#![cfg_attr(not(test), allow(dead_code, reason = "the fuzzers use only a part"))]

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::task::Waker;
use std::time::{Duration, Instant};

use hazel_buf::Buf;
use zerocopy::{FromZeros, IntoBytes};

use super::connection::Connection;
use crate::spec::command::Sgl;
use crate::spec::fabrics::{ANY_CONTROLLER, CONNECT, ConnectData, PROPERTY_SET, property};
use crate::spec::{admin_opcode, wire_len};
use crate::target::driver::Carrier;
use crate::target::port::Port;
use crate::target::queue::Queue;
use crate::target::registry::Registry;
use crate::target::{
    Access, BLOCK_SIZE, BlockQueue, BlockService, ControllerHandle, Limits, Namespace, Subsystem,
};
use crate::tcp::lab::{Decoded, decode, encode};
use crate::tcp::pdu::{Handshake, Pdu};
use crate::{Command, Digests, Nqn, Status, Transport, Uuid, opcode};

const ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 4420);
const PORT: Port =
    Port { transport: Transport::Tcp, id: 1, address: ADDRESS, is_loopback: false, uses_tls: false };
const KEEP_ALIVE_MS: u32 = 5000;
pub(in crate::target) const DEPTH: u32 = 8;
pub(super) const BLOCKS: u64 = 1 << 21;

/// Counts the changes that reach it. A flush takes one extra poll.
#[derive(Clone, Default)]
pub(super) struct Counter {
    pub(super) changes: Arc<AtomicUsize>,
    /// The sum of the checksums of all that was written.
    written: Arc<AtomicU32>,
}

fn assert_inside(lba: u64, count: u32) {
    assert!((1..=1 << 19).contains(&count) && lba + u64::from(count) <= BLOCKS);
}

impl BlockService for Counter {
    type Queue = Self;

    fn open_queue(&self, _: &ControllerHandle) -> Result<Self, Status> {
        Ok(self.clone())
    }
}

impl BlockQueue for Counter {
    async fn read(&self, lba: u64, count: u32) -> Result<Buf, Status> {
        assert_inside(lba, count);
        Ok(Buf::zeroed(count as usize * BLOCK_SIZE))
    }

    async fn write(&self, lba: u64, data: Buf, _: bool) -> Result<(), Status> {
        assert!(data.len().is_multiple_of(BLOCK_SIZE));
        self.written.fetch_add(crc_fast::crc32_iscsi(&data), SeqCst);
        self.deallocate(lba, wire_len(data.len() / BLOCK_SIZE)).await
    }

    async fn patch(&self, lba: u64, _: usize, _: &[u8], _: bool) -> Result<(), Status> {
        self.deallocate(lba, 1).await
    }

    async fn flush(&self) -> Result<(), Status> {
        futures_lite::future::yield_now().await;
        self.deallocate(0, 1).await
    }

    async fn deallocate(&self, lba: u64, count: u32) -> Result<(), Status> {
        assert_inside(lba, count);
        self.changes.fetch_add(1, SeqCst);
        Ok(())
    }
}

pub(in crate::target) struct Lab {
    pub(in crate::target) registry: Arc<Registry>,
    pub(in crate::target) changes: Arc<AtomicUsize>,
    pub(in crate::target) written: Arc<AtomicU32>,
    /// What new connections ask for.
    pub(super) digests: Digests,
    start: Instant,
}

pub(super) struct Peer {
    pub(super) connection: Connection<Vec<u8>>,
    pub(super) now: Instant,
    digests: Digests,
}

pub(super) fn name(number: u128) -> Nqn {
    Nqn::from_uuid(Uuid::from_u128(number))
}

pub(in crate::target) fn connect_data(controller_id: u16) -> ConnectData {
    let mut data = ConnectData::new_zeroed();
    data.controller_id = controller_id.into();
    (data.subsystem_nqn, data.host_nqn) = (name(1).to_field(), name(2).to_field());
    data
}

pub(in crate::target) fn configure(value: u32) -> Command {
    Command::fabrics(PROPERTY_SET).with_dword(11, property::CONFIGURATION).with_dword(12, value)
}

pub(super) fn transfer(opcode: u8, blocks: u32) -> Command {
    Command::new(opcode, 1).with_blocks(0, blocks).with_sgl(Sgl::new(Sgl::TRANSPORT, blocks * 4096))
}

pub(super) fn capsule(command: Command, data: &[u8]) -> Vec<u8> {
    capsule_with(Digests::ALL, command, data)
}

fn capsule_with(digests: Digests, command: Command, data: &[u8]) -> Vec<u8> {
    let in_capsule = command.with_sgl(Sgl::new(Sgl::IN_CAPSULE, wire_len(data.len())));
    encode(digests, &Pdu::Command(if data.is_empty() { command } else { in_capsule }), data)
}

pub(super) fn flush() -> Vec<u8> {
    capsule(Command::new(opcode::FLUSH, 1), &[])
}

impl Lab {
    pub(in crate::target) fn new(limits: Limits) -> Self {
        let (registry, counter) = (Registry::new(limits), Counter::default());
        let namespace = Namespace { uuid: Uuid::from_u128(1), blocks: BLOCKS, metadata_size: 0 };
        let subsystem = Subsystem::add(registry.clone(), name(1), Access::ANY_HOST).unwrap();
        subsystem.serve_blocks(namespace, counter.clone()).unwrap();
        registry.add_listener(PORT);
        let Counter { changes, written } = counter;
        Self { registry, changes, written, digests: Digests::ALL, start: Instant::now() }
    }

    pub(super) fn dial(&self) -> Peer {
        self.dial_port(false)
    }

    /// A connection that has not yet had its handshake.
    pub(super) fn accept(&self, is_loopback: bool) -> Peer {
        let port = Port { is_loopback, ..PORT };
        let queue = Queue::new(self.registry.clone(), port, port.address, Waker::noop().clone(), self.start);
        Peer { connection: Connection::new(queue, Vec::new()), now: self.start, digests: self.digests }
    }

    pub(super) fn dial_port(&self, is_loopback: bool) -> Peer {
        let mut peer = self.accept(is_loopback);
        peer.feed(&encode(self.digests, &Pdu::IcRequest(Handshake::new(self.digests, 0)), &[]));
        assert!(matches!(peer.read()[..], [Pdu::IcResponse(_)]));
        peer
    }

    /// An enabled controller's admin queue and its first I/O queue.
    pub(super) fn controller(&self) -> (Peer, Peer) {
        let (mut admin, mut io) = (self.dial(), self.dial());
        let id = admin.connect(0, &connect_data(ANY_CONTROLLER)).unwrap();
        admin.call(configure(1), &[]).unwrap();
        io.connect(1, &connect_data(id.try_into().unwrap())).unwrap();
        (admin, io)
    }
}

impl Peer {
    pub(super) fn feed(&mut self, mut bytes: &[u8]) {
        self.connection.receive(&mut bytes, self.now);
    }

    pub(super) fn read(&mut self) -> Vec<Pdu> {
        self.read_with_data().into_iter().map(|(pdu, _)| pdu).collect()
    }

    pub(super) fn read_with_data(&mut self) -> Decoded {
        let bytes = self.connection.take_output(Vec::new(), self.now);
        self.connection.sent(self.now);
        decode(self.digests, &bytes).unwrap()
    }

    pub(super) fn response(&mut self) -> Result<u64, Status> {
        let Some(Pdu::Response(entry)) = self.read().pop() else { panic!("no response") };
        let status = Status::from_wire(entry.status.get());
        if status.is_success() { Ok(entry.result.get()) } else { Err(status) }
    }

    pub(super) fn call(&mut self, command: Command, data: &[u8]) -> Result<u64, Status> {
        self.feed(&capsule_with(self.digests, command, data));
        self.response()
    }

    pub(super) fn connect(&mut self, queue_id: u32, data: &ConnectData) -> Result<u64, Status> {
        let command = Command::fabrics(CONNECT).with_dword(10, queue_id << 16).with_dword(11, DEPTH - 1);
        self.call(command.with_dword(12, KEEP_ALIVE_MS), data.as_bytes())
    }

    pub(super) fn keep_alive(&mut self) {
        self.call(Command::new(admin_opcode::KEEP_ALIVE, 0), &[]).unwrap();
    }

    /// Lets time pass, and says whether the connection is still open.
    pub(super) fn survives(&mut self, seconds: u64) -> bool {
        self.now += Duration::from_secs(seconds);
        self.connection.review(self.now);
        self.connection.expire(self.now);
        !self.connection.is_closed()
    }

    pub(super) fn termination(&mut self) -> u16 {
        let Some(Pdu::TargetTerminate(status)) = self.read().pop() else { panic!("no termination") };
        status.get()
    }
}
