//! An anchor that nobody can alter, but whose updates can fail or be interrupted.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use hazel_store::Anchor;
use zeroize::Zeroizing;

use crate::disk::{SimDisk, Trouble};
use crate::executor::{Sim, note};
use crate::totals::Event;

#[derive(Default)]
struct Stored {
    durable: Vec<u8>,
    /// An update that can be read, but that a power cut may undo.
    cached: Option<Vec<u8>>,
}

#[derive(Clone)]
pub(crate) struct SimAnchor {
    sim: Rc<Sim>,
    /// The disk in the same machine, whose pace it shares.
    disk: SimDisk,
    stored: Rc<RefCell<Stored>>,
    /// An anchor of an earlier format, which no audit can read.
    installed: Rc<RefCell<Vec<u8>>>,
    pub(crate) failures: Rc<Trouble>,
}

/// An update that may or may not land, unless it is completed.
struct Update<'a>(&'a SimAnchor, Option<&'a [u8]>);

impl Drop for Update<'_> {
    fn drop(&mut self) {
        if let Some(bytes) = self.1.filter(|_| self.0.sim.random.one_in(2)) {
            note!(self.0.sim, "anchor: an unfinished update lands");
            self.0.stored.borrow_mut().cached = Some(bytes.into());
        }
    }
}

impl SimAnchor {
    pub(crate) fn new(sim: Rc<Sim>, disk: SimDisk) -> Self {
        Self { sim, disk, stored: Rc::default(), installed: Rc::default(), failures: Rc::default() }
    }

    /// Gives it what an earlier release has stored.
    pub(crate) fn install(&self, bytes: &[u8]) {
        self.stored.borrow_mut().durable = bytes.into();
        self.installed.replace(bytes.into());
    }

    pub(crate) fn cut_power(&self) {
        let stored = &mut *self.stored.borrow_mut();
        if let Some(bytes) = stored.cached.take().filter(|_| self.sim.random.one_in(2)) {
            stored.durable = bytes;
        }
    }
}

impl Anchor for SimAnchor {
    async fn load(&self) -> io::Result<Zeroizing<Vec<u8>>> {
        let stored = self.stored.borrow();
        Ok(stored.cached.as_ref().unwrap_or(&stored.durable).clone().into())
    }

    async fn store(&self, bytes: &[u8]) -> io::Result<()> {
        self.disk.changes.update(|changes| changes + 1);
        self.sim.count(Event::AnchorUpdate);
        let mut update = Update(self, Some(bytes));
        self.disk.delay().await;
        if self.failures.strikes(&self.sim) {
            note!(self.sim, "anchor: fails an update");
            self.sim.count(Event::AnchorFailed);
            return Err(io::Error::other("the anchor failed an update"));
        }
        note!(self.sim, "anchor: is updated");
        update.1 = None;
        if *self.installed.borrow() != bytes {
            self.disk.audit(bytes);
        }
        self.stored.replace(Stored { durable: bytes.into(), cached: None });
        if self.disk.checkpointing.take() {
            self.sim.count(Event::Checkpoint);
        }
        Ok(())
    }
}
