//! What Hazel's programs share as processes: addresses and sizes as people type them, configuration
//! files, durable files, signals, exit statuses, hardening, and waiting for ports and locks.

mod address;
mod boot;
mod code;
pub mod config;
mod failure;
pub mod files;
mod harden;
mod held_ports;
mod locked;
mod log;
mod owner;
mod process;
mod reload;
mod runtime;
mod shutdown;
mod size;
mod socket_file;
mod systemd;
mod vm;
mod wait;
mod write_back;

pub use address::{Address, AddressError, ResolveError};
pub use boot::BootId;
pub use code::Code;
pub use failure::{Causes, Failure};
pub use harden::harden;
pub use hazel_rt::RateLimit;
pub use held_ports::bind_held;
pub use locked::{lock_buffers, plaintext_budget};
pub use log::OrLog;
pub use owner::create_files_for_owner_of;
pub use process::{announce, run_command, run_main, run_service};
pub use reload::reload_on_hangup;
pub use runtime::{WorkerClock, WorkerCount, unix_time};
pub use shutdown::{Shutdown, changed};
pub use size::{Size, SizeError};
pub use socket_file::{SocketFile, SocketFileError};
pub use vm::VmGeneration;
pub use wait::{BindError, LockError, bind, bind_optional, bind_with, lock};
pub use write_back::{affordable, prepare_for_write_back};
