//! Keeps the buffers that hold plaintext out of swap, in a process that may not lock all its memory.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use hazel_buf::Arena;
use nix::sys::mman::mlock;
use nix::sys::resource::{Resource, getrlimit};

use crate::harden::{is_all_locked, swap_is_active};
use crate::write_back::affordable;

/// Left of the limit for keys.
const MARGIN: usize = 1 << 20;
const MOST_BYTES: usize = 96 << 20;
/// The least that a server of requests works with.
const LEAST_BUDGET: usize = 2 << 20;
/// Requests, their replies, and the writes that wait for a flush all draw on the same buffers.
const BUDGETS: usize = 3;

/// How much the buffers may take of the limit, if there is one.
fn lockable_bytes() -> Option<usize> {
    let limit = getrlimit(Resource::RLIMIT_MEMLOCK).ok().filter(|_| !is_all_locked())?.0;
    Some(usize::try_from(limit).unwrap_or(usize::MAX).saturating_sub(MARGIN).min(affordable(MOST_BYTES)))
}

/// Cuts a budget for buffers down to what the machine can spare and, if it swaps, to what can be locked.
pub fn plaintext_budget(bytes: usize) -> usize {
    let share =
        lockable_bytes().filter(|_| swap_is_active()).map(|bytes| (bytes / BUDGETS).max(LEAST_BUDGET));
    affordable(bytes).min(share.unwrap_or(usize::MAX))
}

/// Has buffers come from memory that is locked, as far as the limit allows. If the machine swaps, any others are wiped
/// after use. Call it after any device has reserved the [`Arena`], since that needs a larger one.
pub fn lock_buffers() {
    let Some(bytes) = lockable_bytes() else { return };
    if swap_is_active() {
        hazel_buf::wipe_heap_buffers();
    }
    let arena = Arena::reserve_bytes(bytes).addresses();
    if let Some(start) = NonNull::new(std::ptr::without_provenance_mut(arena.start)) {
        // SAFETY: the range lies in the arena, which is never freed, and locking changes neither its contents nor its
        // access rights.
        if let Err(error) = unsafe { mlock(start, arena.len().min(bytes)) } {
            tracing::warn!(%error, "cannot lock the buffers that hold plaintext, so they may reach a swap device");
        }
    }
}
