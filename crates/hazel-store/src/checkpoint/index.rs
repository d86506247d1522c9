//! An index: a sparse radix tree over the leaf pages of a volume, or over the pages of the free map.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;

use futures_util::{StreamExt, stream};

use super::writer::Writer;
use crate::format::Block;
use crate::format::tree::{self, Children, FAN_OUT, MAX_HEIGHT, Pointer, Top};
use crate::media::Media;
use crate::{Disk, Fault};

pub(crate) const READS_AT_ONCE: usize = 32;

#[derive(Default)]
pub(crate) struct Index {
    /// The pointers to its pages by their numbers, and then those to the nodes of each level. The last has one.
    levels: Vec<BTreeMap<u64, Pointer>>,
}

/// An old pointer, with its level and its number there.
pub(super) type Replaced = ((usize, u64), Pointer);

/// What is wrong with the nodes of an index on the disk.
#[derive(Default)]
pub(crate) struct Flaws {
    /// For each node with one bad mirror, a page below it. Writing that page writes the node too.
    pub(crate) degraded: Vec<u64>,
    /// The pages below each node with two.
    pub(crate) lost: Vec<Range<u64>>,
}

/// How many levels of nodes an index needs for a page of this number.
pub(crate) fn height_for(page: u64) -> u32 {
    page.checked_ilog(FAN_OUT).map_or(0, |log| log + 1)
}

impl Index {
    /// Reads the nodes, but not the pages.
    pub(crate) async fn load(media: &Media<impl Disk>, top: Top) -> io::Result<(Self, Flaws)> {
        let (mut index, mut flaws, mut degraded) = (Self::default(), Flaws::default(), Vec::new());
        if top.pointer == Pointer::NONE {
            return Ok((index, flaws));
        }
        index.levels.resize(usize::from(top.height).min(MAX_HEIGHT), BTreeMap::new());
        index.levels.push([(0, top.pointer)].into());
        for level in (1..index.levels.len()).rev() {
            let span = std::iter::repeat_n(FAN_OUT, level).product::<u64>();
            let read = async |(number, pointer)| (number, media.follow(pointer).await);
            let mut nodes = stream::iter(index.levels[level].clone()).map(read).buffered(READS_AT_ONCE);
            while let Some((number, found)) = nodes.next().await {
                let pages = number * span..(number + 1) * span;
                let Some(found) = found? else {
                    index.levels[level].remove(&number);
                    flaws.lost.push(pages);
                    continue;
                };
                degraded.extend(found.degraded.then_some(pages));
                let children = (number * FAN_OUT..).zip(tree::decode_node(&found.value));
                index.levels[level - 1].extend(children.filter(|(_, child)| *child != Pointer::NONE));
            }
        }
        flaws
            .degraded
            .extend(degraded.into_iter().filter_map(|pages| Some(*index.levels[0].range(pages).next()?.0)));
        Ok((index, flaws))
    }

    pub(crate) fn top(&self) -> Top {
        let height = u8::try_from(self.levels.len().saturating_sub(1)).expect("it is at most MAX_HEIGHT");
        self.levels
            .last()
            .and_then(|top| top.get(&0))
            .map_or_else(Top::default, |&pointer| Top { height, pointer })
    }

    pub(crate) fn pages(&self) -> impl Iterator<Item = (u64, Pointer)> {
        self.levels.first().into_iter().flatten().map(|(number, pointer)| (*number, *pointer))
    }

    pub(crate) fn page(&self, number: u64) -> Option<Pointer> {
        self.levels.first()?.get(&number).copied()
    }

    /// The blocks of its pages and nodes.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = u64> {
        self.levels.iter().flat_map(BTreeMap::values).flat_map(Pointer::blocks)
    }

    /// Replaces the pointer to a page, and returns the old one. The nodes above have to be written afterwards.
    pub(crate) fn replace(&mut self, number: u64, pointer: Option<Pointer>) -> Option<Pointer> {
        self.replace_at(0, number, pointer)
    }

    fn replace_at(&mut self, level: usize, number: u64, pointer: Option<Pointer>) -> Option<Pointer> {
        self.levels.resize_with(self.levels.len().max(level + 1), BTreeMap::new);
        match pointer {
            Some(pointer) => self.levels[level].insert(number, pointer),
            None => self.levels[level].remove(&number),
        }
    }

    /// Writes the blocks of one level, and drops those that are absent. Returns what they replace.
    pub(super) async fn write_level(
        &mut self,
        writer: &Writer<'_, impl Disk>,
        level: usize,
        blocks: Vec<(u64, Option<Box<Block>>)>,
    ) -> Result<Vec<Replaced>, Fault> {
        let (numbers, blocks): (Vec<_>, Vec<_>) =
            blocks.into_iter().map(|(number, it)| ((number, it.is_some()), it)).unzip();
        let mut pointers =
            writer.write_mirrored(&blocks.into_iter().flatten().collect::<Vec<_>>()).await?.into_iter();
        let replace = |(number, is_present): (u64, bool)| {
            let pointer = is_present.then(|| pointers.next()).flatten();
            Some(((level, number), self.replace_at(level, number, pointer)?))
        };
        Ok(numbers.into_iter().filter_map(replace).collect())
    }

    /// Writes the nodes above these pages, and returns what they replace.
    pub(super) async fn write_nodes(
        &mut self,
        writer: &Writer<'_, impl Disk>,
        mut changed: BTreeSet<u64>,
    ) -> Result<Vec<Replaced>, Fault> {
        let mut replaced = Vec::new();
        let last =
            self.levels.first().and_then(|pages| pages.last_key_value()).map_or(0, |(number, _)| *number);
        let old_height = self.levels.len().saturating_sub(1);
        for level in 1..=old_height.max(height_for(last) as usize) {
            // A level that is new has the old top as its first child.
            changed = changed
                .into_iter()
                .map(|number| number / FAN_OUT)
                .chain((level > old_height).then_some(0))
                .collect();
            let encode = |&number: &u64| {
                let (mut children, below): (Children, _) = ([Pointer::NONE; _], &self.levels[level - 1]);
                for (slot, child) in children.iter_mut().zip(number * FAN_OUT..) {
                    *slot = below.get(&child).copied().unwrap_or(Pointer::NONE);
                }
                (number, (children != [Pointer::NONE; _]).then(|| tree::encode_node(number, &children)))
            };
            let nodes = changed.iter().map(encode).collect();
            replaced.extend(self.write_level(writer, level, nodes).await?);
        }
        if last == 0 && self.page(0).is_none() {
            self.levels.clear();
        }
        Ok(replaced)
    }
}
