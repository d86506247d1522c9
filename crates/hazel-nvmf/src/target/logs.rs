//! The contents of log pages.

use hazel_buf::Buf;
use zerocopy::{FromZeros, IntoBytes};

use super::NAMESPACE_ID;
use super::identify::{ANA_GROUP, FIRMWARE_REVISION};
use super::port::Port;
use crate::spec::fabrics::{ADMIN_QUEUE_DEPTH, ANY_CONTROLLER, DiscoveryHeader, DiscoveryRecord};
use crate::spec::{admin_opcode, halves, text_field};
use crate::{Command, Nqn, Status, Transport, opcode};

/// The part of a log that a host asked for. What lies past the log's end reads as zeroes.
pub(super) struct Window {
    offset: usize,
    bytes: Buf,
}

impl Window {
    pub(super) fn of(command: &Command) -> Result<Self, Status> {
        let last_dword =
            u64::from(halves(command.dword(10)).1) | u64::from(halves(command.dword(11)).0) << 16;
        if (last_dword + 1) * 4 != command.transfer_len() as u64 {
            return Err(Status::INVALID_DATA_LENGTH);
        }
        let offset = usize::try_from(command.qword(12)).ok().filter(|offset| offset.is_multiple_of(4));
        Ok(Self { offset: offset.ok_or(Status::INVALID_FIELD)?, bytes: Buf::zeroed(command.transfer_len()) })
    }

    fn overlaps(&self, position: usize, len: usize) -> bool {
        self.offset < position + len && position.saturating_sub(self.offset) < self.bytes.len()
    }

    /// Copies whatever the window shows of `part`, which lies at `position` in the log.
    fn show(&mut self, position: usize, part: &[u8]) {
        let room = self.bytes.get_mut(position.saturating_sub(self.offset)..).unwrap_or_default();
        let part = part.get(self.offset.saturating_sub(position)..).unwrap_or_default();
        let len = room.len().min(part.len());
        room[..len].copy_from_slice(&part[..len]);
    }

    pub(super) fn onto(mut self, log: &[u8]) -> Buf {
        self.show(0, log);
        self.bytes
    }

    pub(super) fn onto_discovery(mut self, generation: u64, records: &[(Nqn, Port)]) -> Buf {
        let mut header = DiscoveryHeader::new_zeroed();
        header.generation = generation.into();
        header.records = (records.len() as u64).into();
        self.show(0, header.as_bytes());
        // Hosts read a long log in small windows, so making every record for each would take quadratic time.
        let positions = (size_of_val(&header)..).step_by(size_of::<DiscoveryRecord>());
        for (position, (nqn, port)) in positions.zip(records) {
            if self.overlaps(position, size_of::<DiscoveryRecord>()) {
                self.show(position, discovery_record(nqn, *port).as_bytes());
            }
        }
        self.bytes
    }
}

fn discovery_record(nqn: &Nqn, port: Port) -> DiscoveryRecord {
    let address = port.address.ip().to_canonical();
    let mut record = DiscoveryRecord::new_zeroed();
    record.transport = port.transport.code();
    record.address_family = if address.is_ipv4() { 1 } else { 2 };
    record.subsystem_type = DiscoveryRecord::NVM_SUBSYSTEM;
    record.port_id = port.id.into();
    record.controller_id = ANY_CONTROLLER.into();
    record.admin_queue_depth = ADMIN_QUEUE_DEPTH.into();
    record.service = text_field(&port.address.port().to_string(), b' ');
    record.address = text_field(&address.to_string(), b' ');
    record.subsystem_nqn = nqn.to_field();
    if port.uses_tls {
        record.requirements = DiscoveryRecord::SECURE_CHANNEL_REQUIRED;
        record.transport_specific[0] = DiscoveryRecord::TLS_1_3;
    }
    if port.transport == Transport::Rdma {
        // Reliable connections, any kind of device, and the connection manager that uses IP addresses.
        record.transport_specific[..3].fill(1);
    }
    record
}

pub(super) fn firmware() -> Vec<u8> {
    let first_slot_active = 1u64.to_le_bytes();
    [first_slot_active, text_field(FIRMWARE_REVISION, b' ')].concat()
}

/// The ANA log of a path after so many [changes](super::served::Served::path_changes).
pub(super) fn path_state(changes: u64, has_only_groups: bool) -> Vec<u8> {
    let (optimized, non_optimized) = (1u8, 2);
    let state = if changes.is_multiple_of(2) { optimized } else { non_optimized };
    let namespaces: &[u8] = if has_only_groups { &[] } else { &NAMESPACE_ID.to_le_bytes() };
    let (changes, groups) = (changes.to_le_bytes(), 1u64.to_le_bytes());
    let (group, count) = (ANA_GROUP.to_le_bytes(), u32::from(!has_only_groups).to_le_bytes());
    [&changes[..], &groups, &group, &count, &changes, &u128::from(state).to_le_bytes(), namespaces].concat()
}

pub(super) fn effects() -> Vec<u8> {
    use admin_opcode::*;
    const SUPPORTED: u8 = 1;
    const CHANGES_BLOCKS: u8 = 2;
    let mut log = vec![0; 2048];
    let (admin, io) = log.split_at_mut(1024);
    for opcode in [GET_LOG_PAGE, IDENTIFY, ABORT, SET_FEATURES, GET_FEATURES, ASYNC_EVENT_REQUEST, KEEP_ALIVE]
    {
        admin[usize::from(opcode) * 4] = SUPPORTED;
    }
    for opcode in [opcode::FLUSH, opcode::READ] {
        io[usize::from(opcode) * 4] = SUPPORTED;
    }
    for opcode in [opcode::WRITE, opcode::WRITE_ZEROES, opcode::DATASET_MANAGEMENT] {
        io[usize::from(opcode) * 4] = SUPPORTED | CHANGES_BLOCKS;
    }
    log
}
