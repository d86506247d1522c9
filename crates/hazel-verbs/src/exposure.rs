//! Memory that the peer can reach for a while.
//!
//! It is opened through a memory window, which works only on its own queue pair and costs no system call. On a
//! device without windows it is registered each time instead.

use std::io;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use rdma_sys::*;

use crate::domain::{Domain, Registration};
use crate::region::Region;
use crate::{Remote, made};

/// What the peer may do with exposed memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only read it.
    Read,
    /// Only write it.
    Write,
}

impl Access {
    fn flags(self) -> ibv_access_flags {
        match self {
            Self::Read => ibv_access_flags::IBV_ACCESS_REMOTE_READ,
            Self::Write => ibv_access_flags::IBV_ACCESS_REMOTE_WRITE,
        }
    }
}

struct Window {
    raw: NonNull<ibv_mw>,
    /// The key of its last binding.
    key: u32,
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: it is valid. If this fails while it is bound, its region cannot be released and is leaked.
        unsafe { ibv_dealloc_mw(self.raw.as_ptr()) };
    }
}

enum RemoteAccess {
    Window,
    /// The device has been asked to close the window.
    Closing,
    Registered(Registration),
}

struct Exposed {
    /// Handed out or freed only once the peer is known to have lost its access.
    region: ManuallyDrop<Region>,
    len: usize,
    access: RemoteAccess,
}

/// One place for an exposure. It must be dropped before its queue pair and its domain.
#[derive(Default)]
pub(crate) struct Slot {
    window: Option<Window>,
    exposed: Option<Exposed>,
}

/// How an exposure is to end.
pub(crate) enum Withdrawal {
    /// It has ended or is ending already.
    Needless,
    /// The device must invalidate this key, and then [`Slot::invalidated`] is due.
    Invalidate(u32),
    /// Its region, and how many of the bytes were exposed.
    Done(Region, usize),
}

impl Slot {
    pub(crate) fn is_free(&self) -> bool {
        self.exposed.is_none()
    }

    /// Prepares to open a window on `region`. The request that is returned does it.
    pub(crate) fn bind(
        &mut self,
        domain: &Domain,
        (region, len): (Region, usize),
        access: Access,
    ) -> io::Result<(Remote, bind_mw_t)> {
        let window = match &mut self.window {
            Some(window) => window,
            // SAFETY: the domain is valid, and so is a window that was just made.
            none => unsafe {
                let raw = ibv_alloc_mw(domain.raw(), ibv_mw_type::IBV_MW_TYPE_2).unwrap_or_default();
                let raw = made("make a memory window", raw)?;
                none.insert(Window { raw, key: raw.as_ref().rkey })
            },
        };
        // SAFETY: the window is valid. Posting names it by this field, which the library leaves to its user.
        unsafe { window.raw.as_mut().rkey = window.key };
        // The low byte is ours to choose, and a new one makes the last key useless.
        window.key = window.key & !0xff | window.key.wrapping_add(1) & 0xff;
        let address = region.piece(0..len).addr;
        let bind_info = ibv_mw_bind_info {
            mr: region.raw(),
            addr: address,
            length: len as u64,
            mw_access_flags: access.flags().0,
        };
        let request = bind_mw_t { mw: window.raw.as_ptr(), rkey: window.key, bind_info };
        self.exposed = Some(Exposed { region: ManuallyDrop::new(region), len, access: RemoteAccess::Window });
        Ok((Remote { address, key: window.key, len }, request))
    }

    /// Opens `region` without a window.
    pub(crate) fn register(
        &mut self,
        domain: &Domain,
        (region, len): (Region, usize),
        access: Access,
    ) -> io::Result<Remote> {
        let flags = access.flags() | ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        // SAFETY: the region stays in `exposed`, unused, until this is released.
        let registration = unsafe { domain.register(region.pointer(&(0..len)), len, flags) }?;
        let remote = Remote { address: region.piece(0..len).addr, key: registration.remote_key(), len };
        self.exposed = Some(Exposed {
            region: ManuallyDrop::new(region),
            len,
            access: RemoteAccess::Registered(registration),
        });
        Ok(remote)
    }

    pub(crate) fn withdraw(&mut self) -> io::Result<Withdrawal> {
        match (self.exposed.take(), &self.window) {
            (Some(Exposed { region, len, access: RemoteAccess::Registered(registration) }), _) => {
                registration.release()?;
                Ok(Withdrawal::Done(ManuallyDrop::into_inner(region), len))
            }
            (Some(exposed @ Exposed { access: RemoteAccess::Window, .. }), Some(window)) => {
                self.exposed = Some(Exposed { access: RemoteAccess::Closing, ..exposed });
                Ok(Withdrawal::Invalidate(window.key))
            }
            (exposed, _) => {
                self.exposed = exposed;
                Ok(Withdrawal::Needless)
            }
        }
    }

    /// Whether `key` is that of an open window, which this end has not begun to close.
    pub(crate) fn is_open_under(&self, key: u32) -> bool {
        self.window.as_ref().is_some_and(|window| window.key == key)
            && matches!(self.exposed, Some(Exposed { access: RemoteAccess::Window, .. }))
    }

    /// # Safety
    /// The device must have reported that the key of this slot's window is invalid.
    pub(crate) unsafe fn invalidated(&mut self) -> Option<(Region, usize)> {
        self.exposed.take().map(|Exposed { region, len, .. }| (ManuallyDrop::into_inner(region), len))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.window = None;
        if let Some(Exposed { region, access, .. }) = self.exposed.take() {
            let is_shut = match access {
                RemoteAccess::Registered(registration) => registration.release().is_ok(),
                RemoteAccess::Window | RemoteAccess::Closing => true,
            };
            if is_shut {
                drop(ManuallyDrop::into_inner(region));
            }
        }
    }
}
