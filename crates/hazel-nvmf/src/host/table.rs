//! The commands of one queue, from their wait for a slot to their completion, whatever the transport.

use std::collections::VecDeque;
use std::mem;
use std::task::{Poll, Waker};
use std::time::Instant;

use hazel_buf::SharedBuf;

use super::{Completion, Error};
use crate::payload::Layout;
use crate::spec::command::Direction;
use crate::{Command, Payload};

/// The low bits of a command ID are its slot. The rest count the slot's uses, which exposes a stale reply.
const SLOT_BITS: u16 = 10;
/// One less than the bits allow, since ID 0xFFFF is reserved.
pub(super) const MAX_DEPTH: u16 = (1 << SLOT_BITS) - 1;

/// A command with its data, whose lengths `layout` describes.
pub(super) struct Request {
    pub(super) command: Command,
    pub(super) layout: Layout,
    /// Empty unless data moves to the target.
    pub(super) payload: Payload<SharedBuf>,
    pub(super) in_capsule: bool,
}

impl Request {
    /// Which way its data moves, if it has any.
    pub(super) fn direction(&self) -> Direction {
        if self.layout.wire_len() == 0 { Direction::None } else { self.command.direction() }
    }
}

/// A transport's end of one connection, free of I/O.
pub(super) trait Exchange {
    fn table(&mut self) -> &mut Table;
    /// Sends a command in a slot that was just taken. [`Table::poll_completion`] or [`Table::abandon`] frees it.
    fn submit(&mut self, index: usize, request: Request, now: Instant);
    /// As [`Table::fail`], and lets go of the commands' data.
    fn fail(&mut self, error: Error);
}

struct InFlight {
    submitted: Instant,
    /// `None` once nobody waits for it.
    waker: Option<Waker>,
}

enum State {
    Free,
    InFlight(InFlight),
    Done(Result<Completion, Error>),
}

struct Slot {
    id: u16,
    state: State,
}

pub(super) struct Table {
    slots: Vec<Slot>,
    free: Vec<usize>,
    /// Those who wait for a slot, in order of their numbers.
    line: VecDeque<(u64, Waker)>,
    next_in_line: u64,
    failure: Option<Error>,
}

impl Table {
    /// No slot is free until it is [opened](Self::open).
    pub(super) fn new(depth: u16) -> Self {
        Self {
            slots: (0..depth.min(MAX_DEPTH)).map(|id| Slot { id, state: State::Free }).collect(),
            free: Vec::new(),
            line: VecDeque::new(),
            next_in_line: 0,
            failure: None,
        }
    }

    pub(super) fn open(&mut self) {
        self.free.extend((0..self.slots.len()).rev());
        self.call_next();
    }

    pub(super) fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Fails every command that is outstanding, and all later ones. The first error stands.
    pub(super) fn fail(&mut self, error: Error) {
        let error = self.failure.get_or_insert(error).clone();
        self.line.drain(..).for_each(|(_, waker)| waker.wake());
        for index in 0..self.slots.len() {
            if matches!(self.slots[index].state, State::InFlight(_)) {
                self.settle(index, Err(error.clone()));
            }
        }
    }

    /// When the oldest outstanding command was submitted.
    pub(super) fn oldest(&self) -> Option<Instant> {
        let submitted = |slot: &Slot| match &slot.state {
            State::InFlight(command) => Some(command.submitted),
            _ => None,
        };
        self.slots.iter().filter_map(submitted).min()
    }

    /// Takes a free slot, first come first served. `place` is the caller's place in the line, if it has one.
    pub(super) fn poll_slot(&mut self, place: &mut Option<u64>, waker: &Waker) -> Poll<Result<usize, Error>> {
        if let Some(error) = &self.failure {
            return Poll::Ready(Err(error.clone()));
        }
        if self.line.front().map(|&(first, _)| first) == *place
            && let Some(index) = self.free.pop()
        {
            self.leave_line(place.take());
            return Poll::Ready(Ok(index));
        }
        match place.and_then(|place| self.position(place)) {
            Some(position) => self.line[position].1.clone_from(waker),
            None => {
                self.line.push_back((*place.insert(self.next_in_line), waker.clone()));
                self.next_in_line += 1;
            }
        }
        Poll::Pending
    }

    fn position(&self, place: u64) -> Option<usize> {
        self.line.binary_search_by_key(&place, |&(place, _)| place).ok()
    }

    pub(super) fn leave_line(&mut self, place: Option<u64>) {
        if let Some(position) = place.and_then(|place| self.position(place)) {
            self.line.remove(position);
            self.call_next();
        }
    }

    fn call_next(&self) {
        if let Some((_, waker)) = self.line.front().filter(|_| !self.free.is_empty()) {
            waker.wake_by_ref();
        }
    }

    /// Puts a command in a slot that was just taken, and returns its ID.
    pub(super) fn begin(&mut self, index: usize, now: Instant) -> u16 {
        let slot = &mut self.slots[index];
        slot.id = slot.id.wrapping_add(1 << SLOT_BITS);
        slot.state = State::InFlight(InFlight { submitted: now, waker: Some(Waker::noop().clone()) });
        slot.id
    }

    /// The slot of the outstanding command with this ID.
    pub(super) fn find(&self, id: u16) -> Option<usize> {
        let index = usize::from(id & MAX_DEPTH);
        let slot = self.slots.get(index)?;
        (slot.id == id && matches!(slot.state, State::InFlight(_))).then_some(index)
    }

    pub(super) fn poll_completion(&mut self, index: usize, waker: &Waker) -> Poll<Result<Completion, Error>> {
        if let State::InFlight(InFlight { waker: Some(known), .. }) = &mut self.slots[index].state {
            known.clone_from(waker);
            return Poll::Pending;
        }
        match self.release(index) {
            State::Done(outcome) => Poll::Ready(outcome),
            _ => Poll::Ready(Err(Error::Closed)),
        }
    }

    /// The slot stays taken until the target has answered.
    pub(super) fn abandon(&mut self, index: usize) {
        match &mut self.slots[index].state {
            State::InFlight(command) => command.waker = None,
            _ => drop(self.release(index)),
        }
    }

    fn release(&mut self, index: usize) -> State {
        self.free.push(index);
        self.call_next();
        mem::replace(&mut self.slots[index].state, State::Free)
    }

    pub(super) fn settle(&mut self, index: usize, outcome: Result<Completion, Error>) {
        match mem::replace(&mut self.slots[index].state, State::Done(outcome)) {
            State::InFlight(InFlight { waker: Some(waker), .. }) => waker.wake(),
            _ => drop(self.release(index)),
        }
    }
}
