//! What a disk records of a volume's writer.

use hazel_control::Fingerprint;
use hazel_core::WriterId;
use hazel_link::{Hello, Hosts, WriterName};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Writer {
    /// A hash of its machine and its name, so that no gateway can go on under another's.
    name: [u8; 12],
    /// The boot of its machine, if no host can outlive that.
    hosts_boot: [u8; 4],
}

const OUTLIVED: [u8; 4] = [0; 4];

impl Writer {
    /// The writer that a volume with several has.
    pub(crate) const SEVERAL: Self = Self { name: [0xff; _], hosts_boot: [0xff; _] };

    /// The sender of `hello`, under this `name`.
    pub(crate) fn of(machine: Fingerprint, hello: Hello, name: WriterName) -> Self {
        let hosts_boot = if hello.hosts.are_local { hello.hosts.boot.to_le_bytes() } else { OUTLIVED };
        let mut writer = Self { name: [0; _], hosts_boot };
        blake3::Hasher::new()
            .update(&machine.0)
            .update(&name.0.to_le_bytes())
            .finalize_xof()
            .fill(&mut writer.name);
        if hello.shared { Self::SEVERAL } else { writer }
    }

    pub(crate) fn is(self, other: Self) -> bool {
        self.name == other.name
    }

    /// Whether any host that it served can be among those of a new writer.
    pub(crate) fn may_share_hosts(self, new: Hosts) -> bool {
        [OUTLIVED, new.boot.to_le_bytes()].contains(&self.hosts_boot)
    }
}

impl From<WriterId> for Writer {
    fn from(stored: WriterId) -> Self {
        zerocopy::transmute!(stored.to_bytes())
    }
}

impl From<Writer> for WriterId {
    fn from(writer: Writer) -> Self {
        Self::from_bytes(zerocopy::transmute!(writer))
    }
}
