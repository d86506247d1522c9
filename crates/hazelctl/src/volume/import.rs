//! `hazelctl volume import`: a raw image into a volume. Holes and sectors of zeroes take no space there.
//!
//! The image goes into a volume of its own, which no host can reach. One change of the catalog then gives that the
//! name, and deletes the volume that had it. If this process dies first, the gateway has the unfinished one deleted.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use futures_lite::future::or;
use hazel_catalog::{Change, Name, Settings, Volume};
use hazel_control::admin::{DetachRequest, Extent, ImportRequest, KeepImportRequest};
use hazel_core::{MAX_SECTORS, SECTOR_SIZE, VolumeId};
use hazel_service::{Failure, Size, announce};

use super::image::Image;
use super::recognise::{self, Contents, Remedy, Wrapping};
use super::sparse::nonzero_runs;
use super::{STREAM, Shape, manage};
use crate::attach::AttestedGateway;
use crate::report;
use crate::services::{WHILE_ALIVE, answer};
use crate::session::Target;

const SECTOR: u64 = SECTOR_SIZE as u64;
const RETRY: Duration = Duration::from_millis(250);

#[derive(Args)]
pub(crate) struct Import {
    name: Name,
    /// A file, a block device, a pipe, or - for standard input
    image: PathBuf,
    /// Replace what an existing volume holds without being asked
    #[arg(long, short)]
    yes: bool,
    /// Refuse the image unless it has exactly this length, which shows a stream that was cut short
    #[arg(long, value_name = "SIZE")]
    length: Option<Size>,
    /// Take the bytes as they are, even if they look compressed, in another format, or cut short
    #[arg(long)]
    as_is: bool,
    #[command(flatten)]
    shape: Shape,
}

/// The volume that an import is to replace, as it was at the start.
struct Replaced {
    volume: Volume,
    visit: u64,
    /// If not, it was blank.
    is_confirmed: bool,
}

impl Import {
    pub(super) async fn run(&self, target: &Target) -> Result<(), Failure> {
        hazel_service::harden()?;
        let image = Image::open(&self.image).map_err(|error| self.unreadable(error))?;
        if let Some(wrapping) = recognise::wrapping(&image.head, &image.tail).filter(|_| !self.as_is) {
            return Err(self.not_raw(wrapping));
        }
        let len = image.len.or(self.length.map(Size::bytes));
        let contents = recognise::contents(&image.head, len).filter(|_| !self.as_is);
        len.map_or(Ok(()), |len| self.check_whole(len, contents))?;

        let mut gate = AttestedGateway::pass(target).await?;
        let old = match gate.session.volume(&self.name) {
            Ok(volume) => Some(self.check_replaceable(&mut gate, volume, len, contents).await?),
            Err(_) => None,
        };
        let id = VolumeId::random();
        let importing = async {
            let part =
                self.begin(target, &mut gate, id, old.as_ref().map(|it| &it.volume), len, contents).await?;
            let (visit, mut keeper) = (gate.open(&part, false).await?.visit, gate.gateway.client());
            let keeping = async {
                loop {
                    drop(
                        answer(
                            WHILE_ALIVE,
                            keeper.keep_import(KeepImportRequest { volume_id: id.to_string() }),
                        )
                        .await,
                    );
                    tokio::time::sleep(RETRY).await;
                }
            };
            let filling = async {
                let (len, copied) = self.copy(&gate, image, &part, visit).await?;
                self.check_whole(len, contents)?;
                Ok((self.prepare_finish(target, &mut gate, &part, old.as_ref(), len).await?, len, copied))
            };
            or(filling, keeping).await
        };
        let (changes, len, copied) = match importing.await {
            Ok(prepared) => prepared,
            Err(failure) => return Err(self.abandon(&gate, id, old.as_ref(), failure).await),
        };
        if let Err(error) = gate.session.broker.apply(changes).await {
            // Only the answer may have been lost. Once the import is abandoned, the catalog shows which.
            let cause = error.to_string();
            let failure = self.abandon(&gate, id, old.as_ref(), error.into()).await;
            match gate.session.broker.view().await.map(|view| view.volume(id).map(|it| it.importing)) {
                Ok(Some(false)) => {}
                Ok(None) => return Err(failure),
                _ => {
                    return Err(Failure::new(format!(
                        "cannot tell whether volume {:?} holds all of the image or none of it: {cause}; run this again",
                        self.name
                    )));
                }
            }
        }
        announce(format_args!(
            "imported {} into volume {:?}: {} of data",
            self.source(),
            self.name,
            report::bytes(copied)
        ));
        if let Some(volume) = gate.session.broker.view().await.unwrap_or_default().volume(id) {
            Self::conclude(&gate, volume, len, contents).await;
        }
        Ok(())
    }

