//! Scheduling, timers, workers and shutdown.
#![cfg(test)]

use std::cell::{Cell, RefCell};
use std::future::{pending, poll_fn};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use futures_lite::future::{self, yield_now};
use hazel_rt::{
    Elapsed, StartError, Worker, WorkerGone, Workers, before_sleep, block_on, now, sleep, sleep_until, spawn,
    timeout,
};
use tokio::sync::{mpsc, oneshot};

const MOMENT: Duration = Duration::from_millis(5);

fn run<T>(test: impl Future<Output = T>) -> T {
    // The limit is checked first, so that the poll it causes cannot make up for a lost wake.
    let limit = async {
        sleep(Duration::from_secs(120)).await;
        panic!("the test is stuck");
    };
    block_on(future::or(limit, test)).unwrap()
}

#[test]
fn runtimes_follow_each_other_but_do_not_nest() {
    assert!(hazel_rt::probe().is_ok());
    assert!(matches!(run(async { block_on(async {}) }), Err(StartError::Nested)));
    assert_eq!(run(async { spawn(async { 7 }).await }), 7);
}

#[test]
fn tasks_take_turns_and_before_sleep_comes_last() {
    let log = Rc::new(RefCell::new(String::new()));
    run(async {
        for name in ['a', 'b'] {
            let log = Rc::clone(&log);
            spawn(async move {
                for _ in 0..3 {
                    log.borrow_mut().push(name);
                    yield_now().await;
                }
            })
            .detach();
        }
        yield_now().await;
        log.borrow_mut().push('-');
        let tick = now();
        before_sleep().await;
        assert_eq!((log.borrow().as_str(), now()), ("ab-abab", tick));
    });
}

#[test]
fn a_busy_task_starves_nothing() {
    let worker = Worker::start("other").unwrap();
    run(async {
        let _busy = spawn(async {
            loop {
                yield_now().await;
            }
        });
        before_sleep().await;
        sleep(MOMENT).await;
        let file = hazel_rt::fs::File::from_std(tempfile::tempfile().unwrap(), hazel_rt::fs::Mode::Ring);
        assert!(file.sync_data().await.is_ok());
        assert_eq!(worker.handle().spawn(|| sleep(MOMENT)).await, Ok(()));
    });
}

#[test]
fn dropping_a_task_cancels_it() {
    run(async {
        let (held, released) = oneshot::channel::<()>();
        let task = spawn(async move {
            let _held = held;
            pending::<()>().await;
        });
        yield_now().await;
        drop(task);
        assert!(released.await.is_err());
    });
}

#[test]
fn timers_fire_in_order_and_never_early() {
    run(async {
        let (fired, mut order) = mpsc::unbounded_channel();
        let start = now();
        for step in [3, 1, 2, 1] {
            let fired = fired.clone();
            spawn(async move {
                sleep_until(start + MOMENT * step).await;
                assert!(now() >= start + MOMENT * step);
                fired.send(step).unwrap();
            })
            .detach();
        }
        for step in [1, 1, 2, 3] {
            assert_eq!(order.recv().await, Some(step));
        }
        thread::sleep(MOMENT);
        let before = Instant::now();
        assert_eq!(timeout(MOMENT, sleep(Duration::MAX)).await, Err(Elapsed));
        assert!(before.elapsed() >= MOMENT);
        assert_eq!(timeout(Duration::ZERO, async { 1 }).await, Ok(1));
    });
}

#[test]
fn no_wake_between_threads_is_lost() {
    let workers = Workers::start("echo", 2).unwrap();
    let (to_first, mut first_input) = mpsc::channel(1);
    let (to_second, mut second_input) = mpsc::channel(1);
    let (to_main, mut output) = mpsc::channel(1);
    workers.handles()[0].spawn(async move || {
        while let Some(number) = first_input.recv().await {
            to_second.send(number).await.unwrap();
        }
    });
    let plain = thread::spawn(move || {
        while let Some(number) = second_input.blocking_recv() {
            to_main.blocking_send(number).unwrap();
        }
    });
    run(async {
        for number in 0..10_000 {
            to_first.send(number).await.unwrap();
            assert_eq!(workers.handles()[1].spawn(async move || number).await, Ok(number));
            assert_eq!(output.recv().await, Some(number));
        }
    });
    drop(workers);
    plain.join().unwrap();
}

#[test]
fn shutdown_drops_tasks_on_their_own_thread_while_another_wakes_them() {
    for _ in 0..100 {
        let (wakers, received) = std::sync::mpsc::channel::<std::task::Waker>();
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = Arc::clone(&stop);
        let waking = thread::spawn(move || {
            let waker = received.recv().unwrap();
            while !stopped.load(Ordering::Relaxed) {
                waker.wake_by_ref();
            }
        });
        let polls = Rc::new(Cell::new(0));
        run(async {
            let counted = Rc::clone(&polls);
            spawn(poll_fn(move |cx| {
                if counted.replace(counted.get() + 1) == 0 {
                    wakers.send(cx.waker().clone()).unwrap();
                }
                Poll::<()>::Pending
            }))
            .detach();
            while polls.get() < 2 {
                sleep(Duration::from_micros(50)).await;
            }
        });
        stop.store(true, Ordering::Relaxed);
        assert_eq!(Rc::strong_count(&polls), 1);
        waking.join().unwrap();
    }
}

#[test]
fn a_dropped_worker_has_released_its_tasks_and_refuses_more() {
    let worker = Worker::start("named").unwrap();
    let handle = worker.handle();
    let held = Arc::new(());
    let captured = Arc::clone(&held);
    let unfinished = handle.spawn(async move || {
        let _held = captured;
        pending::<()>().await;
    });
    let name = future::block_on(handle.spawn(async || thread::current().name().map(str::to_owned)));
    assert_eq!(name, Ok(Some("named".to_owned())));
    drop(worker);
    assert_eq!(Arc::strong_count(&held), 1);
    assert_eq!(run(unfinished), Err(WorkerGone));
    assert_eq!(run(handle.spawn(async || ())), Err(WorkerGone));
}

#[test]
fn a_worker_can_be_dropped_by_its_own_task() {
    let worker = Worker::start("self").unwrap();
    let handle = worker.handle();
    assert_eq!(run(handle.spawn(async move || drop(worker))), Ok(()));
    assert_eq!(run(handle.spawn(async || ())), Err(WorkerGone));
}

#[test]
fn a_panic_ends_the_worker_and_fails_everyone_who_waits_for_it() {
    let worker = Worker::start("doomed").unwrap();
    let bystander = worker.handle().spawn(pending::<()>);
    let culprit = worker.handle().spawn(async || panic!("on purpose"));
    assert!(run(culprit).is_err());
    assert_eq!(run(bystander), Err(WorkerGone));
    assert_eq!(run(worker.handle().spawn(async || ())), Err(WorkerGone));
}
