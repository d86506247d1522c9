//! The guest's tests check the arithmetic against Linux. These check the refusals.

use hazel_hosts::{Credentials, Secret, SecretError};
use proptest::prelude::*;
use proptest::sample::Index;

use super::exchange::Fault;
use super::group::{Exponent, GROUPS};
use super::lab::{Host, credentials, offer, refusal_code, verdict};
use super::{Claim, Exchange};
use crate::tcp::tests::seeded;
use crate::{Nqn, Uuid};

const ROOM: usize = 4096;
/// What `nvme gen-dhchap-key` makes of 32 bytes of 11h.
const SAMPLE: &str = "DHHC-1:00:ERERERERERERERERERERERERERERERERERERERERERHYIEm8:";

fn name(number: u128) -> Nqn {
    Nqn::from_uuid(Uuid::from_u128(number))
}

fn exchange(credentials: &Credentials) -> Exchange {
    Exchange::new(name(1), name(2), credentials.clone())
}

fn host(credentials: &Credentials, is_wary: bool) -> Host {
    Host::new(name(1), name(2), credentials, is_wary)
}

fn ask(exchange: &mut Exchange, message: &[u8]) -> Vec<u8> {
    exchange.receive(message, || true);
    exchange.answer(ROOM)
}

#[test]
fn a_secret_keeps_its_text_form_and_does_not_print() {
    for text in [SAMPLE.into(), SAMPLE.replace(":00:", ":03:")] {
        let secret: Secret = text.parse().unwrap();
        assert_eq!((secret.expose().as_str(), format!("{secret:?}").as_str()), (text.as_str(), "Secret(..)"));
    }
    assert_eq!(*SAMPLE.parse::<Secret>().unwrap().key_of(&name(1)), [0x11; 32]);
}

#[test]
fn bad_secrets_are_refused_by_cause() {
    for text in ["", "hunter2", &SAMPLE[..SAMPLE.len() - 1], &SAMPLE.replace(":00:", ":04:"), "DHHC-1:00:?:"]
    {
        assert_eq!(text.parse::<Secret>(), Err(SecretError::Form));
    }
    assert_eq!("DHHC-1:00:ERERERER:".parse::<Secret>(), Err(SecretError::Length));
    assert_eq!(SAMPLE.replacen("ERER", "ERES", 1).parse::<Secret>(), Err(SecretError::Checksum));
    let [plain, transformed] = [SAMPLE, &SAMPLE.replace(":00:", ":01:")].map(|text| text.parse().unwrap());
    assert_eq!(Credentials::new(plain, transformed), Err(SecretError::Shared));
}

#[test]
fn both_ends_prove_themselves_with_each_hash_and_group() {
    let credentials = credentials();
    for (hash, group) in (1..=3).flat_map(|hash| (0..=3).map(move |group| (hash, group))) {
        let (mut exchange, mut host) = (exchange(&credentials), host(&credentials, true));
        let challenge = ask(&mut exchange, &offer(&[9, hash], &[5, group]));
        assert_eq!(challenge[8..10], [hash, group]);
        let answer = ask(&mut exchange, &host.reply(&challenge));
        assert!(host.is_convinced_by(&answer) && exchange.proof().is_none());
        exchange.receive(&verdict(true), || true);
        assert_eq!(exchange.proof(), Some(&credentials));
    }
}

#[test]
fn diffie_hellman_is_preferred() {
    assert_eq!(ask(&mut exchange(&credentials()), &offer(&[1, 2, 3], &[0, 1, 2, 3, 4, 5]))[8..10], [3, 1]);
}

#[test]
fn without_time_for_diffie_hellman_only_a_host_that_insists_is_refused() {
    let answer = |groups: &[u8]| {
        let mut exchange = exchange(&credentials());
        exchange.receive(&offer(&[1], groups), || false);
        exchange.answer(ROOM)
    };
    assert_eq!((answer(&[0, 1])[9], refusal_code(&answer(&[1]))), (0, Some(5)));
}

#[test]
fn a_wrong_secret_or_name_is_refused_for_good() {
    let right = credentials();
    let impostors = [
        host(&credentials(), false),
        host(&Credentials::new(right.controller().clone(), right.host().clone()).unwrap(), false),
        Host::new(name(3), name(2), &right, false),
        Host::new(name(1), name(3), &right, false),
    ];
    for mut impostor in impostors {
        let mut exchange = exchange(&right);
        let challenge = ask(&mut exchange, &offer(&[1], &[1]));
        for next in [impostor.reply(&challenge), host(&right, false).reply(&challenge), offer(&[1], &[1])] {
            assert_eq!(refusal_code(&ask(&mut exchange, &next)), Some(1));
            assert_eq!((exchange.fault(), exchange.proof()), (Some(Fault::WrongSecret), None));
        }
    }
}

#[test]
fn a_reply_from_another_exchange_is_refused() {
    let credentials = credentials();
    for group in [0, 1] {
        let [mut first, mut second] = [(); 2].map(|()| exchange(&credentials));
        let reply = host(&credentials, false).reply(&ask(&mut first, &offer(&[1], &[group])));
        ask(&mut second, &offer(&[1], &[group]));
        ask(&mut first, &reply);
        ask(&mut second, &reply);
        assert_eq!((first.proof(), second.fault()), (Some(&credentials), Some(Fault::WrongSecret)));
    }
}

