//! One fixed range of memory that a device can register once. It lies on huge pages where the kernel has any, so a
//! large buffer is one piece to a disk, and is cheaper to pin.
//!
//! Pieces are never split or joined. Each size starts with a share of its own, so that no workload can leave
//! another size with nothing, and the rest goes to the sizes that ask first.

use std::mem;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use memmap2::{Advice, MmapMut};
use zerocopy::FromBytes;

use crate::ALIGNMENT;
use crate::page::{CLASSES, Page};

/// Room for the shares, a full resend log of the default size, and the commands in flight.
const DEVICE_BYTES: usize = 128 << 20;
/// Each size starts with one part in so many.
const SHARES: usize = 32;
/// How much of one size moves between a thread and the shared lists at a time.
const BATCH_PAGES: usize = 64;

pub(crate) type Extent = &'static mut [Page];

static ARENA: OnceLock<Arena> = OnceLock::new();

/// The process's registrable memory. Once it exists, every new [`Buf`](crate::Buf) of up to 1 MiB lies in it
/// unless its size has run out, so a device needs a way to handle the others too.
pub struct Arena {
    addresses: Range<usize>,
    free: Mutex<Free>,
}

struct Free {
    classes: [Vec<Extent>; CLASSES],
    uncut: Extent,
}

impl Arena {
    /// The arena, which the first call allocates and faults in. It is never moved or freed.
    pub fn reserve() -> &'static Self {
        Self::reserve_bytes(DEVICE_BYTES)
    }

    /// The same, with this size if it is the first call.
    pub fn reserve_bytes(bytes: usize) -> &'static Self {
        Self::map(bytes, |pages| pages.fill(Page::ZERO))
    }

    /// The same, but each part takes memory only once it is used.
    pub fn reserve_lazily(bytes: usize) -> &'static Self {
        Self::map(bytes, |_| ())
    }

    fn map(bytes: usize, prepare: impl FnOnce(&mut [Page])) -> &'static Self {
        ARENA.get_or_init(|| {
            let pages = bytes / ALIGNMENT;
            let mapping = MmapMut::map_anon(pages * ALIGNMENT).expect("there is memory for buffers");
            // A kernel without huge pages refuses, and small ones serve too.
            let _ = mapping.advise(Advice::HugePage);
            let mapping: &mut MmapMut = Box::leak(Box::new(mapping));
            let uncut = <[Page]>::mut_from_bytes(mapping).expect("a mapping is aligned");
            prepare(uncut);
            let start = uncut.as_mut_ptr().expose_provenance();
            let mut free = Free { classes: Default::default(), uncut };
            for class in 0..CLASSES {
                free.classes[class] = (0..(pages / SHARES) >> class).map_while(|_| free.cut(class)).collect();
            }
            Self { addresses: start..start + pages * ALIGNMENT, free: Mutex::new(free) }
        })
    }

    /// The arena, if anything has reserved it.
    #[inline]
    pub fn get() -> Option<&'static Self> {
        ARENA.get()
    }

    /// Its addresses, which start and end on a page boundary.
    pub fn addresses(&self) -> Range<usize> {
        self.addresses.clone()
    }

    /// Whether all of `bytes` lie in it.
    #[inline]
    pub fn contains(&self, bytes: &[u8]) -> bool {
        let Range { start, end } = bytes.as_ptr_range();
        self.addresses.start <= start.addr() && end.addr() <= self.addresses.end
    }

    fn free(&self) -> MutexGuard<'_, Free> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Free {
    fn cut(&mut self, class: usize) -> Option<Extent> {
        self.uncut.split_off_mut(..1 << class)
    }
}

/// The free pieces of one thread. It keeps few, since the other threads cannot make more.
#[derive(Default)]
pub(crate) struct Cache([Vec<Extent>; CLASSES]);

fn batch(class: usize) -> usize {
    (BATCH_PAGES >> class).max(1)
}

impl Cache {
    pub(crate) fn pop(&mut self, arena: &Arena, class: usize) -> Option<Extent> {
        let own = self.0.get_mut(class)?;
        if own.is_empty() {
            let mut free = arena.free();
            own.extend(
                (0..batch(class)).map_while(|_| free.classes[class].pop().or_else(|| free.cut(class))),
            );
        }
        own.pop()
    }

    pub(crate) fn push(&mut self, piece: Extent) {
        let class = piece.len().trailing_zeros() as usize;
        self.0[class].push(piece);
        if self.0[class].len() > 2 * batch(class) {
            give_back(self.0[class].drain(..batch(class)));
        }
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        give_back(mem::take(&mut self.0).into_iter().flatten());
    }
}

/// Makes pieces available to every thread.
pub(crate) fn give_back(pieces: impl IntoIterator<Item = Extent>) {
    if let Some(arena) = Arena::get() {
        let mut free = arena.free();
        pieces.into_iter().for_each(|piece| free.classes[piece.len().trailing_zeros() as usize].push(piece));
    }
}
