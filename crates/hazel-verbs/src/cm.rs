//! The connection manager, which does for queue pairs what sockets do for TCP.

use std::ffi::{CStr, c_int};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_sys::*;
use socket2::SockAddr;

use crate::{check, made, set_nonblocking};

/// `RDMA_OPTION_ID` and `RDMA_OPTION_ID_AFONLY`, which the bindings leave out.
const ONE_FAMILY: (c_int, c_int) = (0, 2);

struct Channel(NonNull<rdma_event_channel>);

impl Channel {
    fn open() -> io::Result<Self> {
        // SAFETY: it takes no arguments.
        let raw = unsafe { rdma_create_event_channel() };
        let channel = Self(made("open the RDMA connection manager (module rdma_ucm)", raw)?);
        set_nonblocking(channel.fd())?;
        Ok(channel)
    }

    fn fd(&self) -> c_int {
        // SAFETY: the channel lives as long as `self`, and never changes.
        unsafe { self.0.as_ref().fd }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its only identifier has been destroyed.
        unsafe { rdma_destroy_event_channel(self.0.as_ptr()) };
    }
}

/// A listener or one end of a connection, with an event channel to itself. It keeps its device's context open.
pub(crate) struct Id {
    raw: NonNull<rdma_cm_id>,
    channel: Channel,
}

// SAFETY: the library ties nothing to a thread.
unsafe impl Send for Id {}
// SAFETY: only its one owner, a `Listener`, `Request` or `QueuePair`, makes calls on it, and none of those is
// `Sync`. Other references only keep it alive.
unsafe impl Sync for Id {}

pub(crate) struct CmEvent {
    pub(crate) kind: rdma_cm_event_type::Type,
    pub(crate) status: c_int,
    pub(crate) private_data: Vec<u8>,
    /// The new connection, if this is a request for one.
    pub(crate) request: Option<Id>,
}

impl CmEvent {
    pub(crate) fn unexpected(&self) -> io::Error {
        use rdma_cm_event_type::*;
        let cause = match self.kind {
            RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR => "no RDMA device has a route there".into(),
            RDMA_CM_EVENT_UNREACHABLE => "the peer does not answer".into(),
            RDMA_CM_EVENT_DEVICE_REMOVAL => "the RDMA device was removed".into(),
            // SAFETY: it returns a static string for any value.
            kind => unsafe { CStr::from_ptr(rdma_event_str(kind)) }.to_string_lossy(),
        };
        match self.status {
            ..0 => io::Error::other(format!("{cause}: {}", io::Error::from_raw_os_error(-self.status))),
            _ => io::Error::other(cause),
        }
    }
}

impl Id {
    pub(crate) fn new() -> io::Result<Self> {
        let (channel, mut raw) = (Channel::open()?, ptr::null_mut());
        // SAFETY: the channel is open, and is dropped after the identifier.
        check("make an RDMA endpoint", unsafe {
            rdma_create_id(channel.0.as_ptr(), &raw mut raw, ptr::null_mut(), rdma_port_space::RDMA_PS_TCP)
        })?;
        Ok(Self { raw: made("make an RDMA endpoint", raw)?, channel })
    }

    /// Moves a request off its listener's channel, so that another thread can serve it.
    ///
    /// # Safety
    /// `raw` must be a new identifier that nothing owns, from an event that has been acknowledged.
    unsafe fn adopt(raw: NonNull<rdma_cm_id>) -> io::Result<Self> {
        let moved = Channel::open().and_then(|channel| {
            // SAFETY: both are valid.
            check("take an RDMA connection", unsafe { rdma_migrate_id(raw.as_ptr(), channel.0.as_ptr()) })?;
            Ok(Self { raw, channel })
        });
        // SAFETY: after a failure it still has no owner.
        moved.inspect_err(|_| _ = unsafe { rdma_destroy_id(raw.as_ptr()) })
    }

    pub(crate) fn raw(&self) -> *mut rdma_cm_id {
        self.raw.as_ptr()
    }

    /// The device's context, once there is a route or a request.
    pub(crate) fn context(&self) -> io::Result<NonNull<ibv_context>> {
        // SAFETY: the identifier is valid.
        NonNull::new(unsafe { (*self.raw()).verbs })
            .ok_or_else(|| io::Error::other("no RDMA device is bound"))
    }