#[test]
fn a_host_that_expects_another_controller_ends_the_exchange() {
    let right = credentials();
    let mut host = host(&Credentials::new(right.host().clone(), Secret::random()).unwrap(), true);
    let mut exchange = exchange(&right);
    let reply = host.reply(&ask(&mut exchange, &offer(&[1], &[0])));
    assert!(!host.is_convinced_by(&ask(&mut exchange, &reply)));
    exchange.receive(&verdict(false), || true);
    assert_eq!((exchange.fault(), exchange.proof()), (Some(Fault::ControllerRefused), None));
}

#[test]
fn a_host_is_not_convinced_by_a_missing_short_or_replayed_response() {
    let credentials = credentials();
    let answered = |is_wary| {
        let (mut exchange, mut host) = (exchange(&credentials), host(&credentials, is_wary));
        let reply = host.reply(&ask(&mut exchange, &offer(&[1], &[0])));
        (host, ask(&mut exchange, &reply))
    };
    let (unanswered, bare) = answered(false);
    assert!(!unanswered.is_convinced_by(&bare));
    let (host, answer) = answered(true);
    assert!(host.is_convinced_by(&answer) && !host.is_convinced_by(&answered(true).1));
    for len in 0..32 {
        let mut shortened = answer.clone();
        shortened[6] = len;
        assert!(!host.is_convinced_by(&shortened) && !host.is_convinced_by(&answer[..16 + usize::from(len)]));
    }
}

#[test]
fn a_host_answers_no_malformed_challenge() {
    let claim = Claim::new(name(1), name(2), credentials());
    let challenge = ask(&mut exchange(&credentials()), &Claim::offer());
    assert!(claim.reply(&challenge).is_ok());
    assert!((0..challenge.len()).all(|len| claim.reply(&challenge[..len]).is_err()));
    // The kind, the transaction, the hash's length, the hash, the group, and the public value's length.
    for (at, byte) in [(1, 3), (4, 0), (6, 32), (8, 4), (9, 4), (11, 0), (11, 0xff)] {
        let mut altered = challenge.clone();
        altered[at] = byte;
        assert!(claim.reply(&altered).is_err(), "byte {at}");
    }
}

#[test]
fn a_reflected_challenge_is_not_answered() {
    let credentials = credentials();
    let mut exchange = exchange(&credentials);
    let challenge = ask(&mut exchange, &offer(&[1], &[0]));
    let mut reply = host(&credentials, true).reply(&challenge);
    reply[48..80].copy_from_slice(&challenge[16..48]);
    assert_eq!(refusal_code(&ask(&mut exchange, &reply)), Some(6));
}

#[test]
fn an_unusable_offer_is_refused_by_cause() {
    let altered = |at: usize, byte| {
        let mut offer = offer(&[1], &[1]);
        offer[at] = byte;
        offer
    };
    let offers = [
        altered(8, 2),
        altered(6, 1),
        offer(&[4], &[1]),
        offer(&[1], &[4, 5]),
        altered(10, 31),
        altered(1, 2),
    ];
    let codes = offers.map(|offer| refusal_code(&ask(&mut exchange(&credentials()), &offer)));
    assert_eq!(codes, [2, 3, 4, 5, 6, 6].map(Some));
}

#[test]
fn no_step_can_be_skipped() {
    let credentials = credentials();
    for read_challenge in [false, true] {
        let mut exchange = exchange(&credentials);
        exchange.receive(&offer(&[1], &[0]), || true);
        read_challenge.then(|| exchange.answer(ROOM));
        exchange.receive(&verdict(true), || true);
        assert_eq!((exchange.fault(), exchange.proof()), (Some(Fault::OutOfTurn), None));
    }
    assert_eq!(refusal_code(&exchange(&credentials).answer(ROOM)), Some(7));
}

#[test]
fn a_public_value_that_fixes_the_shared_one_is_refused() {
    for (_, group) in GROUPS {
        let below_prime = |by: u8| {
            let mut value = group.p.to_vec();
            *value.last_mut().unwrap() -= by;
            value
        };
        let own = Exponent::random(group);
        for value in [vec![], vec![0], vec![1], below_prime(1), below_prime(0), vec![1; group.p.len() + 1]] {
            assert!(own.agree(&value).is_none());
        }
        assert_eq!(own.agree(&below_prime(2)).unwrap().len(), group.p.len());
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn an_impostor_proves_nothing_whatever_it_alters(
        changes in prop::collection::vec(any::<(Index, Index, u8)>(), 0..4),
        cut: Option<(Index, Index)>,
        room in 0..200usize,
    ) {
        let right = credentials();
        let challenge = ask(&mut exchange(&right), &offer(&[1], &[0]));
        let mut messages = [offer(&[1], &[0]), host(&credentials(), true).reply(&challenge), verdict(true)];
        for (message, at, byte) in changes {
            *at.get_mut(&mut messages[message.index(3)]) = byte;
        }
        if let Some((message, at)) = cut {
            let message = message.get_mut(&mut messages);
            message.truncate(at.index(message.len()));
        }
        let mut exchange = exchange(&right);
        for message in messages {
            exchange.receive(&message, || true);
            prop_assert!(exchange.answer(room).len() <= room && exchange.proof().is_none());
        }
    }
}
