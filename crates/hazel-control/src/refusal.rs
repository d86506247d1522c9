//! What the broker turns away, and how much of that is worth keeping.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use hazel_service::RateLimit;

use crate::{Caller, Role};

/// Records go to the file system that has the keys, so a flood must not fill it quickly.
const WINDOW: Duration = Duration::from_secs(600);

/// A connection or a call that was turned away.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// Absent for a stranger.
    pub role: Option<Role>,
    /// Where it came from.
    pub address: Option<SocketAddr>,
    /// What it wanted, as in "take leases".
    pub action: &'static str,
    /// Why not.
    pub cause: String,
}

impl Refusal {
    /// A refusal of someone who has proved a role.
    pub fn of(Caller { role, address }: Caller, action: &'static str, cause: impl ToString) -> Self {
        Self { role: Some(role), address, action, cause: cause.to_string() }
    }
}

/// Lets ten refusals through in ten minutes, for each role and for strangers, so that none can hide another's.
pub struct RefusalLimit(HashMap<Option<Role>, RateLimit>);

impl RefusalLimit {
    /// If this one may be kept, the number of its kind that were suppressed since the last.
    pub fn admit(&self, refusal: &Refusal) -> Option<u64> {
        self.0[&refusal.role].admit()
    }
}

impl Default for RefusalLimit {
    fn default() -> Self {
        let kinds = Role::ALL.map(Some).into_iter().chain([None]);
        Self(kinds.map(|role| (role, RateLimit::per(WINDOW))).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_and_crowds_nobody_else_out() {
        let (limit, refusal) =
            (RefusalLimit::default(), Refusal::of(Caller::here(Role::Local), "connect", "no"));
        for role in [None, Some(Role::Remote), Some(Role::Local)] {
            assert_eq!(
                (0..100).filter_map(|_| limit.admit(&Refusal { role, ..refusal.clone() })).count(),
                10
            );
        }
    }
}
