//! The disk's label: some bytes from the broker, kept under the anchored root.
//!
//! They lie in a volume of their own, twice, and one copy is whole whenever the other is being replaced. The two
//! take turns in runs of one transfer, so that a small label needs a single set.
//!
//! ```text
//! sector = stamp:u64 length:u64 part        the stamp is the journal's position, which no other copy has had
//! ```

use std::sync::Arc;

use hazel_buf::Buf;
use hazel_core::{
    IoError, KeyId, MAX_TRANSFER, Protection, SECTOR_SIZE, Seal, SealedDevice, Version, VolumeId,
};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use crate::format::Keys;
use crate::{Anchor, Disk, Store, Volume, VolumeSpec};

/// The catalog gives this ID to no volume.
pub(crate) const LABEL: VolumeSpec =
    VolumeSpec { id: VolumeId::from_bytes([0; 16]), sectors: 1 << 16, protection: Protection::Freshness };
const PART: usize = SECTOR_SIZE - size_of::<[U64; 2]>();
const RUN: usize = MAX_TRANSFER * PART;

/// What a disk holds as its label.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoredLabel {
    /// Empty if it has none, or both copies are damaged.
    pub bytes: Vec<u8>,
    /// Whether only one copy has them, so that they should be written again.
    pub is_degraded: bool,
}

fn first_sector(copy: u64, run: usize) -> u64 {
    (2 * run as u64 + copy) * MAX_TRANSFER as u64
}

pub(crate) async fn read<D: Disk, A: Anchor>(store: &Arc<Store<D, A>>) -> Result<StoredLabel, IoError> {
    let Some(volume) = store.volume(LABEL.id) else { return Ok(StoredLabel::default()) };
    let copies =
        [read_copy(&store.media.keys, &volume, 0).await?, read_copy(&store.media.keys, &volume, 1).await?];
    let is_degraded =
        copies[0].as_ref().map(|(_, bytes)| bytes) != copies[1].as_ref().map(|(_, bytes)| bytes);
    let (_, bytes) = copies.into_iter().max().flatten().unwrap_or_default();
    Ok(StoredLabel { bytes, is_degraded })
}

pub(crate) async fn write<D: Disk, A: Anchor>(store: &Arc<Store<D, A>>, bytes: &[u8]) -> Result<(), IoError> {
    store.provide(&[LABEL]).await?;
    let volume = store.volume(LABEL.id).ok_or(IoError::NoSpace)?;
    let stamp = async |copy| {
        Ok::<_, IoError>(read_copy(&store.media.keys, &volume, copy).await?.map(|(stamp, _)| stamp))
    };
    let older = u64::from(stamp(1).await? < stamp(0).await?);
    for copy in [older, 1 - older] {
        let head = [store.journal.next(), bytes.len() as u64].map(U64::new);
        for (run, bytes) in bytes.chunks(RUN).enumerate() {
            let mut data = Buf::zeroed(bytes.len().div_ceil(PART) * SECTOR_SIZE);
            let (first, mut seals) = (first_sector(copy, run), Vec::new());
            for ((number, sector), part) in
                (first..).zip(data.chunks_mut(SECTOR_SIZE)).zip(bytes.chunks(PART))
            {
                sector[..SECTOR_SIZE - PART].copy_from_slice(head.as_bytes());
                sector[SECTOR_SIZE - PART..][..part.len()].copy_from_slice(part);
                seals.push(label_seal(&store.media.keys, number, head[0].get(), sector));
            }
            volume.write(first, data.freeze(), &seals).await?;
        }
        volume.flush().await?;
    }
    volume.deallocate(first_sector(0, bytes.len().div_ceil(RUN))..LABEL.sectors).await
}

/// The store proves a sector's version fresh, and this ties its bytes to that, as a gateway's cipher would.
fn label_seal(keys: &Keys, number: u64, stamp: u64, sector: &[u8]) -> Seal {
    let [low, high]: [u32; 2] = [stamp, stamp >> 32].map(|half| (half & 0xffff_ffff) as u32);
    let version = Version { generation: 0, key_id: KeyId(high), counter: low.into() };
    Seal::new(version, keys.label.mac(&[&number.to_le_bytes(), sector].concat()))
}

/// One copy with its stamp, if it is whole.
async fn read_copy<D: Disk, A: Anchor>(
    keys: &Keys,
    volume: &Volume<D, A>,
    copy: u64,
) -> Result<Option<(u64, Vec<u8>)>, IoError> {
    let (mut bytes, mut wanted) = (Vec::new(), None::<[U64; 2]>);
    for run in 0.. {
        let (first, mut seals) = (first_sector(copy, run), [Seal::LOST; MAX_TRANSFER]);
        let data = match volume.read(first, &mut seals).await {
            Err(IoError::Damaged { .. } | IoError::OutOfRange) => break,
            read => read?,
        };
        for ((number, sector), seal) in (first..).zip(data.chunks(SECTOR_SIZE)).zip(seals) {
            let Ok((head @ [stamp, len], part)) = <[U64; 2]>::read_from_prefix(sector) else {
                return Ok(None);
            };
            if seal != label_seal(keys, number, stamp.get(), sector) || *wanted.get_or_insert(head) != head {
                return Ok(None);
            }
            bytes.extend(part);
            if let Some(len) = usize::try_from(len.get()).ok().filter(|&len| len <= bytes.len()) {
                bytes.truncate(len);
                return Ok(Some((stamp.get(), bytes)));
            }
        }
    }
    Ok(None)
}
