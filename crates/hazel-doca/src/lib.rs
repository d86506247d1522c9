//! AES-GCM on a BlueField's accelerator, through NVIDIA DOCA. It has met only a stand-in for that library.
//!
//! [`Doca::find_accelerator`] picks a device that passes a known-answer test, and [`Accelerator::open`] gives each
//! worker thread a [`HybridCipher`] on it. Each sector is one task. A task on the worker's executor submits
//! a tick's sectors together and collects the results, and sleeps when there are none to wait for.
//!
//! Only the device's successes are believed. Any sector that it fails is done again on the CPU, which tells a
//! forgery from a fault, and a device that stops answering is left alone from then on.

mod accelerator;
mod cipher;
mod device;
mod error;
mod queue;

pub use accelerator::{Accelerator, Doca};
pub use cipher::{HybridCipher, HybridKey};
pub use error::Error;
