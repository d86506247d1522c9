//! A thread-per-core async runtime on io_uring, for Linux 6.1 and later. It needs no privileges.
//!
//! [`block_on`] gives a thread one ring and one executor, and a [`Worker`] is a thread that does only that.
//! Tasks stay on the thread that spawned them, but any thread may wake them. Each *tick* runs the ready
//! tasks in order, then makes one system call that submits all their I/O and waits for more work.
//!
//! An operation owns its buffers and descriptor until the kernel is done with them, so every future here is
//! safe to drop. Spawning, timers and ring I/O panic on a thread that has no runtime.
//!
//! ```
//! let answer = hazel_rt::block_on(async { hazel_rt::spawn(async { 6 * 7 }).await })?;
//! assert_eq!(answer, 42);
//! # Ok::<(), hazel_rt::StartError>(())
//! ```

mod batch;
mod error;
mod executor;
pub mod fs;
mod inbox;
mod kernel;
mod log_limit;
pub mod net;
mod polling;
mod relay;
mod ring;
pub mod serve;
mod time;
mod timers;
mod worker;

pub use async_task::Task;

pub use crate::batch::SendBatch;
pub use crate::error::StartError;
pub use crate::executor::{before_sleep, block_on, probe, spawn, wake_next_tick};
pub use crate::kernel::kernel_is_before;
pub use crate::log_limit::RateLimit;
pub use crate::ring::ops::readable;
pub use crate::time::{Elapsed, Sleep, Timeout, now, sleep, sleep_until, timeout};
pub use crate::worker::{Remote, Worker, WorkerGone, WorkerHandle, Workers};
