//! What the metadata takes on the disk and in memory, and what a checkpoint costs.

use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use hazel_core::{Layout, MAX_TRANSFER, SECTOR_SIZE};
use hazel_remote::DiskFile;
use hazel_service::Size;
use hazel_store::Budgets;
use serde::Serialize;

use crate::media::{Media, Open};
use crate::{Outcome, heap};

const BUDGETS: Budgets = Budgets { cache: 0, pending: 64 << 20, gather: None };

/// How many random overwrites the checkpoint that is measured has to fold.
pub(crate) const CHANGES: u64 = 1000;

/// Each size is in bytes for each byte of data.
#[derive(Serialize)]
pub(crate) struct Overhead {
    layout: String,
    /// All but the journal, whose size is fixed.
    pub(crate) disk: f64,
    /// The heap of a store that has just been opened, over that of an empty one. Caches come on top.
    pub(crate) memory: f64,
    /// The same after as many random overwrites as there are sectors.
    pub(crate) aged_memory: f64,
    pub(crate) checkpoint_blocks: u64,
    pub(crate) checkpoint_seconds: f64,
}

pub(crate) async fn measure(layout: Layout, span: Size) -> Outcome<Overhead> {
    let (dir, set) =
        (tempfile::TempDir::with_prefix_in("hazel-bench-", "/dev/shm")?, layout.set_sectors() as u64);
    let sets = span.bytes().div_ceil(set * SECTOR_SIZE as u64);
    let file = DiskFile::scratch(&dir.path().join("disk"), layout == Layout::Inline)?;
    let media = Media::format(file, sets * set, true).await?;
    let (empty, unused) = (heap_when_opened(&media).await?, used_blocks(&media).await?);

    let open = media.open(BUDGETS).await?;
    stream::iter((0..sets * set).step_by(MAX_TRANSFER))
        .map(|first| open.write(first, MAX_TRANSFER))
        .buffer_unordered(64)
        .try_collect::<()>()
        .await?;

    open.close().await?;

    let (data, used) = ((sets * set) as f64, used_blocks(&media).await? - unused);
    let memory = async || Outcome::Ok((heap_when_opened(&media).await? - empty) / data / SECTOR_SIZE as f64);
    let fresh_memory = memory().await?;

    let open = overwritten(&media, sets * set, CHANGES).await?;
    let (blocks, began) = (media.0.blocks_written.get(), Instant::now());
    open.close().await?;
    let (checkpoint_blocks, checkpoint_seconds) =
        (media.0.blocks_written.get() - blocks, began.elapsed().as_secs_f64());

    overwritten(&media, sets * set, sets * set).await?.close().await?;
    Ok(Overhead {
        layout: layout.to_string(),
        disk: used as f64 / data - 1.0,
        memory: fresh_memory,
        aged_memory: memory().await?,
        checkpoint_blocks,
        checkpoint_seconds,
    })
}

/// Opens the store, and overwrites `count` of its `sectors` at random.
async fn overwritten(media: &Media, sectors: u64, count: u64) -> Outcome<Open> {
    let open = media.open(BUDGETS).await?;
    let writes = stream::iter(0..count).map(|_| open.write(fastrand::u64(..sectors), 1));
    writes.buffer_unordered(64).try_collect::<()>().await?;
    Ok(open)
}

async fn used_blocks(media: &Media) -> Outcome<u64> {
    let open = media.open(BUDGETS).await?;
    let used = open.store.used_blocks();
    open.close().await.map(|()| used)
}

async fn heap_when_opened(media: &Media) -> Outcome<f64> {
    let open = media.open(BUDGETS).await?;
    let with_store = heap::bytes_in_use() as f64;
    open.close().await?;
    Ok(with_store - heap::bytes_in_use() as f64)
}
