//! The send queue of a connection: work goes to the device in batches, and finishes in order.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::{io, mem, ptr};

use hazel_buf::{Buf, SharedBuf};
use rdma_sys::ibv_wr_opcode::*;
use rdma_sys::*;

use crate::domain::Domain;
use crate::exposure::{Slot, Withdrawal};
use crate::region::{Region, Spares, piece};
use crate::{Access, Event, Remote, Shape, check};

/// What a work request keeps from other uses until it has finished.
enum Held {
    Nothing,
    /// The oldest place in the outbox.
    Message,
    Source(#[expect(dead_code, reason = "it is only kept alive")] SharedBuf),
    CopiedSource(Region),
    Sink(Buf),
    /// And the buffer to copy it to.
    CopiedSink(Region, Buf),
    Fetch(Region, usize),
    Withdrawal(usize),
}

/// Takes the work for one [post](crate::QueuePair::post). The device does it in order.
///
/// The functions that fill memory get stale bytes of the same connection, and should overwrite them all.
pub struct Batch {
    shape: Shape,
    has_windows: bool,
    staged: Vec<(ibv_send_wr, ibv_sge)>,
    /// One entry for each request that is staged or posted. The first is for request number `finished`.
    held: VecDeque<Held>,
    finished: u64,
    /// The places in the outbox that are in use, counted from the first message.
    messages: Range<usize>,
    slots: Vec<Slot>,
    outbox: Region,
    spares: Spares,
    /// Last, since all the registrations above are in it.
    domain: Arc<Domain>,
}

impl Batch {
    pub(crate) fn new(domain: Arc<Domain>, shape: Shape) -> io::Result<Self> {
        let has_windows = shape.windows && domain.has_windows;
        Ok(Self {
            shape,
            has_windows,
            staged: Vec::new(),
            held: VecDeque::new(),
            finished: 0,
            messages: 0..0,
            slots: Vec::new(),
            outbox: Region::new(&domain, shape.messages() * shape.send_len, false)?,
            spares: Spares::new(has_windows),
            domain,
        })
    }

    /// Whether one message and one other piece of work fit. If not, an [`Event`] will come.
    pub fn has_room(&self) -> bool {
        self.messages.len() < self.shape.messages() && self.held.len() + 2 <= self.shape.requests()
    }

    /// Whether exposures are windows, which the peer's messages can invalidate.
    pub fn has_windows(&self) -> bool {
        self.has_windows
    }

    /// Sends a message of `len` bytes. If the device can, that ends the peer's exposure under `invalidate`.
    pub fn send(
        &mut self,
        len: usize,
        invalidate: Option<u32>,
        fill: impl FnOnce(&mut [u8]),
    ) -> io::Result<()> {
        self.reserve()?;
        if len > self.shape.send_len || self.messages.len() == self.shape.messages() {
            return Err(io::Error::other("a message does not fit"));
        }
        let start = self.messages.end % self.shape.messages() * self.shape.send_len;
        // SAFETY: the message that last had this place has finished, since fewer are in use than there are.
        fill(unsafe { self.outbox.bytes(start..start + len) });
        self.messages.end += 1;
        let invalidate = invalidate.filter(|_| self.domain.can_invalidate);
        let opcode = if invalidate.is_some() { IBV_WR_SEND_WITH_INV } else { IBV_WR_SEND };
        let request = self.stage(opcode, Some(self.outbox.piece(start..start + len)), Held::Message);
        request.imm_data_invalidated_rkey_union.invalidated_rkey = invalidate.unwrap_or(0);
        Ok(())
    }

    /// Writes `data` to the start of the peer's memory, with no copy if it lies in the arena.
    pub fn write(&mut self, to: Remote, data: SharedBuf) -> io::Result<()> {
        self.reserve()?;
        let Some(key) = self.domain.arena_key(&data) else {
            return self.write_with(Remote { len: data.len(), ..to }, |room| room.copy_from_slice(&data));
        };
        self.transfer(IBV_WR_RDMA_WRITE, to, piece(data.as_ptr(), data.len(), key), Held::Source(data));
        Ok(())
    }