    /// This end's address and the peer's, which are wildcards until they are known.
    pub(crate) fn addresses(&self) -> (SocketAddr, SocketAddr) {
        // SAFETY: the identifier is valid, and both fields have room for any family.
        let addresses = unsafe {
            let ends = &raw const (*self.raw()).route.addr;
            [(&raw const (*ends).src_addr_union).cast(), (&raw const (*ends).dst_addr_union).cast()]
                .map(|address| socket_address(address))
        };
        addresses.map(|address| address.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into())).into()
    }

    pub(crate) fn bind(&self, address: SocketAddr) -> io::Result<()> {
        let (address, mut on): (_, c_int) = (SockAddr::from(address), 1);
        // SAFETY: the option is an integer, and the address is only read.
        let result = unsafe {
            // Otherwise one family's wildcard would also serve the other.
            let option = (&raw mut on).cast();
            check(
                "configure an RDMA endpoint",
                rdma_set_option(self.raw(), ONE_FAMILY.0, ONE_FAMILY.1, option, size_of_val(&on)),
            )?;
            rdma_bind_addr(self.raw(), address.as_ptr().cast_mut().cast())
        };
        match (result, io::Error::last_os_error()) {
            (0, _) => Ok(()),
            (_, error) if matches!(error.raw_os_error(), Some(libc::ENODEV | libc::EADDRNOTAVAIL)) => {
                Err(io::Error::new(io::ErrorKind::AddrNotAvailable, "no RDMA device has this address"))
            }
            (_, error) => Err(error),
        }
    }

    /// Dropping the future loses nothing.
    pub(crate) async fn next_event(self: &Arc<Self>) -> io::Result<CmEvent> {
        loop {
            hazel_rt::readable(self).await?;
            match self.take_event() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
        }
    }

    fn take_event(&self) -> io::Result<CmEvent> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is open.
        check("read an RDMA event", unsafe { rdma_get_cm_event(self.channel.0.as_ptr(), &raw mut raw) })?;
        // SAFETY: the event and its private data are valid until it is acknowledged, which is done at once because
        // destroying an identifier waits for that. `conn` is the variant of connected endpoints.
        unsafe {
            let (kind, status, id, conn) = ((*raw).event, (*raw).status, (*raw).id, (*raw).param.conn);
            let private_data = match conn.private_data.is_null() {
                true => Vec::new(),
                false => std::slice::from_raw_parts(conn.private_data.cast(), conn.private_data_len.into())
                    .to_vec(),
            };
            rdma_ack_cm_event(raw);
            let request =
                NonNull::new(id).filter(|_| kind == rdma_cm_event_type::RDMA_CM_EVENT_CONNECT_REQUEST);
            Ok(CmEvent {
                kind,
                status,
                private_data,
                request: request.map(|id| Self::adopt(id)).transpose()?,
            })
        }
    }
}

impl AsFd for Id {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel closes it, and lives as long as `self`.
        unsafe { BorrowedFd::borrow_raw(self.channel.fd()) }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: whatever was made from it holds a reference to it, so is gone.
        unsafe { rdma_destroy_id(self.raw()) };
    }
}

/// Parameters that point to `private_data`, and retry for as long as the device can.
pub(crate) fn parameters(private_data: &[u8]) -> io::Result<rdma_conn_param> {
    Ok(rdma_conn_param {
        private_data: private_data.as_ptr().cast(),
        private_data_len: private_data.len().try_into().map_err(io::Error::other)?,
        responder_resources: 0,
        initiator_depth: 0,
        flow_control: 1,
        retry_count: 7,
        rnr_retry_count: 7,
        srq: 0,
        qp_num: 0,
    })
}

/// # Safety
/// `address` must be null, or valid for the length that its family requires.
pub(crate) unsafe fn socket_address(address: *const libc::sockaddr) -> Option<SocketAddr> {
    if address.is_null() {
        return None;
    }
    // SAFETY: the caller's promise.
    unsafe {
        match c_int::from((*address).sa_family) {
            libc::AF_INET => {
                let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into())
            }
            libc::AF_INET6 => {
                let v6 = address.cast::<libc::sockaddr_in6>().read_unaligned();
                let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
                Some(SocketAddrV6::new(ip, port, 0, v6.sin6_scope_id).into())
            }
            _ => None,
        }
    }
}
