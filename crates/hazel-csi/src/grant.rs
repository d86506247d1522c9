//! What the controller hands a node so that it can connect to one volume.
//!
//! Kubernetes keeps that where many can read it. So each node has a key pair, whose public half is in its ID, and the TLS key
//! is encrypted to that.

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use base16ct::lower::{decode_vec, encode_string};
use hazel_catalog::Refusal;
use hazel_core::Key;
use hazel_nvmf::{Nqn, Psk};
use hazel_trust::{Envelope, agreement};
use uuid::Uuid;

/// An ID may have 256 bytes.
const MAX_NAME_LEN: usize = 128;

/// `NAME/PUBLIC_KEY`. The name is only for people.
pub(crate) struct NodeId {
    name: String,
    public_key: Vec<u8>,
}

impl NodeId {
    pub(crate) fn new(name: &str, private: &Key) -> Self {
        Self {
            name: name[..name.floor_char_boundary(MAX_NAME_LEN)].into(),
            public_key: agreement::public_half(private),
        }
    }

    pub(crate) fn host_id(&self) -> Uuid {
        uuid_of(&self.public_key)
    }

    pub(crate) fn host(&self) -> Nqn {
        Nqn::from_uuid(self.host_id())
    }
}

/// One that follows from these bytes, and reveals nothing of them.
pub(crate) fn uuid_of(bytes: &[u8]) -> Uuid {
    let hash = blake3::derive_key("hazel-csi uuid", bytes);
    uuid::Builder::from_custom_bytes(*hash.first_chunk().expect("a hash is longer")).into_uuid()
}

impl FromStr for NodeId {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let parse = |(name, key): (&str, &str)| {
            Some(Self { name: name.into(), public_key: decode_vec(key).ok().filter(|it| it.len() == 32)? })
        };
        text.rsplit_once('/')
            .and_then(parse)
            .ok_or_else(|| Refusal::not_found(format!("there is no node {text:?}")))
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.name, encode_string(&self.public_key))
    }
}

pub(crate) struct Grant {
    /// The active gateway's first.
    pub(crate) portals: Vec<SocketAddr>,
    pub(crate) psk: Psk,
}

fn envelope(key: &Key) -> Envelope<'_> {
    Envelope::new(b"HAZELCSI", "node's key", key)
}

/// It depends on the subsystem, so that one volume's grant cannot pass for another's.
fn wrapping_key(shared: &Key, sender: &[u8], node: &[u8], subsystem: &Nqn) -> Key {
    shared.derive(&[sender, node, subsystem.as_str().as_bytes()])
}

impl Grant {
    /// As a publish context.
    pub(crate) fn seal(&self, node: &NodeId, subsystem: &Nqn) -> Result<HashMap<String, String>, Refusal> {
        let private = Key::random();
        let sender = agreement::public_half(&private);
        let shared = agreement::shared_secret(&private, &node.public_key)
            .ok_or_else(|| Refusal::invalid("the node's ID holds no usable key"))?;
        let key = wrapping_key(&shared, &sender, &node.public_key, subsystem);
        let fields = [
            ("portals", Vec::from_iter(self.portals.iter().map(SocketAddr::to_string)).join(",")),
            ("sender", encode_string(&sender)),
            ("sealedKey", encode_string(&envelope(&key).seal(self.psk.expose().as_bytes()))),
        ];
        Ok(fields.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }

    pub(crate) fn open(
        context: &HashMap<String, String>,
        private: &Key,
        subsystem: &Nqn,
    ) -> Result<Self, Refusal> {
        let open = || {
            let portals =
                context.get("portals")?.split(',').map(|it| it.parse().ok()).collect::<Option<_>>()?;
            let [sender, sealed] = ["sender", "sealedKey"].map(|name| decode_vec(context.get(name)?).ok());
            let (sender, node) = (sender?, agreement::public_half(private));
            let key = wrapping_key(&agreement::shared_secret(private, &sender)?, &sender, &node, subsystem);
            let psk = envelope(&key).open(&sealed?, |line| str::from_utf8(line).ok()?.parse().ok()).ok()?;
            Some(Self { portals, psk })
        };
        open().ok_or_else(|| {
            Refusal::in_use("the volume is not published to this node, or the node has lost its key since")
        })
    }
}

#[cfg(test)]
mod tests {
    use hazel_nvmf::{Credentials, Secret, TlsKey};

    use super::*;

    #[test]
    fn a_grant_opens_only_on_its_node_and_for_its_volume() {
        let (own, other) = (Key::random(), Key::random());
        let node: NodeId = NodeId::new(&"ä/".repeat(200), &own).to_string().parse().unwrap();
        assert!(node.to_string().len() <= 256);
        let [volume, another] = [1, 2].map(|number| Nqn::from_uuid(Uuid::from_u128(number)));
        let credentials = Credentials::new(Secret::random(), Secret::random()).unwrap();
        let portals = ["192.0.2.1:4420", "[2001:db8::1]:4420"].map(|it| it.parse().unwrap()).into();
        let grant = Grant { portals, psk: TlsKey::of(&credentials).psk(&node.host(), &volume) };
        let context = grant.seal(&node, &volume).unwrap();
        assert!(!format!("{context:?}").contains(&encode_string(b"NVMeTLSkey")));

        let opened = Grant::open(&context, &own, &volume).unwrap();
        assert_eq!((opened.portals, opened.psk.expose()), (grant.portals, grant.psk.expose()));
        assert!(
            Grant::open(&context, &other, &volume).is_err() && Grant::open(&context, &own, &another).is_err()
        );
    }
}
