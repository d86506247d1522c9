//! The clients of one export, and the fence between them.
//!
//! A client that gives up on a connection sends its changes again on another, so the first copies must not land after
//! that. A new connection therefore starts only once those that are known to be closed have finished their jobs. A
//! connection that may be half dead without anyone knowing is *replaceable*: a newer one's first change ends its right
//! to make any.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::latch::Latch;
use crate::witness::Witness;

/// How long the kernel's word that a client is still there counts, unless another client arrives.
const WITNESS_TIME: Duration = Duration::from_millis(1);

/// The other end of one connection.
pub struct Client {
    /// Its place in the order of accepting.
    number: u64,
    is_replaceable: bool,
    witness: Option<Witness>,
    last_seen: Mutex<Instant>,
    has_changed: AtomicBool,
    pub(crate) left: Latch,
    /// Set once its last job has finished.
    drained: Latch,
}

impl Client {
    pub(crate) fn new(number: u64, is_replaceable: bool, witness: Option<Witness>) -> Arc<Self> {
        Arc::new(Self {
            number,
            is_replaceable,
            witness,
            last_seen: Instant::now().into(),
            has_changed: false.into(),
            left: Latch::default(),
            drained: Latch::default(),
        })
    }

    /// Whether it has closed its connection or been replaced. Once true, it stays so, and it gets no more replies.
    pub fn has_left(&self) -> bool {
        if self.witness.is_some() && self.last_seen.lock().elapsed() >= WITNESS_TIME {
            self.ask_witness();
        }
        self.left.is_set()
    }

    fn ask_witness(&self) {
        *self.last_seen.lock() = Instant::now();
        if !self.left.is_set() && self.witness.as_ref().is_some_and(Witness::has_closed) {
            self.left.set();
        }
    }
}

#[derive(Default)]
pub(crate) struct Roster(Mutex<State>);

#[derive(Default)]
struct State {
    clients: Vec<Arc<Client>>,
    /// The highest number of a client that has made a change.
    newest_writer: u64,
}

/// A client's place on a roster. Dropping it says that none of its jobs is running.
pub(crate) struct Enrolment<'a> {
    roster: &'a Roster,
    client: Arc<Client>,
}

impl Roster {
    pub(crate) fn enrol(&self, client: Arc<Client>) -> Enrolment<'_> {
        self.0.lock().clients.push(client.clone());
        Enrolment { roster: self, client }
    }

    /// Resolves once no client that has left by now can change anything.
    pub(crate) async fn drained(&self) {
        let clients = self.0.lock().clients.clone();
        clients.iter().for_each(|client| client.ask_witness());
        for client in clients.iter().filter(|client| client.left.is_set() && client.has_changed.load(SeqCst))
        {
            client.drained.wait().await;
        }
    }

    /// Due before each change of `client` starts. Returns how many clients it has replaced, itself included.
    pub(crate) fn note_change(&self, client: &Client) -> usize {
        if client.has_changed.load(SeqCst) {
            return 0;
        }
        let mut state = self.0.lock();
        client.has_changed.store(true, SeqCst);
        state.note_writer(client.number)
    }
}

impl State {
    /// Returns how many clients that has replaced.
    fn note_writer(&mut self, number: u64) -> usize {
        self.newest_writer = self.newest_writer.max(number);
        let is_replaced = |other: &&Arc<Client>| {
            other.is_replaceable
                && other.number < self.newest_writer
                && other.has_changed.load(SeqCst)
                && !other.left.is_set()
        };
        self.clients.iter().filter(is_replaced).map(|other| other.left.set()).count()
    }
}

/// Lets a writer that is no NBD client replace an export's older connections, as a new client would.
pub struct Fence {
    pub(crate) roster: Arc<Roster>,
    pub(crate) accepted: Arc<AtomicU64>,
}

/// Such a writer, before its first change.
pub struct Newcomer {
    roster: Arc<Roster>,
    number: u64,
}

impl Fence {
    /// Due when the writer connects.
    pub fn arrive(&self) -> Newcomer {
        Newcomer { roster: self.roster.clone(), number: self.accepted.fetch_add(1, SeqCst) }
    }
}

impl Newcomer {
    /// Due before its first change starts. Returns how many clients it has replaced.
    pub fn note_change(self) -> usize {
        let clients = self.roster.0.lock().clients.clone();
        clients.iter().for_each(|client| client.ask_witness());
        self.roster.0.lock().note_writer(self.number)
    }
}

impl Drop for Enrolment<'_> {
    fn drop(&mut self) {
        self.roster.0.lock().clients.retain(|client| !Arc::ptr_eq(client, &self.client));
        self.client.drained.set();
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;

    #[test]
    fn a_change_replaces_older_writers_now_and_older_readers_when_they_write() {
        let roster = Roster::default();
        let clients = [(1, true), (2, true), (3, false), (4, true)].map(|(n, it)| Client::new(n, it, None));
        let mut enrolments: Vec<_> = clients.iter().map(|client| roster.enrol(client.clone())).collect();
        let left = || clients.each_ref().map(|client| client.has_left());
        assert_eq!([0, 3].map(|index| roster.note_change(&clients[index])), [0, 1]);
        assert_eq!(left(), [true, false, false, false]);

        assert!(block_on(poll_once(roster.drained())).is_none());
        enrolments.remove(0);
        block_on(roster.drained());

        // Even after the newest has gone.
        enrolments.pop();
        assert_eq!([1, 2].map(|index| roster.note_change(&clients[index])), [1, 0]);
        assert_eq!(left(), [true, true, false, false]);
    }
}
