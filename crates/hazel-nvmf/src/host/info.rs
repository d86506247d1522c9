//! What a target says about itself, checked.

use std::net::SocketAddr;

use uuid::Uuid;
use zerocopy::FromBytes;

use super::Error;
use crate::spec::fabrics::DiscoveryRecord;
use crate::spec::field_text;
use crate::spec::identify::{
    ControllerPage, INTERLEAVED_METADATA, LIMIT_EXCLUDES_METADATA, NamespacePage, PAGE_LEN, WRITE_PROTECTED,
};
use crate::{Nqn, Transport};

const SHORT_PAGE: Error = Error::Unsupported("an Identify page is too short");

/// A controller's identity and limits.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ControllerInfo {
    /// Its controller ID.
    pub id: u16,
    /// The I/O queues granted. Their IDs run from 1 to this.
    pub io_queues: u16,
    /// How many commands each I/O queue keeps outstanding.
    pub queue_depth: u16,
    /// The most data in one command.
    pub transfer_bytes: usize,
    /// The most that an I/O command can bring along, metadata included, without waiting to be asked.
    pub in_capsule_bytes: usize,
    transfer_excludes_metadata: bool,
}

impl ControllerInfo {
    pub(super) fn parse(page: &[u8], transport: Transport, queue_depth: u16) -> Result<Self, Error> {
        let page = ControllerPage::ref_from_bytes(page).map_err(|_| SHORT_PAGE)?;
        // Stands in for a limit that is higher, or absent: 16 MiB, or 1 MiB where it takes locked memory.
        let most = if transport == Transport::Tcp { 12 } else { 8 };
        let shift = if page.mdts == 0 { most } else { page.mdts.min(most) };
        let capsule_len = if page.icdoff == 0 { page.ioccsz.get() as usize * 16 } else { 0 };
        Ok(Self {
            id: page.cntlid.get(),
            io_queues: 0,
            queue_depth: if page.maxcmd == 0 { queue_depth } else { queue_depth.min(page.maxcmd.get()) },
            transfer_bytes: PAGE_LEN << shift,
            in_capsule_bytes: capsule_len.saturating_sub(size_of::<crate::Command>()),
            transfer_excludes_metadata: page.ctratt.get() & LIMIT_EXCLUDES_METADATA != 0,
        })
    }
}

/// A namespace's identity and format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NamespaceInfo {
    /// Its namespace ID.
    pub id: u32,
    /// Its NGUID, which is nil if it has none.
    pub uuid: Uuid,
    /// Its size when the controller connected.
    pub blocks: u64,
    /// The data bytes in a block.
    pub block_size: usize,
    /// The metadata bytes of a block.
    pub metadata_size: usize,
    /// The most blocks in one Read or Write.
    pub transfer_blocks: u32,
    /// Whether it is write-protected.
    pub read_only: bool,
}

impl NamespaceInfo {
    pub(super) fn parse(id: u32, page: &[u8], controller: &ControllerInfo) -> Result<Self, Error> {
        let page = NamespacePage::ref_from_bytes(page).map_err(|_| SHORT_PAGE)?;
        let format = page.lbaf[usize::from(page.flbas & 0xf)];
        if !(9..=16).contains(&format.lbads) || page.flbas >> 5 != 0 {
            return Err(Error::Unsupported("the namespace has an unusable block format"));
        }
        let (block_size, metadata_size) = (1usize << format.lbads, usize::from(format.ms.get()));
        if metadata_size > block_size || metadata_size > 0 && page.flbas & INTERLEAVED_METADATA == 0 {
            return Err(Error::Unsupported("the namespace's metadata is too large or not interleaved"));
        }
        let counted = block_size + if controller.transfer_excludes_metadata { 0 } else { metadata_size };
        let transfer_blocks = crate::spec::wire_len(controller.transfer_bytes / counted);
        if transfer_blocks == 0 {
            return Err(Error::Unsupported("a block is larger than the transfer limit"));
        }
        let uuid = Uuid::from_bytes(page.nguid);
        let read_only = page.nsattr & WRITE_PROTECTED != 0;
        Ok(Self { id, uuid, blocks: page.nsze.get(), block_size, metadata_size, transfer_blocks, read_only })
    }
}

