//! `hazelctl scrub`: verifies every written sector and all metadata of a running deployment.

use std::time::Duration;

use hazel_catalog::Name;
use hazel_control::Role;
use hazel_control::admin::{Cause, DamagedRange, ScrubRequest, VolumeStatus};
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
    skipped: Vec<Skipped>,
}

/// A volume that could not be checked to its end.
#[derive(Serialize)]
struct Skipped {
    name: String,
    id: String,
    problem: String,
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
    let (mut volumes, mut skipped) = (Vec::new(), Vec::new());
    let is_refused = status.volumes.iter().any(|volume| volume.is_refused);
    for volume in status.volumes {
        let mut scrubbed =
            Scrubbed { name: volume.name.clone(), id: volume.id.clone(), ..Scrubbed::default() };
        let outcome = scrubbed.scrub(&gateway, volume, rate).await;
        if let Err(failure) = &outcome {
            skipped.push(Skipped {
                name: scrubbed.name.clone(),
                id: scrubbed.id.clone(),
                problem: failure.to_string(),
            });
        }
        if outcome.is_ok() || scrubbed.is_damaged() {
            if !json {
                scrubbed.print();
            }
            volumes.push(scrubbed);
        }
    }
    let is_damaged = volumes.iter().any(Scrubbed::is_damaged);
    let skips = skipped.iter().map(|it| format!("cannot scrub volume {:?}: {}", it.name, it.problem));
    let findings: Vec<_> =
        is_damaged.then(|| "the scrub found damage".into()).into_iter().chain(skips).collect();
    if json {
        report::print_json(&Report { clean: findings.is_empty(), volumes, skipped })?;
    }
    match findings.join("; ") {
        findings if findings.is_empty() => Ok(()),
        findings if is_damaged || is_refused => Err(Failure::tampering(findings)),
        findings => Err(Failure::new(findings)),
    }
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
    async fn scrub(&mut self, gateway: &Gateway, volume: VolumeStatus, rate: Size) -> Result<(), Failure> {
        if let Some(problem) = volume.problem {
            return Err(Failure::new(problem));
        }
        let bar = report::progress(&volume.name, volume.allocated)?;
        let (mut next, mut journal_searches) = (Some(0), JOURNAL_SEARCHES);
        while let Some(offset) = next {
            let started = Instant::now();
            let request = ScrubRequest { volume_id: self.id.clone(), offset, journal_searches };
            let step = answer(STEP_TIME, gateway.client().scrub(request)).await?;
            (next, journal_searches) = (step.next_offset, step.journal_searches_left);
            self.checked += step.checked;
            self.damaged_metadata += step.damaged_metadata;
            step.damaged.iter().for_each(|range| self.add(range));
            bar.inc(step.passed);
            tokio::time::sleep_until(
                started + Duration::from_secs_f64(step.checked as f64 / rate.bytes() as f64),
            )
            .await;
        }
        Ok(())
    }

    fn is_damaged(&self) -> bool {
        !self.damaged.is_empty() || self.damaged_metadata > 0
    }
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
