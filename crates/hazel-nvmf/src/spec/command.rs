//! Commands and their completions.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::fabrics::{AUTHENTICATION_RECEIVE, AUTHENTICATION_SEND};
use super::{admin_opcode, halves, opcode};
use crate::Status;

const USES_SGL: u8 = 0x40;
const FUSED: u8 = 0x03;
const FUA: u32 = 1 << 30;
/// In dword 11 of Dataset Management.
pub(crate) const DEALLOCATE: u32 = 1 << 2;

/// A 64-byte NVMe command. The transport owns its command ID and its data pointer (dwords 6 to 9).
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Command {
    dwords: [U32; 16],
}

/// Which way a command's data moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    None,
    ToTarget,
    ToHost,
    Both,
}

/// Where a command's data is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Sgl {
    pub(crate) address: U64,
    len: U32,
    reserved: [u8; 3],
    pub(crate) kind: u8,
}

impl Sgl {
    /// The data follows the command in its capsule.
    pub(crate) const IN_CAPSULE: u8 = 0x01;
    /// The transport moves the data separately.
    pub(crate) const TRANSPORT: u8 = 0x5a;

    pub(crate) fn new(kind: u8, len: u32) -> Self {
        Self { address: U64::ZERO, len: len.into(), reserved: [0; 3], kind }
    }

    #[inline]
    pub(crate) fn data_len(self) -> usize {
        // In a keyed descriptor, the key starts after three bytes of length.
        let is_keyed = self.kind >> 4 == 4;
        (self.len.get() & if is_keyed { 0xff_ffff } else { u32::MAX }) as usize
    }
}

impl Command {
    /// A command with all its other fields zero.
    pub fn new(opcode: u8, namespace: u32) -> Self {
        let first = u32::from_le_bytes([opcode, USES_SGL, 0, 0]);
        Self::new_zeroed().with_dword(0, first).with_dword(1, namespace)
    }

    /// Sets one dword.
    ///
    /// # Panics
    /// If `index` is over 15.
    #[must_use]
    #[inline]
    pub fn with_dword(mut self, index: usize, value: u32) -> Self {
        self.dwords[index] = value.into();
        self
    }

    /// Sets dwords `index` (the low half) and `index + 1`.
    ///
    /// # Panics
    /// If `index` is over 14.
    #[must_use]
    #[inline]
    pub fn with_qword(mut self, index: usize, value: u64) -> Self {
        self.dwords[index..index + 2].as_mut_bytes().copy_from_slice(&value.to_le_bytes());
        self
    }

    /// Sets the range of a Read, Write or Write Zeroes.
    ///
    /// # Panics
    /// Unless `count` is from 1 to 65,536, which is all that the field holds.
    #[must_use]
    #[inline]
    pub fn with_blocks(self, lba: u64, count: u32) -> Self {
        assert!((1..=1 << 16).contains(&count), "a command cannot cover {count} blocks");
        self.with_qword(10, lba).with_dword(12, self.dword(12) & !0xffff | (count - 1))
    }

    /// Sets or clears Force Unit Access, which asks for a change to be durable when it completes.
    #[must_use]
    #[inline]
    pub(crate) fn with_fua(self, fua: bool) -> Self {
        self.with_dword(12, self.dword(12) & !FUA | if fua { FUA } else { 0 })
    }

    /// What the command asks for.
    #[inline]
    pub fn opcode(&self) -> u8 {
        self.as_bytes()[0]
    }

    /// The namespace ID.
    #[inline]
    pub fn namespace(&self) -> u32 {
        self.dword(1)
    }

    /// One dword.
    ///
    /// # Panics
    /// If `index` is over 15.
    #[inline]
    pub fn dword(&self, index: usize) -> u32 {
        self.dwords[index].get()
    }

    /// Dwords `index` (the low half) and `index + 1`.
    ///
    /// # Panics
    /// If `index` is over 14.
    #[inline]
    pub fn qword(&self, index: usize) -> u64 {
        u64::from(self.dword(index)) | u64::from(self.dword(index + 1)) << 32
    }

    /// The first block of a Read, Write or Write Zeroes.
    #[inline]
    pub fn lba(&self) -> u64 {
        self.qword(10)
    }

    /// The number of blocks of a Read, Write or Write Zeroes.
    #[inline]
    pub fn block_count(&self) -> u32 {
        (self.dword(12) & 0xffff) + 1
    }

    /// Whether Force Unit Access is set.
    #[inline]
    pub fn fua(&self) -> bool {
        self.dword(12) & FUA != 0
    }

