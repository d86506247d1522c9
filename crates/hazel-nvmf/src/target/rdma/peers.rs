//! Counts the connections of each peer, over all of a target's RDMA listeners.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;

#[derive(Default)]
pub(in crate::target) struct Peers {
    open: Mutex<BTreeMap<IpAddr, usize>>,
    pub(super) refused: AtomicU64,
}

/// One connection's part of its peer's count.
pub(super) struct Counted(Arc<Peers>, IpAddr);

impl Peers {
    /// Absent if the peer has `most` connections already.
    pub(super) fn admit(self: &Arc<Self>, peer: IpAddr, most: usize) -> Option<Counted> {
        let (mut open, peer) = (self.open.lock(), peer.to_canonical());
        let count = open.entry(peer).or_default();
        (*count < most).then(|| {
            *count += 1;
            Counted(self.clone(), peer)
        })
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        let mut open = self.0.open.lock();
        match open.get_mut(&self.1) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(open.remove(&self.1)),
        }
    }
}