    fn check_whole(&self, len: u64, contents: Option<Contents>) -> Result<(), Failure> {
        let cause = match (self.length.map(Size::bytes), contents) {
            (Some(length), _) if length != len => format!("--length says {length}"),
            (_, Some(Contents { name, least_len, .. })) if len < least_len => {
                format!("its {name} needs {least_len}, so it was cut short; --as-is imports it all the same")
            }
            _ => return Ok(()),
        };
        Err(Failure::new(format!("the image has {len} bytes, but {cause}")))
    }

    async fn check_replaceable(
        &self,
        gate: &mut AttestedGateway,
        volume: Volume,
        len: Option<u64>,
        contents: Option<Contents>,
    ) -> Result<Replaced, Failure> {
        let name = &volume.name;
        if !self.shape.fits(&volume, &gate.session) {
            return Err(Failure::usage(format!("volume {name:?} exists, and these options do not match it")));
        }
        if volume.settings.read_only || volume.importing {
            let state =
                if volume.importing { "holds an import that has not finished" } else { "is read-only" };
            return Err(Failure::new(format!("volume {name:?} {state}")));
        }
        len.map_or(Ok(()), |len| self.check_room(len, volume.size))?;
        if let Some(mismatch) = mismatch(&volume, contents).filter(|_| self.shape.small_sectors.is_none()) {
            let own = sector_size(&volume);
            return Err(Failure::new(format!(
                "{mismatch}; import it into a new volume, or give --sector-size {own} if that is meant"
            )));
        }
        let (visit, is_blank) = look_at(gate, &volume).await?;
        if !is_blank && !self.yes && !report::confirm(format_args!("replace all that volume {name:?} holds"))?
        {
            return Err(Failure::new(format!(
                "volume {name:?} holds data, and was left as it is; to replace that, give --yes"
            )));
        }
        Ok(Replaced { volume, visit, is_confirmed: self.yes || !is_blank })
    }

    fn check_room(&self, len: u64, size: u64) -> Result<(), Failure> {
        let (name, needed, size) = (&self.name, Size::new(whole_sectors(len)), Size::new(size));
        match len <= size.bytes() {
            true => Ok(()),
            false => Err(Failure::new(format!(
                "the image needs at least {needed}, but volume {name:?} has {size}; resize it first"
            ))),
        }
    }

    /// Makes the volume that the image goes into.
    async fn begin(
        &self,
        target: &Target,
        gate: &mut AttestedGateway,
        id: VolumeId,
        old: Option<&Volume>,
        len: Option<u64>,
        contents: Option<Contents>,
    ) -> Result<Volume, Failure> {
        let (size, settings, disks) = match old {
            Some(old) => {
                let disks = old
                    .placement
                    .devices()
                    .iter()
                    .filter_map(|id| Some(gate.session.view.device(*id)?.name.clone()));
                (old.size, old.settings, disks.collect())
            }
            None => {
                let needs_small = contents.is_some_and(|it| it.sector_size == Some(512));
                let small_sectors = self.shape.small_sectors.unwrap_or(needs_small);
                (
                    len.map_or(MAX_SECTORS * SECTOR, whole_sectors),
                    Settings { small_sectors, ..self.shape.settings(false) },
                    manage::disks_for(target, &gate.session, &self.shape).await?,
                )
            }
        };
        let stem = &self.name.as_str()[..self.name.as_str().floor_char_boundary(200)];
        let name: Name = format!("{stem}.import-{:.8}", id.to_string()).parse()?;
        let changes = [
            Change::CreateVolume { id, name: name.clone(), size, settings, disks },
            Change::BeginImport { volume: id, replaces: old.map(|it| it.id) },
            manage::attach_unasked(id, gate.key()),
        ];
        gate.session.apply(changes).await?;
        gate.session.volume(&name)
    }

