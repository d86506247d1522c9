//! Which free blocks a write gets.
//!
//! Each kind of write fills a region of its own from front to back, and then moves on to the emptiest. So neighbours
//! in time are neighbours on the disk, and small writes do not break up the stretches that large ones need. No write
//! waits for anything to be moved.

use std::ops::Range;

use super::regions::{Pool, Regions};

/// How many of the emptiest regions are searched for adjacent blocks.
const RUN_CANDIDATES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Small,
    Large,
    Metadata,
    /// The second mirror of metadata.
    Mirror,
}

impl Class {
    /// Its own pool, unless another is much better, or the only one with room.
    fn pool(self, regions: &Regions) -> Option<Pool> {
        let most = |pool| regions.emptiest(pool).next().map_or(0, |(_, free)| free);
        let preferred = match self {
            Self::Metadata | Self::Mirror if 2 * most(Pool::Metadata) >= most(Pool::Data) => Pool::Metadata,
            Self::Large if most(Pool::Runs) >= regions.mostly_empty() => Pool::Runs,
            _ => Pool::Data,
        };
        [preferred, Pool::Data, Pool::Metadata, Pool::Runs].into_iter().find(|&pool| most(pool) > 0)
    }
}

/// For each class, its region and where it goes on there.
#[derive(Default)]
pub(super) struct Cursors([Option<(usize, u64)>; 4]);

impl Cursors {
    /// The emptiest region that no other class is filling, unless that has much less room than another.
    fn next_region(&self, regions: &Regions, class: Class) -> Option<usize> {
        let is_others = |region| {
            let holds = |(index, cursor): (usize, &Option<(usize, u64)>)| {
                index != class as usize && cursor.is_some_and(|(own, _)| own == region)
            };
            self.0.iter().enumerate().any(holds)
        };
        let pool = class.pool(regions)?;
        let (best, most) = regions.emptiest(pool).next()?;
        let own = regions.emptiest(pool).find(|&(region, _)| !is_others(region));
        Some(own.filter(|&(_, free)| 2 * free >= most).map_or(best, |(region, _)| region))
    }

    /// Takes `count` blocks, in as few stretches as come easily. It takes fewer only if there are no more.
    pub(super) fn take(&mut self, regions: &mut Regions, class: Class, mut count: u64) -> Vec<Range<u64>> {
        let mut taken = Vec::new();
        while count > 0 {
            let (region, offset) = match self.0[class as usize].take() {
                Some(cursor) => cursor,
                None => {
                    let Some(region) = self.next_region(regions, class) else { break };
                    // Mirrors that have to share a region start far apart.
                    let middle = regions.size / 2;
                    let is_apart =
                        class == Class::Mirror && regions.free_stretches(region, middle).next().is_some();
                    (region, if is_apart { middle } else { 0 })
                }
            };
            let (known, start) = (taken.len(), regions.blocks_of(region).start);
            for stretch in regions.free_stretches(region, offset) {
                let end = stretch.end.min(stretch.start + count);
                count -= end - stretch.start;
                taken.push(stretch.start..end);
                if count == 0 {
                    self.0[class as usize] = Some((region, end - start));
                    break;
                }
            }
            regions.set_taken(taken[known..].iter().cloned().flatten(), true);
        }
        taken
    }

    /// Takes `count` adjacent blocks, if they are easy to find in these pools, and returns the first.
    pub(super) fn take_run(&mut self, regions: &mut Regions, pools: &[Pool], count: u64) -> Option<u64> {
        let candidates = |pool| regions.emptiest(pool).take(RUN_CANDIDATES).map(|(region, _)| (region, 0));
        let others = pools.iter().copied().flat_map(candidates);
        let next = self.next_region(regions, Class::Large).map(|region| (region, 0));
        let search = |(region, offset)| {
            let stretch = regions.free_stretches(region, offset).find(|it| it.end - it.start >= count)?;
            Some((region, stretch.start))
        };
        let (region, first) =
            self.0[Class::Large as usize].into_iter().chain(next).chain(others).find_map(search)?;
        self.0[Class::Large as usize] = Some((region, first + count - regions.blocks_of(region).start));
        regions.set_taken(first..first + count, true);
        Some(first)
    }
}
