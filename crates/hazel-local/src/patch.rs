//! Keeps changes to the same sectors apart, and writes to a part of a sector.
//!
//! A change that its host has given up must be over before a newer one starts. And a write to a part of a sector
//! reads it, changes it and writes it back, which would undo a change in between. So every change to a volume locks
//! its sectors here, in the shard of each stripe that it touches. Writes touch one or two, so threads seldom meet.

use std::collections::BTreeSet;
use std::ops::Range;

use hazel_buf::Buf;
use hazel_core::Access::Exclusive;
use hazel_core::{BlockDevice, IoError, MAX_TRANSFER, RangeGuard, RangeLocks, SECTOR_SIZE};

const SHARDS: usize = 32;
/// The sectors that go to one shard in a row. No write is longer.
const STRIPE: u64 = MAX_TRANSFER as u64;

/// Aligned so that two shards never share a cache line.
#[derive(Default)]
#[repr(align(128))]
struct Shard(RangeLocks);

/// The locks of one volume, for all threads and both front ends.
#[derive(Default)]
pub(crate) struct ChangeLocks {
    /// Everyone locks them in rising order, so nobody waits for another in a circle.
    shards: [Shard; SHARDS],
}

fn shard_of(sector: u64) -> usize {
    usize::try_from(sector / STRIPE % SHARDS as u64).expect("it is below SHARDS")
}

impl ChangeLocks {
    pub(crate) async fn write(
        &self,
        device: &impl BlockDevice,
        first: u64,
        data: Buf,
    ) -> Result<(), IoError> {
        let sectors = first..first + (data.len() / SECTOR_SIZE) as u64;
        let (one, other) = (shard_of(first), shard_of(sectors.end.saturating_sub(1)));
        let lock = |shard: usize| self.shards[shard].0.lock(sectors.clone(), Exclusive);
        let _locks =
            (lock(one.min(other)).await, if one == other { None } else { Some(lock(one.max(other)).await) });
        device.write(first, data).await
    }

    pub(crate) async fn deallocate(
        &self,
        device: &impl BlockDevice,
        sectors: Range<u64>,
    ) -> Result<(), IoError> {
        let _locks = self.exclude(sectors.clone()).await;
        device.deallocate(sectors).await
    }

