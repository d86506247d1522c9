//! A device that breaks in service. No request may hang, fail, or give a wrong result.

use std::time::Duration;

use doca_stand_in::{Answers, Fault};

use super::*;

fn breaking(fault: Fault) -> Behaviour {
    Behaviour { fault: Some(fault), healthy_tasks: AFTER_THE_TEST, ..Behaviour::default() }
}

#[track_caller]
fn is_given_up(fault: Fault, words: &str) {
    on_device(&breaking(fault), async |cipher| {
        mixed_traffic(cipher, 40, true).await;
        assert!(!cipher.is_accelerated());
        let reason = cipher.check_device_did_all().expect_err("it was given up").to_string();
        assert!(reason.contains(words), "{reason}");
        mixed_traffic(cipher, 8, true).await;
    });
}

#[test]
fn one_that_cannot_be_restarted_is_given_up() {
    is_given_up(Fault::Dies, "doca_ctx_start fails with DOCA_ERROR_DRIVER");
}

#[test]
fn one_that_hangs_is_given_up() {
    is_given_up(Fault::Hangs, "has not finished a task");
}

#[test]
fn one_that_never_finishes_stopping_is_given_up() {
    is_given_up(Fault::StaysStopping, "has taken no task");
}

#[test]
fn one_whose_queue_stays_full_is_given_up() {
    is_given_up(Fault::TakesNothing, "has taken no task");
}

#[test]
fn memory_that_a_lost_task_still_writes_to_is_never_used_again() {
    on_device(&breaking(Fault::LosesOne), async |cipher| {
        let sample = Sample::new(cipher, 1, 8).await;
        let mut results = Vec::new();
        while cipher.is_accelerated() {
            results.push(sample.seals().await);
        }
        results.extend(join_all((0..32).map(|_| sample.seals())).await);
        hazel_rt::sleep(Duration::from_millis(50)).await;
        assert!(results.iter().all(|sealed| **sealed == *sample.ciphertext));
    });
}

#[test]
fn one_that_does_nothing_useful_is_covered_for_and_then_given_up() {
    for fault in [Fault::FailsAll, Fault::WritesNothing, Fault::RefusesKeys] {
        on_device(&breaking(fault), async |cipher| {
            mixed_traffic(cipher, 8, true).await;
            assert!(cipher.is_accelerated(), "{fault:?}");
            let sample = Sample::new(cipher, 1, 1).await;
            join_all((0..1100).map(|_| sample.seals())).await;
            assert!(!cipher.is_accelerated(), "{fault:?}");
        });
    }
}

#[test]
fn one_that_fails_now_and_then_is_kept() {
    for (chains, mismatch_stops) in [(false, false), (false, true), (true, false), (true, true)] {
        let answers = Answers { chains, mismatch_stops, ..Answers::default() };
        on_device(&Behaviour { answers, ..breaking(Fault::FailsSome) }, async |cipher| {
            mixed_traffic(cipher, 40, true).await;
            assert!(cipher.is_accelerated() && cipher.check_device_did_all().is_err());
        });
    }
}

#[test]
fn a_disk_full_of_forgeries_does_not_cost_the_device() {
    on_device(&Behaviour { latency_micros: 0, ..Behaviour::default() }, async |cipher| {
        let sample = Sample::new(cipher, 1, 1).await;
        join_all((0..1100).map(|_| sample.is_refused_with_a_forgery_at(0))).await;
        sample.opens().await;
        cipher.check_device_did_all().unwrap();
    });
}