    /// Writes the peer's memory with the bytes that `fill` leaves.
    pub fn write_with(&mut self, to: Remote, fill: impl FnOnce(&mut [u8])) -> io::Result<()> {
        let region = self.filled(to.len, fill)?;
        self.transfer(IBV_WR_RDMA_WRITE, to, region.piece(0..to.len), Held::CopiedSource(region));
        Ok(())
    }

    /// Reads the peer's memory into a new buffer, with no copy if that lies in the arena. [`Event::Read`] follows.
    pub fn read(&mut self, from: Remote) -> io::Result<()> {
        self.reserve()?;
        let mut buf = Buf::recycled(from.len);
        let (piece, held) = match self.domain.arena_key(&buf) {
            Some(key) => (piece(buf.as_mut_ptr(), from.len, key), Held::Sink(buf)),
            None => {
                let region = self.spares.take(&self.domain, from.len)?;
                (region.piece(0..from.len), Held::CopiedSink(region, buf))
            }
        };
        self.transfer(IBV_WR_RDMA_READ, from, piece, held);
        Ok(())
    }

    /// Reads the peer's memory, for a caller that will copy it anyway. [`Event::Fetched`] follows.
    pub fn fetch(&mut self, from: Remote) -> io::Result<()> {
        let region = self.filled(from.len, |_| {})?;
        self.transfer(IBV_WR_RDMA_READ, from, region.piece(0..from.len), Held::Fetch(region, from.len));
        Ok(())
    }

    /// Lets the peer reach the `len` bytes that `fill` leaves, and no others, until [`Event::Withdrawn`] names
    /// `slot`. That follows a [withdrawal](Self::withdraw), or a message that invalidates the key.
    pub fn expose(
        &mut self,
        slot: usize,
        len: usize,
        access: Access,
        fill: impl FnOnce(&mut [u8]),
    ) -> io::Result<Remote> {
        if (self.slots.len()..self.shape.messages()).contains(&slot) {
            self.slots.resize_with(slot + 1, Slot::default);
        }
        if len == 0 || !self.slots.get(slot).is_some_and(Slot::is_free) {
            return Err(io::Error::other("an exposure is empty, or its slot is not free"));
        }
        let memory = (self.filled(len, fill)?, len);
        if !self.has_windows {
            return self.slots[slot].register(&self.domain, memory, access);
        }
        let (remote, bind) = self.slots[slot].bind(&self.domain, memory, access)?;
        self.stage(IBV_WR_BIND_MW, None, Held::Nothing).bind_mw_tso_union.bind_mw = bind;
        Ok(remote)
    }

