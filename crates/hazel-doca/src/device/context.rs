//! One thread's use of a device: sectors go in, and come back in any order.
//!
//! A sector in flight has a *slot* of registered memory, with one area for input and one for output. A sector
//! that lies in the arena stays where it is, and only its tag goes through the slot, chained behind it. Any
//! other, and ciphertext on a device without chains, is copied through the slot.

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};

use doca_sys::{CtxState, Status};
use hazel_core::{Key, Nonce, SECTOR_SIZE, Tag};

use super::gcm::{DeviceKey, Gcm, Task, wait_until};
use super::listing::{Candidate, Device};
use super::memory::{Descriptor, Inventory, Region, Role, Slice, Transfer};
use super::progress::ProgressEngine;
use super::{Direction, Refused, SEALED_SIZE, TAG_SIZE};
use crate::Error;

/// Room for a sector, its tag and an IV, in whole cache lines.
const AREA_SIZE: usize = SECTOR_SIZE + 64;
const SLOT_SIZE: usize = 2 * AREA_SIZE;

/// A key, and the device's copy of it, which is made at its first use and destroyed with it.
pub(crate) struct SectorKey {
    secret: Key,
    loaded: RefCell<Option<Rc<DeviceKey>>>,
}

impl SectorKey {
    pub(crate) fn new(secret: Key) -> Rc<Self> {
        Rc::new(Self { secret, loaded: RefCell::default() })
    }
}

/// One sector's work.
pub(crate) struct Job<'a> {
    pub(crate) direction: Direction,
    pub(crate) transfer: &'a Rc<Transfer>,
    pub(crate) index: usize,
    pub(crate) key: &'a Rc<SectorKey>,
    pub(crate) nonce: Nonce,
    /// The tag to check. Sealing ignores it.
    pub(crate) tag: Tag,
}

/// Why a job was not taken.
pub(crate) enum SubmitError {
    /// It may be after some progress.
    Busy,
    Failed(Error),
}

/// A sector that the device owns.
struct Flight<T> {
    token: T,
    task: Task,
    direction: Direction,
    /// The sector in the transfer's output, and where the device writes it, which may be the same.
    output: *mut u8,
    written: *mut u8,
    _memory: (Rc<Transfer>, Rc<Region>),
}

/// The keys that the device has a copy of.
#[derive(Default)]
struct LoadedKeys(Vec<Weak<SectorKey>>);

impl LoadedKeys {
    fn load(&mut self, gcm: &Rc<Gcm>, key: &Rc<SectorKey>) -> Result<Rc<DeviceKey>, Refused> {
        let mut loaded = key.loaded.borrow_mut();
        if let Some(loaded) = &*loaded {
            return Ok(loaded.clone());
        }
        let copy = loaded.insert(DeviceKey::new(gcm, &key.secret)?);
        self.0.retain(|key| key.strong_count() > 0);
        self.0.push(Rc::downgrade(key));
        Ok(copy.clone())
    }
}

impl Drop for LoadedKeys {
    fn drop(&mut self) {
        self.0.iter().filter_map(Weak::upgrade).for_each(|key| drop(key.loaded.take()));
    }
}

/// Each sector carries a token of type `T`. The fields are in the order in which DOCA wants them destroyed.
pub(crate) struct Context<T> {
    /// By slot.
    flights: Vec<Option<Flight<T>>>,
    free_slots: Vec<usize>,
    arena: Option<Rc<Region>>,
    slots: Rc<Region>,
    inventory: Rc<Inventory>,
    keys: LoadedKeys,
    gcm: Rc<Gcm>,
    chains: bool,
    /// Cleared by any error, since that may have stopped the context.
    known_to_run: bool,
    unflushed: bool,
    /// Put at the end of each piece of output beforehand, to catch a success that wrote nothing.
    canary: Tag,
}

