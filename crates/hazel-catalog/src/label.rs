//! A disk's label: the catalog's records for that disk, so that they outlive the broker's store. No I/O.
//!
//! Head and body are JSON in envelopes, under a key that every catalog and backup of the deployment has and no
//! server does. So nobody else can read or forge them. The volumes' keys are [sealed](SealedKeys) once more.

use hazel_core::{DeviceId, Key};
use hazel_trust::{Envelope, SecretBuffer};
use serde::{Deserialize, Serialize};

use crate::catalog::{Catalog, Edition, Records};
use crate::sealed_keys::{Recipients, SealedKeys};

/// The catalog's records for one disk, which only brokers can read or make. It is empty for a disk that has none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Label {
    /// The part that tells whether it is up to date.
    pub head: Vec<u8>,
    /// The rest, which a server shows only when asked.
    pub body: Vec<u8>,
}

/// The little that a server shows each time.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Head {
    device: DeviceId,
    /// The catalog that it was made from.
    pub edition: Edition,
    /// The backups that can open its keys.
    pub recipients: Recipients,
    /// A hash of what it says, which tells whether a new label would say anything else.
    meaning: [u8; 32],
    body: [u8; 32],
}

/// The part of a label that the broker asks for only if it has news.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Body {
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
    /// Opens a label's head, if that is genuine and this device's.
    pub fn open(key: &Key, device: DeviceId, sealed: &[u8]) -> Option<Self> {
        let head = head_envelope(key).open(sealed, |text| serde_json::from_slice::<Self>(text).ok());
        head.ok().filter(|head| head.device == device)
    }

    /// Opens the body that this head vouches for.
    pub fn open_body(&self, key: &Key, label: &Label) -> Option<Body> {
        let sealed = Some(&label.body).filter(|body| blake3::hash(body) == self.body)?;
        body_envelope(key).open(sealed, |text| serde_json::from_slice(text).ok()).ok()
    }
}

/// The label that a device should have, unless the one with this `head` says the same.
pub fn issue(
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