    /// Ends an exposure, if it has not ended. If that needs no wait, the event goes to `handle`.
    pub fn withdraw(&mut self, slot: usize, handle: impl FnOnce(Event<'_>)) -> io::Result<()> {
        self.reserve()?;
        match self.slots.get_mut(slot).map_or(Ok(Withdrawal::Needless), Slot::withdraw)? {
            Withdrawal::Needless => {}
            Withdrawal::Invalidate(key) => {
                let request = self.stage(IBV_WR_LOCAL_INV, None, Held::Withdrawal(slot));
                request.imm_data_invalidated_rkey_union.invalidated_rkey = key;
            }
            Withdrawal::Done(region, len) => self.show_withdrawn(slot, (region, len), handle),
        }
        Ok(())
    }

    fn reserve(&self) -> io::Result<()> {
        match self.held.len() < self.shape.requests() {
            true => Ok(()),
            false => Err(io::Error::other("the send queue is full")),
        }
    }

    fn filled(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> io::Result<Region> {
        self.reserve()?;
        let mut region = self.spares.take(&self.domain, len)?;
        // SAFETY: a spare region is idle.
        fill(unsafe { region.bytes(0..len) });
        Ok(region)
    }

    fn transfer(&mut self, opcode: Type, remote: Remote, local: ibv_sge, held: Held) {
        self.stage(opcode, Some(local), held).wr.rdma =
            rdma_t { remote_addr: remote.address, rkey: remote.key };
    }

    fn stage(&mut self, opcode: Type, local: Option<ibv_sge>, held: Held) -> &mut ibv_send_wr {
        // SAFETY: it holds only integers and raw pointers.
        let mut request: ibv_send_wr = unsafe { mem::zeroed() };
        request.wr_id = self.finished + self.held.len() as u64;
        request.opcode = opcode;
        request.num_sge = local.is_some().into();
        // Only work that a caller waits for reports itself. The rest is covered by the batch's last request.
        if matches!(opcode, IBV_WR_RDMA_READ | IBV_WR_LOCAL_INV) {
            request.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        self.held.push_back(held);
        &mut self.staged.push_mut((request, local.unwrap_or(ibv_sge { addr: 0, length: 0, lkey: 0 }))).0
    }

    /// Gives the staged work to the device in one call. After an error the connection is unusable.
    ///
    /// # Safety
    /// `queue_pair` must be this batch's own, and valid.
    pub(crate) unsafe fn post(&mut self, queue_pair: *mut ibv_qp) -> io::Result<()> {
        let Some((last, _)) = self.staged.last_mut() else { return Ok(()) };
        last.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
        let mut first = ptr::null_mut();
        for (request, local) in self.staged.iter_mut().rev() {
            (request.sg_list, request.next) = (local, first);
            first = request;
        }
        // SAFETY: the list is valid during the call, and `held` or a slot keeps all the memory that it names.
        let result = unsafe { ibv_post_send(queue_pair, first, &mut ptr::null_mut()) };
        self.staged.clear();
        check("post RDMA work", result)
    }

    /// # Safety
    /// The device must have reported that request `number` succeeded, and none before it may have failed.
    pub(crate) unsafe fn finish(&mut self, number: u64, handle: &mut impl FnMut(Event<'_>)) {
        while self.finished <= number
            && let Some(held) = self.held.pop_front()
        {
            self.finished += 1;
            match held {
                Held::Nothing | Held::Source(_) => {}
                Held::Message => {
                    self.messages.start += 1;
                    handle(Event::Sent);
                }
                Held::CopiedSource(region) => self.spares.put(region),
                Held::Sink(buf) => handle(Event::Read(buf)),
                Held::CopiedSink(region, mut buf) => {
                    self.show((region, buf.len()), |bytes| buf.copy_from_slice(bytes));
                    handle(Event::Read(buf));
                }
                Held::Fetch(region, len) => self.show((region, len), |bytes| handle(Event::Fetched(bytes))),
                // SAFETY: this request invalidated the slot's key, and the slot has been closing ever since.
                Held::Withdrawal(slot) => unsafe { self.reclaim(slot, &mut *handle) },
            }
        }
    }

    /// # Safety
    /// The device must have reported that a received message invalidated `key`.
    pub(crate) unsafe fn invalidated(&mut self, key: u32, handle: impl FnOnce(Event<'_>)) -> io::Result<()> {
        let slot = self.slots.iter().position(|slot| slot.is_open_under(key));
        let slot = slot.ok_or_else(|| io::Error::other("the peer invalidated a key that was not open"))?;
        // SAFETY: that key is the slot's.
        unsafe { self.reclaim(slot, handle) };
        Ok(())
    }

    /// # Safety
    /// As for [`Slot::invalidated`].
    unsafe fn reclaim(&mut self, slot: usize, handle: impl FnOnce(Event<'_>)) {
        // SAFETY: the caller's promise.
        if let Some(memory) = unsafe { self.slots[slot].invalidated() } {
            self.show_withdrawn(slot, memory, handle);
        }
    }

    fn show_withdrawn(&mut self, slot: usize, memory: (Region, usize), handle: impl FnOnce(Event<'_>)) {
        self.show(memory, |bytes| handle(Event::Withdrawn { slot, bytes }));
    }

    fn show(&mut self, (mut region, len): (Region, usize), look: impl FnOnce(&[u8])) {
        // SAFETY: a region leaves `held` or a slot only when the device and the peer are done with it.
        look(unsafe { region.bytes(0..len) });
        self.spares.put(region);
    }

    pub(crate) fn spares(&mut self) -> &mut Spares {
        &mut self.spares
    }

    /// Ends every exposure without looking at it. A window that is bound would keep its queue pair alive.
    pub(crate) fn close_slots(&mut self) {
        self.slots.clear();
    }

    /// For a device that could not be stopped: what it was working on must never be reused.
    pub(crate) fn leak_work(&mut self) {
        mem::forget(mem::take(&mut self.held));
    }
}
