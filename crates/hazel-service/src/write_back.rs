//! A kernel that is Hazel's own host frees memory by writing to Hazel. So Hazel must get a burst of writes through
//! without asking that kernel for much more, and must not be the process that it kills for lack of memory.
#![allow(unsafe_code)]

use std::fs;

use hazel_buf::Arena;
use nix::errno::Errno;
use nix::sys::sysinfo::sysinfo;

/// From `linux/prctl.h`.
const PR_GET_IO_FLUSHER: libc::c_int = 58;
/// Enough for the full queues of several hosts' processors. Buffers beyond it come from the heap.
const RESERVED_BYTES: usize = 32 << 20;
const LEAST_BYTES: usize = 4 << 20;
/// The same as in the units.
const OOM_SCORE_ADJUSTMENT: &str = "-900";

/// Cuts a budget for buffers down to what a small machine can spare: a twelfth of its memory.
pub fn affordable(bytes: usize) -> usize {
    let spare = sysinfo().ok().and_then(|info| usize::try_from(info.ram_total() / 12).ok());
    bytes.min(spare.unwrap_or(usize::MAX).max(LEAST_BYTES))
}

/// Has buffers come from the [`Arena`]. If [`harden`](crate::harden) has marked this process as an I/O flusher, it also
/// faults in those and the program's code. Call it after any device has reserved the arena, since that needs a larger one.
pub fn prepare_for_write_back() {
    let unused: libc::c_ulong = 0;
    // SAFETY: this option takes four integers of this width, and touches none of our memory.
    if unsafe { libc::prctl(PR_GET_IO_FLUSHER, unused, unused, unused, unused) } != 1 {
        Arena::reserve_lazily(affordable(RESERVED_BYTES));
        return;
    }
    Arena::reserve_bytes(affordable(RESERVED_BYTES));
    if let Err(error) = fault_in_code() {
        tracing::debug!(%error, "cannot fault in the program's code");
    }
    // Whoever has set a score meant that one.
    let score = "/proc/self/oom_score_adj";
    if fs::read_to_string(score).is_ok_and(|it| it.trim() == "0")
        && let Err(error) = fs::write(score, OOM_SCORE_ADJUSTMENT)
    {
        tracing::debug!(%error, "cannot lower the score for the out-of-memory killer");
    }
}

/// Locked memory then keeps it there.
fn fault_in_code() -> std::io::Result<()> {
    for line in String::from_utf8_lossy(&fs::read("/proc/self/maps")?).lines() {
        let address = |text| usize::from_str_radix(text, 16).ok();
        if let [range, "r-xp" | "r--p", _, _, inode, ..] = line.split_whitespace().collect::<Vec<_>>()[..]
            && inode != "0"
            && let Some((start, end)) =
                range.split_once('-').and_then(|(start, end)| address(start).zip(address(end)))
        {
            let first = std::ptr::without_provenance_mut(start);
            // SAFETY: this advice changes neither a mapping nor its contents, and fails on a range that is not mapped.
            Errno::result(unsafe { libc::madvise(first, end - start, libc::MADV_POPULATE_READ) })?;
        }
    }
    Ok(())
}
