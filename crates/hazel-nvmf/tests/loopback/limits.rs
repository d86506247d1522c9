//! Limits, on real sockets.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use futures_util::future::join_all;
use hazel_nvmf::host::{Controller, Error, Options};
use hazel_nvmf::target::{Limits, Target, TargetError};

use crate::blocks::exercise;
use crate::support::*;

/// Sends `bytes` and returns the fatal error status of the termination request that answers them.
fn provoke(fixture: &Fixture, bytes: &[u8]) -> u8 {
    let mut stream = TcpStream::connect(fixture.address).expect("a connection");
    stream.set_read_timeout(Some(Duration::from_secs(60))).expect("a timeout");
    stream.write_all(bytes).expect("room to write");
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).expect("an orderly close");
    assert_eq!(answer[..8], [3, 0, 24, 0, 24, 0, 0, 0]);
    answer[8]
}

#[test]
fn garbage_and_silence_get_a_termination_request() {
    let fixture = Fixture::new(Limits { handshake_time: Duration::from_secs(2), ..Limits::default() });
    assert_eq!(provoke(&fixture, b"GET / HTTP/1.1\r\n\r\n"), 1);
    assert_eq!(provoke(&fixture, &[0, 0, 128]), 2);
}

#[test]
fn a_connection_past_the_limit_is_refused_until_there_is_room() {
    let fixture = Fixture::new(Limits { connections: 2, ..Limits::default() });
    run(async {
        let (controller, queue) = fixture.open().await;
        assert!(matches!(fixture.connect().await, Err(Error::Terminated(5))));
        exercise(&queue).await;
        drop(controller);
        while fixture.connect().await.is_err() {
            hazel_rt::sleep(Duration::from_millis(20)).await;
        }
    });
}

#[test]
fn hosts_that_want_far_more_than_the_budget_all_finish() {
    for in_capsule_bytes in [64 << 10, 128 << 10] {
        let limits = Limits {
            buffered_bytes: 2 << 20,
            queue_buffered_bytes: 300 << 10,
            in_capsule_bytes,
            ..Limits::default()
        };
        let fixture = Fixture::new(limits);
        run(async {
            join_all((0..20).map(async |_| {
                let controller =
                    Controller::connect(fixture.address, Options::new(nqn("ram"))).await.unwrap();
                exercise(&controller.ticket().open(1).await.unwrap()).await;
            }))
            .await;
        });
    }
}

#[test]
fn impossible_limits_are_named() {
    let error = Target::new(Limits { queue_depth: 5000, ..Limits::default() }, &[]).err().unwrap();
    assert!(matches!(error, TargetError::InvalidLimits(rule) if rule.starts_with("queue_depth")));
}
