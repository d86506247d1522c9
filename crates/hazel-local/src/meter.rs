//! Counts a volume's requests. Each thread has a meter of its own, so that none waits for another's cache line.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hazel_control::admin::Traffic;

/// The upper bound of the first latency bucket, in nanoseconds. Each later one has twice that of the one before, and the last has none.
const FIRST_BOUND: u64 = 25_000;
const BUCKETS: usize = 20;

#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Read,
    /// Deallocations too, with no bytes.
    Write,
    Flush,
}

#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Meter([Counters; 3]);

#[derive(Default)]
struct Counters {
    bytes: AtomicU64,
    nanoseconds: AtomicU64,
    /// By their latency.
    requests: [AtomicU64; BUCKETS],
}

/// The upper bounds, in seconds, of [`Traffic::latencies`].
pub(crate) fn latency_bounds() -> impl Iterator<Item = f64> {
    (0..BUCKETS - 1)
        .map(|bucket| Duration::from_nanos(FIRST_BOUND << bucket).as_secs_f64())
        .chain([f64::INFINITY])
}

impl Meter {
    /// Only its own thread may call this.
    pub(crate) fn count(&self, operation: Operation, bytes: usize, latency: Duration) {
        let add =
            |counter: &AtomicU64, amount| counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
        let (counters, nanoseconds) =
            (&self.0[operation as usize], u64::try_from(latency.as_nanos()).unwrap_or(0));
        let bucket = nanoseconds.div_ceil(FIRST_BOUND).next_power_of_two().ilog2() as usize;
        add(&counters.bytes, bytes as u64);
        add(&counters.nanoseconds, nanoseconds);
        add(&counters.requests[bucket.min(BUCKETS - 1)], 1);
    }

    pub(crate) fn sum<'a>(meters: impl Iterator<Item = &'a Self>, operation: Operation) -> Traffic {
        let add = |sum: &mut u64, counter: &AtomicU64| *sum = sum.wrapping_add(counter.load(Relaxed));
        let mut total = Traffic { latencies: vec![0; BUCKETS], ..Traffic::default() };
        for counters in meters.map(|meter| &meter.0[operation as usize]) {
            add(&mut total.bytes, &counters.bytes);
            add(&mut total.nanoseconds, &counters.nanoseconds);
            total.latencies.iter_mut().zip(&counters.requests).for_each(|(sum, counter)| add(sum, counter));
        }
        Traffic { requests: total.latencies.iter().sum(), ..total }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_counts_in_the_first_bucket_whose_bound_it_keeps() {
        for microseconds in [0, 25, 26, 50, 51, 6_553_600, 6_553_601, 1 << 40] {
            let (meter, latency) = (Meter::default(), Duration::from_micros(microseconds));
            meter.count(Operation::Flush, 0, latency);
            let counted = Meter::sum([&meter].into_iter(), Operation::Flush).latencies;
            let expected = latency_bounds().position(|bound| latency.as_secs_f64() <= bound);
            assert_eq!(counted.iter().position(|&count| count == 1), expected, "{latency:?}");
        }
    }
}
