//! The requests that have no reply yet, and the memory that they hold.

use std::mem;
use std::ops::Range;

use hazel_buf::SharedBuf;
use hazel_rt::serve::{Budget, Sink};
use slab::Slab;

use super::job::{Done, Job};
use super::reply;
use super::request::{Action, Failure, Request, TRANSFER_LEN, Work, blocks_of, len_of};
use crate::{Error, MAX_TRANSFER};

/// The most jobs that one connection runs at a time.
const MAX_JOBS: usize = 256;
/// An entry here, and a reply with no data.
const REQUEST_COST: usize = 256;

/// Names a job that has room to run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    request: usize,
    offset: u64,
    cost: usize,
}

struct Entry {
    cookie: u64,
    needs_flush: bool,
    /// Whether `cost` covers all its jobs.
    is_prepaid: bool,
    has_all_jobs: bool,
    running: usize,
    failure: Option<Failure>,
    cost: usize,
}

pub(super) struct Ledger<S> {
    structured: bool,
    budget: Budget,
    slot_size: usize,
    entries: Slab<Entry>,
    running: usize,
    /// Changes with FUA that have only their flush left.
    flushes: Vec<Ticket>,
    /// The data of unfinished simple replies, by request and offset.
    held: Vec<((usize, u64), SharedBuf)>,
    output: S,
    /// Takes the place of `output` while that is being sent.
    spare: S,
    output_cost: usize,
    sending_cost: usize,
}

impl<S: Sink + Default> Ledger<S> {
    pub(super) fn new(structured: bool, budget: Budget, slot_size: usize) -> Self {
        Self {
            structured,
            budget,
            slot_size,
            entries: Slab::new(),
            running: 0,
            flushes: Vec::new(),
            held: Vec::new(),
            output: S::default(),
            spare: S::default(),
            output_cost: 0,
            sending_cost: 0,
        }
    }

    /// How many jobs of a request get their memory when it is entered.
    pub(super) fn prepaid_jobs(&self, request: &Request) -> Option<usize> {
        // Held reads that took their memory piece by piece could all get stuck half-way.
        match &request.work {
            Ok(Some(Work { action: Action::Read, bytes })) if !self.structured => {
                Some(len_of(&blocks_of(bytes)).div_ceil(MAX_TRANSFER)).filter(|&transfers| transfers > 1)
            }
            _ => None,
        }
    }

    /// Enters a request, if there is room.
    pub(super) fn admit(&mut self, request: &Request) -> Option<usize> {
        let prepaid = self.prepaid_jobs(request).map(|jobs| jobs * (TRANSFER_LEN + self.slot_size));
        let (is_prepaid, cost) = (prepaid.is_some(), REQUEST_COST + prepaid.unwrap_or(0));
        let granted = if is_prepaid { self.budget.take_large(cost) } else { self.budget.take(cost) };
        granted.then(|| {
            self.entries.insert(Entry {
                cookie: request.cookie,
                needs_flush: request.needs_flush,
                is_prepaid,
                has_all_jobs: false,
                running: 0,
                failure: request.work.as_ref().err().copied(),
                cost,
            })
        })
    }

    pub(super) fn has_failed(&self, request: usize) -> bool {
        self.entries[request].failure.is_some()
    }

    /// Takes room for one job of a request, if there is any.
    pub(super) fn reserve(&mut self, request: usize, action: Action, bytes: &Range<u64>) -> Option<Ticket> {
        let entry = &mut self.entries[request];
        let cost = if entry.is_prepaid { 0 } else { self.slot_size + Job::buffer_len(action, bytes) };
        if self.running == MAX_JOBS || cost > 0 && !self.budget.take(cost) {
            return None;
        }
        self.running += 1;
        entry.running += 1;
        Some(Ticket { request, offset: bytes.start, cost })
    }

    /// Notes that a request gets no more jobs. If none is running, it has failed or had nothing to do.
    pub(super) fn seal(&mut self, request: usize) {
        let entry = &mut self.entries[request];
        entry.has_all_jobs = true;
        if entry.running == 0 {
            self.answer(request);
        }
    }

    pub(super) fn next_flush(&mut self) -> Option<Ticket> {
        self.flushes.pop()
    }

    pub(super) fn complete(&mut self, ticket: &Ticket, outcome: Result<Done, Error>) {
        let entry = &mut self.entries[ticket.request];
        let is_last = entry.has_all_jobs && entry.running == 1;
        entry.failure = entry.failure.or(outcome.as_ref().err().copied().map(Failure::Export));
        if is_last && entry.failure.is_none() && mem::take(&mut entry.needs_flush) {
            return self.flushes.push(*ticket);
        }
        self.running -= 1;
        entry.running -= 1;
        match outcome.ok().filter(|_| entry.failure.is_none()) {
            Some(Done::Data(data)) if self.structured => {
                reply::data_chunk(&mut self.output, entry.cookie, ticket.offset, data, is_last);
                return self.chunk_queued(ticket, is_last);
            }
            Some(Done::Extents(extents)) => {
                reply::status_chunk(&mut self.output, entry.cookie, &extents);
                return self.chunk_queued(ticket, is_last);
            }
            Some(Done::Data(data)) => {
                self.held.push(((ticket.request, ticket.offset), data));
                entry.cost += ticket.cost;
            }
            Some(Done::Nothing) | None => self.budget.give_back(ticket.cost),
        }
        if is_last {
            self.answer(ticket.request);
        }
    }

    fn chunk_queued(&mut self, ticket: &Ticket, is_last: bool) {
        self.output_cost += ticket.cost;
        if is_last {
            self.output_cost += self.entries.remove(ticket.request).cost;
        }
    }

    fn answer(&mut self, request: usize) {
        let Entry { cookie, failure, cost, .. } = self.entries.remove(request);
        self.output_cost += cost;
        match failure {
            Some(failure) if self.structured => reply::error_chunk(&mut self.output, cookie, failure),
            _ => reply::simple(&mut self.output, cookie, failure.map_or(0, Failure::errno)),
        }
        self.held.sort_unstable_by_key(|(place, _)| *place);
        for (_, data) in self.held.extract_if(.., |((owner, _), _)| *owner == request) {
            if failure.is_none() {
                self.output.share(data);
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn has_output(&self) -> bool {
        self.output_cost > 0
    }

    pub(super) fn output(&self) -> &S {
        &self.output
    }

    pub(super) fn take_output(&mut self) -> S {
        self.sending_cost = mem::take(&mut self.output_cost);
        mem::replace(&mut self.output, mem::take(&mut self.spare))
    }

    pub(super) fn sent(&mut self, emptied: S) {
        self.spare = emptied;
        self.budget.give_back(mem::take(&mut self.sending_cost));
    }

    /// Frees what a burst left behind. There must be no request and no output.
    pub(super) fn shrink(&mut self) {
        (self.entries, self.flushes, self.held, self.output, self.spare) = Default::default();
    }
}
