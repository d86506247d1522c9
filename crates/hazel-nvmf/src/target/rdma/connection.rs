//! One connection, free of I/O: capsules, data and time go in, and work for the device and deadlines come out.

use std::collections::VecDeque;
use std::mem;
use std::time::Instant;

use hazel_buf::SharedBuf;
use hazel_verbs::Remote;
use zerocopy::FromBytes;

use crate::payload::Layout;
use crate::spec::command::{CompletionEntry, Direction, Sgl};
use crate::target::driver::Carrier;
use crate::target::job::Job;
use crate::target::queue::{Course, Queue, Replies};
use crate::{Command, Payload, ProtocolError};

/// What the device is to do, in order.
pub(super) enum Work {
    /// Read the data of a command, for [`Connection::fetched`].
    Fetch(Remote, Layout),
    /// Write the data if there is any, and then send the entry. [`Connection::sent`] must follow.
    Respond {
        data: Option<(Remote, Layout, Payload<SharedBuf>)>,
        entry: CompletionEntry,
        invalidate: Option<u32>,
    },
}

#[derive(Default)]
struct Output {
    work: VecDeque<(Job, Work)>,
    closed: bool,
}

impl Replies for Output {
    fn send(&mut self, job: &Job, entry: CompletionEntry, data: Option<&Payload<SharedBuf>>) {
        if !self.closed {
            let (sgl, remote) = (job.command.sgl(), job.command.sgl().remote());
            let invalidate = (sgl.kind == Sgl::KEYED_ONCE && remote.len > 0).then_some(remote.key);
            let data = data.map(|payload| (remote, job.layout, payload.clone()));
            self.work.push_back((*job, Work::Respond { data, entry, invalidate }));
        }
    }
}

pub(super) struct Connection {
    queue: Queue,
    output: Output,
    /// Commands that may not start yet, with their data unless it has to be fetched. The queue's depth bounds them.
    waiting: VecDeque<(Job, Option<Payload>)>,
    /// The commands whose data is being read, and when it must be here.
    fetching: VecDeque<(Job, Instant)>,
    /// What each reply that is being sent holds of the budget, and when it must be gone.
    sending: VecDeque<(usize, Instant)>,
    /// No more commands are taken.
    stopped: bool,
}

impl Connection {
    pub(super) fn new(queue: Queue) -> Self {
        let (output, waiting, fetching, sending) = Default::default();
        Self { queue, output, waiting, fetching, sending, stopped: false }
    }

    pub(super) fn receive(&mut self, capsule: &[u8], now: Instant) {
        if self.stopped {
            return;
        }
        match self.parse(capsule) {
            Ok(command) => {
                self.waiting.push_back(command);
                self.admit(now);
            }
            Err(error) => {
                self.queue.log(format_args!("closed a connection: {error}"));
                self.close();
            }
        }
    }

    fn parse(&mut self, capsule: &[u8]) -> Result<(Job, Option<Payload>), ProtocolError> {
        let (command, data) = Command::read_from_prefix(capsule).map_err(|_| ProtocolError::BadLength)?;
        if data.len() > self.queue.in_capsule_len() {
            return Err(ProtocolError::CapsuleTooLarge);
        }
        let mut job = self.queue.accept(command)?;
        job.refusal = job.refusal.or(command.check_sgl(data.len(), &[Sgl::KEYED, Sgl::KEYED_ONCE]).err());
        let sends_data =
            job.refusal.is_none() && command.direction() == Direction::ToTarget && job.layout.wire_len() > 0;
        Ok((job, if sends_data { job.layout.split(data) } else { Some(Payload::default()) }))
    }

    /// Starts the commands that need wait no longer.
    fn admit(&mut self, now: Instant) {
        while let Some((job, payload)) = self.waiting.pop_front_if(|(job, payload)| match payload {
            _ if !self.queue.may_start(job, now) => false,
            Some(_) => self.queue.budget.take(job.charge),
            None => self.queue.budget.take_solicited(job.charge),
        }) {
            match payload {
                Some(payload) => self.queue.start(&job, payload, now, &mut self.output),
                None => {
                    self.output.work.push_back((job, Work::Fetch(job.command.sgl().remote(), job.layout)))
                }
            }
        }
    }

    /// Takes the next piece of work, which the device must get.
    pub(super) fn next_work(&mut self, now: Instant) -> Option<Work> {
        let (job, work) = self.output.work.pop_front()?;
        let limits = &self.queue.registry.limits;
        match work {
            Work::Fetch(..) => self.fetching.push_back((job, now + limits.receive_time)),
            Work::Respond { .. } => {
                self.sending.push_back((job.charge, now + limits.send_time));
                self.queue.retire_replies();
            }
        }
        Some(work)
    }

    /// Starts the command of the oldest fetch, with the data that `payload` makes for its layout.
    pub(super) fn fetched(&mut self, payload: impl FnOnce(Layout) -> Option<Payload>, now: Instant) {
        if let Some((job, _)) = self.fetching.pop_front() {
            self.queue.budget.solicited_arrived(job.charge);
            match payload(job.layout) {
                Some(payload) => self.queue.start(&job, payload, now, &mut self.output),
                None => self.close(),
            }
        }
    }

    /// Notes that the oldest reply has reached the host.
    pub(super) fn sent(&mut self, now: Instant) {
        if let Some((charge, _)) = self.sending.pop_front() {
            self.queue.budget.give_back(charge);
        }
        self.admit(now);
    }

    pub(super) fn is_sending(&self) -> bool {
        !self.sending.is_empty()
    }

    fn stop(&mut self) {
        self.stopped = true;
        self.waiting.clear();
        self.fetching.clear();
        self.output.work.retain(|(_, work)| matches!(work, Work::Respond { .. }));
    }
}

impl Carrier for Connection {
    fn queue(&self) -> &Queue {
        &self.queue
    }

    fn queue_mut(&mut self) -> &mut Queue {
        &mut self.queue
    }

    fn poll_commands(&mut self) -> bool {
        self.queue.poll_commands(&mut self.output)
    }

    fn has_output(&self) -> bool {
        !self.output.work.is_empty()
    }

    fn waiting(&self) -> impl Iterator<Item = &Job> {
        self.waiting.front().map(|(job, _)| job).into_iter()
    }

    fn is_closed(&self) -> bool {
        self.output.closed
    }

    fn is_finished(&self) -> bool {
        self.is_closed() || self.stopped && self.queue.running() == 0
    }

    fn close(&mut self) {
        if !mem::replace(&mut self.output.closed, true) {
            self.stop();
            self.queue.report_lost();
        }
    }

    fn review(&mut self, now: Instant) {
        match self.queue.review(now, &mut self.output) {
            Course::Serve => self.admit(now),
            Course::Finish => self.stop(),
            Course::Close => self.close(),
        }
    }

    fn deadline(&self) -> Option<(Instant, &'static str)> {
        let deadlines = [
            self.fetching.front().map(|&(_, deadline)| (deadline, "send the data of a write")),
            self.sending.front().map(|&(_, deadline)| (deadline, "read its replies")),
            self.queue.deadline(),
        ];
        deadlines.into_iter().flatten().min_by_key(|&(deadline, _)| deadline)
    }
}
