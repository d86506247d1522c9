//! The transmission phase: bytes become jobs, and the outcomes of jobs become bytes.
//!
//! Requests are cut into jobs strictly in their order of arrival, each as soon as the throttle and the memory
//! allow. Until then, the input waits. Jobs finish, and requests are answered, in any order.

mod job;
mod ledger;
mod reply;
mod request;
#[cfg(test)]
mod tests;

use std::mem;
use std::time::Duration;

use hazel_buf::Buf;
use hazel_rt::serve::{Budget, Sink};

pub(crate) use self::job::{Done, Job};
use self::ledger::Ledger;
pub(crate) use self::ledger::Ticket;
use self::request::{Action, Request, TRANSFER_LEN, Work, len_of};
use crate::handshake::Terms;
use crate::wire::{self, Partial, RequestHeader, Violation};
use crate::{Error, Limits};

pub(crate) struct Transmission<S> {
    terms: Terms,
    header: Partial<RequestHeader>,
    intake: Intake,
    ledger: Ledger<S>,
    is_stopping: bool,
    /// Says whether the next job, which moves that many bytes, has had its turn at the throttle.
    gate: Box<dyn FnMut(usize) -> bool>,
    /// The jobs that have had their turn, and no memory yet.
    passed_jobs: usize,
    /// How long the client has owed the bytes that are expected next.
    receiving_for: Duration,
    sending_for: Option<Duration>,
}

/// Where the newest request has got to.
enum Intake {
    Header,
    Admitting(Request),
    Cutting {
        request: usize,
        work: Work,
    },
    /// `work` is what comes after `job`.
    Filling {
        request: usize,
        work: Work,
        ticket: Ticket,
        job: Job,
        filled: usize,
    },
    /// A write that has failed still has its payload on the wire.
    Skipping {
        request: usize,
        missing: usize,
    },
    /// No more requests are taken.
    Ended,
}

enum Step {
    Continue,
    Wait,
    Start(Ticket, Job),
}

impl<S: Sink + Default> Transmission<S> {
    /// A running job takes `slot_size` bytes beside its data.
    pub(crate) fn new(terms: Terms, budget: Budget, slot_size: usize) -> Self {
        Self {
            terms,
            header: Partial::new(),
            intake: Intake::Header,
            ledger: Ledger::new(terms.structured, budget, slot_size),
            is_stopping: false,
            gate: Box::new(|_| true),
            passed_jobs: 0,
            receiving_for: Duration::ZERO,
            sending_for: None,
        }
    }

    /// Makes each job wait, before it takes any memory, until `gate` lets its bytes pass.
    pub(crate) fn behind(self, gate: impl FnMut(usize) -> bool + 'static) -> Self {
        Self { gate: Box::new(gate), ..self }
    }

    fn pass_gate(&mut self, jobs: usize, bytes_each: usize) -> bool {
        while self.passed_jobs < jobs && (self.gate)(bytes_each) {
            self.passed_jobs += 1;
        }
        self.passed_jobs >= jobs
    }

    /// Takes bytes until a job can start. Call it until it has none, and again after every other change, even
    /// with no input. Bytes that it leaves are waiting for memory or the throttle.
    pub(crate) fn next_job(&mut self, input: &mut &[u8]) -> Result<Option<(Ticket, Job)>, Violation> {
        if let Some(ticket) = self.ledger.next_flush() {
            return Ok(Some((ticket, Job { action: Action::Flush, bytes: 0..0, payload: Buf::default() })));
        }
        loop {
            let step;
            (self.intake, step) = match mem::replace(&mut self.intake, Intake::Ended) {
                Intake::Header | Intake::Admitting(_) if self.is_stopping => (Intake::Ended, Step::Continue),
                Intake::Header => self.parse(input)?,
                Intake::Admitting(request) => self.admit(request),
                Intake::Cutting { request, work } => self.cut(request, work),
                Intake::Filling { request, work, ticket, mut job, mut filled } => {
                    if wire::fill(&mut job.payload, &mut filled, input) {
                        self.receiving_for = Duration::ZERO;
                        (self.after_job(request, work), Step::Start(ticket, job))
                    } else {
                        (Intake::Filling { request, work, ticket, job, filled }, Step::Wait)
                    }
                }
                Intake::Skipping { request, missing } => self.skip(request, missing, input),
                Intake::Ended => {
                    *input = &[];
                    (Intake::Ended, Step::Wait)
                }
            };
            match step {
                Step::Continue => {}
                Step::Wait => return Ok(None),
                Step::Start(ticket, job) => return Ok(Some((ticket, job))),
            }
        }
    }

    fn parse(&mut self, input: &mut &[u8]) -> Result<(Intake, Step), Violation> {
        let Some(header) = self.header.gather(input) else { return Ok((Intake::Header, Step::Wait)) };
        self.receiving_for = Duration::ZERO;
        Ok((Request::parse(&header, self.terms)?.map_or(Intake::Ended, Intake::Admitting), Step::Continue))
    }

