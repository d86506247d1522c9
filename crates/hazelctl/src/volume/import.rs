//! `hazelctl volume import`: a raw image into a volume. Holes and sectors of zeroes take no space there.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use hazel_control::Name;
use hazel_control::admin::{Extent, ImportRequest};
use hazel_core::SECTOR_SIZE;
use hazel_service::{Failure, Size, announce};
use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

use super::sparse::nonzero_runs;
use super::{Shape, life};
use crate::attach::Gate;
use crate::report;
use crate::services::{WHILE_ALIVE, answer};
use crate::session::Target;

const STEP: u64 = 1 << 20;
const SECTOR: u64 = SECTOR_SIZE as u64;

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
