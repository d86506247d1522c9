//! `hazelctl volume import`: a raw image into a volume. Holes and sectors of zeroes take no space there.

use std::path::PathBuf;

use bytes::Bytes;
use clap::Args;
use futures_util::stream::FuturesUnordered;
use futures_util::{Stream, TryStreamExt};
use hazel_catalog::{Name, Refusal, Settings, Tenant, Volume};
use hazel_client::{ImportTarget, ImportWriter, Replaced};
use hazel_control::Role;
use hazel_control::admin::Extent;
use hazel_core::{MAX_SECTORS, SECTOR_SIZE};
use hazel_deploy::{Session, Target};
use hazel_service::{Failure, Size};
use tokio::task::JoinHandle;

use super::image::Image;
use super::recognise::{Contents, Remedy, Wrapping};
use super::sparse::nonzero_runs;
use super::{STREAM, Shape, identify, recognise};
use crate::output::say;
use crate::{output, report};

const SECTOR: u64 = SECTOR_SIZE as u64;
const WRITES_AT_ONCE: usize = 3;

/// An image's next data with its offset, or none at its end.
type NextData = std::io::Result<Option<(u64, Vec<u8>)>>;

/// A slow source must not keep this thread from answering the gateway's pings.
fn read_next(mut image: Image) -> JoinHandle<(NextData, Image)> {
    tokio::task::spawn_blocking(move || (image.next_data(), image))
}