/// A subsystem, and one way to reach it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiscoveryEntry {
    /// Its name.
    pub subsystem: Nqn,
    /// How to connect.
    pub transport: Transport,
    /// Where to connect.
    pub address: SocketAddr,
    /// Whether the target demands TLS there.
    pub needs_tls: bool,
}

impl DiscoveryEntry {
    /// `None` for a record that this host could not connect to.
    pub(super) fn parse(record: &[u8]) -> Option<Self> {
        let record = DiscoveryRecord::ref_from_bytes(record).ok()?;
        let transport =
            [Transport::Tcp, Transport::Rdma].into_iter().find(|known| known.code() == record.transport)?;
        if record.subsystem_type != DiscoveryRecord::NVM_SUBSYSTEM {
            return None;
        }
        let (ip, port) =
            (field_text(&record.address).parse().ok()?, field_text(&record.service).parse().ok()?);
        Some(Self {
            subsystem: Nqn::from_field(&record.subsystem_nqn).ok()?,
            transport,
            address: SocketAddr::new(ip, port),
            needs_tls: record.requirements & 3 == DiscoveryRecord::SECURE_CHANNEL_REQUIRED,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use zerocopy::IntoBytes;

    use super::*;
    use crate::spec::text_field;

    proptest! {
        #![proptest_config(crate::tcp::tests::seeded())]

        #[test]
        fn any_identify_pages_give_limits_that_can_be_used(
            fill: u8, mdts: u8, flbas in 0..40u8, lbads in 7..19u8, metadata in prop_oneof![Just(0), Just(64), any::<u16>()],
        ) {
            let mut page = ControllerPage::read_from_bytes(&[fill; PAGE_LEN]).unwrap();
            page.mdts = mdts;
            let controller = ControllerInfo::parse(page.as_bytes(), Transport::Tcp, 128).unwrap();
            prop_assert!(controller.transfer_bytes <= 16 << 20 && (1..=128).contains(&controller.queue_depth));

            let mut page = NamespacePage::read_from_bytes(&[fill; PAGE_LEN]).unwrap();
            let format = &mut page.lbaf[usize::from(flbas & 0xf)];
            (format.lbads, format.ms, page.flbas) = (lbads, metadata.into(), flbas);
            if let Ok(namespace) = NamespaceInfo::parse(1, page.as_bytes(), &controller) {
                prop_assert_eq!((namespace.block_size, namespace.metadata_size), (1 << lbads, metadata.into()));
                let largest = namespace.transfer_blocks as usize * namespace.block_size;
                prop_assert!((1..=controller.transfer_bytes).contains(&largest));
            }
        }

        #[test]
        fn a_discovery_record_gives_back_its_address_if_its_transport_is_known(
            ip: std::net::IpAddr, port: u16, fill: u8, transport in 1..4u8, padding in prop::sample::select(&[0, b' ']),
        ) {
            let mut record = DiscoveryRecord::read_from_bytes(&[fill; 1024]).unwrap();
            (record.transport, record.subsystem_type) = (transport, DiscoveryRecord::NVM_SUBSYSTEM);
            prop_assert_eq!(DiscoveryEntry::parse(record.as_bytes()), None);

            let subsystem = Nqn::from_uuid(Uuid::nil());
            record.address = text_field(&ip.to_string(), padding);
            record.service = text_field(&port.to_string(), padding);
            record.subsystem_nqn = subsystem.to_field();
            let known = [Some(Transport::Rdma), None, Some(Transport::Tcp)][usize::from(transport) - 1];
            let (address, needs_tls) = ((ip, port).into(), fill & 3 == 1);
            let entry = known.map(|transport| DiscoveryEntry { subsystem, transport, address, needs_tls });
            prop_assert_eq!(DiscoveryEntry::parse(record.as_bytes()), entry);
        }
    }
}
