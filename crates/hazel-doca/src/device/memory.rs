//! Memory that the device may use, and DOCA's descriptions of parts of it.

use std::ops::Range;
use std::rc::Rc;

use doca_sys::{ACCESS_LOCAL_READ_WRITE, Api, BufInventory, Mmap};
use hazel_buf::{Arena, Buf};
use hazel_core::SECTOR_SIZE;

use super::listing::Device;
use super::{Refused, check, create, released};

/// A request's input and output. Each task holds a reference, so they outlive a future that is dropped.
pub(crate) struct Transfer {
    /// Nothing writes to it, so a sector that the device fails can always be done again.
    source: Buf,
    /// Reached only through `output_start` until [`finish`](Self::finish).
    output: Buf,
    output_start: *mut u8,
}

impl Transfer {
    pub(crate) fn new(source: Buf) -> Self {
        let mut output = Buf::recycled(source.len());
        Self { source, output_start: output.as_mut_ptr(), output }
    }

    pub(crate) fn source(&self) -> &[u8] {
        &self.source
    }

    /// The source and the output. Owning the transfer proves that no task does.
    pub(crate) fn finish(self) -> (Buf, Buf) {
        (self.source, self.output)
    }

    /// Where a sector is read from, and where it is written to.
    pub(super) fn sector(&self, index: usize) -> (*const u8, *mut u8) {
        let source = &self.source.as_chunks::<SECTOR_SIZE>().0[index];
        (source.as_ptr(), self.output_start.wrapping_add(index * SECTOR_SIZE))
    }
}

/// Memory that is registered with a device.
pub(super) struct Region {
    raw: *mut Mmap,
    span: Range<*mut u8>,
    device: Rc<Device>,
    _owned: Buf,
}

impl Region {
    /// Registers the arena that buffers come from, which the RDMA transport registers too.
    pub(super) fn arena(device: &Rc<Device>) -> Result<Rc<Self>, Refused> {
        let (Range { start, end }, pointer) =
            (Arena::reserve().addresses(), std::ptr::with_exposed_provenance_mut);
        Self::register(device, pointer(start)..pointer(end), Buf::default())
    }

    /// Registers `len` bytes of its own.
    pub(super) fn owned(device: &Rc<Device>, len: usize) -> Result<Rc<Self>, Refused> {
        let mut memory = Buf::zeroed(len);
        Self::register(device, memory.as_mut_ptr_range(), memory)
    }

    fn register(device: &Rc<Device>, span: Range<*mut u8>, owned: Buf) -> Result<Rc<Self>, Refused> {
        let (api, calls) = (device.api, &device.api.common);
        let (start, len) = (span.start.cast(), span.end.addr() - span.start.addr());
        // SAFETY: the call only fills in the pointer.
        let raw = create(api, "mmap_create", |raw| unsafe { (calls.mmap_create)(raw) })?;
        let region = Self { raw, span, device: device.clone(), _owned: owned };
        // SAFETY: the map is not started yet. Registering touches no byte: only tasks do.
        unsafe {
            check(api, "mmap_add_dev", (calls.mmap_add_dev)(raw, device.raw))?;
            check(api, "mmap_set_memrange", (calls.mmap_set_memrange)(raw, start, len))?;
            check(api, "mmap_set_permissions", (calls.mmap_set_permissions)(raw, ACCESS_LOCAL_READ_WRITE))?;
            check(api, "mmap_start", (calls.mmap_start)(raw))?;
        }
        Ok(Rc::new(region))
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.span.start
    }

    pub(super) fn holds_sector(&self, start: *const u8) -> bool {
        self.span.start.addr() <= start.addr() && start.addr() + SECTOR_SIZE <= self.span.end.addr()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let api = self.device.api;
        // SAFETY: each buffer that points into the map holds a reference to it, so there is none.
        released(api, "mmap_destroy", unsafe { (api.common.mmap_destroy)(self.raw) });
    }
}

/// The pool that descriptors come from.
pub(super) struct Inventory {
    api: &'static Api,
    raw: *mut BufInventory,
}

impl Inventory {
    pub(super) fn new(api: &'static Api, count: usize) -> Result<Rc<Self>, Refused> {
        // SAFETY: the call only fills in the pointer.
        let raw = create(api, "buf_inventory_create", |raw| unsafe {
            (api.common.buf_inventory_create)(count, raw)
        })?;
        let inventory = Self { api, raw };
        // SAFETY: the inventory was just made.
        check(api, "buf_inventory_start", unsafe { (api.common.buf_inventory_start)(raw) })?;
        Ok(Rc::new(inventory))
    }
}

impl Drop for Inventory {
    fn drop(&mut self) {
        // SAFETY: each descriptor holds a reference to its inventory, so there is none.
        released(self.api, "buf_inventory_destroy", unsafe {
            (self.api.common.buf_inventory_destroy)(self.raw)
        });
    }
}

/// Bytes in a region.
#[derive(Clone, Copy)]
pub(super) struct Slice<'a> {
    pub(super) region: &'a Rc<Region>,
    pub(super) start: *mut u8,
    pub(super) len: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Source,
    /// It starts with no data, so that output goes to its start whether DOCA appends or overwrites.
    Destination,
}

/// A `doca_buf`, or a chain of two.
pub(super) struct Descriptor {
    pub(super) raw: *mut doca_sys::Buf,
    regions: [Option<Rc<Region>>; 2],
    inventory: Rc<Inventory>,
}

impl Descriptor {
    pub(super) fn new(
        inventory: &Rc<Inventory>,
        role: Role,
        head: Slice<'_>,
        tail: Option<Slice<'_>>,
    ) -> Result<Self, Refused> {
        let api = inventory.api;
        let get = |Slice { region, start, len }| {
            let (start, filled) = (start.cast(), if role == Role::Source { len } else { 0 });
            // SAFETY: the inventory and the map are started, and DOCA checks that the map has these bytes.
            create(api, "buf_inventory_buf_get_by_args", |raw| unsafe {
                let get = api.common.buf_inventory_buf_get_by_args;
                get(inventory.raw, region.raw, start, len, start, filled, raw)
            })
        };
        let mut descriptor = Self {
            raw: get(head)?,
            regions: [Some(head.region.clone()), None],
            inventory: inventory.clone(),
        };
        if let Some(tail) = tail {
            let link = get(tail)?;
            descriptor.regions[1] = Some(tail.region.clone());
            // SAFETY: both are new, so each is a list of one. Once chained, the tail is released with the head.
            unsafe {
                check(api, "buf_chain_list", (api.common.buf_chain_list)(descriptor.raw, link))
                    .inspect_err(|_| release(api, link))?;
            }
        }
        Ok(descriptor)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: a task owns its descriptors, and is freed before them.
        unsafe { release(self.inventory.api, self.raw) }
    }
}

/// # Safety
/// `buf` must be the head of its list, and unused from now on.
unsafe fn release(api: &'static Api, buf: *mut doca_sys::Buf) {
    // SAFETY: the caller's promise.
    released(api, "buf_dec_refcount", unsafe { (api.common.buf_dec_refcount)(buf, std::ptr::null_mut()) });
}
