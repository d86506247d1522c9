//! Judges what tenants see against the promises. It hears of every request and every fault, and knows nothing
//! of the services' state. A fault excuses only what the promises let it cost.

mod harm;
mod plaintext;
mod secrecy;
mod sector;
mod snapshots;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use harm::Harm;
pub(crate) use harm::Role;
use hazel_buf::Buf;
use hazel_core::{Damage, IoError, Layout, Protection};
use plaintext::Serial;
pub(crate) use plaintext::{Content, Stamp};
pub(crate) use secrecy::{RecordingCipher, Secrecy};
use sector::{Sector, Tick, Value};
use snapshots::Snapshots;

use crate::executor::{Sim, note};
use crate::plan::Plan;
use crate::totals::Event;

pub(crate) struct Checker {
    sim: Rc<Sim>,
    pub(crate) secrecy: Rc<Secrecy>,
    block_size: usize,
    state: RefCell<State>,
}

struct State {
    layout: Layout,
    one_process: bool,
    /// An adversary can hide unflushed writes from a new gateway, where an accident cannot.
    has_hostile_disk: bool,
    has_failing_disk: bool,
    /// All volumes are relatives then, so their sectors and blocks count as the first one's.
    has_snapshots: bool,
    snapshots: Snapshots,
    gateway_is_closing: bool,
    volumes: Vec<Volume>,
    last_serial: Serial,
    /// When each read in flight began.
    reads: BTreeSet<Tick>,
    glitches: Glitches,
    harm: Harm,
}

struct Volume {
    protection: Protection,
    sectors: BTreeMap<u64, Sector>,
    last_setback: Tick,
    /// Whether a request has been served since then, which it is only after the resend.
    caught_up: bool,
    /// When the newest acknowledged write began, and the newest that a flush covers.
    newest_write: Tick,
    newest_flushed_write: Tick,
    /// Resends that a failing or full disk has refused, and when, until a flush shows that they have arrived.
    refused_resends: Vec<(Tick, Range<u64>)>,
}

/// Counts the faults that can spoil a request in flight, and leave nothing behind.
#[derive(Clone, Copy, Default)]
pub(crate) struct Glitches {
    pub(crate) failed_reads: u64,
    pub(crate) failed_writes: u64,
}

/// A request in flight.
pub(crate) struct Request {
    volume: usize,
    sectors: Range<u64>,
    began: Tick,
    serial: Serial,
    glitches: Glitches,
    newest_write: Tick,
}

impl Volume {
    fn each(&mut self, sectors: &Range<u64>) -> impl Iterator<Item = &mut Sector> {
        self.sectors.range_mut(sectors.clone()).map(|(_, sector)| sector)
    }

    fn served(&mut self, request: &Request) {
        let resent = request.began > self.last_setback && self.refused_resends.is_empty();
        if resent && !std::mem::replace(&mut self.caught_up, true) {
            self.sectors.values_mut().for_each(Sector::catch_up);
        }
    }

    fn is_damaged(&self, sector: u64, began: Tick) -> bool {
        self.sectors.get(&sector).is_some_and(|it| it.values(began).any(|value| value == Value::Damaged))
    }
}

impl Checker {
    pub(crate) fn new(sim: Rc<Sim>, plan: &Plan, secrecy: Rc<Secrecy>) -> Self {
        let volumes = plan.volumes.iter().map(|volume| Volume {
            protection: volume.spec.protection,
            sectors: volume.sectors().map(|sector| (sector, Sector::new())).collect(),
            last_setback: 0,
            caught_up: true,
            newest_write: 0,
            newest_flushed_write: 0,
            refused_resends: Vec::new(),
        });
        let state = State {
            layout: plan.layout,
            one_process: plan.one_process,
            has_hostile_disk: plan.faults.hostile_disk,
            has_failing_disk: plan.faults.failing_disk,
            has_snapshots: plan.has_snapshots,
            snapshots: Snapshots::default(),
            gateway_is_closing: false,
            volumes: volumes.collect(),
            // No two members of a cluster write the same bytes.
            last_serial: Serial::try_from(plan.member << 24).expect("there are few members"),
            reads: BTreeSet::new(),
            glitches: Glitches::default(),
            harm: Harm::default(),
        };
        Self { secrecy, sim, block_size: plan.block_size, state: state.into() }
    }

    /// The first of the volumes that this one may share blocks with.
    pub(crate) fn family(&self, volume: usize) -> usize {
        if self.state.borrow().has_snapshots { 0 } else { volume }
    }

    pub(crate) fn glitch(&self, count: impl FnOnce(&mut Glitches)) {
        count(&mut self.state.borrow_mut().glitches);
    }

