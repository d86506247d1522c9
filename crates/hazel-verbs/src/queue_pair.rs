//! One connection, and the order in which its parts are made and destroyed.

use std::cell::{Cell, RefCell};
use std::mem::{self, MaybeUninit};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use std::{io, ptr};

use futures_lite::FutureExt;
use hazel_rt::{now, sleep};
use rdma_sys::*;

use crate::cm::Id;
use crate::completion::{CompletionQueue, Entries};
use crate::domain::{Domain, Side};
use crate::event::Event;
use crate::region::{IDLE_TIME, Region};
use crate::shape::Shape;
use crate::{Batch, check, completion};

/// How long a connection keeps polling after its last completion, before it asks for an interrupt.
const POLL_TIME: Duration = Duration::from_micros(50);
/// Leaves the other connections of the thread their turn.
const POLLS_PER_TICK: usize = 8;
/// Enough to empty the completion queue of a connection 1024 deep.
const LAST_ROUNDS: usize = 16;
/// Marks the ID of a receive, whose other bits are its place in the inbox.
const RECEIVE: u64 = 1 << 63;

/// A reliable connection, for the thread that made it. Dropping it disconnects, and frees all that it used.
///
/// The functions that it calls must not call it back.
pub struct QueuePair {
    // The fields are dropped in this order, after the destructor has stopped the device.
    inbox: RefCell<Inbox>,
    batch: RefCell<Batch>,
    completions: CompletionQueue,
    /// Once anything has failed, no later report proves that earlier work was done.
    failed: Cell<bool>,
    domain: Arc<Domain>,
    id: Arc<Id>,
}

struct Inbox {
    region: Region,
    message_len: usize,
    /// The places that are to be offered to the device again.
    vacant: Vec<(ibv_recv_wr, ibv_sge)>,
}

impl QueuePair {
    pub(crate) fn new(id: &Arc<Id>, side: Side, shape: Shape) -> io::Result<Self> {
        let domain = Domain::of(id, side)?;
        let region = Region::new(&domain, shape.messages() * shape.receive_len, false)?;
        let this = Self {
            inbox: RefCell::new(Inbox { region, message_len: shape.receive_len, vacant: Vec::new() }),
            batch: RefCell::new(Batch::new(domain.clone(), shape)?),
            completions: CompletionQueue::new(id, shape.requests() + shape.messages())?,
            failed: Cell::new(false),
            domain: domain.clone(),
            id: id.clone(),
        };
        // SAFETY: it holds only integers and raw pointers.
        let mut attributes: ibv_qp_init_attr = unsafe { mem::zeroed() };
        (attributes.send_cq, attributes.recv_cq) = (this.completions.raw(), this.completions.raw());
        attributes.qp_type = ibv_qp_type::IBV_QPT_RC;
        attributes.cap.max_send_wr = shape.requests().try_into().map_err(io::Error::other)?;
        attributes.cap.max_recv_wr = shape.messages().try_into().map_err(io::Error::other)?;
        (attributes.cap.max_send_sge, attributes.cap.max_recv_sge) = (1, 1);
        // SAFETY: the domain and the completion queue are on the identifier's device, and outlive the queue pair.
        check("make a queue pair", unsafe { rdma_create_qp(id.raw(), domain.raw(), &raw mut attributes) })?;
        let mut inbox = this.inbox.borrow_mut();
        (0..shape.messages()).for_each(|place| inbox.vacate(place));
        // SAFETY: the queue pair was just made.
        unsafe { inbox.post(this.raw()) }?;
        drop(inbox);
        Ok(this)
    }

    /// Null only if making it failed.
    fn raw(&self) -> *mut ibv_qp {
        // SAFETY: the identifier is valid.
        unsafe { (*self.id.raw()).qp }
    }

    /// Runs a step of a connection that has not failed, and notes if the step does.
    fn unless_failed<T>(&self, step: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        if self.failed.replace(true) {
            return Err(io::Error::other("the RDMA connection has failed"));
        }
        step().inspect(|_| self.failed.set(false))
    }

    /// Gives the device all the work that `add` adds, in one call. Any error ends the connection.
    pub fn post<T>(&self, add: impl FnOnce(&mut Batch) -> io::Result<T>) -> io::Result<T> {
        self.unless_failed(|| {
            let mut batch = self.batch.borrow_mut();
            let output = add(&mut batch)?;
            // SAFETY: the batch was made for this queue pair.
            unsafe { batch.post(self.raw()) }?;
            Ok(output)
        })
    }

