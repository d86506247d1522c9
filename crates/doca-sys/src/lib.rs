//! The part of NVIDIA DOCA 2.5 and later that AES-GCM needs: devices, memory, the progress engine and tasks.
//!
//! The libraries are loaded at run time, so building needs no SDK and one binary runs with or without them.
//! Each call has DOCA's name without its prefix, and NVIDIA's reference describes it.
#![allow(unsafe_code)]

mod calls;
mod library;
mod load;
mod types;

pub use calls::{AesGcmCalls, Api, CommonCalls, TaskCalls};
pub use library::LoadError;
pub use types::*;
