//! An AES-GCM instance, with its keys and tasks.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use doca_sys::{AesGcm, AesGcmKey, AesGcmTask, Api, Ctx, CtxState, Data, KEY_256, SUBMIT_FLAG_NONE, Status};
use hazel_core::Key;

use super::memory::Descriptor;
use super::progress::ProgressEngine;
use super::{Direction, Refused, check, create, released};
use crate::Error;

/// Tasks in flight on one thread: eight of the largest requests.
const MAX_TASKS: u32 = 256;
/// A teardown waits for this many steps of a millisecond, and then leaks instead.
const TEARDOWN_STEPS: usize = 1000;

/// The number of each finished task, and whether it came to the success callback.
type Finished = RefCell<Vec<(u64, bool)>>;

/// # Safety
/// The context's data must point to a [`Finished`], and the task's must be a number.
unsafe extern "C" fn on_finished<const SUCCEEDED: bool>(_: *mut AesGcmTask, task: Data, context: Data) {
    // SAFETY: the caller's promise.
    unsafe { (*context.ptr.cast::<Finished>()).borrow_mut().push((task.u64, SUCCEEDED)) }
}

pub(super) struct Gcm {
    pub(super) api: &'static Api,
    raw: *mut AesGcm,
    context: *mut Ctx,
    /// How many tasks may exist at once, whatever their directions.
    pub(super) capacity: u32,
    finished: Rc<Finished>,
    pub(super) engine: Rc<ProgressEngine>,
}

impl Gcm {
    /// An instance that is configured, and idle.
    pub(super) fn new(engine: Rc<ProgressEngine>) -> Result<Rc<Self>, Error> {
        let api = engine.device.api;
        // SAFETY: the device is open.
        let raw =
            create(api, "aes_gcm_create", |raw| unsafe { (api.aes_gcm.create)(engine.device.raw, raw) })?;
        // SAFETY: the instance was just made.
        let context = unsafe { (api.aes_gcm.as_ctx)(raw) };
        let mut gcm = Self { api, raw, context, capacity: 0, finished: Rc::default(), engine };
        let mut most = 0;
        // SAFETY: as above.
        check(api, "aes_gcm_cap_get_max_num_tasks", unsafe {
            (api.aes_gcm.cap_get_max_num_tasks)(raw, &raw mut most)
        })?;
        // DOCA's limit is on the two pools together.
        gcm.capacity = MAX_TASKS.min(most / 2);
        if context.is_null() || gcm.capacity == 0 {
            return Err(Error::Fault("DOCA's AES-GCM instance takes no tasks"));
        }
        let finished = Data { ptr: Rc::as_ptr(&gcm.finished).cast_mut().cast() };
        // SAFETY: the context is idle. The engine and the list that the callbacks fill both outlive it.
        unsafe {
            check(api, "pe_connect_ctx", (api.common.pe_connect_ctx)(gcm.engine.raw, context))?;
            for direction in Direction::BOTH {
                let set = direction.calls(api).set_conf;
                let status = set(raw, on_finished::<true>, on_finished::<false>, gcm.capacity);
                check(api, "aes_gcm_task_set_conf", status)?;
            }
            check(api, "ctx_set_user_data", (api.common.ctx_set_user_data)(context, finished))?;
        }
        Ok(Rc::new(gcm))
    }

    pub(super) fn start(&self) -> Result<(), Refused> {
        // SAFETY: the context is alive. DOCA refuses unless it is idle.
        match unsafe { (self.api.common.ctx_start)(self.context) } {
            Status::IN_PROGRESS => Ok(()),
            status => check(self.api, "ctx_start", status),
        }
    }

    pub(super) fn state(&self) -> Result<CtxState, Refused> {
        let mut state = CtxState::IDLE;
        // SAFETY: the context is alive.
        let status = unsafe { (self.api.common.ctx_get_state)(self.context, &raw mut state) };
        check(self.api, "ctx_get_state", status).map(|()| state)
    }

    /// Sends the tasks that were submitted since the last call. The context must be running.
    pub(super) fn flush(&self) {
        if let Some(flush) = self.api.common.ctx_flush_tasks {
            // SAFETY: the context is alive.
            unsafe { flush(self.context) }
        }
    }

    /// The number of a task that DOCA has given back, and whether it came to the success callback.
    pub(super) fn next_finished(&self) -> Option<(u64, bool)> {
        // Each task is one step, unless DOCA reports steps that lead nowhere.
        for _ in 0..=self.capacity {
            if !self.finished.borrow().is_empty() || !self.engine.progress() {
                break;
            }
        }
        self.finished.borrow_mut().pop()
    }

