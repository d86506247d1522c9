//! Carries a queue's authentication, which follows its Connect.

use hazel_buf::{Buf, SharedBuf};

use super::link::Link;
use super::{Error, Options};
use crate::Command;
use crate::dhchap::{Claim, Doubt};
use crate::spec::fabrics::{
    AUTHENTICATION_PROTOCOL, AUTHENTICATION_RECEIVE, AUTHENTICATION_SEND, MUST_AUTHENTICATE,
};
use crate::spec::wire_len;

/// Room for any message of the controller.
const ANSWER_LEN: usize = 4096;

/// Takes the `result` of a Connect, and returns it without the demand that has been met.
pub(super) async fn authenticate(link: &Link, options: &Options, result: u64) -> Result<u64, Error> {
    let Some(credentials) = &options.credentials else { return Ok(result) };
    if result & MUST_AUTHENTICATE == 0 {
        return Err(Error::Authentication(
            "the controller does not authenticate this host, so it proves nothing",
        ));
    }
    let claim = Claim::new(options.host_nqn.clone(), options.subsystem.clone(), credentials.clone());
    let challenge = ask(link, &Claim::offer()).await?;
    let (reply, owed) = or_give_up(link, claim.reply(&challenge)).await?;
    let response = ask(link, &reply).await?;
    send(link, &or_give_up(link, owed.judge(&response)).await?).await?;
    Ok(result & !MUST_AUTHENTICATE)
}

async fn or_give_up<T>(link: &Link, step: Result<T, Doubt>) -> Result<T, Error> {
    if let Some(farewell) = step.as_ref().err().and_then(|doubt| doubt.farewell()) {
        // This only lets the controller log the cause.
        let _ = send(link, &farewell).await;
    }
    step.map_err(|doubt| Error::Authentication(doubt.reason()))
}

async fn ask(link: &Link, message: &[u8]) -> Result<Buf, Error> {
    send(link, message).await?;
    call(link, AUTHENTICATION_RECEIVE, SharedBuf::default(), ANSWER_LEN).await
}

async fn send(link: &Link, message: &[u8]) -> Result<(), Error> {
    call(link, AUTHENTICATION_SEND, Buf::copy_from(message).freeze(), 0).await.map(drop)
}

async fn call(link: &Link, kind: u8, data: SharedBuf, expected_len: usize) -> Result<Buf, Error> {
    let [specific_low, specific_high, protocol] = AUTHENTICATION_PROTOCOL;
    let command = Command::fabrics(kind)
        .with_dword(10, u32::from_le_bytes([0, specific_low, specific_high, protocol]))
        .with_dword(11, wire_len(data.len() + expected_len));
    let completion = link.submit_admin(command, data, expected_len).await?;
    // A target may put off its verdict on the Connect until here.
    if completion.status.is_success() {
        Ok(completion.payload.data)
    } else {
        Err(Error::Refused(completion.status))
    }
}
