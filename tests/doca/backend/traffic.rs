//! A healthy device.

use std::time::Duration;

use doca_stand_in::Answers;
use futures_lite::future::poll_once;

use super::*;

/// 32 runs in which any three of the questions, the release among them, meet in all eight ways.
fn all_answers() -> impl Iterator<Item = (bool, Answers)> {
    (0..32_u32).map(|run| {
        // Three different masks of odd weight never cancel out, so their parities are independent.
        let mut masks = (0..32_u32).filter(|mask| mask.count_ones() % 2 == 1);
        let mut next = || (run & masks.next().expect("16 questions at most")).count_ones() % 2 == 1;
        (next(), Answers::from_fn(next))
    })
}

#[test]
fn whatever_the_open_questions_turn_out_to_be_a_forgery_fails_only_its_own_read() {
    let installations =
        [Release::Newest, Release::Oldest].map(|it| Installation::new(it, &Behaviour::default()));
    for (oldest, answers) in all_answers() {
        println!("oldest release: {oldest}, {answers:?}");
        let installation = &installations[usize::from(oldest)];
        installation.set(&Behaviour { answers, max_tasks: 48, queue_depth: 16, ..Behaviour::default() });
        let report = on_installed(installation, async |cipher| {
            mixed_traffic(cipher, 8, false).await;
            cipher.check_device_did_all().unwrap();
            mixed_traffic(cipher, 12, true).await;
            mixed_traffic(cipher, 4, false).await;
            assert!(cipher.is_accelerated());
        });
        let report = report.expect("the device is closed");
        assert!(report.overtakes > 0 && report.refused_as_full > 0, "{report:?}");
        assert_eq!(report.starts > 1, answers.mismatch_stops);
    }
}

#[test]
fn a_tick_is_one_batch_and_no_sector_is_copied() {
    let run = |requests| {
        let work = async |cipher: &HybridCipher| {
            let sample = Sample::new(cipher, 1, 32).await;
            join_all((0..requests).map(|_| sample.seals())).await;
            join_all((0..requests).map(|_| sample.opens())).await;
        };
        on_device(&Behaviour::default(), work).expect("the device is closed")
    };
    let (idle, busy) = (run(0), run(8));
    assert_eq!((busy.tasks - idle.tasks, busy.doorbells - idle.doorbells), (2 * 8 * 32, 2));
    assert_eq!((busy.in_largest_map, busy.registrations), (busy.tasks, 2));
}

#[test]
fn buffers_outside_the_arena_are_copied() {
    // The arena has no buffer of more than 1 MiB.
    const SECTORS: usize = 300;
    let report = on_device(&Behaviour::default(), async |cipher| {
        let sample = Sample::new(cipher, 1, SECTORS).await;
        sample.seals().await;
        sample.opens().await;
        cipher.check_device_did_all().unwrap();
    });
    let report = report.expect("the device is closed");
    assert_eq!(report.tasks - report.in_largest_map, 2 * SECTORS as u64);
}

#[test]
fn a_pool_of_one_task_holds_requests_back_and_fails_none() {
    on_device(&Behaviour { max_tasks: 2, ..Behaviour::default() }, async |cipher| {
        mixed_traffic(cipher, 24, false).await;
        cipher.check_device_did_all().unwrap();
    });
}

#[test]
fn one_read_may_mix_keys_and_unwritten_sectors() {
    on_device(&Behaviour::default(), async |cipher| {
        let (first, second) = (Sample::new(cipher, 1, 3).await, Sample::new(cipher, 2, 3).await);
        let (split, job) =
            (2 * SECTOR_SIZE, |index| [first.job(0), None, second.job(2)].into_iter().nth(index)?);
        let mixed = Buf::copy_from(&[&first.ciphertext[..split], &second.ciphertext[split..]].concat());
        let expected =
            [&first.plaintext[..SECTOR_SIZE], &[0; SECTOR_SIZE], &second.plaintext[split..]].concat();
        assert!(*cipher.open(job, mixed).await.unwrap() == *expected);
        assert!(
            *cipher.open(|_| None, Buf::copy_from(&first.ciphertext)).await.unwrap() == [0; 3 * SECTOR_SIZE]
        );
        cipher.check_device_did_all().unwrap();
    });
}

#[test]
fn a_refused_sectors_plaintext_is_wiped() {
    on_device(&Behaviour::default(), async |cipher| {
        // The arena is shared with the other tests, so the seed is one that they do not use.
        let sample = Sample::new(cipher, 1 << 40, 1).await;
        sample.is_refused_with_a_forgery_at(0).await;
        // The buffers that were freed last are handed out first.
        let recycled: Vec<_> = (0..16).map(|_| Buf::recycled(SECTOR_SIZE)).collect();
        assert!(recycled.iter().all(|buf| buf[64..] != sample.plaintext[64..]));
    });
}

#[test]
fn a_key_leaves_the_device_with_its_last_clone() {
    let report = on_device(&Behaviour::default(), async |cipher| {
        for seed in 0..10 {
            Sample::new(cipher, seed, 1).await.seals().await;
        }
    });
    assert_eq!(report.expect("the device is closed").most_keys, 1);
}

/// The stand-in aborts if a task's memory changes, or if its key or a buffer is destroyed, before its callback.
#[test]
fn requests_may_be_dropped_while_the_device_has_their_buffers() {
    let slow = Behaviour { latency_micros: 20_000, max_tasks: 80, ..Behaviour::default() };
    let report = on_device(&slow, async |cipher| {
        for seed in 0..3 {
            let sample = Sample::new(cipher, seed, 32).await;
            let mut both = Box::pin(futures_lite::future::zip(sample.seals(), sample.opens()));
            assert!(poll_once(&mut both).await.is_none());
            hazel_rt::sleep(Duration::from_millis(1)).await;
            drop(both);
            drop(sample);
            drop([(); 8].map(|()| Buf::copy_from(&[0x55; 32 * SECTOR_SIZE])));
            if seed < 2 {
                mixed_traffic(cipher, 2, false).await;
            }
        }
        cipher.check_device_did_all().unwrap();
    });
    assert!(report.is_some(), "the teardown waits for the last tasks");
}

#[test]
fn the_worker_sleeps_until_it_is_notified_and_polls_nothing_when_idle() {
    let report = on_device(&Behaviour { latency_micros: 4000, ..Behaviour::default() }, async |cipher| {
        mixed_traffic(cipher, 2, false).await;
    });
    assert!(report.expect("the device is closed").notifications > 0);

    // With no latency, the number of polls does not depend on the clock.
    let polls = |idle| {
        let instant = Behaviour { latency_micros: 0, ..Behaviour::default() };
        on_device(&instant, async |_| hazel_rt::sleep(idle).await).expect("the device is closed").polls
    };
    assert_eq!(polls(Duration::from_millis(300)), polls(Duration::from_millis(1)));
}
