//! `hazelctl salvage`: shows what a refused disk holds, and asks whether to accept that.

use hazel_deploy::Target;
pub(crate) use hazel_deploy::salvage::Salvage as Options;
use hazel_deploy::salvage::{self, Report, Span, Volume};
use hazel_service::Failure;

use crate::output::say;
use crate::{output, report};

/// The text report lists this many ranges of each kind. JSON has them all.
const SHOWN_RANGES: usize = 20;

pub(crate) async fn run(target: &Target, options: &Options) -> Result<(), Failure> {
    let json = output::is_json();
    let review = |found: &Report| {
        if !json {
            print(found);
        }
        Ok(options.yes || found.needed && !json && report::confirm("accept this state as the latest")?)
    };
    let report = salvage::run(target, options, review).await?;
    if json {
        output::print_json(&report)?;
    }
    if report.needed && !report.salvaged {
        return Err(Failure::tampering(
            "nothing was changed; to salvage the disk as shown, run this again with --yes",
        ));
    }
    if !json {
        say(if report.salvaged {
            "The disk is salvaged and can be started. Check its file systems before use."
        } else {
            "There is nothing to salvage."
        });
    }
    Ok(())
}

fn print(report: &Report) {
    match &report.problem {
        None => say("The disk matches its anchor, so it is the latest."),
        Some(problem) => say(format_args!(
            "The disk cannot be proved fresh: {problem}.\nAny sector may be older than its last write, or read as zeroes although it was written."
        )),
    }
    for Volume { name, authentic, keyless, rescued, lost, .. } in &report.volumes {
        let Some(authentic) = authentic else {
            say(format_args!(
                "volume {name:?} has no protection, or no key on this machine, so nothing in it is checked"
            ));
            continue;
        };
        say(format_args!("volume {name:?}: {} are authentic", report::bytes(*authentic)));
        if *keyless > 0 {
            let bytes = report::bytes(*keyless);
            say(format_args!("  {bytes} are left as they are: their key can only be in a later backup"));
        }
        print_spans("are authentic, but may be older than the rest", rescued);
        print_spans("cannot be authenticated, and are lost until rewritten", lost);
    }
    match report.snapshots.iter().filter(|snapshot| snapshot.found).count() {
        0 => {}
        count => say(format_args!(
            "{count} snapshot(s) are on the disk; `hazelctl scrub` checks them once it is served"
        )),
    }
    for snapshot in report.snapshots.iter().filter(|snapshot| !snapshot.found) {
        say(format_args!(
            "snapshot {:?} is not on the disk, and so is lost; delete it afterwards",
            snapshot.name
        ));
    }
    if report.needed {
        say("Salvaging replaces the anchor for good, so a newer copy of the disk would then be refused.");
    }
}

fn print_spans(meaning: &str, spans: &[Span]) {
    say(format_args!("  {} {meaning}", report::bytes(spans.iter().map(|span| span.length).sum())));
    for Span { offset, length } in spans.iter().take(SHOWN_RANGES) {
        say(format_args!("    {}", report::range(&(*offset..offset + length))));
    }
    if spans.len() > SHOWN_RANGES {
        say(format_args!("    and {} more ranges, which --json lists", spans.len() - SHOWN_RANGES));
    }
}