    /// Copies and flushes the image. Returns its length, and how much of that is not zeroes.
    async fn copy(
        &self,
        gate: &AttestedGateway,
        mut image: Image,
        part: &Volume,
        visit: u64,
    ) -> Result<(u64, u64), Failure> {
        let send = async |extents, flush| {
            let request = ImportRequest { volume_id: part.id.to_string(), visit, extents, flush };
            answer(WHILE_ALIVE, gate.gateway.client().import(request)).await
        };
        let (bar, mut copied) = (report::progress(self.name.as_str(), image.len.unwrap_or_default())?, 0);
        if image.len.is_none() {
            bar.set_style(indicatif::ProgressStyle::with_template(
                "{msg} {binary_bytes}, {binary_bytes_per_sec}",
            )?);
        }
        loop {
            // A slow source must not keep this thread from answering the gateway's pings.
            let next;
            (next, image) = tokio::task::spawn_blocking(move || (image.next_data(), image)).await?;
            let Some((offset, data)) = next.map_err(|error| self.unreadable(error))? else { break };
            if self.length.is_some_and(|length| image.position > length.bytes()) {
                return Err(Failure::new("the image is longer than --length says"));
            }
            self.check_room(image.position, part.size)?;
            let extents: Vec<_> = nonzero_runs(offset, &data)
                .map(|(offset, run)| Extent { offset, data: run.into() })
                .collect();
            copied += extents.iter().map(|extent| extent.data.len() as u64).sum::<u64>();
            if !extents.is_empty() {
                send(extents, false).await?;
            }
            bar.set_position(image.position);
        }
        send(Vec::new(), true).await?;
        Ok((image.position, copied))
    }

    /// Stops the volume that is replaced, unless it was used meanwhile. Returns the changes that finish the import.
    async fn prepare_finish(
        &self,
        target: &Target,
        gate: &mut AttestedGateway,
        part: &Volume,
        old: Option<&Replaced>,
        len: u64,
    ) -> Result<Vec<Change>, Failure> {
        let (volume, size) = (part.id, whole_sectors(len));
        let Some(Replaced { volume: old, visit, is_confirmed }) = old else {
            let finish = Change::FinishImport {
                volume,
                name: self.name.clone(),
                size,
                replaces: None,
                attachment: None,
            };
            return Ok([finish]
                .into_iter()
                .chain(manage::attachment_at_home(target, &gate.session, volume, &self.shape)?)
                .collect());
        };
        let now = gate.session.broker.view().await?.volume(old.id).cloned();
        let now = now.ok_or_else(|| Failure::new("the volume was deleted or replaced meanwhile"))?;
        let attachment = old.attachments.first().map(|it| it.id);
        if !now.attachments.iter().map(|it| it.id).eq(attachment) {
            return Err(Failure::new("the volume was attached or detached meanwhile"));
        }
        if attachment.is_some() {
            let request = DetachRequest { volume_id: old.id.to_string(), force: false, visit: Some(*visit) };
            answer(WHILE_ALIVE, gate.gateway.client().detach(request)).await?;
        } else if !is_confirmed && !look_at(gate, &now).await?.1 {
            return Err(Failure::new("the volume was written to meanwhile"));
        }
        Ok(vec![Change::FinishImport {
            volume,
            name: old.name.clone(),
            size,
            replaces: Some(old.id),
            attachment,
        }])
    }

    /// Where this fails, the gateway does the same by itself soon afterwards.
    async fn abandon(
        &self,
        gate: &AttestedGateway,
        id: VolumeId,
        old: Option<&Replaced>,
        failure: Failure,
    ) -> Failure {
        drop(gate.session.broker.apply([Change::AbandonImport { volume: id }]).await);
        drop(gate.gateway.refresh().await);
        let outcome = if old.is_some() { "left as it was" } else { "not made" };
        failure.context(format!("nothing was imported, and volume {:?} was {outcome}", self.name))
    }