    /// Keeps every other change away from these sectors.
    pub(crate) async fn exclude(&self, sectors: Range<u64>) -> Vec<RangeGuard<'_>> {
        let touched =
            sectors.clone().step_by(MAX_TRANSFER).take(SHARDS).chain([sectors.end.saturating_sub(1)]);
        let mut guards = Vec::new();
        for shard in touched.map(shard_of).collect::<BTreeSet<_>>() {
            guards.push(self.shards[shard].0.lock(sectors.clone(), Exclusive).await);
        }
        guards
    }

    /// Fails for a damaged sector, which only a write of all of it heals.
    pub(crate) async fn patch(
        &self,
        device: &impl BlockDevice,
        sector: u64,
        at: usize,
        bytes: &[u8],
    ) -> Result<(), IoError> {
        let _locks = self.exclude(sector..sector + 1).await;
        let mut data = device.read(sector, 1).await?;
        data.get_mut(at..at + bytes.len()).ok_or(IoError::OutOfRange)?.copy_from_slice(bytes);
        device.write(sector, data).await
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use futures_lite::future::{block_on, poll_once, yield_now};
    use parking_lot::Mutex;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// Lets others run before each step. Every change raises the first byte of a sector or leaves it alone, so
    /// a patch that undoes one shows as that byte going down.
    #[derive(Default)]
    struct Slow(Mutex<BTreeMap<u64, Vec<u8>>>);

    impl Slow {
        fn sector(&self, sector: u64) -> Vec<u8> {
            self.0.lock().get(&sector).cloned().unwrap_or_else(|| vec![0; SECTOR_SIZE])
        }
    }

    impl BlockDevice for Slow {
        async fn read(&self, first: u64, _: usize) -> Result<Buf, IoError> {
            yield_now().await;
            Ok(Buf::copy_from(&self.sector(first)))
        }

        async fn write(&self, first: u64, data: Buf) -> Result<(), IoError> {
            yield_now().await;
            for (sector, data) in (first..).zip(data.chunks(SECTOR_SIZE)) {
                assert!(data[0] >= self.sector(sector)[0], "a change to sector {sector} was undone");
                self.0.lock().insert(sector, data.to_vec());
            }
            Ok(())
        }

        async fn deallocate(&self, sectors: Range<u64>) -> Result<(), IoError> {
            self.write(sectors.start, marked(sectors)).await
        }

        async fn flush(&self) -> Result<(), IoError> {
            Ok(())
        }
    }

    fn marked(sectors: Range<u64>) -> Buf {
        Buf::copy_from(&vec![1; sectors.count() * SECTOR_SIZE])
    }

    #[test]
    fn a_change_waits_for_earlier_ones_to_its_sectors_and_for_no_other() {
        let (locks, device) = (ChangeLocks::default(), Slow::default());
        for edge in [STRIPE, STRIPE * SHARDS as u64] {
            let mut stalled = Box::pin(locks.write(&device, edge - 1, marked(0..2)));
            assert!(block_on(poll_once(&mut stalled)).is_none());
            for sector in [edge - 1, edge] {
                let mut write = Box::pin(locks.write(&device, sector, marked(0..1)));
                let mut trim = Box::pin(locks.deallocate(&device, sector..sector + 1));
                assert!((0..5).all(|_| block_on(poll_once(&mut write)).is_none()));
                drop(write);
                assert!((0..5).all(|_| block_on(poll_once(&mut trim)).is_none()));
            }
            block_on(locks.write(&device, edge + 1, marked(0..4))).unwrap();
            block_on(locks.deallocate(&device, edge - 8..edge - 1)).unwrap();
            block_on(locks.patch(&device, edge + 1, 1, &[1])).unwrap();
        }
    }

    #[test]
    fn patches_from_many_threads_all_land() {
        let (locks, device) = (&ChangeLocks::default(), &Slow::default());
        std::thread::scope(|scope| {
            for thread in 0..4 {
                let bytes = (thread..SECTOR_SIZE).step_by(4);
                scope.spawn(|| bytes.for_each(|at| block_on(locks.patch(device, 0, at, &[7])).unwrap()));
            }
        });
        assert_eq!(device.sector(0), [7; SECTOR_SIZE]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Around the edge of a stripe, and the edge at which the shards start again.
        #[test]
        fn no_order_of_steps_loses_a_change_or_deadlocks(
            edge in prop_oneof![Just(STRIPE), Just(STRIPE * SHARDS as u64)],
            changes in vec((0..4u8, 0..4u64, 1..4u64), 2..8),
            order in vec(any::<usize>(), 0..60),
        ) {
            let (locks, device) = (&ChangeLocks::default(), &Slow::default());
            let start = |(index, &(kind, offset, count)): (usize, &(u8, u64, u64))| {
                let first = edge - 2 + offset;
                Box::pin(async move {
                    match kind {
                        0 => locks.write(device, first, marked(first..first + count)).await,
                        1 => locks.deallocate(device, first..first + count).await,
                        _ => locks.patch(device, first, 1 + index, &[1]).await,
                    }
                })
            };
            let mut running: Vec<_> = changes.iter().enumerate().map(start).collect();
            for turn in order.into_iter().chain(0..1000) {
                let Some(index) = turn.checked_rem(running.len()) else { break };
                if let Some(outcome) = block_on(poll_once(&mut running[index])) {
                    prop_assert_eq!(outcome, Ok(()));
                    drop(running.remove(index));
                }
            }
            prop_assert!(running.is_empty());
            for (index, (_, offset, _)) in changes.iter().enumerate() {
                prop_assert_eq!(device.sector(edge - 2 + offset)[1 + index], 1);
            }
        }
    }
}
