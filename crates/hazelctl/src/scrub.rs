//! `hazelctl scrub`: verifies every written sector and all metadata of a running deployment.

use std::time::Duration;

use hazel_control::admin::{Cause, DamagedRange, ScrubRequest, VolumeStatus};
use hazel_control::{Name, Role};
use hazel_core::SECTOR_SIZE;
use hazel_service::{Failure, Size, announce};
use serde::Serialize;
use tokio::time::Instant;

use crate::report;
use crate::services::{Gateway, answer};
use crate::session::Target;

/// Each search reads the whole journal, so after these, a sector that only it could show stale counts as forged.
const JOURNAL_SEARCHES: u32 = 32;
/// The last step reads all of a disk's metadata.
const STEP_TIME: Duration = Duration::from_secs(3600);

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

pub(crate) async fn run(target: &Target, only: Option<&Name>, rate: Size, json: bool) -> Result<(), Failure> {
    let gateway = Gateway::needed(target, &crate::status::operator(target, Role::Local)?)?;
    let status = gateway.status(false).await;
    let mut status = status.map_err(|problem| {
        Failure::new(format!("a scrub needs hazel-local, but {problem}; start the deployment first"))
    })?;
    status
        .volumes
        .retain(|volume| only.is_none_or(|name| [&*volume.name, &*volume.id].contains(&name.as_str())));
    if status.volumes.is_empty() {
        let which = only.map(|name| format!(" {name:?}")).unwrap_or_default();
        return Err(Failure::new(format!(
            "hazel-local has no volume{which} to scrub; only attached ones can be"
        )));
    }
    let mut volumes = Vec::new();
    for volume in status.volumes {
        let context = format!("cannot scrub volume {:?}", volume.name);
        let scrubbed = scrub(&gateway, volume, rate).await.map_err(|failure| failure.context(context))?;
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

async fn scrub(gateway: &Gateway, volume: VolumeStatus, rate: Size) -> Result<Scrubbed, Failure> {
    if let Some(problem) = volume.problem {
        return Err(Failure::new(problem));
    }
    let bar = report::progress(&volume.name, volume.allocated)?;
    let mut scrubbed = Scrubbed { name: volume.name, id: volume.id, ..Scrubbed::default() };
    let (mut next, mut journal_searches) = (Some(0), JOURNAL_SEARCHES);
    while let Some(offset) = next {
        let started = Instant::now();
        let request = ScrubRequest { volume_id: scrubbed.id.clone(), offset, journal_searches };
        let step = answer(STEP_TIME, gateway.client().scrub(request)).await?;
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
            Cause::NoKey => "keyless",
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
