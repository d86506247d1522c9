//! The free lists of one thread. A buffer joins the pool of the thread that drops it.

use std::cell::RefCell;
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{ALIGNMENT, Buf};

/// Class `n` holds buffers of `2^n` pages. Larger ones go straight back to the allocator.
const CLASSES: usize = 9;
/// The idle memory that a thread may keep.
const MAX_IDLE_PAGES: usize = (32 << 20) / ALIGNMENT;

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(4096))]
pub(crate) struct Page([u8; ALIGNMENT]);

pub(crate) type Pages = Box<[Page]>;

#[derive(Default)]
struct Pool {
    classes: [Vec<Pages>; CLASSES],
    idle_pages: usize,
    /// Reference counts that nothing else points to, each around an empty buffer.
    counts: Vec<Arc<Buf>>,
}

thread_local! {
    static POOL: RefCell<Pool> = RefCell::default();
}

/// Does nothing while the thread is exiting and its pool is gone.
fn with_pool<T>(action: impl FnOnce(&mut Pool) -> Option<T>) -> Option<T> {
    POOL.try_with(|pool| action(&mut pool.borrow_mut())).ok().flatten()
}

impl Pool {
    fn pop(&mut self, class: usize) -> Option<Pages> {
        let pages = self.classes.get_mut(class)?.pop()?;
        self.idle_pages -= pages.len();
        Some(pages)
    }

    fn push(&mut self, pages: Pages) -> Option<()> {
        let list = self.classes.get_mut(class_of(pages.len()))?;
        self.idle_pages += pages.len();
        list.push(pages);
        // Trimming the fullest class lets the pool follow a workload whose sizes change.
        while self.idle_pages > MAX_IDLE_PAGES {
            let fullest = (0..CLASSES).max_by_key(|&class| self.classes[class].len() << class)?;
            self.pop(fullest)?;
        }
        Some(())
    }
}

fn class_of(pages: usize) -> usize {
    pages.next_power_of_two().trailing_zeros() as usize
}

pub(crate) fn take_pages(len: usize) -> Pages {
    if len == 0 {
        return Pages::default();
    }
    let needed = len.div_ceil(ALIGNMENT);
    let class = class_of(needed);
    with_pool(|pool| pool.pop(class)).unwrap_or_else(|| {
        let count = if class < CLASSES { 1 << class } else { needed };
        vec![Page([0; ALIGNMENT]); count].into_boxed_slice()
    })
}

pub(crate) fn return_pages(pages: Pages) {
    with_pool(|pool| pool.push(pages));
}

pub(crate) fn share(buf: Buf) -> Arc<Buf> {
    let mut count = with_pool(|pool| pool.counts.pop());
    match count.as_mut().and_then(Arc::get_mut) {
        Some(empty) => {
            *empty = buf;
            count.unwrap_or_default()
        }
        None => Arc::new(buf),
    }
}

pub(crate) fn unshare(mut count: Arc<Buf>) {
    if let Some(buf) = Arc::get_mut(&mut count) {
        *buf = Buf::default();
        with_pool(|pool| (pool.counts.len() < MAX_IDLE_PAGES).then(|| pool.counts.push(count)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_memory_is_bounded_and_follows_the_sizes_in_use() {
        drop((0..MAX_IDLE_PAGES).map(|_| Buf::recycled(8192)).collect::<Vec<_>>());
        drop(Buf::recycled(128 << 10));
        POOL.with_borrow(|pool| {
            assert!(pool.idle_pages <= MAX_IDLE_PAGES);
            assert_eq!(pool.classes[class_of(32)].len(), 1);
        });
    }
}
