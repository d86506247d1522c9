//! `hazelctl volume export`: a volume into a new raw image, or to standard output.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use hazel_catalog::{Name, Refusal, Volume};
use hazel_client::AttestedGateway;
use hazel_control::Role;
use hazel_control::admin::{ExportResponse, Extent, Gap};
use hazel_deploy::Target;
use hazel_service::{Failure, files};
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, PosixFadviseAdvice, posix_fadvise};
use nix::unistd::linkat;
use parking_lot::Mutex;

use super::sparse::nonzero_runs;
use super::{STREAM, find};
use crate::output::say;
use crate::{output, report};

/// How far behind the image's end its pages are expected to have reached the disk.
const CACHED_BYTES: u64 = 64 << 20;

#[derive(Args)]
pub(crate) struct Export {
    name: Name,
    /// A file that does not exist yet, or - for standard output
    image: PathBuf,
    /// Put zeroes in place of damaged sectors, list them, and exit with 3 if there were any
    #[arg(long)]
    skip_damaged: bool,
}

/// What an export has met.
#[derive(Default)]
struct Tally {
    copied: u64,
    gaps: Vec<Gap>,
}

impl Tally {
    fn add_gap(&mut self, gap: Gap) {
        match self.gaps.last_mut() {
            Some(last) if last.cause == gap.cause && last.offset + last.length == gap.offset => {
                last.length += gap.length
            }
            _ => self.gaps.push(gap),
        }
    }
}

fn describe(Gap { offset, length, cause }: &Gap) -> String {
    format!("{}: {}", report::range(&(*offset..offset + length)), report::plain(cause))
}

impl Export {
    pub(super) async fn run(&self, target: &Target) -> Result<(), Failure> {
        hazel_service::harden()?;
        let (Self { name, image: path, .. }, is_stream) = (self, self.is_stream());
        if is_stream && io::stdout().is_terminal() {
            return Err(Failure::usage("an image is not for a terminal; name a file, or use a pipe"));
        }
        if is_stream {
            output::take_stdout();
        } else if path.symlink_metadata().is_ok() {
            return Err(
                Refusal::exists(format!("{path:?} exists, and an export never overwrites a file")).into()
            );
        }
        let (mut session, volume) = find(target, &[Role::Tenant], name).await?;
        hazel_client::check_exportable(&volume)?;
        let sink = if is_stream { Sink::standard_output() } else { Sink::file(path, volume.size) };
        let sink = sink.map_err(|error| self.unwritable(error))?;
        let (sink, Tally { copied, gaps }) = self.copy(&mut session.attest().await?, &volume, sink).await?;
        sink.finish(volume.size).map_err(|error| self.unwritable(error))?;

        output::set("copied", copied);
        let (place, copied) = (self.place(), report::bytes(copied));
        say(format!("exported {} {name:?} to {place}, as plaintext: {copied} of data", volume.kind()));
        gaps.iter().for_each(|gap| say(format!("  damaged  {}", describe(gap))));
        match gaps.iter().map(|gap| gap.length).sum() {
            0 => Ok(()),
            lost => Err(Failure::tampering(format!(
                "the image is not whole: it has zeroes in place of {} that are damaged",
                report::bytes(lost)
            ))),
        }
    }

    async fn copy(
        &self,
        gateway: &mut AttestedGateway<'_>,
        volume: &Volume,
        sink: Sink,
    ) -> Result<(Sink, Tally), Failure> {
        let (bar, mut tally) = (report::progress(self.name.as_str(), volume.size)?, Tally::default());
        let sink = Arc::new(Mutex::new(sink));
        let take = async |ExportResponse { extents, gaps, next_offset, .. }| {
            if let Some(gap) = gaps.first().filter(|_| !self.skip_damaged) {
                let cause = format!("{}; --skip-damaged exports all that is not damaged", describe(gap));
                return Err(
                    Failure::tampering(cause).context(format!("cannot export volume {:?}", self.name))
                );
            }
            gaps.into_iter().for_each(|gap| tally.add_gap(gap));
            // A slow reader must not keep this thread from answering the gateway's pings.
            let sink = sink.clone();
            let written = tokio::task::spawn_blocking(move || sink.lock().write(&extents));
            tally.copied += written.await?.map_err(|error| self.unwritable(error))?;
            bar.set_position(next_offset.unwrap_or(volume.size));
            Ok(())
        };
        gateway.export(volume, take).await?;
        Ok((Arc::into_inner(sink).expect("each write has ended").into_inner(), tally))
    }

