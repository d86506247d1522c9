//! `hazelctl scrub`: verifies every written sector and all metadata of a running deployment.

use std::num::NonZero;

use hazel_catalog::{Name, Refusal};
use hazel_client::{Damaged, Scrubbed};
use hazel_core::SECTOR_SIZE;
use hazel_deploy::Target;
use hazel_service::{Failure, Size};
use serde::Serialize;

use crate::output::say;
use crate::{output, report};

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

pub(crate) async fn run(target: &Target, only: Option<&Name>, rate: NonZero<u64>) -> Result<(), Failure> {
    let (gateway, json) = (target.operators_gateway()?, output::is_json());
    let mut status = gateway.status(false).await.map_err(|problem| {
        Refusal::unavailable(format!("a scrub needs the gateway, but {problem}; start the deployment first"))
    })?;
    status.volumes.retain(|volume| {
        let full_name = format!("{}/{}", volume.tenant, volume.name);
        only.is_none_or(|name| [&*volume.name, &*volume.id, &*full_name].contains(&name.as_str()))
    });
    if status.volumes.is_empty() {
        let which = only.map(|name| format!(" {name:?}")).unwrap_or_default();
        return Err(Refusal::not_found(format!(
            "the gateway has no volume{which} to scrub; only attached ones can be"
        ))
        .into());
    }
    let (mut volumes, mut skipped) = (Vec::new(), Vec::new());
    let is_refused = status.volumes.iter().any(|volume| volume.is_refused);
    for volume in status.volumes {
        let bar = report::progress(&volume.name, volume.allocated)?;
        let (scrubbed, outcome) = gateway.scrub(&volume, rate, move |done| bar.set_position(done)).await;
        if let Err(failure) = &outcome {
            skipped.push(Skipped {
                name: scrubbed.name.clone(),
                id: scrubbed.id.clone(),
                problem: failure.to_string(),
            });
        }
        if outcome.is_ok() || scrubbed.is_damaged() {
            if !json {
                print(&scrubbed);
            }
            volumes.push(scrubbed);
        }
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

fn print(Scrubbed { name, checked, damaged, damaged_metadata, .. }: &Scrubbed) {
    say(format_args!(
        "volume {name:?}: {} checked, {} damaged range(s)",
        report::bytes(*checked),
        damaged.len()
    ));
    for Damaged { offset, length, cause } in damaged {
        say(format_args!("  {cause:<10}  {}", report::range(&(*offset..offset + length))));
    }
    if *damaged_metadata > 0 {
        say(format_args!(
            "  {damaged_metadata} block(s) of metadata were damaged; all that memory still held are rewritten"
        ));
    }
}
