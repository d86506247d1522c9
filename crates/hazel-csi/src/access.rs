//! How a volume is to be used, as far as the driver supports that.

use tonic::Status;

use crate::calls::missing;
use crate::csi::VolumeCapability;
use crate::csi::volume_capability::access_mode::Mode;
use crate::csi::volume_capability::{AccessType, MountVolume};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileSystem {
    Ext4,
    Xfs,
}

impl FileSystem {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        [Self::Ext4, Self::Xfs].into_iter().find(|it| it.name() == name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Block,
    Mount {
        /// Without one, either will do, and a blank volume gets ext4.
        kind: Option<FileSystem>,
        options: Vec<String>,
    },
}

impl Access {
    pub(crate) fn parse(capability: Option<&VolumeCapability>, is_read_only: bool) -> Result<Self, Status> {
        let VolumeCapability { access_type, access_mode } =
            capability.ok_or_else(|| missing("volume's capability"))?;
        let is_read_only = match access_mode.unwrap_or_default().mode() {
            Mode::SingleNodeWriter => is_read_only,
            Mode::SingleNodeReaderOnly => true,
            Mode::Unknown => {
                return Err(Status::invalid_argument(
                    "a volume is for one node at a time: use ReadWriteOnce",
                ));
            }
        };
        match access_type.as_ref().ok_or_else(|| missing("volume's access type"))? {
            // A device takes writes whatever the options of the mount that shows it.
            AccessType::Block(_) if is_read_only => {
                Err(Status::invalid_argument("a raw block device cannot be read-only"))
            }
            AccessType::Block(_) => Ok(Self::Block),
            AccessType::Mount(MountVolume { fs_type, mount_flags }) => {
                let kind = FileSystem::named(fs_type);
                if kind.is_none() && !fs_type.is_empty() {
                    return Err(Status::invalid_argument(format!(
                        "the file system must be ext4 or xfs, not {fs_type:?}"
                    )));
                }
                let options = mount_flags.iter().cloned().chain(is_read_only.then(|| "ro".into())).collect();
                Ok(Self::Mount { kind, options })
            }
        }
    }

    /// The smallest volume that it works on.
    pub(crate) fn least_bytes(&self) -> u64 {
        match self {
            Self::Block => 4 << 10,
            Self::Mount { kind: Some(FileSystem::Xfs), .. } => 300 << 20,
            // On a smaller one, ext4 would go without a journal.
            Self::Mount { .. } => 16 << 20,
        }
    }
}