    fn stop(&self) -> bool {
        wait_until(|| match self.state() {
            Ok(CtxState::IDLE) => true,
            Ok(CtxState::RUNNING) => {
                // SAFETY: the context is alive, and each task holds a reference to it, so it has none.
                unsafe { (self.api.common.ctx_stop)(self.context) == Status::SUCCESS }
            }
            _ => {
                self.engine.progress();
                false
            }
        })
    }
}

impl Drop for Gcm {
    fn drop(&mut self) {
        let destroyed = (self.context.is_null() || self.stop())
            // SAFETY: the context is idle, and each key holds a reference to it, so it has none.
            && released(self.api, "aes_gcm_destroy", unsafe { (self.api.aes_gcm.destroy)(self.raw) });
        if !destroyed {
            std::mem::forget((self.engine.clone(), self.finished.clone()));
        }
    }
}

/// Blocks the thread for about a second at most, and says whether `done` came true.
pub(super) fn wait_until(mut done: impl FnMut() -> bool) -> bool {
    (0..TEARDOWN_STEPS).any(|_| {
        done() || {
            std::thread::sleep(Duration::from_millis(1));
            false
        }
    })
}

/// A key that the device holds.
pub(super) struct DeviceKey {
    raw: *mut AesGcmKey,
    gcm: Rc<Gcm>,
}

impl DeviceKey {
    pub(super) fn new(gcm: &Rc<Gcm>, key: &Key) -> Result<Rc<Self>, Refused> {
        // SAFETY: the instance is alive, and this type of key has 32 bytes.
        let raw = create(gcm.api, "aes_gcm_key_create", |raw| unsafe {
            (gcm.api.aes_gcm.key_create)(gcm.raw, key.expose().as_ptr().cast(), KEY_256, raw)
        })?;
        Ok(Rc::new(Self { raw, gcm: gcm.clone() }))
    }
}

impl Drop for DeviceKey {
    fn drop(&mut self) {
        let api = self.gcm.api;
        // SAFETY: each task holds a reference to its key, so none uses this one.
        released(api, "aes_gcm_key_destroy", unsafe { (api.aes_gcm.key_destroy)(self.raw) });
    }
}

/// A task that was submitted.
pub(super) struct Task {
    raw: *mut doca_sys::Task,
    _buffers: [Descriptor; 2],
    key: Rc<DeviceKey>,
}

impl Task {
    /// Submits one sector, which may wait for the next [`Gcm::flush`].
    ///
    /// # Safety
    /// Until [`Gcm::next_finished`] has given `number`, the task must not be dropped, and the 12 bytes at `iv`
    /// and the memory of both descriptors must stay allocated and be left to the device.
    pub(super) unsafe fn submit(
        direction: Direction,
        key: Rc<DeviceKey>,
        iv: *const u8,
        [source, destination]: [Descriptor; 2],
        number: u64,
    ) -> Result<Self, Refused> {
        let (api, data) = (key.gcm.api, Data { u64: number });
        let calls = direction.calls(api);
        // SAFETY: the task owns its key and descriptors, and the caller vouches for the memory.
        unsafe {
            let raw = create(api, "aes_gcm_task_alloc_init", |raw| {
                (calls.alloc_init)(
                    key.gcm.raw,
                    source.raw,
                    destination.raw,
                    key.raw,
                    iv,
                    12,
                    16,
                    0,
                    data,
                    raw,
                )
            })?;
            let task = Self { raw: (calls.as_task)(raw), _buffers: [source, destination], key };
            let status = match (api.common.task_submit_ex, api.common.ctx_flush_tasks) {
                (Some(submit), Some(_)) => submit(task.raw, SUBMIT_FLAG_NONE),
                _ => (api.common.task_submit)(task.raw),
            };
            check(api, "task_submit", status).map(|()| task)
        }
    }

    /// The outcome of a task that has finished.
    pub(super) fn status(&self) -> Result<(), Refused> {
        let api = self.key.gcm.api;
        // SAFETY: the task is allocated.
        check(api, "pe_progress", unsafe { (api.common.task_get_status)(self.raw) })
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        // SAFETY: by the contract of `submit`, DOCA has given the task back, or never took it.
        unsafe { (self.key.gcm.api.common.task_free)(self.raw) }
    }
}
