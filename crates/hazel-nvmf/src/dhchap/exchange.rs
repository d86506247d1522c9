//! The controller's side of one authentication: the host's messages go in, and the answers come out.

use std::mem;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::hmac::Tag;
use hazel_hosts::{Credentials, Hash};
use zerocopy::{FromBytes, IntoBytes};

use super::group::{Exponent, GROUPS};
use super::message::{self, Header, Kind};
use super::random_challenge;
use crate::Nqn;

/// Why an authentication has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Fault {
    #[error("its secret is wrong")]
    WrongSecret,
    #[error("it expects another secret of the controller")]
    ControllerRefused,
    #[error("it does not offer DH-HMAC-CHAP")]
    Protocol,
    #[error("it asks for TLS, which is not supported")]
    SecureChannel,
    #[error("it offers no supported hash")]
    Hash,
    #[error("it offers no Diffie-Hellman group that is supported, or there is no time for one now")]
    Group,
    #[error("its message is malformed")]
    Malformed,
    #[error("its message is out of turn")]
    OutOfTurn,
}

impl Fault {
    fn code(self) -> u8 {
        match self {
            Self::WrongSecret | Self::ControllerRefused => message::WRONG_SECRET,
            Self::Protocol => 2,
            Self::SecureChannel => 3,
            Self::Hash => 4,
            Self::Group => 5,
            Self::Malformed => message::MALFORMED,
            Self::OutOfTurn => 7,
        }
    }
}

/// Who is to prove what.
#[derive(Clone)]
pub(super) struct Parties {
    pub(super) host: Nqn,
    pub(super) subsystem: Nqn,
    pub(super) credentials: Credentials,
}

#[derive(Clone, Copy)]
pub(super) enum Prover {
    Host,
    Controller,
}

/// What both ends know once the host has replied.
pub(super) struct Terms<'a> {
    pub(super) parties: &'a Parties,
    pub(super) transaction: u16,
    pub(super) hash: Hash,
    pub(super) shared_value: Option<&'a [u8]>,
}

impl Terms<'_> {
    pub(super) fn response(&self, prover: Prover, challenge: &[u8], sequence: u32) -> Tag {
        let Parties { host, subsystem, credentials } = self.parties;
        let (label, secret, own, other) = match prover {
            Prover::Host => ("HostHost", credentials.host(), host, subsystem),
            Prover::Controller => ("Controller", credentials.controller(), subsystem, host),
        };
        let augmented =
            self.shared_value.map(|value| self.hash.mac(self.hash.digest(value).as_ref(), &[challenge]));
        let no_secure_channel = [0];
        let parts = [
            augmented.as_ref().map_or(challenge, Tag::as_ref),
            &sequence.to_le_bytes(),
            &self.transaction.to_le_bytes(),
            &no_secure_channel,
            label.as_bytes(),
            own.as_str().as_bytes(),
            &[0],
            other.as_str().as_bytes(),
        ];
        self.hash.mac(&secret.key_of(own), &parts)
    }
}

/// What the host has been asked.
struct Question {
    hash: Hash,
    exponent: Option<Exponent>,
    challenge: Vec<u8>,
    sequence: u32,
}

enum Stage {
    Offer,
    Reply(Question),
    /// The host is yet to say whether the controller has convinced it.
    Verdict,
    Proved,
    Failed(Fault),
}

/// A failure is final, so a connection gets one guess.
pub(crate) struct Exchange {
    parties: Parties,
    transaction: u16,
    stage: Stage,
    /// What the host must fetch before anything else happens.
    answer: Option<Vec<u8>>,
}

impl Exchange {
    pub(crate) fn new(host: Nqn, subsystem: Nqn, credentials: Credentials) -> Self {
        Self {
            parties: Parties { host, subsystem, credentials },
            transaction: 0,
            stage: Stage::Offer,
            answer: None,
        }
    }

    /// What the host has proved, once the exchange has run to its end.
    pub(crate) fn proof(&self) -> Option<&Credentials> {
        (matches!(self.stage, Stage::Proved) && self.answer.is_none()).then_some(&self.parties.credentials)
    }

    pub(crate) fn fault(&self) -> Option<Fault> {
        if let Stage::Failed(fault) = self.stage { Some(fault) } else { None }
    }

    /// Ends it without a proof.
    pub(crate) fn abandon(&mut self) {
        self.stage = Stage::Failed(Fault::OutOfTurn);
    }

    /// Takes a message. The host learns of a fault from the next answer.
    ///
    /// `has_time` is asked before Diffie-Hellman begins. If it says no, a host that can do without is still served.
    pub(crate) fn receive(&mut self, message: &[u8], has_time: impl FnOnce() -> bool) {
        let stage = mem::replace(&mut self.stage, Stage::Offer);
        self.stage = self.advance(stage, message, has_time).unwrap_or_else(Stage::Failed);
    }

    /// The next message for the host, who has room for `room` bytes.
    pub(crate) fn answer(&mut self, room: usize) -> Vec<u8> {
        let fault = match (self.fault(), self.answer.take()) {
            (Some(fault), _) => fault,
            (None, Some(answer)) if answer.len() <= room => return answer,
            (None, Some(_)) => Fault::Malformed,
            (None, None) => Fault::OutOfTurn,
        };
        self.stage = Stage::Failed(fault);
        let mut refusal = self.message(message::HOST_REFUSED, &[&[message::FAILURE, fault.code()]]);
        refusal.truncate(room);
        refusal
    }

