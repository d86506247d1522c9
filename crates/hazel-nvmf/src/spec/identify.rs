//! The pages that Identify returns. Fields keep the specification's abbreviations.

use std::mem::offset_of;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub(crate) const PAGE_LEN: usize = 4096;

/// Which page Identify is asked for.
pub(crate) mod cns {
    pub(crate) const NAMESPACE: u8 = 0x00;
    pub(crate) const CONTROLLER: u8 = 0x01;
    pub(crate) const ACTIVE_NAMESPACES: u8 = 0x02;
    pub(crate) const NAMESPACE_DESCRIPTORS: u8 = 0x03;
    pub(crate) const COMMAND_SET_NAMESPACE: u8 = 0x05;
    pub(crate) const COMMAND_SET_CONTROLLER: u8 = 0x06;
}

/// In `ctratt`: the transfer limit does not count interleaved metadata.
pub(crate) const LIMIT_EXCLUDES_METADATA: u32 = 1 << 16;
/// In `flbas`: each block's metadata follows its data.
pub(crate) const INTERLEAVED_METADATA: u8 = 1 << 4;
/// In `nsattr`.
pub(crate) const WRITE_PROTECTED: u8 = 1;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct ControllerPage {
    vendor_ids: [u8; 4],
    pub(crate) sn: [u8; 20],
    pub(crate) mn: [u8; 40],
    pub(crate) fr: [u8; 8],
    pub(crate) rab: u8,
    ieee: [u8; 3],
    pub(crate) cmic: u8,
    pub(crate) mdts: u8,
    pub(crate) cntlid: U16,
    pub(crate) ver: U32,
    unused_84: [u8; 8],
    pub(crate) oaes: U32,
    pub(crate) ctratt: U32,
    unused_100: [u8; 11],
    pub(crate) cntrltype: u8,
    unused_112: [u8; 16],
    pub(crate) crdt: [U16; 3],
    unused_134: [u8; 122],
    pub(crate) oacs: U16,
    pub(crate) acl: u8,
    pub(crate) aerl: u8,
    pub(crate) frmw: u8,
    pub(crate) lpa: u8,
    pub(crate) elpe: u8,
    unused_263: [u8; 57],
    pub(crate) kas: U16,
    unused_322: [u8; 20],
    pub(crate) anatt: u8,
    pub(crate) anacap: u8,
    pub(crate) anagrpmax: U32,
    pub(crate) nanagrpid: U32,
    unused_352: [u8; 160],
    pub(crate) sqes: u8,
    pub(crate) cqes: u8,
    pub(crate) maxcmd: U16,
    pub(crate) nn: U32,
    pub(crate) oncs: U16,
    unused_522: [u8; 3],
    pub(crate) vwc: u8,
    unused_526: [u8; 10],
    pub(crate) sgls: U32,
    pub(crate) mnan: U32,
    unused_544: [u8; 224],
    pub(crate) subnqn: [u8; 256],
    unused_1024: [u8; 768],
    pub(crate) ioccsz: U32,
    pub(crate) iorcsz: U32,
    pub(crate) icdoff: U16,
    fcatt: u8,
    pub(crate) msdbd: u8,
    unused_1804: [u8; 2292],
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct BlockFormat {
    pub(crate) ms: U16,
    pub(crate) lbads: u8,
    rp: u8,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct NamespacePage {
    pub(crate) nsze: U64,
    pub(crate) ncap: U64,
    pub(crate) nuse: U64,
    pub(crate) nsfeat: u8,
    nlbaf: u8,
    pub(crate) flbas: u8,
    pub(crate) mc: u8,
    unused_28: [u8; 2],
    pub(crate) nmic: u8,
    unused_31: [u8; 2],
    pub(crate) dlfeat: u8,
    pub(crate) nawun: U16,
    pub(crate) nawupf: U16,
    nacwu: U16,
    pub(crate) nabsn: U16,
    nabo: U16,
    pub(crate) nabspf: U16,
    unused_46: [u8; 18],
    pub(crate) npwg: U16,
    pub(crate) npwa: U16,
    pub(crate) npdg: U16,
    pub(crate) npda: U16,
    pub(crate) nows: U16,
    unused_74: [u8; 18],
    pub(crate) anagrpid: U32,
    unused_96: [u8; 3],
    pub(crate) nsattr: u8,
    unused_100: [u8; 4],
    pub(crate) nguid: [u8; 16],
    eui64: [u8; 8],
    pub(crate) lbaf: [BlockFormat; 16],
    unused_192: [u8; 3904],
}

/// The limits of the commands that move no blocks.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct CommandSetPage {
    vsl: u8,
    pub(crate) wzsl: u8,
    wusl: u8,
    pub(crate) dmrl: u8,
    pub(crate) dmrsl: U32,
    pub(crate) dmsl: U64,
    unused_16: [u8; 4080],
}

const _: () = {
    assert!(size_of::<ControllerPage>() == PAGE_LEN && size_of::<NamespacePage>() == PAGE_LEN);
    assert!(size_of::<CommandSetPage>() == PAGE_LEN);
    assert!(offset_of!(ControllerPage, anatt) == 342 && offset_of!(NamespacePage, anagrpid) == 92);
    assert!(offset_of!(ControllerPage, oaes) == 92 && offset_of!(ControllerPage, oacs) == 256);
    assert!(offset_of!(ControllerPage, kas) == 320 && offset_of!(ControllerPage, sgls) == 536);
    assert!(offset_of!(ControllerPage, ioccsz) == 1792 && offset_of!(NamespacePage, lbaf) == 128);
};
