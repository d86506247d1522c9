//! The pending list of a set: its changes that are in the journal, but not yet in its set sector.

use std::ops::Range;

use hazel_core::{Layout, Seal, SetSector, Untagged};
use zerocopy::little_endian::U64;

use super::rank_map::{Bits, RankMap};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pending {
    changes: Changes,
    /// The journal position just past the set's newest record.
    pub(super) journal_end: u64,
}

/// The larger list is boxed so that the other layout does not pay for it.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Changes {
    Plain(List<Seal, 3>),
    Inline(Box<InlineList>),
}

type InlineList = List<Sequenced, 6>;

const _: () = assert!(size_of::<Changes>() == size_of::<List<Seal, 3>>());

/// Evaluates `$body` with either kind of list.
macro_rules! either {
    ($changes:expr, $list:ident => $body:expr) => {
        match $changes {
            Changes::Plain($list) => $body,
            Changes::Inline($list) => $body,
        }
    };
}

/// A write on the `inline` layout, whose tag is on the disk with its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Sequenced {
    version: Untagged,
    position: U64,
}

impl From<Sequenced> for Seal {
    fn from(write: Sequenced) -> Self {
        write.version.into()
    }
}

/// The newest change to each sector. No sector is both written and deallocated.
#[derive(Clone, Debug, PartialEq, Eq)]
struct List<V, const WORDS: usize> {
    written: RankMap<V, WORDS>,
    deallocated: Bits<WORDS>,
}

impl<V: Copy + PartialEq + Into<Seal>, const WORDS: usize> List<V, WORDS> {
    fn new() -> Self {
        Self { written: RankMap::default(), deallocated: Bits::default() }
    }

    fn get(&self, sector: usize) -> Option<Seal> {
        let written = self.written.get(sector).map(|&write| write.into());
        written.or(self.deallocated.contains(sector).then_some(Seal::UNWRITTEN))
    }

    fn write(&mut self, sector: usize, write: V) {
        self.deallocated.remove(sector);
        self.written.insert(sector, write);
    }

    fn iter(&self) -> impl Iterator<Item = (usize, Seal)> {
        let deallocated = self.deallocated.iter().map(|sector| (sector, Seal::UNWRITTEN));
        deallocated.chain(self.written.iter().map(|(sector, &write)| (sector, write.into())))
    }

    fn forget(&mut self, folded: &Self) {
        let mut kept = RankMap::default();
        for (sector, write) in
            self.written.iter().filter(|&(at, write)| folded.written.get(at) != Some(write))
        {
            kept.insert(sector, *write);
        }
        self.written = kept;
        folded.deallocated.iter().for_each(|sector| self.deallocated.remove(sector));
    }
}

impl Pending {
    pub(super) fn new(layout: Layout) -> Self {
        let changes = match layout {
            Layout::Plain => Changes::Plain(List::new()),
            Layout::Inline => Changes::Inline(Box::new(List::new())),
        };
        Self { changes, journal_end: 0 }
    }

    /// On the `inline` layout, the seal has no tag.
    pub(super) fn get(&self, sector: usize) -> Option<Seal> {
        either!(&self.changes, list => list.get(sector))
    }

    /// The position of the stamped write that giving `sector` this seal would make stale.
    pub(super) fn superseded_by(&self, sector: usize, seal: &Seal) -> Option<u64> {
        let Changes::Inline(list) = &self.changes else { return None };
        list.written.get(sector).filter(|old| old.version != seal.untagged()).map(|old| old.position.get())
    }

    pub(super) fn write(&mut self, sector: usize, seal: Seal, position: u64) {
        match &mut self.changes {
            Changes::Plain(list) => list.write(sector, seal),
            Changes::Inline(list) => {
                list.write(sector, Sequenced { version: seal.untagged(), position: position.into() });
            }
        }
    }

    pub(super) fn deallocate(&mut self, sectors: Range<usize>) {
        either!(&mut self.changes, list => {
            list.written.remove_range(sectors.clone());
            sectors.for_each(|sector| list.deallocated.insert(sector));
        });
    }

    /// How many sectors it changes.
    pub(crate) fn len(&self) -> usize {
        either!(&self.changes, list => list.written.keys().len() + list.deallocated.len())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it gives a sector that was written in `base` another version, or deallocates one.
    pub(super) fn replaces_any(&self, base: &SetSector) -> bool {
        let replaces = |(sector, seal)| ![Seal::UNWRITTEN, seal].contains(&base.seal(sector));
        either!(&self.changes, list => list.iter().any(replaces))
    }

    pub(crate) fn apply_to(&self, base: &mut SetSector) {
        either!(&self.changes, list => list.iter().for_each(|(sector, seal)| base.set_seal(sector, seal)));
    }

    /// Drops what a checkpoint has folded, keeping whatever changed since it took its copy.
    pub(super) fn forget(&mut self, folded: &Self) {
        match (&mut self.changes, &folded.changes) {
            (Changes::Plain(list), Changes::Plain(folded)) => list.forget(folded),
            (Changes::Inline(list), Changes::Inline(folded)) => list.forget(folded),
            _ => unreachable!("a disk has one layout"),
        }
    }

    /// What it counts for in the memory budget. Once a checkpoint has emptied it, that is nothing.
    pub(super) fn cost(&self) -> usize {
        match &self.changes {
            _ if self.is_empty() => 0,
            Changes::Plain(list) => size_of::<Self>() + list.written.heap_bytes(),
            Changes::Inline(list) => size_of::<Self>() + size_of::<InlineList>() + list.written.heap_bytes(),
        }
    }
}