    /// The number of bytes that the command moves, interleaved metadata included.
    #[inline]
    pub(crate) fn transfer_len(&self) -> usize {
        self.sgl().data_len()
    }

    pub(crate) fn fabrics(kind: u8) -> Self {
        Self::new(admin_opcode::FABRICS, kind.into())
    }

    /// Which Fabrics command this is, if it is one.
    pub(crate) fn fabrics_kind(&self) -> Option<u8> {
        (self.opcode() == admin_opcode::FABRICS).then(|| self.dword_bytes(1)[0])
    }

    pub(crate) fn is_authentication(&self) -> bool {
        matches!(self.fabrics_kind(), Some(AUTHENTICATION_SEND | AUTHENTICATION_RECEIVE))
    }

    pub(crate) fn dword_bytes(&self, index: usize) -> [u8; 4] {
        self.dwords[index].to_bytes()
    }

    pub(crate) fn id(&self) -> u16 {
        halves(self.dword(0)).1
    }

    pub(crate) fn with_id(self, id: u16) -> Self {
        self.with_dword(0, self.dword(0) & 0xffff | u32::from(id) << 16)
    }

    pub(crate) fn is_fused(&self) -> bool {
        self.as_bytes()[1] & FUSED != 0
    }

    /// Whether this command, on an I/O queue, carries blocks in the namespace's format.
    pub(crate) fn moves_blocks(&self) -> bool {
        matches!(self.opcode(), opcode::READ | opcode::WRITE)
    }

    pub(crate) fn direction(&self) -> Direction {
        match self.fabrics_kind().unwrap_or(self.opcode()) & 3 {
            0 => Direction::None,
            1 => Direction::ToTarget,
            2 => Direction::ToHost,
            _ => Direction::Both,
        }
    }

    #[inline]
    pub(crate) fn sgl(&self) -> Sgl {
        zerocopy::transmute!([self.dwords[6], self.dwords[7], self.dwords[8], self.dwords[9]])
    }

    /// Checks that the data is either all in the capsule, or all to be moved by a descriptor of a `separate` kind.
    pub(crate) fn check_sgl(&self, in_capsule: usize, separate: &[u8]) -> Result<(), Status> {
        let (sgl, len) = (self.sgl(), self.transfer_len());
        match sgl.kind {
            _ if len == 0 && in_capsule == 0 => Ok(()),
            Sgl::IN_CAPSULE if self.direction() != Direction::ToTarget => Err(Status::INVALID_SGL_TYPE),
            Sgl::IN_CAPSULE if sgl.address != 0 => Err(Status::INVALID_SGL_OFFSET),
            Sgl::IN_CAPSULE if in_capsule == len => Ok(()),
            Sgl::IN_CAPSULE => Err(Status::INVALID_DATA_LENGTH),
            kind if !separate.contains(&kind) => Err(Status::INVALID_SGL_TYPE),
            _ if in_capsule == 0 => Ok(()),
            _ => Err(Status::INVALID_DATA_LENGTH),
        }
    }

    pub(crate) fn with_sgl(mut self, sgl: Sgl) -> Self {
        self.dwords[6..10].as_mut_bytes().copy_from_slice(sgl.as_bytes());
        self
    }
}

impl std::fmt::Debug for Command {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Command{:x?}", self.dwords.map(U32::get))
    }
}

/// The 16 bytes that complete a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct CompletionEntry {
    pub(crate) result: U64,
    pub(crate) queue_head: U16,
    pub(crate) queue_id: U16,
    pub(crate) command_id: U16,
    pub(crate) status: U16,
}

/// One range in the data of Dataset Management.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct DatasetRange {
    pub(crate) attributes: U32,
    pub(crate) count: U32,
    pub(crate) lba: U64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_sit_where_the_specification_puts_them() {
        let command = Command::new(opcode::WRITE, 1)
            .with_fua(true)
            .with_blocks(0x1122_3344_5566, 1 << 16)
            .with_id(0xabcd)
            .with_sgl(Sgl::new(Sgl::TRANSPORT, 0x2000));
        let bytes = command.as_bytes();
        assert_eq!(bytes[..8], [0x01, 0x40, 0xcd, 0xab, 1, 0, 0, 0]);
        assert_eq!(bytes[32..40], [0, 0x20, 0, 0, 0, 0, 0, 0x5a]);
        assert_eq!(bytes[40..52], [0x66, 0x55, 0x44, 0x33, 0x22, 0x11, 0, 0, 0xff, 0xff, 0, 0x40]);
        assert_eq!((command.lba(), command.block_count(), command.fua()), (0x1122_3344_5566, 1 << 16, true));
    }
}
