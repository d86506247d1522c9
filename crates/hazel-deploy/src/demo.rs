//! Plays the adversary against a real deployment in a temporary directory.
//!
//! It runs `hazelctl up` as a child, talks NVMe/TCP to it, and edits its disk file. Each step is checked, so
//! an attack that got through would end the demo with an error.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use hazel_buf::Buf;
use hazel_core::SECTOR_SIZE;
use hazel_nvmf::host::{self, Controller, IoQueue, Options};
use hazel_nvmf::{Nqn, Status};
use hazel_service::Failure;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::Messages;

const HEALING_TIME: Duration = Duration::from_secs(60);

/// Runs it with this `hazelctl`, and tells of each step.
pub fn demo(hazelctl: &Path, messages: Messages) -> Result<(), Failure> {
    let dir = tempfile::Builder::new().prefix("hazel-demo-").tempdir()?;
    let disk_path = dir.path().join("hazel/disk.img");
    let mut server = Server::start(hazelctl, dir.path())?;
    let (address, nqn) = server.await_ready()?;
    messages.say(format_args!(
        "Hazel serves a volume on {address}. The adversary owns its disk, {disk_path:?}.\n"
    ));
    let disk = File::options().read(true).write(true).open(&disk_path)?;
    let old_disk = on_stage((address, nqn), &disk, messages, async |stage| stage.attack_sectors().await)?;
    server.stop()?;

    disk.write_all_at(&old_disk, 0)?;
    let refusal = Server::start(hazelctl, dir.path())?.await_refusal()?;
    messages.say(format_args!(
        "Roll back  the whole disk, and restart:  refused, with exit status 3\n           {refusal}"
    ));
    heal_mirror(hazelctl, &dir.path().join("mirrored"), messages)?;
    messages.say("\nEvery attack was caught.");
    Ok(())
}

/// Rolls back one of a volume's two disks.
fn heal_mirror(hazelctl: &Path, dir: &Path, messages: Messages) -> Result<(), Failure> {
    std::fs::create_dir(dir)?;
    let ask = |words: &[&str]| {
        let mut command = Command::new(hazelctl);
        command.args(words).current_dir(dir).env("HAZEL_DIR", dir.join("hazel"));
        command.env_remove("HAZEL_BROKER").output()
    };
    let tell = |words: &[&str]| match ask(words)? {
        output if output.status.success() => Ok(()),
        output => Err(Failure::new(String::from_utf8_lossy(&output.stderr).trim().to_owned())),
    };
    let mut server = Server::start(hazelctl, dir)?;
    let (address, nqn) = server.await_ready()?;
    tell(&["disk", "add", "second.img", "--size", "16M"])?;
    tell(&["volume", "set", "default", "--copies", "2"])?;
    messages.say("\nStart anew, with two copies on two disks.\n");
    let disk = File::options().read(true).write(true).open(dir.join("hazel/disk.img"))?;
    let old_disk = on_stage((address, nqn), &disk, messages, async |stage| {
        stage.write(0, "alice has 100").await?;
        let old_disk = stage.copy_disk()?;
        stage.write(0, "alice has 0").await.map(|_| old_disk)
    })?;
    messages.say("Write      \"alice has 100\" and then \"alice has 0\" to sector 0");
    server.stop()?;

    disk.write_all_at(&old_disk, 0)?;
    messages.say("Roll back  the first disk, and restart");
    let mut server = Server::start(hazelctl, dir)?;
    let read = async |stage: &Stage<'_>| stage.expect_text("Read       sector 0:", 0, "alice has 0").await;
    on_stage(server.await_ready()?, &disk, messages, read)?;
    let deadline = Instant::now() + HEALING_TIME;
    while !ask(&["status"])?.status.success() {
        if Instant::now() >= deadline {
            return Err(Failure::new("the disk that was rolled back has not healed"));
        }
        std::thread::sleep(HEALING_TIME / 600);
    }
    messages.say("Wait       with no operator:              the disk is healed, and both copies are current");
    server.stop()
}

