//! The host's side of one authentication: the controller's messages go in, and the answers come out.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::hmac::Tag;
use hazel_hosts::{Credentials, Hash};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::exchange::{Parties, Prover, Terms};
use super::group::{Exponent, GROUPS};
use super::message::{self, Header, Kind};
use super::random_challenge;
use crate::Nqn;

/// Each authentication has a connection to itself, so one number serves them all.
const TRANSACTION: u16 = 0x1234;

/// Why a host gives up an authentication.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Doubt {
    SecretRefused,
    TermsRefused,
    Unproved,
    Malformed,
}

impl Doubt {
    pub(crate) fn reason(self) -> &'static str {
        match self {
            Self::SecretRefused => "the controller refused this host's secret",
            Self::TermsRefused => "the controller refused this host's offer or message",
            Self::Unproved => "the controller did not prove that it knows its secret",
            Self::Malformed => "the controller sent a malformed message",
        }
    }

    /// What to tell a controller that has not ended the exchange itself.
    pub(crate) fn farewell(self) -> Option<Vec<u8>> {
        let code = match self {
            Self::SecretRefused | Self::TermsRefused => return None,
            Self::Unproved => message::WRONG_SECRET,
            Self::Malformed => message::MALFORMED,
        };
        Some(message::compose(message::CONTROLLER_REFUSED, TRANSACTION, &[&[message::FAILURE, code]]))
    }
}

/// A host that proves its name, and always challenges the controller in turn.
pub(crate) struct Claim(Parties);

/// The response that the controller owes.
pub(crate) struct Owed(Tag);

impl Claim {
    pub(crate) fn new(host: Nqn, subsystem: Nqn, credentials: Credentials) -> Self {
        Self(Parties { host, subsystem, credentials })
    }

    /// The first message. It allows for no Diffie-Hellman, which a busy controller falls back on.
    pub(crate) fn offer() -> Vec<u8> {
        let groups: Vec<_> = GROUPS.into_iter().map(|(id, _)| id).chain([message::NO_GROUP]).collect();
        offer(&Hash::ALL.map(|hash| hash as u8), &groups)
    }

    /// Answers the controller's challenge.
    pub(crate) fn reply(&self, message: &[u8]) -> Result<(Vec<u8>, Owed), Doubt> {
        let body = body_of(message::CHALLENGE, message)?;
        let (fields, mut rest) = message::Challenge::ref_from_prefix(body).map_err(|_| Doubt::Malformed)?;
        let hash = Hash::from_id(fields.hash).filter(|hash| hash.output_len() == fields.hash_len);
        let hash = hash.ok_or(Doubt::Malformed)?;
        let mut take = |len: u16| rest.split_off(..usize::from(len)).ok_or(Doubt::Malformed);
        let (challenge, theirs) = (take(fields.hash_len.into())?, take(fields.public_len.get())?);
        let exponent = match GROUPS.into_iter().find(|&(id, _)| id == fields.group) {
            Some((_, group)) => Some(Exponent::random(group)),
            None if fields.group == message::NO_GROUP => None,
            None => return Err(Doubt::Malformed),
        };
        let shared_value =
            exponent.as_ref().map(|own| own.agree(theirs).ok_or(Doubt::Malformed)).transpose()?;
        let terms = Terms {
            parties: &self.0,
            transaction: TRANSACTION,
            hash,
            shared_value: shared_value.as_ref().map(|value| &value[..]),
        };

        let (own_challenge, sequence) = random_challenge(hash);
        let public = exponent.as_ref().map(Exponent::public_value).unwrap_or_default();
        let reply = message::Reply {
            hash_len: fields.hash_len,
            has_challenge: 1,
            public_len: u16::try_from(public.len()).expect("the groups are smaller").into(),
            sequence: sequence.into(),
            ..FromZeros::new_zeroed()
        };
        let response = terms.response(Prover::Host, challenge, fields.sequence.get());
        let parts = [reply.as_bytes(), response.as_ref(), &own_challenge, &public];
        let owed = Owed(terms.response(Prover::Controller, &own_challenge, sequence));
        Ok((message::compose(message::REPLY, TRANSACTION, &parts), owed))
    }
}

impl Owed {
    /// Checks the answer to the host's reply, and returns the last message.
    pub(crate) fn judge(&self, message: &[u8]) -> Result<Vec<u8>, Doubt> {
        let body = body_of(message::HOST_ACCEPTED, message)?;
        let (fields, rest) = message::HostAccepted::ref_from_prefix(body).map_err(|_| Doubt::Malformed)?;
        let response = rest.get(..fields.hash_len.into()).filter(|_| fields.has_response == 1);
        verify_slices_are_equal(self.0.as_ref(), response.unwrap_or_default())
            .map_err(|_| Doubt::Unproved)?;
        Ok(acceptance())
    }
}

pub(super) fn offer(hashes: &[u8], groups: &[u8]) -> Vec<u8> {
    let fill = |field: &mut [u8], ids: &[u8]| {
        field[..ids.len()].copy_from_slice(ids);
        u8::try_from(ids.len()).expect("the field is shorter")
    };
    let mut offer = message::Offer::new_zeroed();
    offer.protocol = message::DHCHAP;
    offer.hash_count = fill(&mut offer.hashes, hashes);
    offer.group_count = fill(&mut offer.groups, groups);
    let fields = message::Negotiate { secure_channel: 0, offers: 1 };
    message::compose(message::NEGOTIATE, TRANSACTION, &[fields.as_bytes(), offer.as_bytes()])
}

pub(super) fn acceptance() -> Vec<u8> {
    message::compose(message::CONTROLLER_ACCEPTED, TRANSACTION, &[&[0; 10]])
}

fn body_of(kind: Kind, message: &[u8]) -> Result<&[u8], Doubt> {
    let (header, body) = Header::read_from_prefix(message).map_err(|_| Doubt::Malformed)?;
    match (header.kind, body) {
        (message::HOST_REFUSED, [_, message::WRONG_SECRET, ..]) => Err(Doubt::SecretRefused),
        (message::HOST_REFUSED, _) => Err(Doubt::TermsRefused),
        _ if header.kind == kind && header.transaction == TRANSACTION => Ok(body),
        _ => Err(Doubt::Malformed),
    }
}
