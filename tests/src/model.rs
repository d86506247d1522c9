//! What each sector may hold, and random requests that are checked against it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use fastrand::Rng;
use futures_util::future::join_all;
use hazel_nvmf::Status;
use hazel_nvmf::host::Error;
use parking_lot::Mutex;

use crate::{Client, Connection, Stamp, refusal, wait_for};

/// Requests in flight.
const LANES: usize = 32;

/// The requests that a load is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mix {
    /// Writes only, and none with FUA.
    Writes,
    /// Writes with and without FUA, reads, trims, Write Zeroes and flushes.
    Everything,
}

/// A model of a volume's first sectors, which start as zeroes. A read that disagrees with it is a panic.
pub struct Model(Arc<Mutex<State>>);

struct State {
    rng: Rng,
    /// For each sector, the last change that was acknowledged or seen, then any that failed since.
    allowed: Vec<Vec<Stamp>>,
    /// Sectors with a request in flight, since the order of overlapping requests is not defined.
    busy: Vec<bool>,
    last_stamp: Stamp,
}

#[derive(Clone, Copy)]
enum Request {
    Write { stamp: Stamp, fua: bool },
    Trim,
    WriteZeroes,
    Read,
    Flush,
}

fn indices(sectors: &Range<u64>) -> Range<usize> {
    let index = |sector| usize::try_from(sector).expect("a sector of the model");
    index(sectors.start)..index(sectors.end)
}

impl State {
    fn begin(&mut self, mix: Mix) -> (Request, Range<u64>) {
        loop {
            self.last_stamp += 1;
            let stamp = self.last_stamp;
            let (request, longest) = match (mix, self.rng.u8(..100)) {
                (Mix::Writes, _) | (_, 0..50) => (Request::Write { stamp, fua: false }, 32),
                (_, 50..52) => (Request::Write { stamp, fua: true }, 32),
                (_, 52..56) => (Request::Trim, 300),
                (_, 56..59) => (Request::WriteZeroes, 300),
                (_, 59) => (Request::Flush, 1),
                _ => (Request::Read, 32),
            };
            let (end, count) =
                (self.busy.len() as u64, if self.rng.bool() { 1 } else { self.rng.u64(1..=longest) });
            let first = self.rng.u64(..end);
            let sectors = first..end.min(first + count);
            let busy = &mut self.busy[indices(&sectors)];
            if !busy.contains(&true) {
                busy.fill(true);
                return (request, sectors);
            }
        }
    }

    fn changed(&mut self, sectors: &Range<u64>, stamp: Stamp, acknowledged: bool) {
        for allowed in &mut self.allowed[indices(sectors)] {
            if acknowledged {
                allowed.clear();
            }
            allowed.push(stamp);
        }
    }

    /// A value that a read has shown must stay.
    fn observed(&mut self, sectors: &Range<u64>, stamps: &[Stamp]) {
        for (sector, &stamp) in indices(sectors).zip(stamps) {
            let allowed = std::mem::replace(&mut self.allowed[sector], vec![stamp]);
            assert!(allowed.contains(&stamp), "sector {sector} holds stamp {stamp}, not one of {allowed:?}");
        }
    }
}

async fn step(state: &Mutex<State>, connection: &Connection, mix: Mix) -> Result<(), Error> {
    let (request, sectors) = state.lock().begin(mix);
    let (outcome, change) = match request {
        Request::Write { stamp, fua } => (connection.write(sectors.clone(), stamp, fua).await, Some(stamp)),
        Request::Trim => (connection.trim(sectors.clone()).await, Some(0)),
        Request::WriteZeroes => (connection.write_zeroes(sectors.clone()).await, Some(0)),
        Request::Flush => (connection.queue().flush().await, None),
        Request::Read => {
            let stamps = connection.read(sectors.clone()).await;
            (stamps.map(|stamps| state.lock().observed(&sectors, &stamps)), None)
        }
    };
    let mut state = state.lock();
    if let Some(stamp) = change {
        state.changed(&sectors, stamp, outcome.is_ok());
    }
    state.busy[indices(&sectors)].fill(false);
    outcome
}

