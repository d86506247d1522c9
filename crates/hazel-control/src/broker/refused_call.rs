//! What is turned away, and how much of that is worth keeping.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use hazel_service::RateLimit;
use parking_lot::Mutex;

use crate::{Caller, Fingerprint, Peer};

/// Records go to the file system that has the keys, so a flood must not fill it quickly.
const WINDOW: Duration = Duration::from_secs(600);

/// A connection or a call that was turned away.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RefusedCall {
    /// Absent for a stranger.
    pub peer: Option<Peer>,
    /// Where it came from.
    pub address: Option<SocketAddr>,
    /// What it wanted, as in "take leases".
    pub action: &'static str,
    /// Why not.
    pub cause: String,
}

impl RefusedCall {
    /// A refusal of someone who has proved a key.
    pub fn of(caller: &Caller, action: &'static str, cause: impl ToString) -> Self {
        Self { peer: Some(caller.peer.clone()), address: caller.address, action, cause: cause.to_string() }
    }
}

/// Lets ten refusals through in ten minutes, for each certified key and for strangers, so that none can hide another's.
#[derive(Default)]
pub struct RefusalLimit(Mutex<HashMap<Option<Fingerprint>, RateLimit>>);

impl RefusalLimit {
    /// If this one may be kept, the number of its kind that were suppressed since the last.
    pub fn admit(&self, refusal: &RefusedCall) -> Option<u64> {
        self.0
            .lock()
            .entry(refusal.peer.as_ref().map(Peer::key))
            .or_insert_with(|| RateLimit::per(WINDOW))
            .admit()
    }
}
