//! Load over NVMe/TCP, from Hazel's own host on one thread and one queue.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hazel_buf::Buf;
use hazel_nvmf::host::IoQueue;
use hazel_tests::SECTOR;

use crate::workload::{Sample, Workload};

/// Runs until `time` has passed, or without one, until the workload has gone over the volume once.
pub(crate) async fn run(queue: &IoQueue, workload: Workload, time: Option<Duration>) -> Sample {
    let slots = queue.namespace().blocks / u64::from(workload.sectors);
    let mut data = Buf::zeroed(workload.sectors as usize * SECTOR);
    fastrand::fill(&mut data);
    let (data, issued, start) = (data.freeze(), Cell::new(0), Instant::now());
    let stream = async |_| {
        let (mut latencies, mut now) = (Vec::new(), Instant::now());
        while time.map_or(issued.get() < slots, |time| now - start < time) {
            let next = issued.replace(issued.get() + 1);
            let first = u64::from(workload.sectors)
                * if workload.random { fastrand::u64(..slots) } else { next % slots };
            if fastrand::u8(..100) < workload.read_percent {
                queue.read(first, workload.sectors).await.expect("the read succeeds");
            } else {
                queue.write(first, data.clone(), false).await.expect("the write succeeds");
            }
            if workload.flush_each {
                queue.flush().await.expect("the flush succeeds");
            }
            let began = std::mem::replace(&mut now, Instant::now());
            latencies.push(now - began);
        }
        latencies
    };
    let streams = join_all((0..workload.depth).map(stream)).await;
    let elapsed = start.elapsed();
    // Otherwise this contestant would still be busy during the next one's turn.
    queue.flush().await.expect("the flush succeeds");

    let mut latencies = streams.concat();
    latencies.sort_unstable();
    let percentile = |percent: usize| latencies[latencies.len() * percent / 100].as_secs_f64() * 1e6;
    let requests = issued.get();
    Sample {
        requests,
        iops: requests as f64 / elapsed.as_secs_f64(),
        p50: percentile(50),
        p99: percentile(99),
        ..Sample::default()
    }
}
