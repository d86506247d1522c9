//! DOCA's types and numbers. Enumerations are held as integers, since releases add values.

use std::ffi::{c_int, c_void};
use std::marker::{PhantomData, PhantomPinned};

macro_rules! opaque {
    ($($name:ident = $c_name:literal),* $(,)?) => {$(
        #[doc = concat!("`struct ", $c_name, "`, which only DOCA looks into.")]
        #[repr(C)]
        pub struct $name([u8; 0], PhantomData<(*mut u8, PhantomPinned)>);
    )*};
}

opaque! {
    AesGcm = "doca_aes_gcm",
    AesGcmKey = "doca_aes_gcm_key",
    AesGcmTask = "doca_aes_gcm_task_{encrypt,decrypt}",
    Buf = "doca_buf",
    BufInventory = "doca_buf_inventory",
    Ctx = "doca_ctx",
    Dev = "doca_dev",
    DevInfo = "doca_devinfo",
    Mmap = "doca_mmap",
    Pe = "doca_pe",
    Task = "doca_task",
}

/// `union doca_data`, which is always passed by value.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Data {
    /// As a pointer.
    pub ptr: *mut c_void,
    /// As a number.
    pub u64: u64,
}

/// Called from `pe_progress` with a finished task, the task's data and the context's.
pub type TaskCallback = unsafe extern "C" fn(*mut AesGcmTask, Data, Data);

/// `doca_error_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[repr(transparent)]
pub struct Status(pub c_int);

impl Status {
    /// From a capability query, this means yes.
    pub const SUCCESS: Self = Self(0);
    /// The queue is full for now.
    pub const AGAIN: Self = Self(5);
    /// Also an exhausted pool.
    pub const NO_MEMORY: Self = Self(7);
    /// Also the answer instead of an empty list of devices.
    pub const NOT_FOUND: Self = Self(16);
    /// The context is not in a state for this.
    pub const BAD_STATE: Self = Self(18);
    /// The call finishes as the engine progresses.
    pub const IN_PROGRESS: Self = Self(26);
}

/// `enum doca_ctx_states`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct CtxState(pub c_int);

impl CtxState {
    /// It can be configured, started or destroyed.
    pub const IDLE: Self = Self(0);
    /// It takes tasks.
    pub const RUNNING: Self = Self(2);
}

/// `DOCA_AES_GCM_KEY_256`.
pub const KEY_256: c_int = 2;
/// `DOCA_ACCESS_FLAG_LOCAL_READ_WRITE`.
pub const ACCESS_LOCAL_READ_WRITE: u32 = 1;
/// `DOCA_TASK_SUBMIT_FLAG_NONE`: the task may wait for a flush.
pub const SUBMIT_FLAG_NONE: u32 = 0;
/// The room that a PCI address takes, with its final NUL.
pub const PCI_ADDRESS_SIZE: usize = 13;
