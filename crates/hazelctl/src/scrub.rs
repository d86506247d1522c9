//! `hazelctl scrub`: verifies every written sector and all metadata of a running deployment.

use std::path::Path;
use std::time::Duration;

use hazel_control::admin::{Cause, Client, DamagedRange, ScrubRequest, VolumeStatus};
use hazel_core::SECTOR_SIZE;
use hazel_service::{Failure, Size, announce};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use tokio::time::Instant;

use crate::deployment::Deployment;
use crate::{admin, report};

/// Each search reads the whole journal, so after these, a sector that only it could show stale counts as forged.
const JOURNAL_SEARCHES: u32 = 32;

#[derive(Serialize)]
struct Report {
    clean: bool,
    volumes: Vec<Scrubbed>,
}

#[derive(Default, Serialize)]
struct Scrubbed {
    name: String,
    id: String,
    checked: u64,
    damaged: Vec<Damaged>,
    damaged_metadata: u64,
}

#[derive(Serialize)]
struct Damaged {
    offset: u64,
    length: u64,
    cause: &'static str,
}

pub(crate) async fn run(dir: &Path, rate: Size, json: bool) -> Result<(), Failure> {
    let mut client = admin::client(dir, &Deployment::load(dir)?)?;
    let status = admin::status(&mut client).await;
    let status = status.map_err(|problem| {
        Failure::new(format!("a scrub needs hazel-local, but {problem}; start the deployment first"))
    })?;
    if status.volumes.is_empty() {
        return Err(Failure::new("hazel-local has no volumes yet: it is still waiting for hazel-kbs"));
    }
    let mut volumes = Vec::new();
    for volume in status.volumes {
        let context = format!("cannot scrub volume {:?}", volume.name);
        let scrubbed = scrub(&mut client, volume, rate).await.map_err(|failure| failure.context(context))?;
        if !json {
            scrubbed.print();
        }
        volumes.push(scrubbed);
    }
    let clean = volumes.iter().all(|volume| volume.damaged.is_empty() && volume.damaged_metadata == 0);
    if json {
        report::print_json(&Report { clean, volumes })?;
    }
    if clean { Ok(()) } else { Err(Failure::tampering("the scrub found damage")) }
}

async fn scrub(client: &mut Client, volume: VolumeStatus, rate: Size) -> Result<Scrubbed, Failure> {
    if let Some(problem) = volume.problem {
        return Err(Failure::new(problem));
    }
    let style = ProgressStyle::with_template(
        "{msg} [{wide_bar}] {binary_bytes} of {binary_total_bytes}, {eta} left",
    )?;
    let bar = ProgressBar::new(volume.allocated)
        .with_style(style.progress_chars("=> "))
        .with_message(format!("{:?}", volume.name));
    let mut scrubbed = Scrubbed { name: volume.name, id: volume.id, ..Scrubbed::default() };
    let (mut next, mut journal_searches) = (Some(0), JOURNAL_SEARCHES);
    while let Some(offset) = next {
        let started = Instant::now();
        let request = ScrubRequest { volume_id: scrubbed.id.clone(), offset, journal_searches };
        let step =
            client.scrub(request).await.map_err(|status| Failure::new(admin::explain(&status)))?.into_inner();
        (next, journal_searches) = (step.next_offset, step.journal_searches_left);
        scrubbed.checked += step.checked;
        scrubbed.damaged_metadata += step.damaged_metadata;
        step.damaged.iter().for_each(|range| scrubbed.add(range));
        bar.inc(step.passed);
        tokio::time::sleep_until(
            started + Duration::from_secs_f64(step.checked as f64 / rate.bytes() as f64),
        )
        .await;
    }
    bar.finish_and_clear();
    Ok(scrubbed)
}

pub(crate) fn parse_rate(text: &str) -> Result<Size, Box<dyn std::error::Error + Send + Sync>> {
    let rate: Size = text.trim_end_matches("/s").parse()?;
    if rate.bytes() < SECTOR_SIZE as u64 {
        Err("the rate must be at least 4K a second".into())
    } else {
        Ok(rate)
    }
}

impl Scrubbed {
    fn add(&mut self, range: &DamagedRange) {
        let cause = match range.cause() {
            Cause::Forged => "forged",
            Cause::Stale => "stale",
            Cause::Unreadable => "unreadable",
            Cause::Lost => "lost",
            Cause::Unspecified => "unknown",
        };
        match self.damaged.last_mut() {
            Some(last) if last.cause == cause && last.offset + last.length == range.offset => {
                last.length += range.length
            }
            _ => self.damaged.push(Damaged { offset: range.offset, length: range.length, cause }),
        }
    }

    fn print(&self) {
        let (name, checked, count) = (&self.name, report::bytes(self.checked), self.damaged.len());
        announce(format_args!("volume {name:?}: {checked} checked, {count} damaged range(s)"));
        for Damaged { offset, length, cause } in &self.damaged {
            announce(format_args!("  {cause:<10}  {}", report::range(&(*offset..offset + length))));
        }
        if self.damaged_metadata > 0 {
            let count = self.damaged_metadata;
            announce(format_args!(
                "  {count} block(s) of metadata were damaged; all that memory still held are rewritten"
            ));
        }
    }
}
