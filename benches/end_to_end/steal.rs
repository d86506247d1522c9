//! The time that a hypervisor takes from this machine's CPUs, which no contestant can help.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

/// A second of which a hypervisor took a greater share says little about Hazel.
pub(crate) const NOTICEABLE: f64 = 0.02;

/// The clock ticks of all CPUs since the machine started.
#[derive(Clone, Copy)]
pub(crate) struct Ticks {
    stolen: f64,
    all: f64,
}

impl Ticks {
    pub(crate) fn now() -> Self {
        let stat = std::fs::read_to_string("/proc/stat").expect("Linux has it");
        let ticks: Vec<f64> = stat.split_whitespace().skip(1).take(8).flat_map(str::parse).collect();
        Self { stolen: ticks[7], all: ticks.iter().sum() }
    }

    pub(crate) fn stolen_share_since(self, then: Self) -> f64 {
        (self.stolen - then.stolen) / (self.all - then.all).max(1.0)
    }
}

/// Runs `work`, and also returns the stolen share of each of its whole seconds.
pub(crate) fn watch<T>(work: impl FnOnce() -> T) -> (T, Vec<f64>) {
    std::thread::scope(|scope| {
        let (working, done) = mpsc::channel::<()>();
        let watcher = scope.spawn(move || {
            let mut readings = vec![Ticks::now()];
            while done.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                readings.push(Ticks::now());
            }
            readings.windows(2).map(|pair| pair[1].stolen_share_since(pair[0])).collect()
        });
        let outcome = work();
        drop(working);
        (outcome, watcher.join().expect("it only reads"))
    })
}
