//! DH-HMAC-CHAP between the host and the target.

use hazel_nvmf::host::Error;
use hazel_nvmf::target::{Access, HostRule, Limits, Others};
use hazel_nvmf::{Credentials, Secret, Status};

use crate::blocks::exercise;
use crate::support::*;

fn random_credentials() -> Credentials {
    Credentials::new(Secret::random(), Secret::random()).expect("different secrets")
}

/// A target that demands what its host has.
fn guarded() -> (Fixture, Credentials) {
    let (mut fixture, credentials) = (Fixture::new(Limits::default()), random_credentials());
    let hosts = [(fixture.options.host_nqn.clone(), HostRule::Authenticated(credentials.clone()))].into();
    fixture.subsystem.set_access(Access { hosts, others: Others::Refused, ..Access::ANY_HOST });
    fixture.options.credentials = Some(credentials.clone());
    (fixture, credentials)
}

fn failure<T>(outcome: Result<T, Error>) -> &'static str {
    match outcome.map(drop) {
        Err(Error::Authentication(reason)) => reason,
        other => panic!("expected a failed authentication, got {other:?}"),
    }
}

#[test]
fn the_right_secrets_open_every_queue() {
    let (mut fixture, _) = guarded();
    fixture.options.io_queues = 2;
    run(async {
        let (controller, first) = fixture.open().await;
        let second = controller.ticket().open(2).await.unwrap();
        exercise(&first).await;
        exercise(&second).await;
        assert_eq!(refusal(controller.ticket().open(2).await), Status::INVALID_CONNECT_PARAMETERS);
    });
}

#[test]
fn a_wrong_or_missing_secret_is_refused_by_cause() {
    let (mut fixture, right) = guarded();
    run(async {
        for (host, controller, reason) in [
            (Secret::random(), right.controller().clone(), "refused this host's secret"),
            (right.host().clone(), Secret::random(), "did not prove"),
        ] {
            fixture.options.credentials = Some(Credentials::new(host, controller).unwrap());
            assert!(failure(fixture.connect().await).contains(reason));
        }
        fixture.options.credentials = None;
        assert_eq!(refusal(fixture.connect().await), Status::AUTHENTICATION_REQUIRED);
    });
}

#[test]
fn a_queue_on_which_the_controller_skips_authentication_is_refused() {
    let (fixture, _) = guarded();
    run(async {
        let controller = fixture.connect().await.unwrap();
        fixture.subsystem.set_access(Access::ANY_HOST);
        assert!(failure(controller.ticket().open(1).await).contains("proves nothing"));
        assert!(failure(fixture.connect().await).contains("proves nothing"));
    });
}