    fn begin(&self, what: &str, volume: usize, sectors: Range<u64>) -> Request {
        let state = &mut *self.state.borrow_mut();
        state.last_serial += 1;
        note!(self.sim, "tenant: request {} is a {what} of volume {volume} {sectors:?}", state.last_serial);
        Request {
            volume,
            sectors,
            began: self.sim.tick(),
            serial: state.last_serial,
            glitches: state.glitches,
            newest_write: state.volumes[volume].newest_write,
        }
    }

    /// Also returns the data to write.
    pub(crate) fn begin_write(&self, volume: usize, sectors: Range<u64>) -> (Request, Buf) {
        let request = self.begin("write", volume, sectors.clone());
        let family = self.family(volume);
        let model = &mut self.state.borrow_mut().volumes[volume];
        for sector in model.each(&sectors) {
            sector.begin(request.serial, Value::Is(Content::Written(request.serial)), request.began);
        }
        let mut data = Buf::recycled(sectors.clone().count() * self.block_size);
        for (sector, bytes) in sectors.zip(data.chunks_mut(self.block_size)) {
            let stamp = Stamp::new(model.protection, family, sector, request.serial);
            stamp.fill(bytes);
            if model.protection == Protection::None {
                self.secrecy.remember(bytes, stamp);
            }
        }
        (request, data)
    }

    pub(crate) fn end_write(&self, request: &Request, outcome: Result<(), IoError>) {
        self.end_change(request, outcome, Event::Write);
        let newest = &mut self.state.borrow_mut().volumes[request.volume].newest_write;
        *newest = outcome.map_or(*newest, |()| request.began.max(*newest));
    }

    pub(crate) fn begin_trim(&self, volume: usize, sectors: Range<u64>) -> Request {
        let request = self.begin("trim", volume, sectors);
        for sector in self.state.borrow_mut().volumes[volume].each(&request.sectors) {
            sector.begin(request.serial, Value::Is(Content::Zeroes), request.began);
        }
        request
    }

    pub(crate) fn end_trim(&self, request: &Request, outcome: Result<(), IoError>) {
        self.end_change(request, outcome, Event::Trim);
    }

    fn end_change(&self, request: &Request, outcome: Result<(), IoError>, event: Event) {
        self.end(request, outcome, event);
        let (volume, now) = (&mut self.state.borrow_mut().volumes[request.volume], self.sim.tick());
        for sector in volume.each(&request.sectors) {
            match outcome {
                Ok(()) => sector.acknowledge(request.serial, request.began, now),
                Err(_) => sector.end(request.serial, now, false),
            }
        }
    }

    /// A change that was just acknowledged needs no flush.
    pub(crate) fn change_is_durable(&self, request: &Request) {
        let volume = &mut self.state.borrow_mut().volumes[request.volume];
        volume.each(&request.sectors).for_each(|sector| sector.make_durable(request.began));
    }

    pub(crate) fn begin_flush(&self, volume: usize) -> Request {
        self.begin("flush", volume, 0..0)
    }

    pub(crate) fn end_flush(&self, request: &Request, outcome: Result<(), IoError>) {
        self.end(request, outcome, Event::Flush);
        if outcome.is_ok() {
            let state = &mut *self.state.borrow_mut();
            let horizon = state.reads.first().copied().unwrap_or(Tick::MAX);
            let volume = &mut state.volumes[request.volume];
            volume.sectors.values_mut().for_each(|sector| sector.flush(request.began, horizon));
            volume.refused_resends.retain(|(refused, _)| *refused > request.began.min(horizon));
            volume.newest_flushed_write = volume.newest_flushed_write.max(request.newest_write);
        }
    }

    pub(crate) fn begin_read(&self, volume: usize, sectors: Range<u64>) -> Request {
        let request = self.begin("read", volume, sectors);
        self.state.borrow_mut().reads.insert(request.began);
        request
    }

    pub(crate) fn end_read(&self, request: &Request, outcome: &Result<Buf, IoError>) {
        self.end(request, outcome.as_ref().map(drop).map_err(|error| *error), Event::Read);
        self.state.borrow_mut().reads.remove(&request.began);
        if let Ok(data) = outcome {
            assert_eq!(
                data.len(),
                request.sectors.clone().count() * self.block_size,
                "a read has the wrong size"
            );
            for (sector, bytes) in request.sectors.clone().zip(data.chunks(self.block_size)) {
                self.judge_content(
                    request,
                    sector,
                    Content::of(bytes, (self.family(request.volume), sector)),
                );
            }
        }
    }

