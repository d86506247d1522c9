//! Protection domains, one for each peer, and the memory that is registered in them.

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Once, OnceLock, Weak};

use hazel_buf::Arena;
use parking_lot::Mutex;
use rdma_sys::*;

use crate::cm::Id;
use crate::{check, made};

/// A machine that this one both serves and dials counts as two peers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Listening,
    Dialling,
}

/// The address of a device's context, and who is at the other end.
type Peer = (usize, IpAddr, Side);

const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

static DOMAINS: Mutex<Vec<(Peer, Weak<Domain>)>> = Mutex::new(Vec::new());

/// Whoever holds one must hold an [`Id`] on its device for longer, and drop all that it made in it first.
pub(crate) struct Domain {
    raw: NonNull<ibv_pd>,
    arena: OnceLock<Option<Registration>>,
    /// Whether the device has memory windows that a send can close.
    pub(crate) has_windows: bool,
    /// Whether it can send a message that closes one of the peer's.
    pub(crate) can_invalidate: bool,
    /// The flag on a received message that has invalidated a key.
    pub(crate) invalidation_flag: u32,
}

// SAFETY: verbs on a protection domain may be called from any thread, at the same time.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    /// The domain of the peer that `id` leads to. It lasts as long as any connection with that peer.
    pub(crate) fn of(id: &Id, side: Side) -> io::Result<Arc<Self>> {
        let context = id.context()?;
        let peer = (context.addr().get(), id.addresses().1.ip().to_canonical(), side);
        let mut domains = DOMAINS.lock();
        domains.retain(|(_, domain)| domain.strong_count() > 0);
        if let Some(domain) =
            domains.iter().filter(|(known, _)| *known == peer).find_map(|(_, domain)| domain.upgrade())
        {
            return Ok(domain);
        }
        let mut attributes = MaybeUninit::zeroed();
        // SAFETY: `id` keeps the context and its device valid, and the attributes are plain numbers.
        let (raw, attributes) = unsafe {
            if (*context.as_ref().device).transport_type != ibv_transport_type::IBV_TRANSPORT_IB {
                // There, the buffer of an RDMA Read has to be open to the peer's writes.
                return Err(io::Error::other("iWARP devices are not supported; use RoCE or InfiniBand"));
            }
            check("query an RDMA device", ibv_query_device(context.as_ptr(), attributes.as_mut_ptr()))?;
            let raw = made("make a protection domain", ibv_alloc_pd(context.as_ptr()))?;
            (raw, attributes.assume_init())
        };
        let has = |wanted: ibv_device_cap_flags| attributes.device_cap_flags & wanted.0 != 0;
        let domain = Arc::new(Self {
            raw,
            arena: OnceLock::new(),
            has_windows: has(ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2A)
                || has(ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B),
            can_invalidate: has(ibv_device_cap_flags::IBV_DEVICE_MEM_MGT_EXTENSIONS),
            invalidation_flag: match attributes.vendor_id {
                // It passes on the kernel's own bit, which means something else in the library's flags.
                SOFT_ROCE_VENDOR => ibv_wc_flags::IBV_WC_WITH_INV.0 | 1 << 2,
                _ => ibv_wc_flags::IBV_WC_WITH_INV.0,
            },
        });
        domains.push((peer, Arc::downgrade(&domain)));
        Ok(domain)
    }

    pub(crate) fn raw(&self) -> *mut ibv_pd {
        self.raw.as_ptr()
    }

    /// The local key for `bytes`, if they lie in the arena. Its first use registers the arena, for this end only.
    pub(crate) fn arena_key(&self, bytes: &[u8]) -> Option<u32> {
        static WARNED: Once = Once::new();
        let addresses = Arena::get().filter(|arena| arena.contains(bytes))?.addresses();
        let register = || {
            let start = ptr::with_exposed_provenance_mut(addresses.start);
            // SAFETY: the arena is never freed, and without remote access only this end's own requests touch it.
            unsafe { self.register(start, addresses.len(), ibv_access_flags::IBV_ACCESS_LOCAL_WRITE) }
                .inspect_err(|error| {
                    WARNED.call_once(|| tracing::warn!(%error, "RDMA transfers will be copied"))
                })
                .ok()
        };
        self.arena.get_or_init(register).as_ref().map(Registration::local_key)
    }

    /// # Safety
    /// The memory must stay allocated until the registration has been [released](Registration::release). With
    /// remote access, nothing else may use it until then.
    pub(crate) unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        access: ibv_access_flags,
    ) -> io::Result<Registration> {
        let access: c_int = access.0.cast_signed();
        // SAFETY: the domain is valid, and the rest is the caller's promise.
        made("register memory", unsafe { ibv_reg_mr(self.raw(), start.cast(), len, access) })
            .map(Registration)
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        if let Some(arena) = self.arena.take().flatten() {
            let _ = arena.release();
        }
        // SAFETY: nothing uses it any more. If something was leaked in it, this fails and leaks it too.
        unsafe { ibv_dealloc_pd(self.raw()) };
    }
}

/// Registered memory. It has no destructor, since its owner must know whether releasing it worked.
#[must_use]
pub(crate) struct Registration(NonNull<ibv_mr>);

impl Registration {
    pub(crate) fn raw(&self) -> *mut ibv_mr {
        self.0.as_ptr()
    }

    pub(crate) fn local_key(&self) -> u32 {
        // SAFETY: it is valid until it is released.
        unsafe { self.0.as_ref().lkey }
    }

    pub(crate) fn remote_key(&self) -> u32 {
        // SAFETY: as above.
        unsafe { self.0.as_ref().rkey }
    }

    /// After an error the device may still reach the memory, which must then never be used or freed.
    pub(crate) fn release(self) -> io::Result<()> {
        // SAFETY: it is valid, and this consumes it.
        check("deregister memory", unsafe { ibv_dereg_mr(self.raw()) })
    }
}
