//! Reading a checkpoint back: the header, the ring, and the tree down to the leaf pages.

use std::cell::RefCell;

use futures_util::{StreamExt, stream};
use hazel_core::{DeviceId, Key, SECTOR_SIZE};
use zerocopy::FromZeros;

use crate::changes::Debt;
use crate::checkpoint::tree::Tree;
use crate::checkpoint::{Flaws, Index, READS_AT_ONCE};
use crate::create::check_layout;
use crate::format::geometry::{HEADER_BLOCKS, PageKey};
use crate::format::header::Header;
use crate::format::ring::RingEntry;
use crate::format::tree::{MapPage, Pointer, Root, VolumeEntry};
use crate::format::{Block, Keys, VERSION, header, ring};
use crate::health::Health;
use crate::map::Page;
use crate::media::{Media, read_checked, read_mirrored};
use crate::{Disk, DiskMismatch, OpenError, Store, changes};

/// The most leaf pages below damaged nodes that are replaced with lost ones, since each takes memory.
pub(crate) const MAX_LOST_PAGES: u64 = 1 << 16;

/// The ID that a disk carries, if it is one of Hazel's. Nothing vouches for it until the disk is opened.
pub async fn device_of(disk: &impl Disk) -> std::io::Result<Option<DeviceId>> {
    Ok(read_mirrored(disk, HEADER_BLOCKS, header::claimed_device).await?.map(|found| found.value))
}

/// Checks the header, and also returns the later of its mirrors' versions.
pub(crate) async fn media<D: Disk>(
    disk: D,
    device: DeviceId,
    secret: &Key,
) -> Result<(Media<D>, u32), OpenError> {
    let (keys, refusal, newest) =
        (Keys::derive(secret), RefCell::new(DiskMismatch::Blank), std::cell::Cell::new(0));
    let check = |block: &_| match header::decode(&keys, device, block) {
        Ok(Header { version, geometry }) => Some(geometry).inspect(|_| newest.update(|it| it.max(version))),
        Err(DiskMismatch::Blank) => None,
        Err(other) => {
            refusal.replace(other);
            None
        }
    };
    let found = read_mirrored(&disk, HEADER_BLOCKS, check).await.map_err(OpenError::Disk)?;
    let geometry = found.ok_or_else(|| refusal.into_inner())?.value;
    if newest.get() > VERSION {
        return Err(OpenError::UnknownFormat { what: "disk", version: newest.get() });
    }
    check_layout(&disk, geometry.layout)?;
    Ok((Media { disk, keys, geometry, health: Health::default() }, newest.get()))
}

pub(crate) fn check_length(disk: &impl Disk, end: u64) -> Result<(), OpenError> {
    let [found, expected] =
        [disk.blocks().map_err(OpenError::Disk)?, end].map(|it| it.saturating_mul(SECTOR_SIZE as u64));
    if found < expected { Err(DiskMismatch::Truncated { found, expected }.into()) } else { Ok(()) }
}

/// The ring's authentic entries, the newest first.
pub(super) async fn ring(media: &Media<impl Disk>) -> Vec<RingEntry> {
    let mut entries = Vec::new();
    for at in (0..ring::SLOTS).flat_map(ring::mirrors) {
        // Most are blank at first, which is no reason to ask again.
        let found = read_checked(&media.disk, at, |block| Some(RingEntry::check(&media.keys, block))).await;
        entries.extend(found.ok().flatten().flatten());
    }
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.sequence));
    entries.dedup();
    entries
}

/// All of a checkpoint that a start cannot do without.
pub(super) struct Top {
    pub(super) root: Root,
    pub(super) volumes: Vec<VolumeEntry>,
    pub(super) tree: Tree,
    /// The free map's pages with their numbers, and whether they have a bad mirror.
    pub(super) map_pages: Vec<(u64, MapPage, bool)>,
    flaws: Vec<(u32, Flaws)>,
}

/// How much damage a checkpoint may have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Strictness {
    /// Only its leaf pages and set sectors may have any.
    Start,
    /// Its indexes may too, and its free map is not used.
    Salvage,
}