impl<T> Context<T> {
    pub(crate) fn open(candidate: &Candidate) -> Result<Self, Error> {
        let device = Device::open(candidate)?;
        let gcm = Gcm::new(ProgressEngine::new(device.clone())?)?;
        gcm.start()?;
        let capacity = gcm.capacity as usize;
        let arena = Region::arena(&device).inspect_err(|&refused| {
            let error = Error::from(refused);
            tracing::warn!(%error, "cannot register the buffers, so each sector is copied; is `ulimit -l` too low?");
        });
        Ok(Self {
            flights: std::iter::repeat_with(|| None).take(capacity).collect(),
            free_slots: (0..capacity).collect(),
            arena: arena.ok(),
            slots: Region::owned(&device, capacity * SLOT_SIZE)?,
            // Two for the side with the tag, and one for the other.
            inventory: Inventory::new(device.api, 3 * capacity)?,
            keys: LoadedKeys::default(),
            gcm,
            chains: candidate.chains,
            known_to_run: false,
            unflushed: false,
            canary: hazel_core::random_bytes(),
        })
    }

    /// Whether jobs can be submitted. A context that an error has stopped is started again once it has drained.
    pub(crate) fn resume(&mut self) -> Result<bool, Error> {
        if !self.known_to_run {
            let mut state = self.gcm.state()?;
            if state != CtxState::RUNNING && self.is_empty() {
                // Nothing promises that keys outlive a stop.
                self.keys = LoadedKeys::default();
                if state == CtxState::IDLE {
                    self.gcm.start()?;
                    state = self.gcm.state()?;
                }
            }
            self.known_to_run = state == CtxState::RUNNING;
        }
        Ok(self.known_to_run)
    }

    /// Hands a sector to the device, which may not start on it before [`flush`](Self::flush).
    pub(crate) fn submit(&mut self, job: &Job<'_>, token: T) -> Result<(), SubmitError> {
        let Some(&slot) = self.free_slots.last().filter(|_| self.known_to_run) else {
            return Err(SubmitError::Busy);
        };
        let key = self.keys.load(&self.gcm, job.key).map_err(|refused| {
            self.known_to_run = false;
            SubmitError::Failed(refused.into())
        })?;
        match self.launch(slot, job, key, token) {
            Ok(flight) => {
                self.flights[slot] = Some(flight);
                self.free_slots.pop();
                self.unflushed = true;
                Ok(())
            }
            Err(Refused { status: Status::AGAIN | Status::NO_MEMORY, .. }) => Err(SubmitError::Busy),
            Err(refused) => {
                self.known_to_run = false;
                let stopped = refused.status == Status::BAD_STATE;
                Err(if stopped { SubmitError::Busy } else { SubmitError::Failed(refused.into()) })
            }
        }
    }

    /// The input and the output area of a slot.
    fn areas(&self, slot: usize) -> (*mut u8, *mut u8) {
        let input = self.slots.start().wrapping_add(slot * SLOT_SIZE);
        (input, input.wrapping_add(AREA_SIZE))
    }

    /// Describes `sector` where it lies if that is possible, and else describes `area` in its place.
    /// Either way the tag, if it has one, is at the end of `area`. Also returns which of the two it chose.
    fn describe(
        &self,
        role: Role,
        sector: *mut u8,
        area: *mut u8,
        tagged: bool,
    ) -> Result<(Descriptor, *mut u8), Refused> {
        let arena =
            self.arena.as_ref().filter(|arena| arena.holds_sector(sector) && (self.chains || !tagged));
        let in_slot = |start, len| Slice { region: &self.slots, start, len };
        let (head, tail) = match arena {
            Some(region) => (
                Slice { region, start: sector, len: SECTOR_SIZE },
                tagged.then(|| in_slot(area.wrapping_add(SECTOR_SIZE), TAG_SIZE)),
            ),
            None => (in_slot(area, if tagged { SEALED_SIZE } else { SECTOR_SIZE }), None),
        };
        Ok((Descriptor::new(&self.inventory, role, head, tail)?, head.start))
    }

