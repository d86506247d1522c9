//! Answers Identify.

use hazel_buf::Buf;
use zerocopy::{FromZeros, IntoBytes};

use super::block::MODEL;
use super::controller::Controller;
use super::health::ERROR_ENTRIES;
use super::served::Served;
use super::{Limits, NAMESPACE_ID, Presentation};
use crate::spec::identify::{
    CommandSetPage, ControllerPage, INTERLEAVED_METADATA, LIMIT_EXCLUDES_METADATA, NamespacePage, PAGE_LEN,
    WRITE_PROTECTED, cns,
};
use crate::spec::{ALL_NAMESPACES, log_page, text_field, wire_len};
use crate::{Command, RetryDelay, Status, Transport};

pub(super) const FIRMWARE_REVISION: &str = env!("CARGO_PKG_VERSION");

pub(super) fn identify(
    command: &Command,
    controller: &Controller,
    limits: &Limits,
    transport: Transport,
) -> Result<Buf, Status> {
    if command.transfer_len() != PAGE_LEN {
        return Err(Status::INVALID_DATA_LENGTH);
    }
    let page = command.dword_bytes(10)[0];
    if page == cns::CONTROLLER {
        return Ok(Buf::copy_from(controller_page(controller, limits, transport).as_bytes()));
    }
    let served = controller.served.as_ref().ok_or(Status::INVALID_FIELD)?;
    let is_nvm_command_set = command.dword_bytes(11)[3] == 0;
    // The target pads what is shorter than a page.
    match (page, command.namespace()) {
        (cns::NAMESPACE, NAMESPACE_ID | ALL_NAMESPACES) => {
            Ok(Buf::copy_from(namespace_page(served).as_bytes()))
        }
        (cns::ACTIVE_NAMESPACES, 0) => Ok(Buf::copy_from(&NAMESPACE_ID.to_le_bytes())),
        (cns::ACTIVE_NAMESPACES, ..0xffff_fffe) => Ok(Buf::default()),
        (cns::NAMESPACE_DESCRIPTORS, NAMESPACE_ID) => Ok(descriptors(served)),
        (cns::NAMESPACE | cns::ACTIVE_NAMESPACES | cns::NAMESPACE_DESCRIPTORS, _) => {
            Err(Status::INVALID_NAMESPACE)
        }
        (cns::COMMAND_SET_NAMESPACE, NAMESPACE_ID) if is_nvm_command_set => Ok(Buf::default()),
        (cns::COMMAND_SET_CONTROLLER, _) if is_nvm_command_set => {
            Ok(Buf::copy_from(command_set_page(served.presentation).as_bytes()))
        }
        _ => Err(Status::INVALID_FIELD),
    }
}

fn log2(power_of_two: usize) -> u8 {
    power_of_two.ilog2().to_le_bytes()[0]
}

fn controller_page(controller: &Controller, limits: &Limits, transport: Transport) -> ControllerPage {
    let mut page = ControllerPage::new_zeroed();
    page.sn = text_field("discovery", b' ');
    page.mn = text_field(MODEL, b' ');
    page.fr = text_field(FIRMWARE_REVISION, b' ');
    page.mdts = log2(limits.transfer_bytes / PAGE_LEN);
    page.cntlid = controller.id.into();
    page.ver = VERSION.into();
    page.oaes = supported_events(controller).into();
    page.cntrltype = 2;
    page.aerl = EVENT_REQUESTS - 1;
    // Log pages can be read from an offset.
    page.lpa = 1 << 2;
    page.kas = 1.into();
    page.maxcmd = limits.queue_depth.into();
    // SGLs with any alignment, offsets into a capsule, and the transport's own descriptor.
    let descriptor = match transport {
        Transport::Tcp => 1 << 21,
        Transport::Rdma => 1 << 2,
    };
    page.sgls = (1 | 1 << 20 | descriptor).into();
    page.subnqn = controller.association.subsystem.to_field();
    page.msdbd = 1;
    if let Some(served) = &controller.served {
        describe_io(&mut page, served, limits, transport);
    }
    page
}

