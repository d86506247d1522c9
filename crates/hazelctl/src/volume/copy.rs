//! Raw images into and out of volumes. Holes and sectors of zeroes take no space on either side.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use hazel_control::Name;
use hazel_control::admin::{ExportRequest, Extent, ImportRequest};
use hazel_core::SECTOR_SIZE;
use hazel_service::{Failure, Size, announce, files};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag};
use nix::unistd::{Whence, linkat, lseek};

use super::{Shape, life};
use crate::attach::Gate;
use crate::report;
use crate::services::{WHILE_ALIVE, answer};
use crate::session::Target;

const STEP: u64 = 1 << 20;
const SECTOR: u64 = SECTOR_SIZE as u64;

/// The runs of sectors that are not all zeroes, with their offsets.
fn nonzero_runs(offset: u64, data: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    let is_zero = |sector: &[u8; SECTOR_SIZE]| *sector == [0; SECTOR_SIZE];
    let runs = data.as_chunks().0.chunk_by(move |one, next| is_zero(one) == is_zero(next));
    let placed = runs
        .scan(offset, |next, run| Some((std::mem::replace(next, *next + run.len() as u64 * SECTOR), run)));
    placed.filter(move |(_, run)| !is_zero(&run[0])).map(|(offset, run)| (offset, run.as_flattened()))
}

struct Image {
    file: File,
    len: u64,
}

impl Image {
    fn open(path: &Path) -> io::Result<Self> {
        let kind = path.metadata()?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(io::Error::other("it is neither a file nor a block device"));
        }
        let mut file = File::open(path)?;
        match file.seek(SeekFrom::End(0))? {
            0 => Err(io::Error::other("it is empty")),
            len => Ok(Self { file, len }),
        }
    }

    fn is_qcow(&self) -> bool {
        let mut magic = [0; 4];
        self.file.read_exact_at(&mut magic, 0).is_ok() && magic == *b"QFI\xfb"
    }

    /// The offset and the whole sectors of the next stretch that is no hole.
    fn next_data(&self, from: u64) -> io::Result<Option<(u64, Vec<u8>)>> {
        let offset = match lseek(&self.file, from.cast_signed(), Whence::SeekData) {
            Ok(data) => data.cast_unsigned() / SECTOR * SECTOR,
            Err(Errno::ENXIO) => return Ok(None),
            Err(_) => from,
        };
        let Some(len) = self.len.checked_sub(offset).filter(|&left| left > 0) else { return Ok(None) };
        let mut data = vec![0; usize::try_from(len.min(STEP)).map_err(io::Error::other)?];
        self.file.read_exact_at(&mut data, offset)?;
        data.resize(data.len().next_multiple_of(SECTOR_SIZE), 0);
        Ok(Some((offset, data)))
    }
}

pub(super) async fn import(
    target: &Target,
    name: Name,
    path: &Path,
    yes: bool,
    shape: &Shape,
) -> Result<(), Failure> {
    hazel_service::harden()?;
    let unreadable = |error| Failure::new(error).context(format!("cannot read the image {path:?}"));
    let (image, mut gate) = (Image::open(path).map_err(unreadable)?, Gate::pass(target).await?);
    let needed = Size::new(image.len.next_multiple_of(SECTOR));
    let is_new = gate.session.volume(&name).is_err();
    let volume = match gate.session.volume(&name) {
        Err(_) => {
            life::add(target, &mut gate.session, name.clone(), needed, shape.traits(false), shape).await?
        }
        Ok(volume) if !shape.fits(&volume, &gate.session) => {
            return Err(Failure::usage(format!("volume {name:?} exists, and these options do not match it")));
        }
        Ok(volume) if volume.size < image.len => {
            let size = Size::new(volume.size);
            return Err(Failure::new(format!(
                "the image needs {needed}, but volume {name:?} has {size}; resize it first"
            )));
        }
        Ok(volume) => volume,
    };
    let copied = gate.borrow(&volume, async |gate, _, opened| {
        let request = ImportRequest {
            volume_id: volume.id.to_string(),
            visit: opened.visit,
            ..ImportRequest::default()
        };
        let send = async |request| answer(WHILE_ALIVE, gate.gateway.client().import(request)).await;
        // An empty step is refused for all the reasons that a full one would be.
        send(request.clone())
            .await
            .map_err(|cause| Failure::new(cause).context(format!("cannot import into volume {name:?}")))?;
        let is_blank = gate
            .gateway
            .status_of(&volume, false)
            .await?
            .is_some_and(|it| it.problem.is_none() && it.allocated == 0);
        if !is_blank && !yes && !report::confirm(format_args!("replace all that volume {name:?} holds"))? {
            return Err(Failure::new(format!(
                "volume {name:?} holds data, and was left as it is; to replace that, give --yes"
            )));
        }
        let copy = async {
            let visit = send(ImportRequest { erase: true, ..request.clone() }).await?.visit;
            let request = ImportRequest { visit, ..request.clone() };
            let (bar, mut next, mut copied) = (report::progress(name.as_str(), image.len)?, 0, 0);
            while let Some((offset, data)) = image.next_data(next).map_err(unreadable)? {
                let extents: Vec<_> = nonzero_runs(offset, &data)
                    .map(|(offset, run)| Extent { offset, data: run.into() })
                    .collect();
                copied += extents.iter().map(|extent| extent.data.len() as u64).sum::<u64>();
                if !extents.is_empty() {
                    send(ImportRequest { extents, ..request.clone() }).await?;
                }
                next = offset + data.len() as u64;
                bar.set_position(next);
            }
            send(ImportRequest { flush: true, ..request.clone() }).await?;
            Ok(copied)
        };
        copy.await.map_err(|failure: Failure| {
            failure.context(format!("volume {name:?} holds only a part of the image"))
        })
    });
    let unfilled = |failure: Failure| failure.context(format!("volume {name:?} was made, but not filled"));
    let copied = copied.await.map_err(|failure| if is_new { unfilled(failure) } else { failure })?;
    announce(format_args!("imported {path:?} into volume {name:?}: {} of data", report::bytes(copied)));
    if volume.size > image.len {
        let padding = Size::new(volume.size - image.len);
        announce(format_args!(
            "note: the volume is larger by {padding}; if the image has a GPT, `sgdisk -e` moves its second copy to the end"
        ));
    }
    if image.is_qcow() {
        announce(
            "warning: it looks like a qcow2 image, which hosts cannot use as it is; `qemu-img convert -O raw` makes a raw one",
        );
    }
    Ok(())
}

