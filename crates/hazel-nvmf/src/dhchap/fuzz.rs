//! A stranger's messages to either end.

use arbitrary::{Result, Unstructured};
use hazel_hosts::{Credentials, Secret};

use super::{Claim, Exchange, claim};
use crate::fuzz::alter;
use crate::{Nqn, Uuid};

pub(crate) fn authentication(script: &mut Unstructured<'_>) -> Result<()> {
    let [host, subsystem] = [1, 2].map(|number| Nqn::from_uuid(Uuid::from_u128(number)));
    let credentials = || Credentials::new(Secret::random(), Secret::random()).expect("they differ");
    let claim = Claim::new(host.clone(), subsystem.clone(), credentials());
    let mut exchange = Exchange::new(host, subsystem, credentials());
    // The larger groups differ only in being slow.
    let (hash, group) = (script.int_in_range(1..=3)?, script.int_in_range(0..=15)? / 15);
    let (mut message, mut owed) = (claim::offer(&[hash], &[group]), None::<claim::Owed>);
    for _ in 0..4 {
        mangle(script, &mut message)?;
        exchange.receive(&message, || true);
        let room = if script.arbitrary::<u8>()? < 240 { 4096 } else { script.int_in_range(0..=400)? };
        let mut answer = exchange.answer(room);
        assert!(answer.len() <= room && exchange.proof().is_none());
        mangle(script, &mut answer)?;
        assert!(owed.as_ref().is_none_or(|owed| owed.judge(&answer).is_err()));
        (message, owed) = match claim.reply(&answer) {
            Ok((reply, owed)) => (reply, Some(owed)),
            Err(_) => (claim::acceptance(), owed),
        };
    }
    Ok(())
}

fn mangle(script: &mut Unstructured<'_>, message: &mut Vec<u8>) -> Result<()> {
    if script.arbitrary::<u8>()? >= 224 {
        message.resize(script.int_in_range(0..=1200)?, script.arbitrary()?);
    }
    alter(script, message)
}