    fn launch(&self, slot: usize, job: &Job<'_>, key: Rc<DeviceKey>, token: T) -> Result<Flight<T>, Refused> {
        let ((input, output), (input_area, output_area)) = (job.transfer.sector(job.index), self.areas(slot));
        let sealing = job.direction == Direction::Seal;
        let (source, read) = self.describe(Role::Source, input.cast_mut(), input_area, !sealing)?;
        let (destination, written) = self.describe(Role::Destination, output, output_area, sealing)?;
        // SAFETY: the slot is free, so the device has no use for its areas, and all the writes but one stay
        // inside them. That one may be to the transfer's output, which nothing has a reference into. The flight
        // keeps both alive, and is dropped only once the task has finished.
        let task = unsafe {
            if read == input_area {
                input_area.copy_from_nonoverlapping(input, SECTOR_SIZE);
            }
            input_area.add(SECTOR_SIZE).cast::<Tag>().write(job.tag);
            let iv = input_area.add(SEALED_SIZE);
            iv.cast::<[u8; 12]>().write(job.nonce.to_bytes());
            written.add(SECTOR_SIZE - TAG_SIZE).cast::<Tag>().write(self.canary);
            output_area.add(SECTOR_SIZE).cast::<Tag>().write(self.canary);
            Task::submit(job.direction, key, iv, [source, destination], slot as u64)?
        };
        let memory = (job.transfer.clone(), self.slots.clone());
        Ok(Flight { token, task, direction: job.direction, output, written, _memory: memory })
    }

    /// Sends what was submitted, with one write to the device.
    pub(crate) fn flush(&mut self) {
        if std::mem::take(&mut self.unflushed) {
            self.gcm.flush();
        }
    }

    /// A sector that has come back. On success its output is in place, and a sealed one has its tag here. On
    /// failure, which may or may not be the sector's own fault, its output is zeroes.
    pub(crate) fn next_finished(&mut self) -> Option<(T, Result<Tag, Error>)> {
        let (number, succeeded) = self.gcm.next_finished()?;
        let slot = usize::try_from(number).ok()?;
        let Flight { token, task, direction, output, written, _memory } =
            self.flights.get_mut(slot)?.take()?;
        self.free_slots.push(slot);
        // SAFETY: the device has given this memory back, and `_memory` keeps it alive.
        let (end, tag) = unsafe {
            let tag = self.areas(slot).1.add(SECTOR_SIZE).cast::<Tag>().read();
            (written.add(SECTOR_SIZE - TAG_SIZE).cast::<Tag>().read(), tag)
        };
        let complete = end != self.canary && (direction == Direction::Open || tag != self.canary);
        let outcome = match task.status() {
            Ok(()) if succeeded && complete => Ok(tag),
            Ok(()) => Err(Error::Fault("a task ended without its output")),
            Err(refused) => Err(refused.into()),
        };
        drop(task);
        // SAFETY: as above. A slot and a transfer never overlap.
        unsafe {
            if outcome.is_err() {
                self.known_to_run = false;
                // It may be plaintext that nothing vouches for.
                written.write_bytes(0, SECTOR_SIZE);
            }
            if written != output {
                output.copy_from_nonoverlapping(written, SECTOR_SIZE);
            }
        }
        Some((token, outcome))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.free_slots.len() == self.flights.len()
    }

    /// The tokens of the sectors in flight.
    pub(crate) fn tokens(&self) -> impl Iterator<Item = &T> {
        self.flights.iter().flatten().map(|flight| &flight.token)
    }

    /// A descriptor that becomes readable when a sector finishes after [`arm`](Self::arm) has returned true.
    pub(crate) fn notifications(&self) -> Result<OwnedFd, Error> {
        self.gcm.engine.notifications()
    }

    pub(crate) fn arm(&self) -> bool {
        self.gcm.engine.arm()
    }

    /// Lets go of a device that does not answer. All that it may still touch stays allocated for good.
    pub(crate) fn abandon(mut self) {
        self.leak();
    }

    fn leak(&mut self) {
        self.flights.drain(..).flatten().for_each(std::mem::forget);
        self.free_slots.clear();
        // Stopping it would only be another wait.
        std::mem::forget(self.gcm.clone());
    }
}

impl<T> Drop for Context<T> {
    fn drop(&mut self) {
        self.flush();
        let drained = wait_until(|| {
            while !self.is_empty() && self.next_finished().is_some() {}
            self.is_empty()
        });
        if !drained {
            self.leak();
        }
    }
}