    /// Passes on everything that happens, until the peer disconnects or the connection fails. It polls while
    /// there is traffic, and otherwise sleeps on the thread's ring. Dropping the future loses nothing.
    pub async fn run(&self, mut handle: impl FnMut(Event<'_>)) -> io::Result<()> {
        self.watch_completions(&mut handle).or(self.disconnected()).or(self.trim_spares()).await?;
        // The peer's last messages came before its goodbye. It must not be able to go on sending them for ever.
        let mut rounds = 0..LAST_ROUNDS;
        while rounds.next().is_some() && self.poll(&mut handle)? {}
        Ok(())
    }

    async fn watch_completions(&self, handle: &mut impl FnMut(Event<'_>)) -> io::Result<()> {
        let mut poll_until = now();
        loop {
            let mut busy = self.poll(handle)?;
            if !busy && now() >= poll_until {
                self.completions.arm()?;
                busy = self.poll(handle)?;
                if !busy {
                    self.completions.wait().await?;
                    continue;
                }
            }
            if busy {
                poll_until = now() + POLL_TIME;
            }
            // Unlike a plain yield, this lets the thread submit and collect its other I/O first.
            sleep(Duration::ZERO).await;
        }
    }

    async fn disconnected(&self) -> io::Result<()> {
        loop {
            let event = self.id.next_event().await?;
            match event.kind {
                rdma_cm_event_type::RDMA_CM_EVENT_ESTABLISHED => {}
                rdma_cm_event_type::RDMA_CM_EVENT_DISCONNECTED => return Ok(()),
                _ => return Err(event.unexpected()),
            }
        }
    }

    async fn trim_spares(&self) -> io::Result<()> {
        loop {
            sleep(IDLE_TIME).await;
            self.batch.borrow_mut().spares().trim(|used| used + IDLE_TIME <= now());
        }
    }

    /// Returns whether anything had happened.
    fn poll(&self, handle: &mut impl FnMut(Event<'_>)) -> io::Result<bool> {
        self.unless_failed(|| {
            let mut room: Entries = [const { MaybeUninit::zeroed() }; _];
            let (full, mut busy) = (room.len(), false);
            for _ in 0..POLLS_PER_TICK {
                let entries = self.completions.poll(&mut room)?;
                entries.iter().try_for_each(|entry| self.complete(entry, handle))?;
                busy |= !entries.is_empty();
                if entries.len() < full {
                    break;
                }
            }
            // SAFETY: the inbox was made for this queue pair.
            unsafe { self.inbox.borrow_mut().post(self.raw()) }?;
            Ok(busy)
        })
    }

    fn complete(&self, entry: &ibv_wc, handle: &mut impl FnMut(Event<'_>)) -> io::Result<()> {
        completion::outcome(entry)?;
        if entry.wr_id & RECEIVE == 0 {
            // SAFETY: this is the device's report, and an earlier failure would have stopped all polling.
            unsafe { self.batch.borrow_mut().finish(entry.wr_id, handle) };
            return Ok(());
        }
        let mut inbox = self.inbox.borrow_mut();
        let (place, len) = ((entry.wr_id & 0xffff) as usize, entry.byte_len as usize);
        // An RDMA Write with immediate data uses up a receive too, and leaves an older message in it.
        if entry.opcode != ibv_wc_opcode::IBV_WC_RECV || len > inbox.message_len {
            return Err(io::Error::other("the peer sent something other than a message"));
        }
        if let Some(key) = completion::invalidated_key(entry, self.domain.invalidation_flag) {
            // SAFETY: this is the device's report.
            unsafe { self.batch.borrow_mut().invalidated(key, &mut *handle) }?;
        }
        let start = inbox.range(place).start;
        // SAFETY: the receive has completed, and is not offered again until it is vacated.
        handle(Event::Received(unsafe { inbox.region.bytes(start..start + len) }));
        inbox.vacate(place);
        Ok(())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let raw = self.raw();
        if raw.is_null() {
            return;
        }
        // SAFETY: the identifier and its queue pair are valid, and the identifier forgets the queue pair.
        unsafe {
            // This stops the queue pair too. It fails if there never was a connection.
            rdma_disconnect(self.id.raw());
            self.batch.get_mut().close_slots();
            (*self.id.raw()).qp = ptr::null_mut();
            if ibv_destroy_qp(raw) != 0 {
                self.batch.get_mut().leak_work();
            }
        }
    }
}

impl Inbox {
    fn range(&self, place: usize) -> Range<usize> {
        place * self.message_len..(place + 1) * self.message_len
    }

    fn vacate(&mut self, place: usize) {
        let (next, sg_list) = (ptr::null_mut(), ptr::null_mut());
        let request = ibv_recv_wr { wr_id: RECEIVE | place as u64, next, sg_list, num_sge: 1 };
        self.vacant.push((request, self.region.piece(self.range(place))));
    }

    /// # Safety
    /// `queue_pair` must be this inbox's own, and valid.
    unsafe fn post(&mut self, queue_pair: *mut ibv_qp) -> io::Result<()> {
        if self.vacant.is_empty() {
            return Ok(());
        }
        let mut first = ptr::null_mut();
        for (request, local) in &mut self.vacant {
            (request.sg_list, request.next) = (local, first);
            first = request;
        }
        // SAFETY: the list is valid during the call, and nothing looks at these places until they complete.
        let result = unsafe { ibv_post_recv(queue_pair, first, &mut ptr::null_mut()) };
        self.vacant.clear();
        check("post RDMA receives", result)
    }
}
