//! Memory maps, inventories and buffers.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use crate::devices::Dev;
use crate::*;

pub(crate) struct Mmap {
    life: Life,
    dev: Cell<Option<&'static Dev>>,
    range: Cell<Option<(usize, usize)>>,
    writable: Cell<bool>,
    started: Cell<bool>,
}

impl Mmap {
    #[track_caller]
    fn configure(&self) {
        self.life.check();
        rule(!self.started.get(), "a map is configured before it starts");
    }
}

#[unsafe(no_mangle)]
extern "C" fn doca_mmap_create(map: Out<&'static Mmap>) -> Status {
    let (dev, range, started) = Default::default();
    hand_out(map, Mmap { life: Life::new(), dev, range, writable: Cell::new(true), started })
}

#[unsafe(no_mangle)]
extern "C" fn doca_mmap_add_dev(map: &Mmap, dev: &'static Dev) -> Status {
    map.configure();
    dev.life.hold();
    rule(map.dev.replace(Some(dev)).is_none(), "the stand-in's maps have one device");
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn doca_mmap_set_memrange(map: &Mmap, start: *mut u8, len: usize) -> Status {
    map.configure();
    rule(map.range.replace(Some((start.addr(), len))).is_none(), "a map's range is set once");
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn doca_mmap_set_permissions(map: &Mmap, mask: u32) -> Status {
    map.configure();
    rule(mask <= 1, "plaintext is not opened to RDMA or PCI peers");
    map.writable.set(mask == 1);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn doca_mmap_start(map: &Mmap) -> Status {
    map.configure();
    let (dev, (_, len)) = map.dev.get().zip(map.range.get()).expect("a map needs a device and a range");
    if dev.fault() == Some(Fault::LittleMemory) && len > 16 << 20 {
        return DRIVER;
    }
    dev.report.borrow_mut().registrations += 1;
    dev.largest_map.update(|largest| largest.max(len));
    map.started.set(true);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn doca_mmap_destroy(map: &Mmap) -> Status {
    map.dev.get().inspect(|dev| dev.life.release());
    map.life.end()
}

pub(crate) struct Inventory {
    life: Life,
    size: usize,
    started: Cell<bool>,
    spare: RefCell<Vec<&'static Buf>>,
}

#[unsafe(no_mangle)]
extern "C" fn doca_buf_inventory_create(size: usize, inventory: Out<&'static Inventory>) -> Status {
    hand_out(
        inventory,
        Inventory { life: Life::new(), size, started: Cell::new(false), spare: RefCell::default() },
    )
}

#[unsafe(no_mangle)]
extern "C" fn doca_buf_inventory_start(inventory: &Inventory) -> Status {
    inventory.life.check();
    inventory.started.set(true);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn doca_buf_inventory_destroy(inventory: &Inventory) -> Status {
    inventory.life.end()
}

/// Its users are the tasks in flight, and the buffer before it in a list.
pub(crate) struct Buf {
    pub(crate) life: Life,
    inventory: &'static Inventory,
    place: Cell<Place>,
    next: Cell<Option<&'static Buf>>,
}

#[derive(Clone, Copy)]
struct Place {
    map: &'static Mmap,
    data: *mut u8,
    data_len: usize,
    end: usize,
}

/// Memory that a task reads or writes.
pub(crate) type Span = *mut [u8];

pub(crate) fn addresses(span: Span) -> Range<usize> {
    span.addr()..span.addr() + span.len()
}

impl Buf {
    pub(crate) fn list(&'static self) -> impl Iterator<Item = &'static Self> {
        std::iter::successors(Some(self), |buf| buf.next.get()).inspect(|buf| buf.life.check())
    }

    fn place_for(&self, dev: &Dev) -> Place {
        let place = self.place.get();
        rule(
            place.map.dev.get().is_some_and(|own| std::ptr::eq(own, dev)),
            "a map belongs to the task's device",
        );
        place
    }

    pub(crate) fn is_in_largest_map(&self, dev: &Dev) -> bool {
        self.place.get().map.range.get().is_some_and(|(_, len)| len == dev.largest_map.get())
    }

    pub(crate) fn data(&self, dev: &Dev) -> Span {
        let place = self.place_for(dev);
        std::ptr::slice_from_raw_parts_mut(place.data, place.data_len)
    }

    /// Where output goes.
    pub(crate) fn room(&self, dev: &Dev) -> Span {
        let place = self.place_for(dev);
        rule(place.map.writable.get(), "a destination is writable");
        let start = place.data.wrapping_add(if dev.behaviour.answers.appends { place.data_len } else { 0 });
        std::ptr::slice_from_raw_parts_mut(start, place.end - start.addr())
    }

    pub(crate) fn grow(&self, by: usize) {
        self.place.update(|place| Place { data_len: place.data_len + by, ..place });
    }
}

#[unsafe(no_mangle)]
extern "C" fn doca_buf_inventory_buf_get_by_args(
    inventory: &'static Inventory,
    map: &'static Mmap,
    head: *mut u8,
    len: usize,
    data: *mut u8,
    data_len: usize,
    out: Out<&'static Buf>,
) -> Status {
    rule(inventory.started.get() && map.started.get(), "buffers come from a started inventory and map");
    let ((start, size), end) = (map.range.get().expect("it is started"), head.addr() + len);
    rule(start <= head.addr() && end <= start + size, "a buffer lies in its map");
    rule(head <= data && data.addr() + data_len <= end, "data lies in its buffer");
    if inventory.life.users.get() == inventory.size {
        return NO_MEMORY;
    }
    inventory.life.hold();
    map.life.hold();
    let place = Place { map, data, data_len, end };
    let Some(buf) = inventory.spare.borrow_mut().pop() else {
        return hand_out(out, Buf { life: Life::new(), inventory, place: place.into(), next: None.into() });
    };
    buf.life.alive.set(true);
    buf.place.set(place);
    out.write(buf);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn doca_buf_chain_list(first: &'static Buf, second: &'static Buf) -> Status {
    rule(first.life.users.get() + second.life.users.get() == 0, "only the heads of idle lists are chained");
    second.life.hold();
    first.list().last().expect("a list has a head").next.set(Some(second));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn doca_buf_dec_refcount(head: &'static Buf, before: Option<Out<u16>>) -> Status {
    let mut next = Some(head);
    while let Some(buf) = next {
        buf.life.end();
        buf.place.get().map.life.release();
        buf.inventory.life.release();
        buf.inventory.spare.borrow_mut().push(buf);
        next = buf.next.take().inspect(|next| next.life.release());
    }
    if let Some(before) = before {
        before.write(1);
    }
    SUCCESS
}
