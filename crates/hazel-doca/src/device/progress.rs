//! The progress engine, which delivers completions and can wake a sleeping thread.

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::rc::Rc;

use doca_sys::{Api, Pe, Status};

use super::listing::Device;
use super::{check, create, released};
use crate::Error;

pub(super) struct ProgressEngine {
    api: &'static Api,
    pub(super) raw: *mut Pe,
    handle: c_int,
    armed: Cell<bool>,
    /// The device is closed last.
    pub(super) device: Rc<Device>,
}

impl ProgressEngine {
    pub(super) fn new(device: Rc<Device>) -> Result<Rc<Self>, Error> {
        let api = device.api;
        // SAFETY: the call only fills in the pointer.
        let raw = create(api, "pe_create", |raw| unsafe { (api.common.pe_create)(raw) })?;
        let mut engine = Self { api, raw, handle: -1, armed: Cell::new(false), device };
        // SAFETY: the engine was just made, and the handle is a C int.
        check(api, "pe_get_notification_handle", unsafe {
            (api.common.pe_get_notification_handle)(raw, &raw mut engine.handle)
        })?;
        if engine.handle < 0 {
            return Err(Error::Fault("DOCA gives no notification descriptor"));
        }
        Ok(Rc::new(engine))
    }

    /// A copy of the descriptor that [`arm`](Self::arm) makes readable, which the ring may hold for longer
    /// than the engine lives.
    pub(super) fn notifications(&self) -> Result<OwnedFd, Error> {
        // SAFETY: the descriptor is open for as long as the engine exists.
        let handle = unsafe { BorrowedFd::borrow_raw(self.handle) };
        handle.try_clone_to_owned().map_err(|_| Error::Fault("no file descriptor is left for DOCA"))
    }

    /// Asks to be notified of the next completion, and says whether that will happen.
    pub(super) fn arm(&self) -> bool {
        // SAFETY: the engine is alive, and on its own thread.
        self.armed.set(unsafe { (self.api.common.pe_request_notification)(self.raw) } == Status::SUCCESS);
        self.armed.get()
    }

    /// Runs the callbacks of finished tasks, and says whether anything advanced.
    pub(super) fn progress(&self) -> bool {
        // SAFETY: the engine is alive and on its own thread, and no callback calls this.
        unsafe {
            if self.armed.replace(false) {
                // If this fails, the descriptor stays readable, which costs only a needless wake.
                let _ = (self.api.common.pe_clear_notification)(self.raw, self.handle);
            }
            (self.api.common.pe_progress)(self.raw) != 0
        }
    }
}

impl Drop for ProgressEngine {
    fn drop(&mut self) {
        // SAFETY: a connected context holds a reference to the engine, so there is none.
        released(self.api, "pe_destroy", unsafe { (self.api.common.pe_destroy)(self.raw) });
    }
}
