//! Registered memory that belongs to one connection, and so never holds another's bytes.

use std::alloc::{self, Layout};
use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hazel_buf::ALIGNMENT;
use rdma_sys::{ibv_access_flags, ibv_mr, ibv_sge};

use crate::domain::{Domain, Registration};

/// Spare regions hold a power of two of these: a block with room for its metadata.
const UNIT: usize = 4096 + 128;
/// Up to a little over 32 MiB.
const CLASSES: usize = 14;
/// What all the connections of the process may keep in spare regions.
const MAX_IDLE_BYTES: usize = 256 << 20;
/// A spare region that has not been needed for this long is freed.
pub(crate) const IDLE_TIME: Duration = Duration::from_secs(30);

static IDLE_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Memory that starts as zeroes, and has no remote access of its own. It must be dropped before its domain.
pub(crate) struct Region {
    start: NonNull<u8>,
    layout: Layout,
    registration: Option<Registration>,
}

impl Region {
    pub(crate) fn new(domain: &Domain, len: usize, for_windows: bool) -> io::Result<Self> {
        let layout = Layout::from_size_align(len.max(1), ALIGNMENT).map_err(io::Error::other)?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or(io::ErrorKind::OutOfMemory)?;
        let mut region = Self { start, layout, registration: None };
        let mut access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        if for_windows {
            access |= ibv_access_flags::IBV_ACCESS_MW_BIND;
        }
        // SAFETY: the destructor frees the memory only once the registration is released.
        region.registration = Some(unsafe { domain.register(start.as_ptr(), layout.size(), access) }?);
        Ok(region)
    }

    fn registration(&self) -> &Registration {
        self.registration.as_ref().expect("only a region that is being made or dropped is unregistered")
    }

    pub(crate) fn raw(&self) -> *mut ibv_mr {
        self.registration().raw()
    }

    pub(crate) fn pointer(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.layout.size());
        self.start.as_ptr().wrapping_add(range.start)
    }

    pub(crate) fn piece(&self, range: Range<usize>) -> ibv_sge {
        piece(self.pointer(&range), range.len(), self.registration().local_key())
    }

    /// # Safety
    /// The device must have no work in that range, and the peer no access to it.
    pub(crate) unsafe fn bytes(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the range is inside the allocation, which is initialised, and the caller vouches for the device.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(&range), range.len()) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.registration.take().is_none_or(|registration| registration.release().is_ok()) {
            // SAFETY: it was allocated with this layout, and the device can no longer reach it.
            unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
        }
    }
}

pub(crate) fn piece(start: *const u8, len: usize, key: u32) -> ibv_sge {
    // No registration is that long, so the device would refuse the request.
    let length = u32::try_from(len).unwrap_or(u32::MAX);
    ibv_sge { addr: start.expose_provenance() as u64, length, lkey: key }
}

/// A connection's pool of regions, each registered when it is first needed.
pub(crate) struct Spares {
    /// The longest unused come first.
    classes: [VecDeque<(Region, Instant)>; CLASSES],
    for_windows: bool,
}

fn class_of(len: usize) -> usize {
    len.div_ceil(UNIT).next_power_of_two().trailing_zeros() as usize
}

impl Spares {
    pub(crate) fn new(for_windows: bool) -> Self {
        Self { classes: Default::default(), for_windows }
    }

    /// A region of at least `len` bytes, which the device is not using.
    pub(crate) fn take(&mut self, domain: &Domain, len: usize) -> io::Result<Region> {
        let class = class_of(len);
        let spares = self.classes.get_mut(class).ok_or_else(|| io::Error::other("a transfer is too long"))?;
        match spares.pop_back() {
            Some((region, _)) => {
                IDLE_BYTES.fetch_sub(region.layout.size(), Relaxed);
                Ok(region)
            }
            None => Region::new(domain, UNIT << class, self.for_windows),
        }
    }

    /// Takes back a region that the device has finished with.
    pub(crate) fn put(&mut self, region: Region) {
        let len = region.layout.size();
        let add = |idle: usize| Some(idle + len).filter(|&total| total <= MAX_IDLE_BYTES);
        if IDLE_BYTES.fetch_update(Relaxed, Relaxed, add).is_ok() {
            self.classes[class_of(len)].push_back((region, hazel_rt::now()));
        }
    }

    /// Frees the regions whose last use is `stale`.
    pub(crate) fn trim(&mut self, stale: impl Fn(Instant) -> bool) {
        for spares in &mut self.classes {
            while let Some((region, _)) = spares.pop_front_if(|(_, used)| stale(*used)) {
                IDLE_BYTES.fetch_sub(region.layout.size(), Relaxed);
            }
        }
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        self.trim(|_| true);
    }
}
