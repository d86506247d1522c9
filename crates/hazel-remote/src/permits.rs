//! Who may use a disk's volumes, as last heard, for a start at which the broker is away.
//!
//! It is a file beside the anchor, and counts only while the anchor has its digest. So one that is old, damaged or
//! missing lets nobody in.

use std::path::PathBuf;

use hazel_catalog::View;
use hazel_core::DeviceId;
use hazel_service::files;

use crate::DiskPaths;
use crate::anchor_file::{AnchorFile, Digest};

const MAX_LEN: usize = 64 << 20;

fn digest(bytes: &[u8]) -> Digest {
    let mut digest = Digest::default();
    blake3::Hasher::new().update(bytes).finalize_xof().fill(&mut digest);
    digest
}

pub(crate) struct Permits {
    path: PathBuf,
    device: DeviceId,
    anchor: AnchorFile,
    /// What an earlier run had heard.
    pub(crate) at_start: Option<View>,
}

impl Permits {
    pub(crate) fn load(place: &DiskPaths, device: DeviceId, anchor: AnchorFile) -> Self {
        let path = place.anchor.with_added_extension("permits");
        let bytes = files::read_secret(&path, MAX_LEN).ok();
        let vouched = bytes.filter(|bytes| digest(bytes) == anchor.condition().permits);
        Self { at_start: vouched.and_then(|bytes| hazel_control::decode_view(&bytes)), path, device, anchor }
    }

    pub(crate) async fn save(&self, view: &View) {
        let used =
            view.volumes.iter().filter(|it| it.placement.uses(self.device) && !it.attachments.is_empty());
        let (trust, tenants, volumes) = (view.trust.clone(), view.tenants.clone(), used.cloned().collect());
        let bytes = hazel_control::encode_view(View { trust, tenants, volumes, ..View::default() });
        let digest = digest(&bytes);
        if digest == self.anchor.condition().permits
            && files::read_secret(&self.path, MAX_LEN).is_ok_and(|old| *old == bytes)
        {
            return;
        }
        // The anchor goes first, so that the old file stops counting even if there is no room for the new one.
        if let Err(error) = self.anchor.note(|condition| condition.permits = digest).await {
            tracing::error!(%error, "cannot record in the anchor who may use the disk");
        }
        if let Err(error) = files::put(&self.path, &bytes, 0o600) {
            tracing::warn!(%error, "after a restart, gateways will have to wait for the broker");
        }
    }
}
