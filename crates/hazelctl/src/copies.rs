//! How the commands that add, drop or move copies show their progress, and how `status` shows copies.

use std::collections::BTreeSet;
use std::time::Duration;

use hazel_catalog::CopyState;
use hazel_client::CopyingProgress;
use hazel_client::status::{DiskCopy, Pass, State, Volume};
use hazel_service::Failure;
use indicatif::HumanDuration;

use crate::output::say;
use crate::report::{self, bytes, plain};

/// Shows a bar, and each problem once.
pub(crate) fn progress(subject: &str) -> Result<impl FnMut(&CopyingProgress) + use<>, Failure> {
    let (bar, mut told) = (report::progress(subject, 0)?, BTreeSet::new());
    Ok(move |progress: &CopyingProgress| {
        bar.set_length(progress.total);
        bar.set_position(progress.done);
        for problem in progress.problems.iter().filter(|problem| told.insert(String::clone(problem))) {
            bar.suspend(|| say(format_args!("note: {}", plain(problem))));
        }
    })
}

fn describe_pass(verb: &str, Pass { done, total, seconds_left }: &Pass) -> String {
    let left = seconds_left.map(|it| format!(", {} left", HumanDuration(Duration::from_secs(it))));
    format!("{verb}: {} of {}{}", bytes(*done), bytes(*total), left.unwrap_or_default())
}

fn describe(copy: &DiskCopy, is_striped: bool) -> String {
    let state = match copy.state {
        CopyState::Current => "current",
        CopyState::Stale => "STALE",
        CopyState::New => "new",
    };
    let parts = [
        Some(state.into()),
        copy.leaving.then(|| "leaving".into()),
        copy.resync.as_ref().map(|pass| describe_pass("resyncing", pass)),
        copy.check.as_ref().map(|pass| describe_pass("checking the others", pass)),
        (copy.resynced > 0).then(|| format!("{} resynced", bytes(copy.resynced))),
        (copy.mended > 0).then(|| format!("{} mended", bytes(copy.mended))),
        copy.problem.as_deref().map(plain),
    ];
    let stripe = if is_striped { format!(" of stripe {}", copy.stripe) } else { String::new() };
    format!("copy{stripe} on {:?}: {}", copy.disk, Vec::from_iter(parts.into_iter().flatten()).join("; "))
}

/// A line for each copy, if a volume has several.
pub(crate) fn lines(volume: &Volume) -> Vec<String> {
    let stripes = volume.copies.last().map_or(0, |copy| usize::from(copy.stripe) + 1);
    let copies = volume.copies.iter().filter(|_| volume.copies.len() > stripes);
    let mut lines: Vec<_> = copies.map(|copy| describe(copy, stripes > 1)).collect();
    if volume.state == State::Down && volume.copies.iter().any(|copy| copy.state == CopyState::Stale) {
        lines.push("a stale copy lacks writes, so it is served only after `hazelctl volume promote`".into());
    }
    lines.extend(volume.standby.iter().map(|gateway| format!("gateway {gateway:?} stands by")));
    lines
}
