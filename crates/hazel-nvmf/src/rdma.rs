//! What both ends of NVMe/RDMA share: the data that connecting exchanges, and keyed descriptors.

use hazel_verbs::Remote;
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::Command;
use crate::spec::command::Sgl;

/// The most data in a capsule: one block and its metadata. Anything longer is worth an RDMA Read.
pub(crate) const CAPSULE_DATA: usize = 4096 + 128;
pub(crate) const CAPSULE_LEN: usize = size_of::<Command>() + CAPSULE_DATA;

/// The private data of a request to connect.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Proposal {
    pub(crate) format: U16,
    pub(crate) queue_id: U16,
    pub(crate) receive_entries: U16,
    /// The entries of the host's send queue, less one.
    pub(crate) last_send_entry: U16,
    pub(crate) controller_id: U16,
    reserved_10: [u8; 22],
}

/// The private data of the answer to a [`Proposal`].
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Answer {
    pub(crate) format: U16,
    /// The entries of the target's receive queue if it accepts, and a [`refusal`] if it does not.
    pub(crate) value: U16,
    reserved_4: [u8; 28],
}

impl Answer {
    pub(crate) fn new(value: u16) -> Self {
        Self { value: value.into(), ..Self::new_zeroed() }
    }

    /// The value of an answer in the one known format. A refusal need not have the reserved bytes.
    pub(crate) fn value_of(private_data: &[u8]) -> Option<u16> {
        let ([format, value], _) = <[U16; 2]>::read_from_prefix(private_data).ok()?;
        (format == 0).then(|| value.get())
    }
}

/// The reasons for refusing a [`Proposal`].
pub(crate) mod refusal {
    pub(crate) const LENGTH: u16 = 1;
    pub(crate) const FORMAT: u16 = 2;
    pub(crate) const QUEUE_ID: u16 = 3;
    pub(crate) const SEND_ENTRIES: u16 = 4;
    pub(crate) const RECEIVE_ENTRIES: u16 = 5;
    pub(crate) const NO_RESOURCES: u16 = 6;

    pub(crate) fn name(status: u16) -> &'static str {
        match status {
            LENGTH => "the request is too short",
            FORMAT => "the request's format is unknown",
            QUEUE_ID => "the queue ID is outside the limit",
            SEND_ENTRIES | RECEIVE_ENTRIES => "the queue's depth is outside the limit",
            NO_RESOURCES => "there is no room for another connection",
            // Linux refuses in the same way when the port is closed.
            _ => "nothing listens there, or it gave no known reason",
        }
    }
}

impl Sgl {
    /// The data is in memory that the host has exposed.
    pub(crate) const KEYED: u8 = 0x40;
    /// The same, and the reply should invalidate the key.
    pub(crate) const KEYED_ONCE: u8 = 0x4f;

    /// `remote` must be shorter than 16 MiB.
    pub(crate) fn keyed(kind: u8, remote: Remote) -> Self {
        let mut sgl = Self::new(kind, 0);
        sgl.address = remote.address.into();
        sgl.as_mut_bytes()[8..11].copy_from_slice(&remote.len.to_le_bytes()[..3]);
        sgl.as_mut_bytes()[11..15].copy_from_slice(&remote.key.to_le_bytes());
        sgl
    }

    /// What a keyed descriptor points to.
    pub(crate) fn remote(self) -> Remote {
        let key = u32::from_le_bytes(std::array::from_fn(|index| self.as_bytes()[11 + index]));
        Remote { address: self.address.get(), key, len: self.data_len() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_keyed_descriptor_has_three_bytes_of_length_and_then_its_key() {
        let remote = Remote { address: 0x1122, key: 0xaabb_ccdd, len: 0x02_0800 };
        let sgl = Sgl::keyed(Sgl::KEYED_ONCE, remote);
        assert_eq!(sgl.as_bytes(), [0x22, 0x11, 0, 0, 0, 0, 0, 0, 0, 8, 2, 0xdd, 0xcc, 0xbb, 0xaa, 0x4f]);
        assert_eq!((sgl.remote(), Command::new(1, 1).with_sgl(sgl).transfer_len()), (remote, remote.len));
    }
}
