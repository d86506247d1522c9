//! A host that can also do what this crate's own never does, for tests.

use std::mem::offset_of;

use hazel_hosts::{Credentials, Secret};

use super::claim::{self, Owed};
use super::message::{self, Header};
use super::{Claim, Doubt};
use crate::Nqn;

pub(crate) fn credentials() -> Credentials {
    Credentials::new(Secret::random(), Secret::random()).unwrap()
}

pub(crate) fn offer(hashes: &[u8], groups: &[u8]) -> Vec<u8> {
    claim::offer(hashes, groups)
}

pub(crate) fn verdict(is_convinced: bool) -> Vec<u8> {
    if is_convinced { claim::acceptance() } else { Doubt::Unproved.farewell().unwrap() }
}

/// The reason in a refusal.
pub(crate) fn refusal_code(answer: &[u8]) -> Option<u8> {
    answer.starts_with(&message::HOST_REFUSED).then(|| answer[7])
}

pub(crate) struct Host {
    claim: Claim,
    /// Whether it challenges the controller.
    is_wary: bool,
    owed: Option<Owed>,
}

impl Host {
    pub(crate) fn new(host: Nqn, subsystem: Nqn, credentials: &Credentials, is_wary: bool) -> Self {
        Self { claim: Claim::new(host, subsystem, credentials.clone()), is_wary, owed: None }
    }

    pub(crate) fn reply(&mut self, challenge: &[u8]) -> Vec<u8> {
        let (mut reply, owed) = self.claim.reply(challenge).unwrap();
        reply[size_of::<Header>() + offset_of!(message::Reply, has_challenge)] = self.is_wary.into();
        self.owed = Some(owed);
        reply
    }

    /// Whether the answer to its reply proves the controller.
    pub(crate) fn is_convinced_by(&self, answer: &[u8]) -> bool {
        self.owed.as_ref().unwrap().judge(answer).is_ok()
    }
}
