//! A checkpoint's part in taking snapshots: each keeps the tree that the checkpoint writes for its volume.

use std::sync::Arc;

use super::index::Index;
use super::tree::Tree;
use crate::snapshot_queue::Stage;
use crate::volume::VolumeState;
use crate::{Store, VolumeSpec};

/// Each snapshot's row, which stays closed until it is anchored, with its volume.
pub(super) struct NewSnapshots(Vec<(Arc<VolumeState>, Arc<VolumeState>)>);

impl NewSnapshots {
    /// Gives a row to each one that is wanted. Call this before the checkpoint freezes its changes.
    pub(super) fn list<D, A>(store: &Store<D, A>) -> Self {
        let mut listed = Vec::new();
        for (id, volume) in store.snapshots.wanted() {
            if volume.check_open().is_err() || store.table.open(id).is_some() {
                store.snapshots.remove(id);
                continue;
            }
            match store.table.list(
                store.media.geometry.layout,
                &store.allocator,
                &VolumeSpec { id, ..volume.spec() },
            ) {
                Some(snapshot) => listed.push((snapshot, volume)),
                None => store.snapshots.advance(id, &[Stage::Wanted], Stage::NoRoom),
            }
        }
        Self(listed)
    }

    /// Lets the volumes' writes go on.
    pub(super) fn note_frozen<D, A>(&self, store: &Store<D, A>) {
        self.0
            .iter()
            .for_each(|(snapshot, _)| store.snapshots.advance(snapshot.id, &[Stage::Wanted], Stage::Frozen));
    }

    /// Puts each between its volume and that one's parent, once the volumes' trees are written.
    pub(super) fn link(&self, tree: &Tree) {
        for (snapshot, volume) in &self.0 {
            snapshot.freeze(tree.indexes.get(&volume.number).map(Index::top).unwrap_or_default());
            snapshot.set_parent(volume.parent());
            volume.set_parent(Some(snapshot.number));
            volume.set_inherited(volume.allocated());
        }
    }

    pub(super) fn open<D, A>(self, store: &Store<D, A>) {
        for (snapshot, _) in self.0 {
            snapshot.open_as_listed();
            store.snapshots.remove(snapshot.id);
        }
    }
}