/// Connects to a volume for some steps.
fn on_stage<T>(
    (address, nqn): (SocketAddr, Nqn),
    disk: &File,
    messages: Messages,
    steps: impl AsyncFnOnce(&Stage<'_>) -> Result<T, Failure>,
) -> Result<T, Failure> {
    hazel_rt::block_on(async {
        let controller = Controller::connect(address, Options::new(nqn)).await?;
        steps(&Stage { queue: controller.ticket().open(1).await?, disk, messages }).await
    })?
}

struct Server(Child);

impl Server {
    fn start(hazelctl: &Path, dir: &Path) -> Result<Self, Failure> {
        let mut command = Command::new(hazelctl);
        command.arg("up").arg(dir.join("hazel")).arg("--keys").arg(dir);
        command.args(["--size", "16M", "--listen", "127.0.0.1:0"]).env("HAZEL_LOG", "off");
        command.env_remove("HAZEL_BROKER");
        Ok(Self(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?))
    }

    /// The address and name in its `nvme connect` line, unless it ends without one.
    fn connect_line(&mut self) -> Result<Option<(SocketAddr, Nqn)>, Failure> {
        for line in self.0.stdout.take().into_iter().flat_map(|stdout| BufReader::new(stdout).lines()) {
            if let ["nvme", "connect", "-t", _, "-a", _, "-s", port, .., "-n", nqn] =
                line?.split(' ').collect::<Vec<_>>()[..]
            {
                return Ok(Some(((Ipv4Addr::LOCALHOST, port.parse()?).into(), nqn.parse()?)));
            }
        }
        Ok(None)
    }

    fn last_words(&mut self) -> Result<String, Failure> {
        let text = self.0.stderr.take().map(std::io::read_to_string).transpose()?.unwrap_or_default();
        Ok(text.trim().trim_start_matches("hazelctl: ").into())
    }

    fn await_ready(&mut self) -> Result<(SocketAddr, Nqn), Failure> {
        match self.connect_line()? {
            Some(found) => Ok(found),
            None => Err(Failure::new(self.last_words()?).context("Hazel did not start")),
        }
    }

    fn await_refusal(&mut self) -> Result<String, Failure> {
        if self.connect_line()?.is_some() {
            return Err(Failure::new("Hazel started on a disk that was rolled back"));
        }
        let words = self.last_words()?;
        if self.0.wait()?.code() == Some(3) { Ok(words) } else { Err(Failure::new(words)) }
    }

    fn stop(&mut self) -> Result<(), Failure> {
        kill(Pid::from_raw(self.0.id().cast_signed()), Signal::SIGTERM)?;
        if self.0.wait()?.success() { Ok(()) } else { Err(Failure::new(self.last_words()?)) }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Both do nothing if it has ended.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

struct Stage<'a> {
    queue: IoQueue,
    disk: &'a File,
    messages: Messages,
}

/// Where a sector's ciphertext is in the disk file, and what it is.
struct Located {
    offset: u64,
    bytes: Vec<u8>,
}

fn sector_of(text: &str) -> Buf {
    let mut sector = Buf::zeroed(SECTOR_SIZE);
    sector[..text.len()].copy_from_slice(text.as_bytes());
    sector
}

impl Stage<'_> {
    /// Returns an old copy of the whole disk.
    async fn attack_sectors(&self) -> Result<Vec<u8>, Failure> {
        let texts = ["alice has 100", "bob has 5", "carol has 70", "dave has 12"];
        let mut found = Vec::new();
        for (sector, text) in (0..).zip(texts) {
            found.push(self.write(sector, text).await?);
        }
        let old_disk = self.copy_disk()?;
        if old_disk
            .windows(texts[0].len())
            .any(|window| texts.iter().any(|text| window.starts_with(text.as_bytes())))
        {
            return Err(Failure::new("the disk holds plaintext"));
        }
        self.messages.say(format_args!("Write      {texts:?} to sectors 0 to 3"));
        self.messages.say("Search     the disk for that text:       not there");

        self.disk.write_all_at(&[found[1].bytes[100] ^ 1], found[1].offset + 100)?;
        self.expect_refused("Corrupt    one bit of sector 1:", 1..2).await?;

        self.disk.write_all_at(&found[2].bytes, found[3].offset)?;
        self.disk.write_all_at(&found[3].bytes, found[2].offset)?;
        self.expect_refused("Swap       sectors 2 and 3:", 2..4).await?;
        self.expect_text("Read       sector 0, beside them:", 0, texts[0]).await?;

        let newer = self.write(0, "alice has 0").await?;
        self.messages.say("Write      \"alice has 0\" to sector 0");
        self.disk.write_all_at(&found[0].bytes, newer.offset)?;
        self.expect_refused("Replay     the old sector 0:", 0..1).await?;

        self.write(1, "bob has 105").await?;
        self.expect_text("Rewrite    sector 1, and read it:", 1, "bob has 105").await?;
        Ok(old_disk)
    }

    fn copy_disk(&self) -> Result<Vec<u8>, Failure> {
        let mut bytes = vec![0; usize::try_from(self.disk.metadata()?.len())?];
        self.disk.read_exact_at(&mut bytes, 0)?;
        Ok(bytes)
    }

    /// Writes a sector and finds it as an adversary would: of the blocks that change, ciphertext has the fewest zeroes.
    async fn write(&self, sector: u64, text: &str) -> Result<Located, Failure> {
        let mut before = self.copy_disk()?;
        self.queue.write(sector, sector_of(text), true).await?;
        let after = self.copy_disk()?;
        before.resize(after.len(), 0);
        let changed = before
            .chunks(SECTOR_SIZE)
            .zip(after.chunks(SECTOR_SIZE))
            .enumerate()
            .filter(|(_, (old, new))| old != new);
        let changed = changed
            .min_by_key(|(_, (_, new))| new.iter().filter(|&&byte| byte == 0).count())
            .map(|(at, _)| at);
        let offset = changed.ok_or_else(|| Failure::new("a write did not change the disk"))? * SECTOR_SIZE;
        Ok(Located { offset: offset as u64, bytes: after[offset..offset + SECTOR_SIZE].into() })
    }

    async fn expect_refused(&self, attack: &str, sectors: std::ops::Range<u64>) -> Result<(), Failure> {
        for sector in sectors {
            match self.queue.read(sector, 1).await {
                Err(host::Error::Failed(Status::UNRECOVERED_READ_ERROR)) => {}
                Err(other) => return Err(other.into()),
                Ok(_) => return Err(Failure::new(format!("sector {sector} was read after an attack on it"))),
            }
        }
        self.messages.say(format_args!("{attack:<41}refused, with an NVMe media error"));
        Ok(())
    }

    async fn expect_text(&self, action: &str, sector: u64, text: &str) -> Result<(), Failure> {
        if *self.queue.read(sector, 1).await? != *sector_of(text) {
            return Err(Failure::new(format!("sector {sector} does not hold what was written")));
        }
        self.messages.say(format_args!("{action:<41}{text:?}"));
        Ok(())
    }
}