    /// Waits until the imported volume is served, if it is to be, and says what its user needs to know.
    async fn conclude(gate: &AttestedGateway, volume: &Volume, len: u64, contents: Option<Contents>) {
        drop(gate.gateway.refresh().await);
        if volume.attachment_to(gate.key()).is_some()
            && let Err(failure) = gate.open(volume, false).await
        {
            announce(format_args!("warning: it is not served yet: {failure}"));
        }
        if let Some(mismatch) = mismatch(volume, contents) {
            announce(format_args!("warning: {mismatch}"));
        } else if let Some(Contents { name, sector_size: Some(size), .. }) = contents {
            announce(format_args!("note: it has {size}-byte sectors, as the image's {name} needs"));
        }
        if volume.size > len && contents.is_some_and(|it| it.name == "GPT") {
            let padding = Size::new(volume.size - len);
            announce(format_args!(
                "note: the volume is larger by {padding}; `sgdisk -e` moves the GPT's second copy to its end"
            ));
        }
        if gate.session.broker.unsaved_volumes().await.is_ok_and(|unsaved| unsaved.contains(&volume.id)) {
            announce("warning: it has a new key, which is in no backup; make one with `hazelctl backup`");
        }
    }

    fn not_raw(&self, Wrapping { name, remedy }: Wrapping) -> Failure {
        let is_stream = self.image.as_os_str() == STREAM;
        // With a directory, no program takes the path for an option or a protocol.
        let path = std::path::Path::new(".").join(&self.image);
        let file = if is_stream { "FILE".into() } else { report::shell_word(path) };
        let advice = match remedy {
            Remedy::Convert(format) => {
                format!("Convert it with `qemu-img convert -f {format} -O raw {file} image.raw`")
            }
            Remedy::Decompress(command) => {
                format!(
                    "Use `{command} {file} | hazelctl volume import {} -`",
                    report::shell_word(self.name.as_str())
                )
            }
            Remedy::Extract(command) => format!("Take the image out of it with `{command} {file}`"),
        };
        Failure::new(format!(
            "{} is {name}, and a volume needs a raw image. {advice}, or give --as-is to import these very bytes",
            self.source()
        ))
    }

    fn source(&self) -> String {
        if self.image.as_os_str() == STREAM { "standard input".into() } else { format!("{:?}", self.image) }
    }

    fn unreadable(&self, error: std::io::Error) -> Failure {
        Failure::new(error).context(format!("cannot read the image from {}", self.source()))
    }
}

/// Refuses a volume that a host or another gateway could write to. Returns its visit, and whether it is blank.
async fn look_at(gate: &mut AttestedGateway, volume: &Volume) -> Result<(u64, bool), Failure> {
    gate.borrow(volume, async |gate, _, opened| {
        let status = gate.gateway.status_of(volume, false).await?;
        if let Some(host) = status.as_ref().and_then(|it| it.hosts.first()) {
            return Err(Failure::new(format!(
                "volume {:?} is in use by host {host:?}; disconnect that first",
                volume.name
            )));
        }
        Ok((opened.visit, status.is_some_and(|it| it.problem.is_none() && it.allocated == 0)))
    })
    .await
}

fn whole_sectors(len: u64) -> u64 {
    len.div_ceil(SECTOR).saturating_mul(SECTOR)
}

fn sector_size(volume: &Volume) -> usize {
    if volume.settings.small_sectors { 512 } else { SECTOR_SIZE }
}

fn mismatch(volume: &Volume, contents: Option<Contents>) -> Option<String> {
    let (Contents { name, sector_size: needed, .. }, own) = (contents?, sector_size(volume));
    let needed = needed.filter(|&needed| needed != own)?;
    Some(format!(
        "the image's {name} is for {needed}-byte sectors, so Linux cannot use it on volume {:?}, which has {own}-byte ones",
        volume.name
    ))
}