    fn judge_content(&self, request: &Request, number: u64, content: Content) {
        let state = &mut *self.state.borrow_mut();

        let volume = &mut state.volumes[request.volume];
        let (damaged, protection) = (volume.is_damaged(number, request.began), volume.protection);
        let excused = match protection {
            Protection::Freshness => false,
            Protection::Integrity => damaged && matches!(content, Content::Zeroes | Content::Written(_)),
            Protection::None => damaged,
        };
        let sector = volume.sectors.get_mut(&number).expect("tenants stay in their windows");
        if excused {
            return;
        }
        if !sector.values(request.began).any(|value| value == Value::Is(content)) {
            note!(self.sim, "{sector:#?}");
            let allowed: Vec<_> = sector.values(request.began).collect();
            self.sim.fail(format!(
                "a wrong read: sector {number} of volume {} ({protection}) is {content:?}, not one of {allowed:?}",
                request.volume
            ));
        } else if !damaged && !state.has_hostile_disk && sector.shows_loss(content, request.began) {
            self.sim.fail(format!(
                "a silent loss: sector {number} of volume {} ({protection}) went back to {content:?}",
                request.volume
            ));
        } else if !damaged && request.began > volume.last_setback {
            sector.observe(content, request.began, self.sim.tick());
        }
    }

    fn end(&self, request: &Request, outcome: Result<(), IoError>, success: Event) {
        note!(self.sim, "tenant: request {} ends with {outcome:?}", request.serial);
        self.sim.record(u64::from(request.serial) << 1 | u64::from(outcome.is_ok()));
        let state = &mut *self.state.borrow_mut();
        match outcome {
            Ok(()) => {
                self.sim.count(success);
                state.volumes[request.volume].served(request);
            }
            Err(error) if !state.excuses(request, error, success) => self.sim.fail(format!(
                "a false alarm: a {success:?} of volume {} {:?} failed: {error}",
                request.volume, request.sectors
            )),
            Err(IoError::Damaged { .. }) => self.sim.count(Event::RefusedRead),
            Err(IoError::NoSpace) => self.sim.count(Event::NoSpace),
            Err(IoError::Unavailable) => self.sim.count(Event::Unavailable),
            Err(_) => {}
        }
    }

    pub(crate) fn loss_accepted(&self, volume: usize) {
        self.state.borrow_mut().volumes[volume].sectors.values_mut().for_each(Sector::accept_loss);
    }

    /// The server was killed between a failed flush and its record of that. Flushed writes are still checked.
    pub(crate) fn loss_went_unseen(&self) {
        let volumes = self.state.borrow().volumes.len();
        (0..volumes).for_each(|volume| self.loss_accepted(volume));
    }

    pub(crate) fn gateway_is_closing(&self) {
        self.state.borrow_mut().gateway_is_closing = true;
    }

    pub(crate) fn gateway_died(&self) {
        let (state, now) = (&mut *self.state.borrow_mut(), self.sim.tick());
        state.gateway_is_closing = false;
        state.reads.clear();
        state.harm.recovered_in_place = false;
        for volume in &mut state.volumes {
            volume.refused_resends.clear();
            volume.sectors.values_mut().for_each(|sector| sector.lose_gateway(now));
        }
    }
}

impl State {
    fn excuses(&self, request: &Request, error: IoError, kind: Event) -> bool {
        let (volume, then, now) = (&self.volumes[request.volume], request.glitches, self.glitches);
        let failed_reads = now.failed_reads - then.failed_reads;

        let damaged = |sector| volume.is_damaged(sector, request.began);
        let is_owed = |sector| volume.refused_resends.iter().any(|(_, sectors)| sectors.contains(&sector));
        // A read is tried twice, so one glitch must not show, unless the other try failed anyway.
        let glitched =
            failed_reads + u64::from(request.sectors.clone().any(|it| damaged(it) || is_owed(it))) >= 2;
        match (error, kind) {
            (IoError::Damaged { sector, cause }, Event::Read) if request.sectors.contains(&sector) => {
                match cause {
                    Damage::Lost | Damage::NoKey => damaged(sector),
                    Damage::Mismatch => damaged(sector) || glitched,
                    // A disk does not say which block of a transfer it could not read.
                    Damage::Unreadable => is_owed(sector) || (failed_reads > 0 && glitched),
                }
            }
            (IoError::WriteFailed, Event::Write | Event::Trim) => now.failed_writes > then.failed_writes,
            (IoError::NoSpace, Event::Write | Event::Trim) => self.harm.short_of_space,
            (IoError::WriteFailed | IoError::NoSpace, Event::Flush) if !self.one_process => {
                !volume.refused_resends.is_empty()
            }
            // With no resend on this hop, a flush reports what the disk may have dropped.
            (IoError::WriteFailed, Event::Flush) => self.harm.recovered_in_place,
            (IoError::VolumeFailed, _) => self.gateway_is_closing || self.may_go_back(request.volume),
            // Whether service resumes is judged once the faults have stopped.
            (IoError::Unavailable, _) => true,
            _ => false,
        }
    }
}
