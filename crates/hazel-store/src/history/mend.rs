//! Puts a snapshot's damaged sectors right, with the same ciphertext from another disk.
//!
//! A snapshot's tree never changes, so each goes back into its own block. That also mends the relatives which share it.

use hazel_buf::SharedBuf;
use hazel_core::{IoError, Layout, Seal};

use super::pages;
use crate::format::geometry::Piece;
use crate::format::set_sector::{Entry, checksum};
use crate::format::stamp;
use crate::media::bytes;
use crate::volume::VolumeState;
use crate::{Anchor, Disk, Store};

/// It refuses anything but what the snapshot's entries describe.
pub(crate) async fn mend<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    snapshot: &VolumeState,
    piece: &Piece,
    data: &SharedBuf,
    seals: &[Seal],
) -> Result<(), IoError> {
    let (media, loaded) = (&store.media, pages::load(store, snapshot).await?);
    let entries = store.map.entries(media, piece).await;
    drop(loaded);
    // The snapshot cannot be deleted meanwhile, so its blocks stay its own.
    let _no_checkpoint = store.tree.lock().await;
    media.health.check()?;
    snapshot.check_open()?;
    for (index, (entry, seal)) in entries.iter().zip(seals).enumerate() {
        let sector = data.slice(bytes(index..index + 1));
        let sum = checksum(seal, &sector);
        let (is_same, metadata) = match media.layout() {
            Layout::Plain => (entry.seal == *seal && entry.checksum().is_none_or(|it| it == sum), None),
            Layout::Inline => {
                (entry.seal.untagged() == seal.untagged(), Some(stamp::encode(*seal, sum, [0; _])))
            }
        };
        let block = Entry::data_block(entry).filter(|_| is_same).ok_or(IoError::WriteFailed)?;
        media.check_change(media.disk.write(block, &[sector], metadata.as_slice()).await).await?;
    }
    Ok(store.flusher.round(media).await.flush().await?)
}
