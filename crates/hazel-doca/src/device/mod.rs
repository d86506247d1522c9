//! The safe layer over DOCA. Every `unsafe` block of this crate is in here.
//!
//! Each DOCA object has one owner, which holds a reference to all that the object depends on. So nothing can be
//! destroyed too early, and leaking a task that the device never gave back leaks all that it may still touch.
#![allow(unsafe_code)]

mod context;
mod gcm;
mod listing;
mod memory;
mod progress;

use std::ffi::{CStr, c_char};

pub(crate) use context::{Context, Job, SectorKey, SubmitError};
use doca_sys::{Api, Status, TaskCalls};
use hazel_core::{SECTOR_SIZE, Tag};
pub(crate) use listing::{Candidate, candidates, version};
pub(crate) use memory::Transfer;

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Seal,
    Open,
}

impl Direction {
    const BOTH: [Self; 2] = [Self::Seal, Self::Open];

    fn calls(self, api: &Api) -> &TaskCalls {
        match self {
            Self::Seal => &api.encrypt,
            Self::Open => &api.decrypt,
        }
    }
}

/// A call that DOCA refused. It allocates nothing, since a full queue is reported like this too.
#[derive(Clone, Copy)]
struct Refused {
    api: &'static Api,
    call: &'static str,
    status: Status,
}

impl From<Refused> for Error {
    fn from(Refused { api, call, status }: Refused) -> Self {
        // SAFETY: any number may be asked for, and the answer is a static string.
        Self::Call { call, name: unsafe { text((api.common.error_get_name)(status)) } }
    }
}

fn check(api: &'static Api, call: &'static str, status: Status) -> Result<(), Refused> {
    if status == Status::SUCCESS { Ok(()) } else { Err(Refused { api, call, status }) }
}

/// Runs a call that hands out an object through its last argument.
fn create<T>(
    api: &'static Api,
    call: &'static str,
    make: impl FnOnce(*mut *mut T) -> Status,
) -> Result<*mut T, Refused> {
    let mut object = std::ptr::null_mut();
    check(api, call, make(&raw mut object)).map(|()| object)
}

/// Logs a teardown call that failed, and says whether the object is gone.
fn released(api: &'static Api, call: &'static str, status: Status) -> bool {
    check(api, call, status).inspect_err(|&refused| tracing::warn!("{}", Error::from(refused))).is_ok()
}

/// # Safety
/// `pointer` must be null or a C string.
unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return "?".into();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().escape_debug().to_string()
}

pub(super) const TAG_SIZE: usize = size_of::<Tag>();

/// DOCA takes and gives ciphertext with its tag behind it.
pub(super) const SEALED_SIZE: usize = SECTOR_SIZE + TAG_SIZE;