fn describe_io(page: &mut ControllerPage, served: &Served, limits: &Limits, transport: Transport) {
    page.sn = text_field(&served.uuid.simple().to_string(), b' ');
    // The field takes only printable ASCII.
    page.mn = text_field(&served.listing.model.replace(|it| !(' '..='~').contains(&it), "?"), b' ');
    page.cntrltype = 1;
    // Linux keeps its deeper queues when it reconnects. Over RDMA they would overflow a smaller queue pair.
    if transport == Transport::Tcp {
        page.maxcmd = served.pacing.advised_depth(limits).into();
    }
    // Several ports and several controllers, so that a host may connect twice, and asymmetric access (ANA). Linux takes
    // that from a subsystem's first controller, so it cannot wait until there is a second path.
    page.cmic = 0b1011;
    // A path is optimized or not, and the namespace stays in its group.
    (page.anatt, page.anacap) = (10, 0b11 | 1 << 6);
    (page.anagrpmax, page.nanagrpid, page.mnan) = (ANA_GROUP.into(), 1.into(), NAMESPACE_ID.into());
    // Host IDs have 128 bits.
    page.ctratt = (1 | if served.metadata_size > 0 { LIMIT_EXCLUDES_METADATA } else { 0 }).into();
    page.crdt = RetryDelay::TENTHS.map(Into::into);
    page.acl = 3;
    // One firmware slot, read-only.
    page.frmw = 0b11;
    // SMART for the namespace, and the effects log.
    page.lpa |= 0b11;
    page.elpe = ERROR_ENTRIES - 1;
    (page.sqes, page.cqes) = (0x66, 0x44);
    page.nn = NAMESPACE_ID.into();
    // Dataset Management and Write Zeroes.
    page.oncs = (1 << 2 | 1 << 3).into();
    // There is a volatile write cache, and Flush may name all namespaces.
    page.vwc = 0b111;
    let capsule_len = size_of::<Command>() + limits.in_capsule_len(transport, served.metadata_size.into());
    page.ioccsz = wire_len(capsule_len / 16).into();
    page.iorcsz = 1.into();
}

fn namespace_page(served: &Served) -> NamespacePage {
    let mut page = NamespacePage::new_zeroed();
    let blocks = served.lbas().into();
    (page.nsze, page.ncap, page.nuse) = (blocks, blocks, served.used_lbas().into());
    if served.metadata_size > 0 {
        (page.flbas, page.mc) = (INTERLEAVED_METADATA, 1);
    }
    // Several controllers may share it.
    page.nmic = 1;
    page.anagrpid = ANA_GROUP.into();
    // Deallocated blocks read as zeroes, and Write Zeroes may deallocate.
    page.dlfeat = 1 | 1 << 3;
    page.nsattr = if served.presentation.read_only { WRITE_PROTECTED } else { 0 };
    page.nguid = served.uuid.into_bytes();
    page.lbaf[0].ms = served.metadata_size.into();
    page.lbaf[0].lbads = log2(served.presentation.lba_size());
    if served.presentation.small_blocks {
        describe_physical_blocks(&mut page, served.presentation);
    }
    page
}

fn describe_physical_blocks(page: &mut NamespacePage, presentation: Presentation) {
    let (has_atomic_units, has_preferred_units) = (1 << 1, 1 << 4);
    page.nsfeat = has_atomic_units | has_preferred_units;
    let block = (presentation.lbas_per_block() - 1).into();
    [page.npwg, page.npwa, page.npdg, page.npda, page.nows] = [block; _];
    // Linux takes the lesser of NPWG and NAWUPF for the physical size. The boundaries say that a write which
    // straddles two blocks is not atomic.
    [page.nawun, page.nawupf, page.nabsn, page.nabspf] = [block; _];
}

fn descriptors(served: &Served) -> Buf {
    let (nguid, uuid, command_set) = ([2, 16, 0, 0], [3, 16, 0, 0], [4, 1, 0, 0, 0]);
    let id = served.uuid.as_bytes();
    Buf::copy_from(&[&nguid[..], id, &uuid, id, &command_set].concat())
}

fn command_set_page(presentation: Presentation) -> CommandSetPage {
    let mut page = CommandSetPage::new_zeroed();
    // The count in Write Zeroes has 16 bits, and Linux would overflow it if told of a higher limit.
    page.wzsl = log2((presentation.lba_size() << 16) / PAGE_LEN);
    page.dmrl = u8::MAX;
    page.dmrsl = presentation.max_deallocate_lbas().into();
    page.dmsl = u64::from(presentation.max_deallocate_lbas()).into();
    page
}

/// 1.4.0.
pub(super) const VERSION: u32 = 0x0001_0400;

pub(super) const EVENT_REQUESTS: u8 = 4;

/// The one group of namespaces whose paths have a state.
pub(super) const ANA_GROUP: u32 = 1;

/// An event that a host can ask to be told of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Notice {
    /// Its bit among the events that are supported or enabled.
    pub(super) bit: u32,
    pub(super) code: u8,
    /// The log that the host reads then.
    pub(super) log: u8,
}

pub(super) const NAMESPACE_CHANGED: Notice =
    Notice { bit: 1 << 8, code: 0x00, log: log_page::CHANGED_NAMESPACES };
pub(super) const PATH_CHANGED: Notice = Notice { bit: 1 << 11, code: 0x03, log: log_page::ANA };
pub(super) const DISCOVERY_CHANGED: Notice = Notice { bit: 1 << 31, code: 0xf0, log: log_page::DISCOVERY };

pub(super) fn notices(controller: &Controller) -> &'static [Notice] {
    if controller.served.is_some() { &[NAMESPACE_CHANGED, PATH_CHANGED] } else { &[DISCOVERY_CHANGED] }
}

pub(super) fn supported_events(controller: &Controller) -> u32 {
    notices(controller).iter().map(|notice| notice.bit).sum()
}
