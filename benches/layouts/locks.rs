//! How often a write takes a lock that all of its disk's writers share. With many cores, those set the pace.

use std::path::Path;

use futures_util::{StreamExt, TryStreamExt, stream};
use hazel_remote::DiskFile;
use hazel_store::Budgets;

use crate::Outcome;
use crate::media::Media;

const SECTORS: u64 = 32 << 10;

/// Prints a row for each kind of write, with what its checkpoints take included.
pub(crate) async fn run(dir: &Path) -> Outcome<()> {
    let media = Media::format(DiskFile::scratch(&dir.join("locks"), false)?, SECTORS, false).await?;
    let open = media.open(Budgets { cache: 64 << 20, pending: 64 << 20, gather: None }).await?;
    println!("| Writes | Shared locks for each |\n|---|--:|");
    for (sectors, depth) in [(32, 8), (1, 32), (1, 1)] {
        let (before, count) = (open.store.shared_locks(), SECTORS / sectors as u64);
        let write = |_| open.write(fastrand::u64(..count) * sectors as u64, sectors);
        stream::iter(0..count).map(write).buffer_unordered(depth).try_collect::<()>().await?;
        let locks = (open.store.shared_locks() - before) as f64 / count as f64;
        println!("| {}K, depth {depth} | {locks:.1} |", 4 * sectors);
    }
    open.close().await
}
