//! A stand-in for `libdoca_common` and `libdoca_aes_gcm`, written from NVIDIA's description and not from Hazel's
//! declarations. It does real AES-GCM, late and out of order, and aborts the process when a caller breaks a rule.
//!
//! Tests use [`Installation`] to put copies of it in a directory, and choose its [`Behaviour`]. The copies share
//! no globals, so all state is in the objects, which are never freed: a use after their destruction is caught.
#![allow(unsafe_code)]

mod aes_gcm;
mod behaviour;
mod context;
mod devices;
mod installation;
mod memory;
mod work;

use std::cell::Cell;
use std::ffi::c_int;

pub use behaviour::{Answers, Behaviour, Device, Fault, Report};
pub use installation::{Installation, Release};

type Status = c_int;

const SUCCESS: Status = 0;
const NOT_SUPPORTED: Status = 4;
const AGAIN: Status = 5;
const INVALID_VALUE: Status = 6;
const NO_MEMORY: Status = 7;
const SHUTDOWN: Status = 10;
const NOT_FOUND: Status = 16;
const IO_FAILED: Status = 17;
const BAD_STATE: Status = 18;
const DRIVER: Status = 21;
const IN_PROGRESS: Status = 26;
const AUTHENTICATION: Status = 28;

/// Where a call puts its result.
type Out<'a, T> = &'a mut std::mem::MaybeUninit<T>;

#[track_caller]
fn rule(kept: bool, text: &str) {
    if !kept {
        eprintln!("DOCA stand-in: broken rule at {}: {text}", std::panic::Location::caller());
        std::process::abort();
    }
}

fn hand_out<T>(out: Out<'_, &'static T>, object: T) -> Status {
    out.write(Box::leak(Box::new(object)));
    SUCCESS
}

/// Whether an object exists, whose it is, and how many others depend on it.
struct Life {
    thread: libc::pthread_t,
    alive: Cell<bool>,
    users: Cell<usize>,
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() }
}

impl Life {
    fn new() -> Self {
        Self { thread: this_thread(), alive: Cell::new(true), users: Cell::new(0) }
    }

    #[track_caller]
    fn check(&self) {
        rule(self.thread == this_thread(), "an object stays on the thread that made it");
        rule(self.alive.get(), "an object is not used once it is destroyed");
    }

    #[track_caller]
    fn hold(&self) {
        self.check();
        self.users.update(|users| users + 1);
    }

    #[track_caller]
    fn release(&self) {
        self.check();
        self.users.update(|users| users - 1);
    }

    #[track_caller]
    fn end(&self) -> Status {
        self.check();
        rule(self.users.get() == 0, "an object is destroyed only after all that use it");
        self.alive.set(false);
        SUCCESS
    }
}