impl Top {
    pub(super) async fn read(
        media: &Media<impl Disk>,
        pointer: Pointer,
        strictness: Strictness,
    ) -> Result<Self, OpenError> {
        let need = async |pointer| {
            media
                .follow(pointer)
                .await
                .map_err(OpenError::Disk)?
                .ok_or(OpenError::from(DiskMismatch::WrongRoot))
        };
        let root = if pointer == Pointer::NONE {
            Root::new_zeroed()
        } else {
            Root::decode(&need(pointer).await?.value)
        };
        let migration = Some(root.migration).filter(|migration| *migration != [0; _]);
        let tree = Tree { root: pointer, leaks: root.has_leaks.into(), migration, ..Tree::default() };
        let mut top = Self { root, volumes: Vec::new(), tree, map_pages: Vec::new(), flaws: Vec::new() };
        // Only the free map knows what a migration has yet to convert.
        let is_strict = strictness == Strictness::Start || migration.is_some();

        for pointer in top.root.table.into_iter().take_while(|pointer| *pointer != Pointer::NONE) {
            let found = need(pointer).await?;
            top.volumes.extend(VolumeEntry::decode_all(&found.value).ok_or(DiskMismatch::WrongRoot)?);
            top.tree.table.push((pointer, (!found.degraded).then_some(found.value)));
        }
        // A snapshot is read only when it is used.
        let writable = || top.volumes.iter().filter(|volume| !volume.lineage.is_frozen);
        let load = async |volume: &VolumeEntry| (volume.number, Index::load(media, volume.index).await);
        let indexes: Vec<_> = stream::iter(writable()).map(load).buffered(READS_AT_ONCE).collect().await;
        for ((number, loaded), volume) in indexes.into_iter().zip(writable()) {
            let (index, mut flaws) = loaded.map_err(OpenError::Disk)?;
            let end = PageKey::of(media.layout(), number, volume.spec.sectors - 1).index + 1;
            flaws.lost.iter_mut().for_each(|pages| *pages = pages.start.min(end)..pages.end.min(end));
            if flaws.lost.iter().map(|it| it.end - it.start).sum::<u64>()
                > if is_strict { 0 } else { MAX_LOST_PAGES }
            {
                return Err(DiskMismatch::WrongRoot.into());
            }
            top.tree.indexes.insert(number, index);
            top.flaws.push((number, flaws));
        }
        if is_strict {
            let (index, flaws) = Index::load(media, top.root.free_map).await.map_err(OpenError::Disk)?;
            flaws.lost.is_empty().then_some(()).ok_or(DiskMismatch::WrongRoot)?;
            let mut pages = stream::iter(index.pages())
                .map(async |(it, pointer)| (it, need(pointer).await))
                .buffered(READS_AT_ONCE);
            while let Some((number, found)) = pages.next().await {
                let found = found?;
                top.map_pages.push((
                    number,
                    MapPage::decode(&found.value),
                    found.degraded || flaws.degraded.contains(&number),
                ));
            }
            drop(pages);
            top.tree.free_map = index;
        }
        Ok(top)
    }

    /// Puts it into a new store along with its leaf pages. Returns the pages that should be written again.
    pub(super) async fn install<D: Disk, A>(
        self,
        store: &Store<D, A>,
        strictness: Strictness,
    ) -> Result<Vec<PageKey>, OpenError> {
        let (Self { mut tree, map_pages, flaws, .. }, layout) = (self, store.media.layout());
        for (number, page, is_degraded) in map_pages {
            let mut space = store.allocator.lock();
            space.load_page(number, &page);
            is_degraded.then(|| space.rewrite_page(number));
        }
        store.allocator.lock().hold(tree.unlisted_blocks());

        let (mut degraded, mut lost) = (Vec::new(), Vec::new());
        for (volume, flaws) in flaws {
            degraded.extend(flaws.degraded.into_iter().map(|index| PageKey { volume, index, layout }));
            lost.extend(flaws.lost.into_iter().flatten().map(|index| PageKey { volume, index, layout }));
        }
        let pages = tree.indexes.iter().flat_map(|(&volume, it)| {
            it.pages().map(move |(index, at)| (PageKey { volume, index, layout }, at))
        });
        let read = async |(key, pointer)| (key, store.media.follow(pointer).await);
        let all = pages.chain(lost.iter().map(|&key| (key, Pointer::LOST))).collect::<Vec<_>>();
        let mut pages = stream::iter(all).map(read).buffer_unordered(READS_AT_ONCE);
        while let Some((key, found)) = pages.next().await {
            let found = found.map_err(OpenError::Disk)?;
            degraded.extend(found.as_ref().is_some_and(|found| found.degraded).then_some(key));
            let is_damaged = found.is_none();
            install_page(store, key, found.as_ref().map(|found| &*found.value));
            // A salvage gives its blocks to others, so the page must not come back.
            if let Some(volume) =
                store.table.numbered(key.volume).filter(|_| is_damaged && strictness == Strictness::Salvage)
            {
                tree.indexes.entry(key.volume).or_default().replace(key.index, Some(Pointer::LOST));
                let mut debt = Debt::default();
                debt.incur(store, &volume, key, Page::touch);
                debt.book(store, None);
            }
        }
        *store.tree.lock().await = tree;
        Ok(degraded)
    }
}

/// Puts a leaf page into the map, or else a stand-in for one that could not be read.
pub(crate) fn install_page<D, A>(store: &Store<D, A>, key: PageKey, block: Option<&Block>) {
    let page = block.map_or_else(|| Page::damaged(key.layout), |block| Page::loaded(key.layout, block));
    let sectors = page.leaves().map(|(_, leaf)| leaf.sectors(key.layout).cast_signed() as i64).sum();
    store.table.count(key.volume, sectors, sectors);
    store.map.insert(key, page);
    if block.is_none() {
        tracing::error!(volume = key.volume, sectors = ?key.sectors(), "a leaf page is damaged: its sectors are refused until rewritten");
    }
}

/// Has the next checkpoint write pages again, as far as there is room.
pub(super) fn repair<D, A>(store: &Store<D, A>, pages: Vec<PageKey>) {
    for key in pages {
        store
            .table
            .numbered(key.volume)
            .inspect(|volume| changes::try_unlogged(store, volume, key, Page::touch));
    }
}
