//! Load over NVMe-oF, from Hazel's own host with a thread for each connection.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hazel_buf::Buf;
use hazel_nvmf::host::{Controller, IoQueue, Options};
use hazel_nvmf::{Endpoint, Nqn, Psk};
use hdrhistogram::Histogram;

use crate::workload::{Sample, Second, Workload};

/// The name that every client of the benchmark goes by.
pub(crate) const HOST: &str = "nqn.2014-08.org.nvmexpress:uuid:6b1c2f0e-5d0a-4c57-9a3e-62656e636821";

#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) endpoint: Endpoint,
    pub(crate) subsystem: Nqn,
    pub(crate) tls: Option<Psk>,
}

/// In nanoseconds.
type Latencies = Histogram<u64>;

fn no_latencies() -> Latencies {
    Histogram::new(3).expect("three digits are allowed")
}

fn micros(latencies: &Latencies, quantile: f64) -> f64 {
    latencies.value_at_quantile(quantile) as f64 / 1e3
}

/// Runs until `time` has passed, or without one, until the workload has gone over the volume once.
pub(crate) fn run(target: &Target, workload: Workload, time: Option<Duration>) -> Sample {
    let connection = || {
        let load = async {
            let host_nqn = HOST.parse().expect("it is an NQN");
            let options =
                Options { host_nqn, tls: target.tls.clone(), ..Options::new(target.subsystem.clone()) };
            let controller = Controller::connect(target.endpoint, options).await.expect("the target serves");
            load(&controller.ticket().open(1).await.expect("the target has a queue"), workload, time).await
        };
        hazel_rt::block_on(load).expect("io_uring works")
    };
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..workload.connections).map(|_| scope.spawn(connection)).collect();
        threads.into_iter().map(|thread| thread.join().expect("the load succeeds")).collect()
    });

    let (mut all, mut seconds, mut iops) = (no_latencies(), Vec::new(), 0.0);
    for (own_seconds, elapsed) in outcomes {
        seconds.resize_with(seconds.len().max(own_seconds.len()), no_latencies);
        for (own, second) in own_seconds.iter().zip(&mut seconds) {
            *second += own;
            all += own;
            iops += own.len() as f64 / elapsed.as_secs_f64();
        }
    }
    let summary = |second: &Latencies| Second {
        requests: second.len(),
        p50: micros(second, 0.5),
        p99: micros(second, 0.99),
        max: micros(second, 1.0),
    };
    Sample {
        requests: all.len() as f64,
        iops,
        p50: Some(micros(&all, 0.5)),
        p99: Some(micros(&all, 0.99)),
        seconds: seconds.iter().map(summary).collect(),
        ..Sample::default()
    }
}

/// Returns the latencies of the requests that began in each second, and how long all of them took.
async fn load(queue: &IoQueue, workload: Workload, time: Option<Duration>) -> (Vec<Latencies>, Duration) {
    let slots = queue.namespace().blocks / u64::from(workload.sectors());
    let mut data = Buf::zeroed(workload.bytes as usize);
    fastrand::fill(&mut data);
    let (data, issued, seconds) = (data.freeze(), Cell::new(0), RefCell::new(Vec::new()));
    // A short turn would otherwise keep to the start of the volume.
    let (origin, start) = (time.map_or(0, |_| fastrand::u64(..slots)), Instant::now());
    let stream = async |_| {
        let mut now = Instant::now();
        while time.map_or(issued.get() < slots, |time| now - start < time) {
            let next = origin + issued.replace(issued.get() + 1);
            let slot = if workload.random { fastrand::u64(..slots) } else { next % slots };
            let first = slot * u64::from(workload.sectors());
            if fastrand::u8(..100) < workload.read_percent {
                queue.read(first, workload.sectors()).await.expect("the read succeeds");
            } else {
                queue.write(first, data.clone(), false).await.expect("the write succeeds");
            }
            if workload.flush_each {
                queue.flush().await.expect("the flush succeeds");
            }
            let began = std::mem::replace(&mut now, Instant::now());
            let second = usize::try_from((began - start).as_secs()).expect("the run is not that long");
            let mut seconds = seconds.borrow_mut();
            if seconds.len() <= second {
                seconds.resize_with(second + 1, no_latencies);
            }
            seconds[second] += u64::try_from((now - began).as_nanos()).unwrap_or(u64::MAX);
        }
    };
    join_all((0..workload.depth).map(stream)).await;
    let elapsed = start.elapsed();
    // Otherwise this contestant would still be busy during the next one's turn.
    queue.flush().await.expect("the flush succeeds");
    (seconds.into_inner(), elapsed)
}