/// Keeps the writes going until `other` is ready, unless one of them fails.
async fn while_writing<T>(
    writes: &mut (impl Stream<Item = Result<(), Failure>> + Unpin),
    other: impl Future<Output = T>,
) -> Result<T, Failure> {
    let writing = async {
        writes.try_collect::<()>().await?;
        std::future::pending().await
    };
    futures_lite::future::or(writing, async { Ok(other.await) }).await
}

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

        let mut session = target.session(&[Role::Tenant]).await?;
        let (destination, room) = match session.volume(&self.name) {
            Ok(old) => (
                ImportTarget::Existing(
                    self.check_replaceable(&mut session, &old, len, contents).await?.into(),
                ),
                Room::Volume(old.size),
            ),
            Err(_) => {
                let small_sectors = self
                    .shape
                    .small_sectors
                    .unwrap_or(contents.is_some_and(|it| it.sector_size == Some(512)));
                let (settings, room) =
                    (Settings { small_sectors, ..self.shape.settings(false) }, Room::for_new(&session, len));
                let new = self
                    .shape
                    .placing
                    .plan(target, &session, self.name.clone(), room.size(), settings)
                    .await?;
                (ImportTarget::New(new), room)
            }
        };
        let (mut gateway, mut len, mut copied) = (session.attest().await?, 0, 0);
        let fill = async |writer: &ImportWriter| {
            (len, copied) = self.copy(writer, image, room).await?;
            self.check_whole(len, contents).map(|()| len)
        };
        let id = gateway.import(&destination, fill).await?;
        output::set("copied", copied);
        let (source, name, copied) = (self.source(), &self.name, report::bytes(copied));
        say(format_args!("imported {source} into volume {name:?}: {copied} of data"));
        if let Some(volume) = gateway.client.broker.view().await.unwrap_or_default().volume(id) {
            identify(volume);
            if let Err(failure) = gateway.await_service(volume).await {
                say(format_args!("warning: it is not served yet: {failure}"));
            }
            Self::advise(&session, volume, len, contents).await;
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
        session: &mut Session,
        volume: &Volume,
        len: Option<u64>,
        contents: Option<Contents>,
    ) -> Result<Replaced, Failure> {
        let name = &volume.name;
        if !self.shape.fits(volume, session) {
            return Err(Failure::usage(format!("volume {name:?} exists, and these options do not match it")));
        }
        if volume.settings.read_only || volume.importing {
            let state =
                if volume.importing { "holds an import that has not finished" } else { "is read-only" };
            return Err(Failure::new(format!("{} {name:?} {state}", volume.kind())));
        }
        len.map_or(Ok(()), |len| self.check_room(len, Room::Volume(volume.size)))?;
        if let Some(mismatch) = mismatch(volume, contents).filter(|_| self.shape.small_sectors.is_none()) {
            let own = sector_size(volume);
            return Err(Failure::new(format!(
                "{mismatch}; import it into a new volume, or give --sector-size {own} if that is meant"
            )));
        }
        let (mut replaced, is_blank) = session.attest().await?.inspect(volume).await?;
        if !is_blank && !self.yes && !report::confirm(format_args!("replace all that volume {name:?} holds"))?
        {
            return Err(Failure::new(format!(
                "volume {name:?} holds data, and was left as it is; to replace that, give --yes"
            )));
        }
        replaced.may_lose_data = self.yes || !is_blank;
        Ok(replaced)
    }

    fn check_room(&self, len: u64, room: Room) -> Result<(), Failure> {
        let (name, needed, size) = (&self.name, Size::new(whole_sectors(len)), Size::new(room.size()));
        let cause = match room {
            _ if len <= room.size() => return Ok(()),
            Room::Volume(_) => format!("volume {name:?} has {size}; resize it first"),
            Room::Quota(_) => format!("the tenant's quota leaves only {size}"),
        };
        Err(Refusal::no_space(format!("the image needs at least {needed}, but {cause}")).into())
    }

    /// Copies the image. Returns its length, and how much of that is not zeroes.
    async fn copy(&self, writer: &ImportWriter, mut image: Image, room: Room) -> Result<(u64, u64), Failure> {
        let (bar, mut copied) = (report::progress(self.name.as_str(), image.len.unwrap_or_default())?, 0);
        if image.len.is_none() {
            bar.set_style(indicatif::ProgressStyle::with_template(
                "{msg} {binary_bytes}, {binary_bytes_per_sec}",
            )?);
        }
        // A read of a stream may never end, so none may be under way when a write fails.
        let at_once = if image.len.is_some() { WRITES_AT_ONCE } else { 1 };
        let (mut writes, mut reading) = (FuturesUnordered::new(), read_next(image));
        let len = loop {
            let next;
            (next, image) = while_writing(&mut writes, reading).await??;
            let Some((offset, data)) = next.map_err(|error| self.unreadable(error))? else {
                break image.position;
            };
            if self.length.is_some_and(|length| image.position > length.bytes()) {
                return Err(Failure::new("the image is longer than --length says"));
            }
            self.check_room(image.position, room)?;
            let data = Bytes::from(data);
            let extent = |(offset, run)| Extent { offset, data: data.slice_ref(run) };
            let extents: Vec<_> = nonzero_runs(offset, &data).map(extent).collect();
            copied += extents.iter().map(|extent| extent.data.len() as u64).sum::<u64>();
            writes.push(writer.write(extents));
            while writes.len() >= at_once {
                writes.try_next().await?;
            }
            bar.set_position(image.position);
            reading = read_next(image);
        };
        writes.try_collect().await.map(|()| (len, copied))
    }

    /// Says what the user of an imported volume needs to know.
    async fn advise(session: &Session, volume: &Volume, len: u64, contents: Option<Contents>) {
        if let Some(mismatch) = mismatch(volume, contents) {
            say(format_args!("warning: {mismatch}"));
        } else if let Some(Contents { name, sector_size: Some(size), .. }) = contents {
            say(format_args!("note: it has {size}-byte sectors, as the image's {name} needs"));
        }
        if volume.size > len && contents.is_some_and(|it| it.name == "GPT") {
            let padding = Size::new(volume.size - len);
            say(format_args!(
                "note: the volume is larger by {padding}; `sgdisk -e` moves the GPT's second copy to its end"
            ));
        }
        super::warn_of_new_key(session, volume).await;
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

/// What bounds an image's length.
#[derive(Clone, Copy)]
enum Room {
    Volume(u64),
    Quota(u64),
}

impl Room {
    /// An image of unknown length gets as large a volume as there can be, until it has ended.
    fn for_new(session: &Session, len: Option<u64>) -> Self {
        let left =
            |tenant: &Tenant| Some(tenant.quota?.saturating_sub(tenant.provisioned(&session.view.volumes)));
        match (len, session.tenant().and_then(left)) {
            (None, Some(left)) => Self::Quota((left / SECTOR).clamp(1, MAX_SECTORS) * SECTOR),
            _ => Self::Volume(len.map_or(MAX_SECTORS * SECTOR, whole_sectors)),
        }
    }

    fn size(self) -> u64 {
        let (Self::Volume(size) | Self::Quota(size)) = self;
        size
    }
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
