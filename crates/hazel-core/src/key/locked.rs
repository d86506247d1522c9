//! Slots for secrets, in pages that are kept out of swap and core dumps.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use nix::sys::mman::{MmapAdvise, madvise, mlock};
use parking_lot::Mutex;
use zeroize::Zeroize;

type Bytes = [u8; 32];

/// Aligned to the largest page size in use on arm64, so that the calls below touch no other data.
#[repr(C, align(65536))]
struct Arena([Bytes; 2048]);

/// Arenas are never freed, so their pages stay locked for whichever secret comes next.
static FREE: Mutex<Vec<&'static mut Bytes>> = Mutex::new(Vec::new());

/// 32 bytes that start as zeroes and are wiped when dropped.
pub(super) struct Slot(Option<&'static mut Bytes>);

impl Slot {
    pub(super) fn new() -> Self {
        let mut free = FREE.lock();
        if free.is_empty() {
            free.extend(&mut new_arena().0);
        }
        Self(free.pop())
    }

    pub(super) fn bytes(&self) -> &Bytes {
        self.0.as_deref().expect("a slot is full until it is dropped")
    }

    pub(super) fn bytes_mut(&mut self) -> &mut Bytes {
        self.0.as_deref_mut().expect("a slot is full until it is dropped")
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(bytes) = self.0.take() {
            bytes.zeroize();
            FREE.lock().push(bytes);
        }
    }
}

fn new_arena() -> &'static mut Arena {
    let arena = Box::leak(Box::new(Arena([[0; 32]; 2048])));
    let start = NonNull::from(&mut *arena).cast();
    // SAFETY: the range is exactly one live, page-aligned allocation that is never freed, and neither call
    // changes its contents or access rights.
    unsafe {
        // A process that may lock no memory still has to run. Each service warns when swap could take keys.
        let _ = mlock(start, size_of::<Arena>());
        let _ = madvise(start, size_of::<Arena>(), MmapAdvise::MADV_DONTDUMP);
    }
    arena
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_never_shows_an_earlier_secret() {
        for _ in 0..5000 {
            let mut slot = Slot::new();
            assert_eq!(slot.bytes(), &[0; 32]);
            slot.bytes_mut().fill(0xA5);
        }
    }

    #[test]
    fn the_kernel_reports_slots_as_locked_and_not_dumped() {
        let slot = Slot::new();
        let address = slot.bytes().as_ptr().addr();
        let holds_slot = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
            range.contains(&address).then_some(())
        };
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let mut mapping = maps.lines().skip_while(|line| holds_slot(line).is_none());
        let flags: Vec<_> = mapping.find(|line| line.starts_with("VmFlags")).unwrap().split(' ').collect();
        assert!(flags.contains(&"lo") && flags.contains(&"dd"), "{flags:?}");
    }
}