impl Model {
    /// A model of at least 2048 sectors, whose requests follow from `seed`.
    pub fn new(seed: u64, sectors: usize) -> Self {
        assert!(sectors >= 2048, "the requests in flight need room");
        let (allowed, busy) = (vec![vec![0]; sectors], vec![false; sectors]);
        Self(Arc::new(Mutex::new(State { rng: Rng::with_seed(seed), allowed, busy, last_stamp: 0 })))
    }

    /// Keeps 32 requests in flight until the load is finished or the connection is lost.
    pub fn load(&self, client: &Client, mix: Mix) -> Load {
        let (state, progress) = (self.0.clone(), Arc::new(Progress::default()));
        let shared = progress.clone();
        let lanes = client.spawn(async move |connection| {
            let lane = async || {
                while !shared.finishing.load(SeqCst) {
                    match step(&state, connection, mix).await {
                        Ok(()) => drop(shared.succeeded.fetch_add(1, SeqCst)),
                        Err(error @ Error::Failed(_)) => shared.errors.lock().push(error),
                        Err(error) => return shared.errors.lock().push(error),
                    }
                }
            };
            join_all((0..LANES).map(|_| lane())).await;
        });
        Load { progress, lanes: Box::new(lanes) }
    }

    /// Makes at least this many requests of every kind together, and checks that none fails.
    #[track_caller]
    pub fn exercise(&self, client: &Client, requests: u64) {
        let load = self.load(client, Mix::Everything);
        load.advance(requests);
        load.finish_without_errors();
    }

    /// Reads and checks every sector. No load may be running.
    #[track_caller]
    pub fn check(&self, client: &Client) {
        let sectors = 0..self.0.lock().allowed.len() as u64;
        let stamps = client.read(sectors.clone()).expect("every sector can be read");
        self.0.lock().observed(&sectors, &stamps);
    }

    /// Checks that every sector is right or refused, and trims and counts those that are refused.
    #[track_caller]
    pub fn heal(&self, client: &Client) -> usize {
        let (len, mut refused) = (self.0.lock().allowed.len() as u64, 0);
        for sector in (0..len).map(|sector| sector..sector + 1) {
            match client.read(sector.clone()) {
                Ok(stamps) => self.0.lock().observed(&sector, &stamps),
                error => {
                    assert_eq!(refusal(error), Status::UNRECOVERED_READ_ERROR);
                    client.trim(sector.clone()).expect("a damaged sector can be trimmed");
                    self.0.lock().changed(&sector, 0, true);
                    refused += 1;
                }
            }
        }
        refused
    }
}

#[derive(Default)]
struct Progress {
    succeeded: AtomicU64,
    errors: Mutex<Vec<Error>>,
    finishing: AtomicBool,
}

/// Requests that go on in the background.
#[must_use]
pub struct Load {
    progress: Arc<Progress>,
    lanes: Box<dyn FnOnce()>,
}

impl Load {
    /// Waits until this many more requests have succeeded.
    #[track_caller]
    pub fn advance(&self, requests: u64) {
        assert!(self.try_advance(requests), "the load has ended: {:?}", self.errors().last());
    }

    /// The same, but returns false if the connection is lost first.
    #[track_caller]
    pub fn try_advance(&self, requests: u64) -> bool {
        let goal = self.progress.succeeded.load(SeqCst) + requests;
        let is_reached = || self.progress.succeeded.load(SeqCst) >= goal;
        // The client's thread holds the other reference for as long as any request is in flight.
        wait_for("requests to succeed", || is_reached() || Arc::strong_count(&self.progress) == 1);
        is_reached()
    }

    /// The errors so far.
    pub fn errors(&self) -> Vec<Error> {
        self.progress.errors.lock().clone()
    }

    /// Waits for the requests in flight, and returns all errors.
    pub fn finish(self) -> Vec<Error> {
        self.progress.finishing.store(true, SeqCst);
        (self.lanes)();
        self.progress.errors.lock().clone()
    }

    /// Finishes, and checks that no request has failed.
    #[track_caller]
    pub fn finish_without_errors(self) {
        let errors = self.finish();
        assert!(errors.is_empty(), "{} requests failed, the first with: {}", errors.len(), errors[0]);
    }
}