    fn admit(&mut self, arrived: Request) -> (Intake, Step) {
        let has_passed = self.pass_gate(self.ledger.prepaid_jobs(&arrived).unwrap_or(0), TRANSFER_LEN);
        let Some(request) = has_passed.then(|| self.ledger.admit(&arrived)).flatten() else {
            return (Intake::Admitting(arrived), Step::Wait);
        };
        match arrived.work {
            Ok(Some(work)) => (Intake::Cutting { request, work }, Step::Continue),
            Ok(None) | Err(_) => (Intake::Skipping { request, missing: arrived.payload_len }, Step::Continue),
        }
    }

    fn cut(&mut self, request: usize, mut work: Work) -> (Intake, Step) {
        let payload_len = |bytes| if work.action == Action::Write { len_of(bytes) } else { 0 };
        if self.ledger.has_failed(request) {
            return (Intake::Skipping { request, missing: payload_len(&work.bytes) }, Step::Continue);
        }
        let bytes = work.next_piece();
        let has_passed = self.pass_gate(1, Job::moved_len(work.action, &bytes));
        let Some(ticket) = has_passed.then(|| self.ledger.reserve(request, work.action, &bytes)).flatten()
        else {
            return (Intake::Cutting { request, work }, Step::Wait);
        };
        self.passed_jobs -= 1;
        let payload = Buf::recycled(payload_len(&bytes));
        work.bytes.start = bytes.end;
        let job = Job { action: work.action, bytes, payload };
        (Intake::Filling { request, work, ticket, job, filled: 0 }, Step::Continue)
    }

    fn after_job(&mut self, request: usize, work: Work) -> Intake {
        if work.bytes.is_empty() {
            self.ledger.seal(request);
            Intake::Header
        } else {
            Intake::Cutting { request, work }
        }
    }

    fn skip(&mut self, request: usize, before: usize, input: &mut &[u8]) -> (Intake, Step) {
        let missing = before - wire::take(input, before).len();
        if missing.div_ceil(TRANSFER_LEN) < before.div_ceil(TRANSFER_LEN) {
            self.receiving_for = Duration::ZERO;
        }
        if missing > 0 {
            return (Intake::Skipping { request, missing }, Step::Wait);
        }
        self.ledger.seal(request);
        (Intake::Header, Step::Continue)
    }

    pub(crate) fn complete(&mut self, ticket: &Ticket, outcome: Result<Done, Error>) {
        self.ledger.complete(ticket, outcome);
    }

    pub(crate) fn has_output(&self) -> bool {
        self.ledger.has_output()
    }

    pub(crate) fn output(&self) -> &S {
        self.ledger.output()
    }

    /// Gives up the replies so far. Their memory counts until they are [`sent`](Self::sent).
    pub(crate) fn take_output(&mut self) -> S {
        self.sending_for = Some(Duration::ZERO);
        self.ledger.take_output()
    }

    pub(crate) fn sent(&mut self, emptied: S) {
        self.sending_for = None;
        self.ledger.sent(emptied);
    }

    /// Finishes the requests that have begun, and ignores the rest. A client that reconnects sends those again,
    /// whereas it would pass an error on to its user.
    pub(crate) fn stop(&mut self) {
        self.is_stopping = true;
    }

    /// Whether the client has said goodbye, or a stop has taken effect.
    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.intake, Intake::Ended)
    }

    /// Whether no request is anywhere between its first byte and the last of its reply.
    pub(crate) fn is_idle(&self) -> bool {
        let is_between_requests = matches!(self.intake, Intake::Header) && !self.header.has_begun();
        (is_between_requests || self.has_ended())
            && self.ledger.is_empty()
            && !self.has_output()
            && self.sending_for.is_none()
    }

    /// Counts `elapsed` against whatever the client owes, and frees memory if the connection is idle.
    pub(crate) fn pass_time(&mut self, elapsed: Duration, limits: &Limits) -> Result<(), Violation> {
        let owes_bytes = match self.intake {
            Intake::Header => self.header.has_begun(),
            Intake::Filling { .. } | Intake::Skipping { .. } => true,
            Intake::Admitting(_) | Intake::Cutting { .. } | Intake::Ended => false,
        };
        if owes_bytes {
            self.receiving_for += elapsed;
        }
        self.sending_for = self.sending_for.map(|time| time + elapsed);
        if self.is_idle() {
            self.ledger.shrink();
        }
        if self.receiving_for > limits.receive_time {
            Err(Violation::SlowRequest)
        } else if self.sending_for > Some(limits.send_time) {
            Err(Violation::SlowReader)
        } else {
            Ok(())
        }
    }
}
