//! `libdoca_aes_gcm`: capabilities, instances, keys, and the making of tasks.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;

use crate::context::{Callback, Context, Data, Pool, State, Task};
use crate::devices::{Dev, DevInfo};
use crate::memory::Buf;
use crate::work::Order;
use crate::*;

pub(crate) struct Key {
    pub(crate) life: Life,
    pub(crate) context: &'static Context,
    pub(crate) bytes: RefCell<Vec<u8>>,
    /// How often the context had been started when the key was made.
    pub(crate) starts: u64,
}

pub(crate) fn largest_buffer(kind: Device, answers: Answers) -> usize {
    match (kind, answers.small_buffers) {
        (Device::TinyBuffers, _) => 4096,
        (_, true) => 4112,
        (_, false) => 2 << 20,
    }
}

pub(crate) fn longest_list(answers: Answers) -> u32 {
    if answers.chains { 2 } else { 1 }
}

fn supported(info: &DevInfo, unless: Device) -> Status {
    if [Device::NoAesGcm, unless].contains(&info.describe().0) { NOT_SUPPORTED } else { SUCCESS }
}

fn answer<T>(info: &DevInfo, out: Out<T>, value: impl FnOnce(Device, Answers) -> T) -> Status {
    let (kind, answers) = info.describe();
    out.write(value(kind, answers));
    supported(info, Device::NoAesGcm)
}

#[unsafe(no_mangle)]
extern "C" fn doca_aes_gcm_create(dev: &'static Dev, context: Out<&'static Context>) -> Status {
    if dev.kind == Device::NoAesGcm {
        return NOT_SUPPORTED;
    }
    dev.life.hold();
    hand_out(context, Context::new(dev))
}

/// The instance and its context are one object, as are a task and its typed form.
#[unsafe(no_mangle)]
extern "C" fn doca_aes_gcm_as_ctx(context: &Context) -> &Context {
    context.life.check();
    context
}

#[unsafe(no_mangle)]
extern "C" fn doca_aes_gcm_cap_get_max_num_tasks(context: &Context, most: Out<u32>) -> Status {
    context.life.check();
    most.write(context.dev.behaviour.max_tasks);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn doca_aes_gcm_destroy(context: &Context) -> Status {
    rule(context.state.get() == State::Idle, "an instance is idle when it is destroyed");
    context.disconnect();
    context.dev.life.release();
    context.life.end()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn doca_aes_gcm_key_create(
    context: &'static Context,
    bytes: *const u8,
    kind: c_int,
    key: Out<&'static Key>,
) -> Status {
    rule(matches!(kind, 1 | 2), "a key has 128 or 256 bits");
    if context.state.get() != State::Running {
        return BAD_STATE;
    }
    if context.dev.fault() == Some(Fault::RefusesKeys) {
        return DRIVER;
    }
    context.life.hold();
    let mut report = context.dev.report.borrow_mut();
    report.most_keys = report.most_keys.max(context.life.users.get());
    // SAFETY: the caller gives as many bytes as the type implies.
    let bytes = unsafe { std::slice::from_raw_parts(bytes, if kind == 1 { 16 } else { 32 }) }.to_vec().into();
    hand_out(key, Key { life: Life::new(), context, bytes, starts: report.starts })
}

#[unsafe(no_mangle)]
extern "C" fn doca_aes_gcm_key_destroy(key: &Key) -> Status {
    key.bytes.take();
    key.context.life.release();
    key.life.end()
}

fn configure(context: &Context, decrypts: bool, callbacks: [Callback; 2], size: u32) -> Status {
    context.life.check();
    rule(context.state.get() == State::Idle, "task pools are configured while idle");
    context.pools[usize::from(decrypts)].set(Some(Pool { callbacks, size, allocated: 0 }));
    let total: u32 = context.pools.iter().filter_map(Cell::get).map(|pool| pool.size).sum();
    rule(total <= context.dev.behaviour.max_tasks, "both task pools together are within the limit");
    SUCCESS
}

macro_rules! task_calls {
    ($direction:literal, $module:ident, $decrypts:literal) => {
        mod $module {
            use super::*;

            #[unsafe(export_name = concat!("doca_aes_gcm_cap_task_", $direction, "_is_supported"))]
            extern "C" fn is_supported(info: &DevInfo) -> Status {
                supported(info, Device::NoAesGcm)
            }

            #[unsafe(export_name = concat!("doca_aes_gcm_cap_task_", $direction, "_is_tag_128_supported"))]
            extern "C" fn has_long_tags(info: &DevInfo) -> Status {
                supported(info, Device::ShortTags)
            }

            #[unsafe(export_name = concat!("doca_aes_gcm_cap_task_", $direction, "_is_key_type_supported"))]
            extern "C" fn has_key_type(info: &DevInfo, kind: c_int) -> Status {
                if matches!(kind, 1 | 2) { supported(info, Device::NoAesGcm) } else { INVALID_VALUE }
            }

            #[unsafe(export_name = concat!("doca_aes_gcm_cap_task_", $direction, "_get_max_iv_len"))]
            extern "C" fn max_iv_len(info: &DevInfo, len: Out<u32>) -> Status {
                answer(info, len, |_, _| 12)
            }

            #[unsafe(export_name = concat!("doca_aes_gcm_cap_task_", $direction, "_get_max_iv_length"))]
            extern "C" fn max_iv_length(info: &DevInfo, len: Out<u32>) -> Status {
                answer(info, len, |_, _| 12)
            }

            #[unsafe(export_name = concat!("doca_aes_gcm_cap_task_", $direction, "_get_max_buf_size"))]
            extern "C" fn max_buf_size(info: &DevInfo, size: Out<u64>) -> Status {
                answer(info, size, |kind, answers| largest_buffer(kind, answers) as u64)
            }

            #[unsafe(export_name = concat!("doca_aes_gcm_cap_task_", $direction, "_get_max_list_buf_num_elem"))]
            extern "C" fn max_list(info: &DevInfo, count: Out<u32>) -> Status {
                answer(info, count, |_, answers| longest_list(answers))
            }

            #[unsafe(export_name = concat!("doca_aes_gcm_task_", $direction, "_set_conf"))]
            extern "C" fn set_conf(context: &Context, success: Callback, error: Callback, size: u32) -> Status {
                configure(context, $decrypts, [success, error], size)
            }

            #[unsafe(export_name = concat!("doca_aes_gcm_task_", $direction, "_alloc_init"))]
            unsafe extern "C" fn alloc_init(
                context: &'static Context,
                source: &'static Buf,
                destination: &'static Buf,
                key: &'static Key,
                iv: *const u8,
                iv_len: u32,
                tag_size: u32,
                aad_size: u32,
                data: Data,
                task: Out<&'static Task>,
            ) -> Status {
                let iv = std::ptr::slice_from_raw_parts(iv, iv_len as usize);
                let (tag_size, aad_size) = (tag_size as usize, aad_size as usize);
                // SAFETY: the caller gives an IV of that length.
                let early_iv = unsafe { &*iv }.to_vec();
                let order = Order { decrypts: $decrypts, source, destination, key, iv, early_iv, tag_size, aad_size };
                context.allocate(order, data, task)
            }

            #[unsafe(export_name = concat!("doca_aes_gcm_task_", $direction, "_as_task"))]
            extern "C" fn as_task(task: &Task) -> &Task {
                rule(task.order.borrow().decrypts == $decrypts, "a task is converted by its own kind's call");
                task
            }
        }
    };
}

task_calls!("encrypt", encrypt, false);
task_calls!("decrypt", decrypt, true);
