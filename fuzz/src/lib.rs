//! What every target shares: a bound on each allocation. libFuzzer's own `-malloc_limit_mb` works only through
//! the hooks of a sanitizer, and these builds have none.

use std::alloc::{GlobalAlloc, Layout, System};

pub use libfuzzer_sys::fuzz_target;

const MAX_ALLOCATION: usize = 16 << 20;

struct Bounded;

#[global_allocator]
static ALLOCATOR: Bounded = Bounded;

// SAFETY: every block comes from `System` and goes back to it. Any allocation may fail with a null pointer.
unsafe impl GlobalAlloc for Bounded {
    /// A failure aborts the process, which libFuzzer reports as a finding.
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises about `layout` are the ones that `System` needs.
        if layout.size() > MAX_ALLOCATION { std::ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `System` allocated it, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}
