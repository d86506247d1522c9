//! `hazelctl scrub`: verifies every written sector and all metadata of a running deployment.

use std::num::NonZero;

use hazel_catalog::Name;
use hazel_client::{Damaged, ScrubReport, Scrubbed, Skipped};
use hazel_core::SECTOR_SIZE;
use hazel_deploy::Target;
use hazel_service::{Failure, OrLog, Size};
use serde::Serialize;

use crate::output::say;
use crate::{output, report};

#[derive(Serialize)]
struct Report {
    clean: bool,
    volumes: Vec<Scrubbed>,
    skipped: Vec<Skipped>,
}

pub(crate) async fn run(target: &Target, only: Option<&Name>, rate: NonZero<u64>) -> Result<(), Failure> {
    let (gateway, json) = (target.operators_gateway()?, output::is_json());
    let session = target.operators_session().await.or_log("ask the broker").filter(|it| it.silence.is_none());
    let progress =
        |name: &str, bytes| report::progress(name, bytes).map(|bar| move |done| bar.set_position(done));
    let ScrubReport { volumes, skipped, is_refused } =
        gateway.scrub(session.as_deref(), only, rate, progress).await?;
    if !json {
        volumes.iter().for_each(print);
        session.is_none().then(|| say("warning: the broker cannot be asked, so no snapshot was checked"));
    }
    let is_damaged = volumes.iter().any(Scrubbed::is_damaged);
    let skips = skipped.iter().map(|it| format!("cannot scrub volume {:?}: {}", it.name, it.problem));
    let findings: Vec<_> =
        is_damaged.then(|| "the scrub found damage".into()).into_iter().chain(skips).collect();
    if json {
        output::print_json(&Report { clean: findings.is_empty(), volumes, skipped })?;
    }
    match findings.join("; ") {
        findings if findings.is_empty() => Ok(()),
        findings if is_damaged || is_refused => Err(Failure::tampering(findings)),
        findings => Err(Failure::new(findings)),
    }
}

pub(crate) fn parse_rate(text: &str) -> Result<NonZero<u64>, Box<dyn std::error::Error + Send + Sync>> {
    let rate = NonZero::new(text.trim_end_matches("/s").parse::<Size>()?.bytes());
    Ok(rate.filter(|rate| rate.get() >= SECTOR_SIZE as u64).ok_or("the rate must be at least 4K a second")?)
}

fn print(Scrubbed { name, snapshot, checked, damaged, damaged_shared, damaged_metadata, .. }: &Scrubbed) {
    let kind = if *snapshot { "snapshot" } else { "volume" };
    say(format_args!(
        "{kind} {name:?}: {} checked, {} damaged range(s)",
        report::bytes(*checked),
        damaged.len()
    ));
    for Damaged { offset, length, cause, also } in damaged {
        let also =
            if also.is_empty() { String::new() } else { format!(", also in {}", report::quoted(also)) };
        say(format_args!("  {cause:<10}  {}{also}", report::range(&(*offset..offset + length))));
    }
    if *damaged_shared > 0 {
        say(format_args!(
            "  it shares {} of the damage that is listed above",
            report::bytes(*damaged_shared)
        ));
    }
    if *damaged_metadata > 0 {
        say(format_args!(
            "  {damaged_metadata} block(s) of metadata were damaged; all that memory still held are rewritten"
        ));
    }
}
