//! The free lists of one thread. A buffer joins the pool of the thread that drops it.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use zerocopy::IntoBytes;

use crate::page::{CLASSES, Page};
use crate::{ALIGNMENT, Arena, Buf, arena};

/// The idle memory that a thread may keep.
const MAX_IDLE_PAGES: usize = (32 << 20) / ALIGNMENT;

pub(crate) enum Pages {
    Heap(Box<[Page]>),
    Arena(arena::Extent),
}

impl Default for Pages {
    fn default() -> Self {
        Self::Heap(Box::default())
    }
}

impl Deref for Pages {
    type Target = [Page];

    #[inline]
    fn deref(&self) -> &[Page] {
        match self {
            Self::Heap(pages) => pages,
            Self::Arena(pages) => pages,
        }
    }
}

impl DerefMut for Pages {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Page] {
        match self {
            Self::Heap(pages) => pages,
            Self::Arena(pages) => pages,
        }
    }
}

#[derive(Default)]
struct Pool {
    arena: arena::Cache,
    classes: [Vec<Box<[Page]>>; CLASSES],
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
    fn pop(&mut self, class: usize) -> Option<Box<[Page]>> {
        let pages = self.classes.get_mut(class)?.pop()?;
        self.idle_pages -= pages.len();
        Some(pages)
    }

    fn push(&mut self, pages: Box<[Page]>) -> Option<()> {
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
    if let Some(piece) = Arena::get().and_then(|arena| with_pool(|pool| pool.arena.pop(arena, class))) {
        return Pages::Arena(piece);
    }
    Pages::Heap(with_pool(|pool| pool.pop(class)).unwrap_or_else(|| {
        let count = if class < CLASSES { 1 << class } else { needed };
        vec![Page::ZERO; count].into_boxed_slice()
    }))
}

static WIPES_HEAP: AtomicBool = AtomicBool::new(false);

/// From now on, a buffer that is not in the [`Arena`] is zeroed when it is dropped. Idle memory is what gets swapped.
pub fn wipe_heap_buffers() {
    WIPES_HEAP.store(true, Ordering::Relaxed);
}

pub(crate) fn return_pages(pages: Pages) {
    match pages {
        Pages::Heap(mut pages) => {
            if WIPES_HEAP.load(Ordering::Relaxed) {
                // The compiler must not leave this out for pages that are about to be freed.
                pages.as_mut_bytes().fill(0);
                std::hint::black_box(&pages);
            }
            with_pool(|pool| pool.push(pages));
        }
        Pages::Arena(piece) => {
            let mut piece = Some(piece);
            with_pool(|pool| piece.take().map(|piece| pool.arena.push(piece)));
            // Nothing else would free it, if the thread's pool is gone.
            piece.into_iter().for_each(|piece| arena::give_back([piece]));
        }
    }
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
