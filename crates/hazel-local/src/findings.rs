//! What reads and scrubs have found in a volume, on its way to the broker, which keeps it.

use std::time::Duration;

use hazel_control::admin::ScrubResponse;
use hazel_control::{Broker, DamageReport, Finding};
use hazel_core::VolumeId;
use hazel_service::{RateLimit, unix_time};
use tokio::sync::watch;

/// A host that keeps reading a damaged sector costs the broker one call in this time.
const PAUSE: Duration = Duration::from_secs(1);

static FAILURES: RateLimit = RateLimit::new();

/// All threads share one for each volume.
#[derive(Default)]
pub(crate) struct Findings(watch::Sender<State>);

#[derive(Default)]
struct State {
    /// Set while the steps of scrubs have covered the volume from its start, without a gap.
    scrub: Option<Scrub>,
    scrubbed_bytes: u64,
    /// In order. It has at most a scrub's result, and then the first damage since.
    unsent: Vec<Finding>,
}

struct Scrub {
    began: u64,
    next_offset: u64,
    /// The first since it began. A read may find some where it has already been.
    damage: Option<DamageReport>,
}

/// Damage that is found at this moment.
pub(crate) fn damage_now(offset: Option<u64>, cause: String) -> DamageReport {
    DamageReport { time: unix_time(), offset, cause }
}

impl State {
    fn add_damage(&mut self, damage: DamageReport) {
        if let Some(scrub) = &mut self.scrub {
            scrub.damage.get_or_insert_with(|| damage.clone());
        }
        if !matches!(self.unsent.last(), Some(Finding::Damaged(_))) {
            self.unsent.push(Finding::Damaged(damage));
        }
    }

    /// A scrub that has ended meanwhile has already replaced it.
    fn mark_sent(&mut self, finding: &Finding) {
        if self.unsent.first() == Some(finding) {
            self.unsent.remove(0);
        }
    }

    fn add_step(&mut self, offset: u64, step: &ScrubResponse) {
        self.scrubbed_bytes += step.checked;
        if let Some(range) = step.damaged.first() {
            self.add_damage(damage_now(
                Some(range.offset),
                format!("a scrub found a {} sector", range.cause().name()),
            ));
        } else if step.damaged_metadata > 0 {
            self.add_damage(damage_now(None, "a scrub found damaged metadata on its disk".into()));
        }
        match (self.scrub.take_if(|scrub| scrub.next_offset == offset), step.next_offset) {
            (Some(scrub), Some(next_offset)) => self.scrub = Some(Scrub { next_offset, ..scrub }),
            (Some(Scrub { began, damage, .. }), None) => {
                self.unsent = vec![Finding::Scrubbed { began, damage }]
            }
            (None, _) => {}
        }
    }
}

impl Findings {
    pub(crate) fn add_damage(&self, damage: DamageReport) {
        self.0.send_modify(|state| state.add_damage(damage));
    }

    /// Call this before the first step reads anything.
    pub(crate) fn begin_scrub(&self) {
        self.0.send_modify(|state| {
            state.scrub = Some(Scrub { began: unix_time(), next_offset: 0, damage: None })
        });
    }

    /// Takes note of a step of a scrub that began at `offset`.
    pub(crate) fn add_step(&self, offset: u64, step: &ScrubResponse) {
        self.0.send_modify(|state| state.add_step(offset, step));
    }

    pub(crate) fn scrubbed_bytes(&self) -> u64 {
        self.0.borrow().scrubbed_bytes
    }

    /// Waits until the broker has all that was found.
    pub(crate) async fn delivered(&self) {
        let mut states = self.0.subscribe();
        while !states.borrow_and_update().unsent.is_empty() {
            hazel_service::changed(&mut states).await;
        }
    }

    /// Tells the broker of each finding, for ever. It needs a tokio runtime.
    pub(crate) async fn deliver<T>(&self, broker: &Broker, volume: VolumeId) -> T {
        let mut states = self.0.subscribe();
        loop {
            let Some(finding) = states.borrow_and_update().unsent.first().cloned() else {
                hazel_service::changed(&mut states).await;
                continue;
            };
            let outcome = broker.report_finding(volume, finding.clone()).await;
            match &outcome {
                Ok(()) => self.0.send_modify(|state| state.mark_sent(&finding)),
                Err(error) => {
                    if let Some(suppressed) = FAILURES.admit() {
                        tracing::warn!(%volume, %error, suppressed, "cannot report what a read or a scrub found");
                    }
                }
            }
            if outcome.is_err() || matches!(finding, Finding::Damaged(_)) {
                tokio::time::sleep(PAUSE).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(findings: &Findings, offset: u64, next_offset: Option<u64>) -> Vec<Finding> {
        findings.add_step(offset, &ScrubResponse { next_offset, ..ScrubResponse::default() });
        let timeless = |finding| match finding {
            Finding::Scrubbed { damage, .. } => scrubbed(damage),
            other => other,
        };
        findings.0.borrow().unsent.iter().cloned().map(timeless).collect()
    }

    fn scrubbed(damage: Option<DamageReport>) -> Finding {
        Finding::Scrubbed { began: 0, damage }
    }

    #[test]
    fn only_a_scrub_that_covers_the_volume_and_meets_no_damage_meanwhile_calls_it_whole() {
        let (findings, damage) = (Findings::default(), damage_now(Some(0), "forged".into()));
        findings.begin_scrub();
        step(&findings, 0, Some(10));
        assert_eq!(step(&findings, 20, None), []);
        findings.add_damage(damage.clone());
        assert_eq!(step(&findings, 10, None), [scrubbed(Some(damage.clone()))]);
        findings.begin_scrub();
        assert_eq!(step(&findings, 0, None), [scrubbed(None)]);
        (0..3).for_each(|_| findings.add_damage(damage.clone()));
        assert_eq!(step(&findings, 0, None), [scrubbed(None), Finding::Damaged(damage)]);
    }
}