    fn is_stream(&self) -> bool {
        self.image.as_os_str() == STREAM
    }

    fn place(&self) -> String {
        if self.is_stream() { "standard output".into() } else { format!("{:?}", self.image) }
    }

    fn unwritable(&self, error: io::Error) -> Failure {
        Failure::new(error).context(format!("cannot write the image to {}", self.place()))
    }
}

/// Where an image goes. Until it is finished, it cannot be taken for a whole one.
enum Sink {
    /// It gets its name only once it is whole.
    File {
        file: File,
        path: PathBuf,
        /// Only where the file system cannot do without, since a kill leaves such a file, and its plaintext, behind.
        temporary_name: Option<tempfile::TempPath>,
    },
    /// It is shorter than the volume until then, unless the volume's last sector has been written.
    Stream { out: File, position: u64 },
}

impl Sink {
    fn standard_output() -> io::Result<Self> {
        Ok(Self::Stream { out: io::stdout().as_fd().try_clone_to_owned()?.into(), position: 0 })
    }

    fn file(path: &Path, size: u64) -> io::Result<Self> {
        let dir = std::path::absolute(path)?.with_file_name(".");
        let unnamed =
            File::options().write(true).mode(0o600).custom_flags(OFlag::O_TMPFILE.bits()).open(&dir);
        let (file, temporary_name) = match unnamed {
            Ok(file) => (file, None),
            Err(_) => {
                let named =
                    tempfile::Builder::new().prefix("hazel-export-").suffix(".partial").tempfile_in(dir);
                named.map(|it| it.into_parts()).map(|(file, name)| (file, Some(name)))?
            }
        };
        // This shows early whether the file system takes a file of that size.
        file.set_len(size)?;
        Ok(Self::File { file, path: path.into(), temporary_name })
    }

    /// Returns how much of the extents is not zeroes.
    fn write(&mut self, extents: &[Extent]) -> io::Result<u64> {
        let mut written = 0;
        for (offset, run) in extents.iter().flat_map(|extent| nonzero_runs(extent.offset, &extent.data)) {
            match self {
                Self::File { file, .. } => file.write_all_at(run, offset)?,
                Self::Stream { out, position } => {
                    write_zeroes(out, *position, offset)?;
                    out.write_all(run)?;
                    *position = offset + run.len() as u64;
                }
            }
            written += run.len() as u64;
        }
        if let (Self::File { file, .. }, Some(last)) = (self, extents.last()) {
            // This starts to write what is new, and frees what has been written, so the last sync has little to do.
            let start = last.offset.saturating_sub(CACHED_BYTES).cast_signed();
            posix_fadvise(&*file, start, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
        }
        Ok(written)
    }

    fn finish(self, size: u64) -> io::Result<()> {
        match self {
            Self::Stream { mut out, position } => {
                write_zeroes(&mut out, position, size)?;
                // A file that the shell has opened may report a failed write only now.
                if out.metadata()?.is_file() { out.sync_all() } else { Ok(()) }
            }
            Self::File { file, path, temporary_name } => {
                file.sync_all()?;
                match temporary_name {
                    Some(name) => name.persist_noclobber(&path)?,
                    None => {
                        let open = format!("/proc/self/fd/{}", file.as_raw_fd());
                        linkat(AT_FDCWD, open.as_str(), AT_FDCWD, &path, AtFlags::AT_SYMLINK_FOLLOW)?;
                    }
                }
                files::sync_parent(&path)
            }
        }
    }
}

fn write_zeroes(out: &mut File, from: u64, to: u64) -> io::Result<()> {
    let len =
        to.checked_sub(from).ok_or_else(|| io::Error::other("the gateway has sent a part out of order"))?;
    io::copy(&mut io::Read::take(io::repeat(0), len), out).map(drop)
}
