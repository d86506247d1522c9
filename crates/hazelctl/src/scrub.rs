//! `hazelctl scrub`: verifies every written sector and all metadata of a running deployment.

use std::num::NonZero;

use hazel_catalog::{Name, Refusal};
use hazel_client::{Damaged, Scrub, Scrubbed};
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

/// A volume that could not be checked to its end.
#[derive(Serialize)]
struct Skipped {
    name: String,
    id: String,
    problem: String,
}

pub(crate) async fn run(target: &Target, only: Option<&Name>, rate: NonZero<u64>) -> Result<(), Failure> {
    let (gateway, json) = (target.operators_gateway()?, output::is_json());
    let status = gateway.status(false).await.map_err(|problem| {
        Refusal::unavailable(format!("a scrub needs the gateway, but {problem}; start the deployment first"))
    })?;
    // The gateway serves without the broker, but only that knows of snapshots.
    let session = target.operators_session().await.or_log("ask the broker").filter(|it| it.silence.is_none());
    let is_meant = |tenant: &str, name: &str, id: &str| {
        only.is_none_or(|only| [name, id, &format!("{tenant}/{name}")].contains(&only.as_str()))
    };
    let mut work = Vec::new();
    for volume in status.volumes.iter().filter(|volume| !volume.is_snapshot) {
        let is_whole = is_meant(&volume.tenant, &volume.name, &volume.id);
        let listed = session.as_ref().and_then(|it| Some((it, it.view.volume(volume.id.parse().ok()?)?)));
        let snapshots =
            listed.into_iter().flat_map(|(session, listed)| session.view.snapshots_of(listed).rev());
        let snapshots = snapshots.filter(|it| it.taken_at().is_some());
        let snapshots: Vec<_> = snapshots
            .filter(|it| is_whole || is_meant(it.tenant.as_str(), it.name.as_str(), &it.id.to_string()))
            .collect();
        work.extend((is_whole || !snapshots.is_empty()).then_some((volume, is_whole, listed, snapshots)));
    }
    if work.is_empty() {
        let which = only.map(|name| format!(" {name:?}")).unwrap_or_default();
        return Err(Refusal::not_found(format!(
            "the gateway has no volume{which} to scrub; only attached ones, and their snapshots, can be"
        ))
        .into());
    }
    let (mut scrub, mut skipped) = (Scrub::new(&gateway, rate), Vec::new());
    let is_refused = work.iter().any(|(volume, ..)| volume.is_refused);
    let mut note = |name: &str, id: String, outcome: Result<(), Failure>| {
        skipped.extend(outcome.err().map(|failure| Skipped {
            name: name.into(),
            id,
            problem: failure.to_string(),
        }));
    };
    for (volume, is_whole, listed, snapshots) in work {
        let progress = |name: &str| {
            report::progress(name, volume.allocated).map(|bar| move |done| bar.set_position(done))
        };
        if is_whole {
            let outcome =
                scrub.volume(volume, listed.map(|(_, listed)| listed), progress(&volume.name)?).await;
            note(&volume.name, volume.id.clone(), outcome);
        }
        let Some((session, _)) = listed.filter(|_| volume.problem.is_none() || !is_whole) else { continue };
        for snapshot in snapshots {
            let name = snapshot.name.as_str();
            match scrub.snapshot(session, snapshot, progress(name)?).await {
                // It was deleted meanwhile, as a schedule does.
                Err(failure) if failure.code() == hazel_service::Code::Conflict => {}
                outcome => note(name, snapshot.id.to_string(), outcome),
            }
        }
    }
    let volumes = scrub.finish();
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