/// A file that gets its name only once it is whole.
struct Draft {
    file: File,
    /// Only where the file system cannot do without, since a kill leaves such a file, and its plaintext, behind.
    name: Option<tempfile::TempPath>,
}

impl Draft {
    fn beside(path: &Path) -> io::Result<Self> {
        let dir = std::path::absolute(path)?.with_file_name(".");
        match File::options().write(true).mode(0o600).custom_flags(OFlag::O_TMPFILE.bits()).open(&dir) {
            Ok(file) => Ok(Self { file, name: None }),
            Err(_) => {
                let (file, name) =
                    tempfile::Builder::new().prefix("hazel-export-").tempfile_in(dir)?.into_parts();
                Ok(Self { file, name: Some(name) })
            }
        }
    }

    fn publish(self, path: &Path) -> io::Result<()> {
        self.file.sync_all()?;
        match self.name {
            Some(name) => name.persist_noclobber(path)?,
            None => {
                let open = format!("/proc/self/fd/{}", self.file.as_raw_fd());
                linkat(AT_FDCWD, open.as_str(), AT_FDCWD, path, AtFlags::AT_SYMLINK_FOLLOW)?;
            }
        }
        files::sync_parent(path)
    }
}

pub(super) async fn export(target: &Target, name: &Name, path: &Path) -> Result<(), Failure> {
    hazel_service::harden()?;
    if path.symlink_metadata().is_ok() {
        return Err(Failure::new(format!("{path:?} exists, and an export never overwrites a file")));
    }
    let mut gate = Gate::pass(target).await?;
    let volume = gate.session.volume(name)?;
    let unwritable =
        |error: io::Error| Failure::new(error).context(format!("cannot write the image {path:?}"));
    let draft = Draft::beside(path)
        .and_then(|draft| draft.file.set_len(volume.size).map(|()| draft))
        .map_err(unwritable)?;
    let copied = gate.borrow(&volume, async |gate, _, opened| {
        let (bar, mut next, mut copied) = (report::progress(name.as_str(), volume.size)?, Some(0), 0);
        while let Some(offset) = next {
            let request = ExportRequest { volume_id: volume.id.to_string(), visit: opened.visit, offset };
            let step = answer(WHILE_ALIVE, gate.gateway.client().export(request)).await;
            let step =
                step.map_err(|cause| Failure::new(cause).context(format!("cannot export volume {name:?}")))?;
            for (offset, run) in
                step.extents.iter().flat_map(|extent| nonzero_runs(extent.offset, &extent.data))
            {
                draft.file.write_all_at(run, offset).map_err(unwritable)?;
                copied += run.len() as u64;
            }
            next = step.next_offset;
            bar.set_position(offset);
        }
        Ok(copied)
    });
    let copied = report::bytes(copied.await?);
    draft.publish(path).map_err(unwritable)?;
    announce(format_args!("exported volume {name:?} to {path:?}, as plaintext: {copied} of data"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_leave_out_only_whole_sectors_of_zeroes() {
        let mut data = vec![0; 5 * SECTOR_SIZE];
        (data[SECTOR_SIZE], data[3 * SECTOR_SIZE - 1], data[4 * SECTOR_SIZE + 7]) = (1, 2, 3);
        let runs: Vec<_> =
            nonzero_runs(STEP, &data).map(|(offset, run)| (offset - STEP, run.len())).collect();
        assert_eq!(runs, [(SECTOR, 2 * SECTOR_SIZE), (4 * SECTOR, SECTOR_SIZE)]);
    }
}
