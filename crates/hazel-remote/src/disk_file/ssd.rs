//! An NVMe namespace: finding its two devices, claiming it, and choosing which one to use.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use hazel_core::SECTOR_SIZE;
use hazel_rt::fs::nvme::{Format, Identity, KernelLimits, Namespace};
use hazel_store::Metadata;
use nix::sys::stat::{major, minor};

/// The kernel's names for a namespace end alike: `nvme0n1` is its block device, and `ng0n1` its generic one.
pub(super) struct Names {
    suffix: String,
}

/// The kernel's name for a device, whatever its path.
fn kernel_name(path: &Path) -> Option<String> {
    let found = path.metadata().ok()?;
    let kind = if found.file_type().is_block_device() { "block" } else { "char" };
    let link =
        fs::read_link(format!("/sys/dev/{kind}/{}:{}", major(found.rdev()), minor(found.rdev()))).ok()?;
    Some(link.file_name()?.to_str()?.into())
}

impl Names {
    /// Returns `None` for anything but a whole NVMe namespace.
    pub(super) fn of(path: &Path) -> Option<Self> {
        Self::parse(&kernel_name(path)?)
    }

    fn parse(name: &str) -> Option<Self> {
        let suffix = name.strip_prefix("nvme").or_else(|| name.strip_prefix("ng"))?;
        let (instance, namespace) = suffix.split_once('n')?;
        (instance.parse::<u32>().is_ok() && namespace.parse::<u32>().is_ok())
            .then(|| Self { suffix: suffix.into() })
    }

    /// `given` if it is that device, and otherwise the usual path, if that really is the device.
    fn path(&self, prefix: &str, given: &Path) -> io::Result<PathBuf> {
        let name = format!("{prefix}{}", self.suffix);
        let found = [given.into(), Path::new("/dev").join(&name)]
            .into_iter()
            .find(|path| kernel_name(path).as_ref() == Some(&name));
        found.ok_or_else(|| io::Error::other(format!("/dev/{name} is missing")))
    }

    pub(super) fn block_device(&self, given: &Path) -> io::Result<PathBuf> {
        self.path("nvme", given)
    }

    /// The kernel makes none for a format that it cannot use, and then nothing can be mounted either.
    pub(super) fn has_block_device(&self) -> bool {
        Path::new(&format!("/sys/block/nvme{}/dev", self.suffix)).exists()
    }

    /// Whether the block device can be read and written, which it cannot with interleaved metadata.
    pub(super) fn has_capacity(&self) -> bool {
        self.attribute("size").is_some_and(|size| size > 0)
    }

    fn attribute(&self, name: &str) -> Option<usize> {
        fs::read_to_string(format!("/sys/block/nvme{}/{name}", self.suffix)).ok()?.trim().parse().ok()
    }

    /// Opens the generic device, and asks it for its format.
    pub(super) fn identify(&self, given: &Path) -> io::Result<(File, Identity)> {
        let file = File::options().read(true).write(true).open(self.path("ng", given)?)?;
        Identity::of(&file).map(|identity| (file, identity))
    }

    pub(super) fn namespace(&self, generic: File) -> io::Result<Namespace> {
        // Each page of a buffer may need a segment of its own.
        let limit =
            |name, unit: usize| self.attribute(name).map_or(128 << 10, |count| count.saturating_mul(unit));
        let transfer = limit("queue/max_hw_sectors_kb", 1024).min(limit("queue/max_segments", 4096));
        let uses_write_zeroes = self.attribute("queue/write_zeroes_max_bytes").is_some_and(|bytes| bytes > 0);
        Namespace::new(generic, KernelLimits { transfer, uses_write_zeroes })
    }

    /// Says what the namespace's format means for the layout, and how to get a better one.
    pub(super) fn describe(&self, identity: &Identity) -> String {
        let Format { block_size, metadata_size, .. } = identity.format;
        let mut text = format!("the SSD is formatted {block_size}+{metadata_size}");
        if has_metadata(identity) {
            return format!("{text}, so each sector carries its own proof");
        }
        text += if identity.has_protection_information { " with protection information" } else { "" };
        let suited = identity.formats.iter().filter(|format| is_suited(format));
        match suited.min_by_key(|format| format.metadata_size) {
            None => format!("{text}, and offers no format with 64 bytes of metadata"),
            Some(Format { index, metadata_size, .. }) => format!(
                "{text}.\nIt also offers 4096+{metadata_size}, where most reads take one I/O instead of two. To use that, run this, which ERASES EVERYTHING on the namespace (on some SSDs, on all namespaces), and then make a new deployment:\n  nvme format /dev/nvme{} --lbaf={index} --ms={} --pi=0",
                self.suffix,
                u8::from(!identity.offers_separate)
            ),
        }
    }
}

fn is_suited(format: &Format) -> bool {
    format.block_size == SECTOR_SIZE && format.metadata_size >= size_of::<Metadata>()
}

pub(super) fn has_metadata(identity: &Identity) -> bool {
    identity.is_usable() && is_suited(&identity.format)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_namespaces_have_both_names() {
        let suffix = |name| Names::parse(name).map(|names| names.suffix);
        assert_eq!([suffix("nvme0n1"), suffix("ng12n34")], [Some("0n1".into()), Some("12n34".into())]);
        for other in ["nvme0", "nvme0n1p2", "nvme0c1n1", "nvme-fabrics", "ng", "sda", "null"] {
            assert_eq!(suffix(other), None, "{other}");
        }
    }
}
