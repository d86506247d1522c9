//! Where a gateway saves one volume's log. A save can fail or be interrupted, and an old one can come back.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use hazel_local::{LogStorage, Saved};

use crate::executor::{Sim, note};

pub(crate) const LONGEST_SAVE: Duration = Duration::from_millis(5);

pub(crate) struct SimStorage {
    sim: Rc<Sim>,
    current: RefCell<Option<Rc<[u8]>>>,
    /// All that it has held and let go of.
    discarded: RefCell<Vec<Rc<[u8]>>>,
}

impl SimStorage {
    pub(crate) fn new(sim: Rc<Sim>) -> Self {
        Self { sim, current: RefCell::default(), discarded: RefCell::default() }
    }

    pub(crate) fn load(&self) -> Option<Saved> {
        self.current.borrow().as_ref().map(|bytes| Saved::decode(bytes).expect("an uplink has saved it"))
    }

    pub(crate) fn restore_any(&self) {
        let old = self.sim.random.pick_any(&self.discarded.borrow());
        let mut current = self.current.borrow_mut();
        *current = current.take().or(old);
    }

    /// Its volume is deleted.
    pub(crate) fn clear(&self) {
        self.current.take();
        self.discarded.take();
    }

    pub(crate) fn forget_rollback(&self) {
        if self.load().is_some_and(|saved| saved.went_back()) {
            self.current.take();
        }
    }

    /// An update that fails may land all the same.
    async fn update(&self, bytes: Option<Rc<[u8]>>) -> io::Result<()> {
        let random = &self.sim.random;
        self.sim.sleep(random.duration(LONGEST_SAVE)).await;
        let fails = random.one_in(8);
        if !fails || random.one_in(2) {
            note!(self.sim, "gateway: its storage now holds {:?} bytes", bytes.as_ref().map(|it| it.len()));
            let is_discarded = bytes.is_none();
            self.discarded.borrow_mut().extend(self.current.replace(bytes).filter(|_| is_discarded));
        }
        if fails { Err(io::Error::other("the storage has failed")) } else { Ok(()) }
    }
}

impl LogStorage for SimStorage {
    async fn save(&self, bytes: Vec<u8>) -> io::Result<()> {
        self.update(Some(bytes.into())).await
    }

    async fn discard(&self) -> io::Result<()> {
        self.update(None).await
    }
}