    fn message(&self, kind: Kind, parts: &[&[u8]]) -> Vec<u8> {
        message::compose(kind, self.transaction, parts)
    }

    fn advance(
        &mut self,
        stage: Stage,
        message: &[u8],
        has_time: impl FnOnce() -> bool,
    ) -> Result<Stage, Fault> {
        match (stage, Header::read_from_prefix(message)) {
            (Stage::Failed(fault), _) => Err(fault),
            (_, Err(_)) => Err(Fault::Malformed),
            _ if self.answer.is_some() => Err(Fault::OutOfTurn),
            (Stage::Offer, Ok((header, body))) if header.kind == message::NEGOTIATE => {
                self.transaction = header.transaction.get();
                self.challenge(body, has_time).map(Stage::Reply)
            }
            (_, Ok((header, _))) if header.transaction != self.transaction => Err(Fault::Malformed),
            (stage, Ok((header, body))) => match (stage, header.kind) {
                (Stage::Reply(question), message::REPLY) => self.judge(&question, body),
                (Stage::Verdict, message::CONTROLLER_ACCEPTED) => Ok(Stage::Proved),
                (Stage::Verdict, message::CONTROLLER_REFUSED) => Err(Fault::ControllerRefused),
                _ => Err(Fault::OutOfTurn),
            },
        }
    }

    fn challenge(&mut self, body: &[u8], has_time: impl FnOnce() -> bool) -> Result<Question, Fault> {
        let (fields, rest) = message::Negotiate::ref_from_prefix(body).map_err(|_| Fault::Malformed)?;
        let (offers, _) = <[message::Offer]>::ref_from_prefix_with_elems(rest, fields.offers.into())
            .map_err(|_| Fault::Malformed)?;
        if fields.secure_channel != 0 {
            return Err(Fault::SecureChannel);
        }
        let offer = offers.iter().find(|offer| offer.protocol == message::DHCHAP).ok_or(Fault::Protocol)?;
        let hashes = offer.hashes.get(..offer.hash_count.into()).ok_or(Fault::Malformed)?;
        let groups = offer.groups.get(..offer.group_count.into()).ok_or(Fault::Malformed)?;
        let hash = Hash::ALL.into_iter().find(|&hash| hashes.contains(&(hash as u8))).ok_or(Fault::Hash)?;
        let (group, exponent) =
            match GROUPS.into_iter().find(|(id, _)| groups.contains(id)).filter(|_| has_time()) {
                Some((id, group)) => (id, Some(Exponent::random(group))),
                None if groups.contains(&message::NO_GROUP) => (message::NO_GROUP, None),
                None => return Err(Fault::Group),
            };

        let (challenge, sequence) = random_challenge(hash);
        let public = exponent.as_ref().map(Exponent::public_value).unwrap_or_default();
        let fields = message::Challenge {
            hash_len: hash.output_len(),
            reserved: 0,
            hash: hash as u8,
            group,
            public_len: u16::try_from(public.len()).expect("the groups are smaller").into(),
            sequence: sequence.into(),
        };
        self.answer = Some(self.message(message::CHALLENGE, &[fields.as_bytes(), &challenge, &public]));
        Ok(Question { hash, exponent, challenge, sequence })
    }

    fn judge(&mut self, question: &Question, body: &[u8]) -> Result<Stage, Fault> {
        let (fields, mut rest) = message::Reply::ref_from_prefix(body).map_err(|_| Fault::Malformed)?;
        let hash_len = question.hash.output_len();
        let mut take = |len: u16| rest.split_off(..usize::from(len)).ok_or(Fault::Malformed);
        let (response, challenge) = (take(hash_len.into())?, take(hash_len.into())?);
        let public = take(fields.public_len.get())?;
        // A host that reflects the challenge is trying to have it answered.
        if fields.hash_len != hash_len || fields.has_challenge > 1 || challenge == question.challenge {
            return Err(Fault::Malformed);
        }
        let shared_value = question.exponent.as_ref().map(|own| own.agree(public).ok_or(Fault::Malformed));
        let shared_value = shared_value.transpose()?;
        let terms = Terms {
            parties: &self.parties,
            transaction: self.transaction,
            hash: question.hash,
            shared_value: shared_value.as_ref().map(|value| &value[..]),
        };
        let expected = terms.response(Prover::Host, &question.challenge, question.sequence);
        verify_slices_are_equal(expected.as_ref(), response).map_err(|_| Fault::WrongSecret)?;

        let own = (fields.has_challenge == 1)
            .then(|| terms.response(Prover::Controller, challenge, fields.sequence.get()));
        let accepted = message::HostAccepted {
            hash_len,
            reserved_7: 0,
            has_response: fields.has_challenge,
            reserved_9: [0; 7],
        };
        let parts = [accepted.as_bytes(), own.as_ref().map_or(&[], Tag::as_ref)];
        self.answer = Some(self.message(message::HOST_ACCEPTED, &parts));
        Ok(if own.is_some() { Stage::Verdict } else { Stage::Proved })
    }
}
