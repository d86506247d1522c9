//! What one sector may hold.
//!
//! Each change adds a candidate. An acknowledged change *replaces* those that had ended before it began, and a
//! flush makes the replacement *final*. Until then a setback, such as a power cut, may bring them back, though
//! not while the `hazel-local` that acknowledged the change is alive to resend it.

use std::ops::Range;

use super::plaintext::{Content, Serial};

/// Orders everything that the checker hears of.
pub(super) type Tick = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Value {
    Is(Content),
    /// Something has harmed the sector. What that excuses depends on the volume's protection.
    Damaged,
}

#[derive(Clone, Copy, Debug)]
struct Replacement {
    at: Tick,
    /// Whether the running `hazel-local` has acknowledged a newer change.
    guarded: bool,
    is_final: bool,
}

#[derive(Debug)]
struct Candidate {
    value: Value,
    serial: Serial,
    began: Tick,
    /// From when on it cannot take effect any more.
    ended: Option<Tick>,
    /// False while it is in flight or has failed, since a resend may then undo it even after it was read.
    settled: bool,
    /// Whether the running `hazel-local` made it.
    current: bool,
    replaced: Option<Replacement>,
    /// Whether the disk may have gone back to it, with the resend still to come.
    lurking: bool,
    /// Whether it was a candidate at a setback. The first read decides among those for good.
    contested: bool,
    /// When a newer change was acknowledged, unless its loss has been accepted since. No restart forgets that.
    superseded: Option<Tick>,
}

impl Candidate {
    fn is_final(&self) -> bool {
        self.replaced.is_some_and(|replaced| replaced.is_final)
    }

    fn stood_at(&self, tick: Tick) -> bool {
        self.replaced.is_none_or(|replaced| replaced.at > tick)
    }

    fn ended_before(&self, tick: Tick) -> bool {
        self.ended.is_some_and(|ended| ended < tick)
    }
}

#[derive(Debug)]
pub(super) struct Sector(Vec<Candidate>);

impl Sector {
    pub(super) fn new() -> Self {
        let mut sector = Self(Vec::new());
        sector.begin(0, Value::Is(Content::Zeroes), 0);
        sector.acknowledge(0, 0, 0);
        sector
    }

    /// That of a new clone, which holds one of these for good.
    pub(super) fn holding(values: impl Iterator<Item = Value>, now: Tick) -> Self {
        let mut sector = Self(Vec::new());
        values.for_each(|value| _ = sector.begin(0, value, now));
        sector.lose_gateway(now);
        sector.0.iter_mut().for_each(|candidate| candidate.contested = true);
        sector
    }

    pub(super) fn begin(&mut self, serial: Serial, value: Value, began: Tick) -> &mut Self {
        self.0.push(Candidate {
            value,
            serial,
            began,
            ended: None,
            settled: false,
            current: true,
            replaced: None,
            lurking: false,
            contested: false,
            superseded: None,
        });
        self
    }

    pub(super) fn end(&mut self, serial: Serial, now: Tick, settled: bool) {
        for candidate in self.0.iter_mut().filter(|candidate| candidate.serial == serial) {
            (candidate.ended, candidate.settled) = (Some(now), settled);
        }
    }

    pub(super) fn acknowledge(&mut self, serial: Serial, began: Tick, now: Tick) {
        self.end(serial, now, true);
        for older in self.0.iter_mut().filter(|candidate| candidate.ended_before(began)) {
            older.superseded.get_or_insert(now);
            older.replaced.get_or_insert(Replacement { at: now, guarded: true, is_final: false }).guarded =
                true;
        }
    }

    /// A flush that began at `began` has succeeded. No read that began before `horizon` is still running.
    pub(super) fn flush(&mut self, began: Tick, horizon: Tick) {
        for replaced in self.0.iter_mut().filter_map(|candidate| candidate.replaced.as_mut()) {
            replaced.is_final |= replaced.at < began;
        }
        self.0.retain(|candidate| !candidate.is_final() || candidate.stood_at(horizon));
    }

    /// A change that began at `began` has been acknowledged as durable.
    pub(super) fn make_durable(&mut self, began: Tick) {
        let older = self.0.iter_mut().filter(|candidate| candidate.ended_before(began));
        older
            .filter_map(|candidate| candidate.replaced.as_mut())
            .for_each(|replaced| replaced.is_final = true);
    }

    /// What a read that began at `began` may find.
    pub(super) fn values(&self, began: Tick) -> impl Iterator<Item = Value> {
        self.0.iter().filter(move |candidate| candidate.stood_at(began)).map(|candidate| candidate.value)
    }

    /// The contents among those, each with the time for which the sector may have held it.
    pub(super) fn spans(&self, began: Tick) -> impl Iterator<Item = (Content, Range<Tick>)> {
        self.0.iter().filter(move |it| it.stood_at(began)).filter_map(|it| match it.value {
            Value::Is(content) => Some((content, it.began..it.replaced.map_or(Tick::MAX, |it| it.at))),
            Value::Damaged => None,
        })
    }

    /// A read has shown which of the settled candidates won, so the others must not be seen again.
    pub(super) fn observe(&mut self, content: Content, began: Tick, now: Tick) {
        let decided = |candidate: &Candidate| candidate.settled && candidate.ended_before(began);
        let value = Value::Is(content);
        let winners = || self.0.iter().filter(|it| it.value == value && it.stood_at(began));
        if !winners().all(decided) {
            return;
        }
        let (guarded, contested) = (winners().all(|it| it.current), winners().all(|it| it.contested));
        for loser in self.0.iter_mut().filter(|it| it.value != value && it.replaced.is_none() && decided(it))
        {
            loser.replaced = Some(Replacement { at: now, guarded, is_final: contested && loser.contested });
        }
    }

    /// Whether a read that began at `began` can find `content` only if an acknowledged change was lost.
    pub(super) fn shows_loss(&self, content: Content, began: Tick) -> bool {
        self.0
            .iter()
            .filter(|it| it.value == Value::Is(content))
            .all(|it| it.superseded.is_some_and(|at| at < began))
    }

    pub(super) fn accept_loss(&mut self) {
        self.0.iter_mut().for_each(|candidate| candidate.superseded = None);
    }

    pub(super) fn has_unflushed_change(&self) -> bool {
        self.0.iter().filter(|candidate| !candidate.is_final()).count() > 1
    }

    /// The disk may have lost whatever was not flushed.
    pub(super) fn set_back(&mut self) {
        for candidate in self.0.iter_mut().filter(|candidate| !candidate.is_final()) {
            candidate.lurking = true;
            candidate.contested |= !candidate.current;
            candidate.replaced.take_if(|replaced| !replaced.guarded);
        }
    }

    /// Whatever the last setback lost has been resent.
    pub(super) fn catch_up(&mut self) {
        self.0.iter_mut().for_each(|candidate| candidate.lurking = false);
    }

    /// `hazel-local` is gone, and with it all that it could have resent.
    pub(super) fn lose_gateway(&mut self, now: Tick) {
        for candidate in &mut self.0 {
            candidate.ended.get_or_insert(now);
            (candidate.settled, candidate.current) = (true, false);
            candidate.replaced.iter_mut().for_each(|replaced| replaced.guarded = false);
            if candidate.lurking && !candidate.is_final() {
                (candidate.replaced, candidate.contested) = (None, true);
            }
        }
    }
}
