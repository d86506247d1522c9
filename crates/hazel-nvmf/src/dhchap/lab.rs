//! A host's side of the exchange, for tests.

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::exchange::{Parties, Prover, Terms};
use super::group::{Exponent, GROUPS};
use super::hash::Hash;
use super::message::{self, Header, Kind};
use super::{Credentials, Secret};
use crate::Nqn;

const TRANSACTION: u16 = 0x1234;
const SEQUENCE: u32 = 77;

pub(crate) fn credentials() -> Credentials {
    Credentials::new(Secret::random(), Secret::random()).unwrap()
}

fn message(kind: Kind, parts: &[&[u8]]) -> Vec<u8> {
    [Header::new(kind, TRANSACTION).as_bytes(), &parts.concat()].concat()
}

pub(crate) fn offer(hashes: &[u8], groups: &[u8]) -> Vec<u8> {
    let mut offer = message::Offer::new_zeroed();
    offer.protocol = message::DHCHAP;
    (offer.hash_count, offer.group_count) =
        (hashes.len().try_into().unwrap(), groups.len().try_into().unwrap());
    offer.hashes[..hashes.len()].copy_from_slice(hashes);
    offer.groups[..groups.len()].copy_from_slice(groups);
    message(message::NEGOTIATE, &[&[0, 1], offer.as_bytes()])
}

pub(crate) fn verdict(is_convinced: bool) -> Vec<u8> {
    message(
        if is_convinced { message::CONTROLLER_ACCEPTED } else { message::CONTROLLER_REFUSED },
        &[&[0; 10]],
    )
}

/// The reason in a refusal.
pub(crate) fn refusal_code(answer: &[u8]) -> Option<u8> {
    answer.starts_with(&message::HOST_REFUSED).then(|| answer[7])
}

pub(crate) struct Host {
    parties: Parties,
    /// Whether it challenges the controller.
    is_wary: bool,
    expected: Vec<u8>,
}

impl Host {
    pub(crate) fn new(host: Nqn, subsystem: Nqn, credentials: &Credentials, is_wary: bool) -> Self {
        Self {
            parties: Parties { host, subsystem, credentials: credentials.clone() },
            is_wary,
            expected: Vec::new(),
        }
    }

    pub(crate) fn reply(&mut self, challenge: &[u8]) -> Vec<u8> {
        let (header, body) = Header::read_from_prefix(challenge).unwrap();
        assert_eq!((header.kind, header.transaction.get()), (message::CHALLENGE, TRANSACTION));
        let (fields, rest) = message::Challenge::ref_from_prefix(body).unwrap();
        let (challenge, rest) = rest.split_at(fields.hash_len.into());
        let group = GROUPS.into_iter().find(|&(id, _)| id == fields.group);
        let exponent = group.map(|(_, group)| Exponent::random(group));
        let shared = exponent.as_ref().map(|own| own.agree(&rest[..fields.public_len.get().into()]).unwrap());
        let terms = Terms {
            parties: &self.parties,
            transaction: TRANSACTION,
            hash: Hash::from_id(fields.hash).unwrap(),
            shared_value: shared.as_ref().map(|value| &value[..]),
        };
        let own_challenge = vec![self.is_wary.into(); challenge.len()];
        self.expected = terms.response(Prover::Controller, &own_challenge, SEQUENCE).as_ref().into();
        let reply = message::Reply {
            hash_len: fields.hash_len,
            has_challenge: self.is_wary.into(),
            public_len: fields.public_len,
            sequence: SEQUENCE.into(),
            ..FromZeros::new_zeroed()
        };
        let response = terms.response(Prover::Host, challenge, fields.sequence.get());
        let public = exponent.as_ref().map(Exponent::public_value).unwrap_or_default();
        message(message::REPLY, &[reply.as_bytes(), response.as_ref(), &own_challenge, &public])
    }

    /// Whether the answer to its reply proves the controller.
    pub(crate) fn is_convinced_by(&self, answer: &[u8]) -> bool {
        answer.starts_with(&message::HOST_ACCEPTED)
            && answer[8] == 1
            && answer[16..].starts_with(&self.expected)
    }
}
