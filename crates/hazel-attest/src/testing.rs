//! What the tests of every kind share.

use std::fmt::Debug;
use std::time::{Duration, SystemTime};

use crate::{Claims, EvidenceError};

/// Within a month of that year's start.
pub(crate) fn year(year: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_hours((year - 1970) * 365 * 24)
}

#[track_caller]
pub(crate) fn assert_refused(outcome: Result<impl Debug, impl ToString>, reason: &str) {
    let refusal = outcome.map_err(|refusal| refusal.to_string()).unwrap_err();
    assert!(refusal.contains(reason), "{refusal}");
}

/// Damaged evidence must be refused, or else show just what the original shows: not every byte is signed.
pub(crate) fn never_changes_claims(
    evidence: &[u8],
    rounds: u64,
    verify: impl Fn(&[u8]) -> Result<Claims, EvidenceError>,
) {
    let original = verify(evidence).expect("the original is genuine");
    let mut refused = 0;
    for seed in 0..rounds {
        match verify(&mutate(evidence, seed)) {
            Ok(claims) => assert_eq!(claims, original, "seed {seed}"),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > rounds / 2, "only {refused} of {rounds} were refused");
}

fn mutate(evidence: &[u8], seed: u64) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut mutant = evidence.to_vec();
    let start = rng.usize(..mutant.len());
    let end = mutant.len().min(start + rng.usize(1..=8));
    // Most changes keep the length, so that they get past the envelope to the parsers behind it.
    match rng.u8(..12) {
        0 => mutant.truncate(start),
        1 => mutant.insert(start, rng.u8(..)),
        2 => mutant[start..end].fill(0),
        3 | 4 => mutant[start..end].fill(0xff),
        5 | 6 => rng.fill(&mut mutant[start..end]),
        _ => mutant[start] ^= 1 << rng.u8(..8),
    }
    mutant
}
