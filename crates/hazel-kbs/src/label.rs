//! A disk's label: the catalog's records for that disk, so that they outlive the broker's store. No I/O.
//!
//! Head and body are JSON in envelopes, under a key that every catalog and backup of the deployment has and no
//! server does. So nobody else can read or forge them. The volumes' keys are [sealed](SealedKeys) once more.

use hazel_control::{Envelope, Label, SecretBuffer};
use hazel_core::{DeviceId, Key};
use serde::{Deserialize, Serialize};

use crate::catalog::{Catalog, Edition, Records};
use crate::sealed_keys::{Recipients, SealedKeys};

/// The little that a server shows each time.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Head {
    device: DeviceId,
    /// The catalog that it was made from.
    pub(crate) edition: Edition,
    pub(crate) recipients: Recipients,
    /// A hash of what it says, which tells whether a new label would say anything else.
    meaning: [u8; 32],
    body: [u8; 32],
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Body {
    pub(crate) records: Records,
    /// Those that the broker has, and any from earlier labels that it has not been able to open.
    pub(crate) keys: Vec<SealedKeys>,
}

fn head_envelope(key: &Key) -> Envelope<'_> {
    Envelope::new(b"HAZELLBH", "deployment's key", key)
}

fn body_envelope(key: &Key) -> Envelope<'_> {
    Envelope::new(b"HAZELLBB", "deployment's key", key)
}

impl Head {
    pub(crate) fn open(key: &Key, device: DeviceId, label: &Label) -> Option<Self> {
        let head = head_envelope(key).open(&label.head, |text| serde_json::from_slice::<Self>(text).ok());
        head.ok().filter(|head| head.device == device)
    }

    pub(crate) fn open_body(&self, key: &Key, label: &Label) -> Option<Body> {
        let sealed = Some(&label.body).filter(|body| blake3::hash(body) == self.body)?;
        body_envelope(key).open(sealed, |text| serde_json::from_slice(text).ok()).ok()
    }
}

/// The label that a device should have, unless the one with this `head` says the same.
pub(crate) fn issue(
    catalog: &Catalog,
    device: DeviceId,
    recipients: Recipients,
    head: Option<&Head>,
) -> Option<Label> {
    let (records, keys, carried) =
        (catalog.records(Some(device)), catalog.keyring(Some(device)), catalog.unopened(device));
    let meaning =
        blake3::hash(&SecretBuffer::json(&(&records, Vec::from_iter(keys.keys()), carried, &recipients)))
            .into();
    if head.is_some_and(|head| head.meaning == meaning) {
        return None;
    }
    let key = catalog.label_key();
    let keys = SealedKeys::seal(&keys, &recipients).into_iter().chain(carried.iter().cloned()).collect();
    let body = body_envelope(&key).seal(&SecretBuffer::json(&Body { records, keys }));
    let head =
        Head { device, edition: catalog.edition(), recipients, meaning, body: blake3::hash(&body).into() };
    Some(Label { head: head_envelope(&key).seal(&SecretBuffer::json(&head)), body })
}
