//! Keeps a disk's label as the broker wants it. The server cannot read it, and only carries it to and fro.
//!
//! ```text
//! stored = head_length:u32 head body
//! ```

use std::collections::BTreeSet;
use std::sync::Arc;

use hazel_catalog::{Label, View};
use hazel_control::{BrokerError, CatalogWatcher, LabelCheck};
use hazel_core::{IoError, VolumeId};
use hazel_store::StoredLabel;

use crate::Supervisor;
use crate::anchor_file::AnchorFile;
use crate::disk_file::DiskFile;

/// A catalog that keeps changing could otherwise hold the label's lock for ever.
const ROUNDS: usize = 8;

#[derive(Default)]
pub(crate) struct Labeller {
    /// Held during an exchange with the broker. It has the head of the disk's label, unless that has to be read.
    head: tokio::sync::Mutex<Option<Vec<u8>>>,
    settled: parking_lot::Mutex<Settled>,
}

/// The parts of a disk that its label depends on.
pub(crate) struct LabelledDisk<'a> {
    pub(crate) id: hazel_core::DeviceId,
    pub(crate) supervisor: &'a Supervisor<DiskFile, AnchorFile>,
    pub(crate) anchor: &'a AnchorFile,
}

/// What the last exchange that went to its end has established.
#[derive(Clone, Default)]
struct Settled {
    head: Vec<u8>,
    /// The revision of a view whose catalog the label is no older than.
    revision: Option<u64>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum LabelError {
    #[error(transparent)]
    Broker(#[from] BrokerError),
    #[error("cannot keep the disk's label: {0}")]
    Disk(#[from] IoError),
}

fn encode(Label { head, body }: &Label) -> Result<Vec<u8>, IoError> {
    let len = u32::try_from(head.len()).map_err(|_| IoError::OutOfRange)?;
    Ok([&len.to_le_bytes()[..], head, body].concat())
}

fn decode(bytes: &[u8]) -> Option<Label> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (head, body) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
    Some(Label { head: head.into(), body: body.into() })
}

fn ids(view: &View) -> impl Iterator<Item = VolumeId> {
    view.volumes.iter().map(|volume| volume.id)
}

impl Labeller {
    /// Whether the broker's catalog has all that the label says. It does not wait for a new label, which may be large.
    pub(crate) async fn is_known_to_broker(
        &self,
        device: &LabelledDisk<'_>,
        watcher: &CatalogWatcher,
    ) -> bool {
        let Settled { head, revision } = self.settled.lock().clone();
        revision.is_some()
            && (revision == watcher.view().map(|view| view.revision)
                || watcher.broker().knows_label(device.id, head).await == Ok(true))
    }

    /// Whether the broker had seen the label by the time of this view, and has learnt nothing from it since.
    pub(crate) fn is_settled_for(&self, view: &View, watcher: &CatalogWatcher) -> bool {
        let revisions = [self.settled.lock().revision, watcher.view().map(|view| view.revision)];
        revisions == [Some(view.revision); 2]
    }

    /// Has the broker learn from the label or replace it, and returns volumes that are now sure to be in it.
    pub(crate) async fn update(
        &self,
        device: &LabelledDisk<'_>,
        watcher: &CatalogWatcher,
    ) -> Result<BTreeSet<VolumeId>, LabelError> {
        let mut head = self.head.lock().await;
        let before: Arc<View> = watcher.view().unwrap_or_default();
        if self.settled.lock().revision == Some(before.revision) {
            return Ok(ids(&before).collect());
        }
        let exchanged = Self::exchange(&mut head, device, watcher).await;
        let revision = exchanged.is_ok().then_some(before.revision);
        *self.settled.lock() = Settled { head: head.clone().unwrap_or_default(), revision };
        exchanged?;
        // The label may have shown the broker that some were deleted.
        let after: BTreeSet<_> = ids(&*watcher.refresh().await?).collect();
        Ok(ids(&before).filter(|id| after.contains(id)).collect())
    }

    async fn exchange(
        known_head: &mut Option<Vec<u8>>,
        device: &LabelledDisk<'_>,
        watcher: &CatalogWatcher,
    ) -> Result<(), LabelError> {
        let store = device.supervisor.store().ok_or(IoError::Unavailable)?;
        let mut is_whole_wanted = false;
        for _ in 0..ROUNDS {
            let shown = match known_head.clone().filter(|_| !is_whole_wanted) {
                Some(head) => Label { head, body: Vec::new() },
                None => {
                    let StoredLabel { bytes, is_degraded } = store.label().await?;
                    if is_degraded && !bytes.is_empty() && device.anchor.is_witnessed() {
                        store.set_label(&bytes).await?;
                    }
                    let label = decode(&bytes).unwrap_or_default();
                    *known_head = Some(label.head.clone());
                    Label { body: if is_whole_wanted { label.body } else { Vec::new() }, ..label }
                }
            };
            let check = watcher.broker().check_label(device.id, shown, store.volume_ids()).await?;
            is_whole_wanted = check == LabelCheck::WantsBody;
            match check {
                LabelCheck::Current => return Ok(()),
                LabelCheck::WantsBody | LabelCheck::Again => {}
                // A copy that may be old is left as it is.
                LabelCheck::Replace(_) if !device.anchor.is_witnessed() => break,
                LabelCheck::Replace(label) => {
                    *known_head = None;
                    store.set_label(&encode(&label)?).await?;
                    *known_head = Some(label.head);
                    // Only a new key or a new list of copies needs the broker to hear that it has arrived.
                    let view = watcher.view().unwrap_or_default();
                    if view.volumes.iter().all(|volume| !volume.awaits_label_of(device.id)) {
                        return Ok(());
                    }
                }
            }
        }
        Err(IoError::Unavailable.into())
    }
}
