//! Accepts connections, and tells those that it refuses why.

use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hazel_rt::serve::{Acceptor, Seat};
use hazel_verbs::{Listener, Request, Shape};
use zerocopy::{FromBytes, IntoBytes};

use super::driver;
use crate::rdma::{Answer, CAPSULE_LEN, Proposal, refusal};
use crate::spec::command::CompletionEntry;
use crate::spec::fabrics::ADMIN_QUEUE_DEPTH;
use crate::target::Limits;
use crate::target::port::Port;
use crate::target::registry::Registry;

pub(in crate::target) fn listen(
    acceptor: &Arc<Acceptor>,
    registry: Arc<Registry>,
    listener: Listener,
    port: Port,
) {
    acceptor.listen(
        async move || listener.next_request().await,
        move |request, seat| deal(registry.clone(), request, seat, port),
    );
}

fn deal(
    registry: Arc<Registry>,
    request: Request,
    seat: Result<Seat<'_>, hazel_rt::serve::NoSeat>,
    port: Port,
) -> io::Result<()> {
    let (peer, limits) = (request.peer_address(), &registry.limits);
    let refuse = |request: Request, status, reason: &dyn Display| {
        count_refusal(&registry, peer, reason);
        request.reject(Answer::new(status).as_bytes())
    };
    let depth = match depth_of(request.private_data(), limits) {
        Ok(depth) => depth,
        Err(status) => return refuse(request, status, &refusal::name(status)),
    };
    let seat = match seat {
        Ok(seat) => seat,
        Err(cause) => {
            return refuse(request, refusal::NO_RESOURCES, &cause);
        }
    };
    let Some(counted) = registry.rdma_peers.admit(peer.ip(), registry.limits.rdma_connections_per_peer)
    else {
        let reason = format_args!("this peer has {} open already", limits.rdma_connections_per_peer);
        return refuse(request, refusal::NO_RESOURCES, &reason);
    };
    // The connection's own address, since the listener's may be a wildcard.
    let port = Port { address: request.local_address(), ..port };
    let shape =
        Shape { depth, send_len: size_of::<CompletionEntry>(), receive_len: CAPSULE_LEN, windows: false };
    seat.spawn(move || async move {
        match request.accept(shape, Answer::new(depth).as_bytes()) {
            Ok(queue_pair) => driver::serve(registry, queue_pair, port, peer).await,
            Err(error) => count_refusal(&registry, peer, &error),
        }
        drop(counted);
    });
    Ok(())
}

fn count_refusal(registry: &Registry, peer: impl Display, reason: &dyn Display) {
    let total = registry.rdma_peers.refused.fetch_add(1, Relaxed) + 1;
    registry.refusals.warn(peer, format_args!("refused an RDMA connection ({total} so far): {reason}"));
}

/// How many receives a host's proposal needs, or why it is refused.
pub(super) fn depth_of(private_data: &[u8], limits: &Limits) -> Result<u16, u16> {
    let (proposal, _) = Proposal::ref_from_prefix(private_data).map_err(|_| refusal::LENGTH)?;
    let (queue_id, last_entry) = (proposal.queue_id.get(), proposal.last_send_entry.get());
    let max_depth = limits.queue_depth.max(if queue_id == 0 { ADMIN_QUEUE_DEPTH } else { 0 });
    if proposal.format != 0 {
        Err(refusal::FORMAT)
    } else if queue_id > limits.io_queues {
        Err(refusal::QUEUE_ID)
    } else if !(1..max_depth).contains(&last_entry) {
        Err(refusal::SEND_ENTRIES)
    } else if proposal.receive_entries.get() < last_entry {
        Err(refusal::RECEIVE_ENTRIES)
    } else {
        Ok(last_entry + 1)
    }
}
