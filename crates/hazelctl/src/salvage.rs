//! `hazelctl salvage`: the way back for a disk that is refused. It shows first, and changes only when told to.

use std::io::{IsTerminal, Write};
use std::ops::Range;
use std::path::Path;
use std::time::SystemTime;

use hazel_core::{Protection, SECTOR_SIZE, SoftwareCipher};
use hazel_kbs::Snapshot;
use hazel_local::KeyRing;
use hazel_remote::Examined;
use hazel_service::{Failure, announce};
use hazel_store::{Salvaged, Verdict};
use serde::Serialize;

use crate::deployment::{self, Deployment};
use crate::report;

const SECTOR: u64 = SECTOR_SIZE as u64;
/// The text report lists this many ranges of each kind. JSON has them all.
const SHOWN_RANGES: usize = 20;

#[derive(Serialize)]
struct Report {
    /// Why the disk cannot be proved fresh.
    problem: Option<String>,
    volumes: Vec<Volume>,
    needed: bool,
    salvaged: bool,
}

#[derive(Serialize)]
struct Volume {
    name: String,
    id: String,
    /// Absent for an unprotected volume, which has nothing to check.
    authentic: Option<u64>,
    rescued: Vec<Span>,
    lost: Vec<Span>,
}

#[derive(Serialize)]
struct Span {
    offset: u64,
    length: u64,
}

pub(crate) fn run(dir: &Path, confirmed: bool, json: bool) -> Result<(), Failure> {
    hazel_service::harden()?;
    let deployment = Deployment::load(dir)?;
    let _lock = deployment::lock(dir)?;
    let report = hazel_rt::block_on(salvage(&deployment, confirmed, json))??;
    if json {
        report::print_json(&report)?;
    }
    if report.needed && !report.salvaged {
        return Err(Failure::tampering(
            "nothing was changed; to salvage the disk as shown, run this again with --yes",
        ));
    }
    if !json {
        announce(if report.salvaged {
            "The disk is salvaged and can be started. Check its file systems before use."
        } else {
            "There is nothing to salvage."
        });
    }
    Ok(())
}

async fn salvage(deployment: &Deployment, confirmed: bool, json: bool) -> Result<Report, Failure> {
    let (broker, device) = (Snapshot::read(&deployment.kbs)?, deployment.first_volume()?.device);
    let secret =
        broker.anchor_secret(device).ok_or_else(|| Failure::new("the broker does not know the disk"))?;
    let mut examined = Examined::examine(&deployment.remote, device, secret).await?;
    let mut volumes = Vec::new();
    for volume in broker.volumes() {
        let mut found = None;
        if let Some(keys) = broker.keys(volume.id).filter(|_| volume.protection != Protection::None) {
            let ring = KeyRing::new(SoftwareCipher::default(), keys);
            let checked = examined
                .salvage
                .check_volume(volume.id, async |sector, seal, data| ring.opens(sector, seal, data).await);
            found = Some(
                checked
                    .await
                    .ok_or_else(|| Failure::new(format!("the disk has no volume {:?}", volume.name)))?,
            );
        }
        volumes.push(Volume::new(volume, found));
    }
    let problem = match examined.salvage.verdict() {
        Verdict::Fresh => None,
        Verdict::Refused(refusal) => Some(refusal.to_string()),
        Verdict::AnchorIsOlder => Some("its anchor is an older copy".into()),
        Verdict::AnchorIsLost => Some("its anchor is missing or damaged".into()),
    };
    let mut report = Report { problem, volumes, needed: examined.salvage.is_needed(), salvaged: false };
    if !json {
        report.print();
    }
    if report.needed && (confirmed || (!json && ask()?)) {
        examined.commit(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()).await?;
        report.salvaged = true;
    }
    Ok(report)
}

/// Only a person at a terminal is asked. A script has to say `--yes`.
fn ask() -> std::io::Result<bool> {
    let mut answer = String::new();
    if std::io::stdin().is_terminal() {
        write!(std::io::stderr(), "Type yes to accept this state as the latest: ")?;
        std::io::stdin().read_line(&mut answer)?;
    }
    Ok(answer.trim().eq_ignore_ascii_case("yes"))
}

impl Volume {
    fn new(volume: hazel_control::Volume, found: Option<Salvaged>) -> Self {
        let span = |sectors: Range<u64>| Span {
            offset: sectors.start * SECTOR,
            length: (sectors.end - sectors.start) * SECTOR,
        };
        let spans = |ranges: Vec<_>| ranges.into_iter().map(span).collect();
        let authentic = found.as_ref().map(|found| found.authentic * SECTOR);
        let Salvaged { rescued, lost, .. } = found.unwrap_or_default();
        Self {
            name: volume.name,
            id: volume.id.to_string(),
            authentic,
            rescued: spans(rescued),
            lost: spans(lost),
        }
    }
}

impl Report {
    fn print(&self) {
        match &self.problem {
            None => announce("The disk matches its anchor, so it is the latest."),
            Some(problem) => announce(format_args!(
                "The disk cannot be proved fresh: {problem}.\nAny sector may be older than its last write, or read as zeroes although it was written."
            )),
        }
        for Volume { name, authentic, rescued, lost, .. } in &self.volumes {
            let Some(authentic) = authentic else {
                announce(format_args!(
                    "volume {name:?} has no protection, so nothing in it can be authenticated"
                ));
                continue;
            };
            announce(format_args!("volume {name:?}: {} are authentic", report::bytes(*authentic)));
            print_spans("are authentic, but may be older than the rest", rescued);
            print_spans("cannot be authenticated, and are lost until rewritten", lost);
        }
        if self.needed {
            announce(
                "Salvaging replaces the anchor for good, so a newer copy of the disk would then be refused.",
            );
        }
    }
}

fn print_spans(meaning: &str, spans: &[Span]) {
    announce(format_args!("  {} {meaning}", report::bytes(spans.iter().map(|span| span.length).sum())));
    for Span { offset, length } in spans.iter().take(SHOWN_RANGES) {
        announce(format_args!("    {}", report::range(&(*offset..offset + length))));
    }
    if spans.len() > SHOWN_RANGES {
        announce(format_args!("    and {} more ranges, which --json lists", spans.len() - SHOWN_RANGES));
    }
}
