//! A catalog with two of everything, so that each test can try the wrong one too.

mod attachments;
mod copies;
mod imports;
mod keys;
mod members;
mod permissions;
mod recovery;
mod snapshots;
mod stored;
mod views;
mod volumes;

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::SystemTime;

use hazel_core::{Protection, VolumeKeys};
use hazel_hosts::{Credentials, HostRule, Secret as HostSecret};
use hazel_trust::{Fingerprint, Peer, PrivateKey, Role, Subject, Trust};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::*;
use crate::{Attachment, Change, KeyState, Limits, Placement, Settings, View, ViewUpdate};

const DISKS: [DeviceId; 2] = [DeviceId::from_bytes([1; 16]), DeviceId::from_bytes([2; 16])];
/// On the first disk, and not attached.
const ALICES: VolumeId = VolumeId::from_bytes([3; 16]);
/// On the second disk, and attached to `gateway2`.
const BOBS: VolumeId = VolumeId::from_bytes([4; 16]);
const NEW: VolumeId = VolumeId::from_bytes([5; 16]);

/// All but `stranger` are enrolled under these names.
static PEERS: LazyLock<BTreeMap<&str, Peer>> = LazyLock::new(|| {
    use Role::{Admin, Kbs, Local, Remote, Tenant};
    let roles = [
        ("kbs", Kbs),
        ("admin", Admin),
        ("gateway1", Local),
        ("gateway2", Local),
        ("server1", Remote),
        ("server2", Remote),
        ("alice", Tenant),
        ("bob", Tenant),
        ("stranger", Remote),
    ];
    roles.map(|(name, role)| (name, peer(&PrivateKey::random(), role))).into()
});

fn peer(key: &PrivateKey, role: Role) -> Peer {
    let subject = Subject { key: key.public(), role, attestation_key: None };
    let certificate = Authority::random().certify(&subject, SystemTime::now()).unwrap();
    Peer::of(&CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap(), &[0; _], None).unwrap()
}

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

fn key(who: &str) -> Fingerprint {
    PEERS[who].key()
}

fn machine(who: &str) -> Machine {
    Machine {
        name: name(who),
        role: PEERS[who].role(),
        key: key(who),
        attestation_key: None,
        revoked: false,
        address: None,
    }
}

fn create_tenant(called: &str, key: Fingerprint) -> Change {
    Change::CreateTenant { name: name(called), key, limits: Limits::default() }
}

fn create_as(id: VolumeId, called: &str, size: u64, settings: Settings, disks: &[&str]) -> Change {
    Change::CreateVolume {
        copies: 1,
        id,
        name: name(called),
        size,
        settings,
        disks: disks.iter().copied().map(name).collect(),
    }
}

fn create(id: VolumeId, called: &str, disks: &[&str]) -> Change {
    create_as(id, called, 1 << 30, Settings::default(), disks)
}

fn attach(volume: VolumeId, gateway: &str, shared: bool, takeover: bool) -> Change {
    Change::Attach { volume, attachment: Attachment::new(key(gateway), shared, Vec::new()), takeover }
}

fn set_host(volume: VolumeId, number: usize, rule: Option<HostRule>) -> Change {
    Change::SetHost { volume, host: format!("nqn.{number}").parse().unwrap(), rule }
}

fn authenticated() -> Option<HostRule> {
    Some(HostRule::Authenticated(Credentials::new(HostSecret::random(), HostSecret::random()).unwrap()))
}

/// No gateway of these tests passes it.
fn needs_a_tpm() -> Change {
    let policy = serde_json::json!({ "local": [{ "kind": "tpm", "pcrs": { "7": "00".repeat(32) } }] });
    Change::SetPolicy { policy: serde_json::from_value(policy).unwrap() }
}

#[track_caller]
fn assert_refuses<T>(outcome: Result<T, Refusal>, words: &str) {
    let refusal = outcome.err().expect("it was allowed");
    assert!(refusal.message.contains(words), "{refusal}");
}

impl Catalog {
    fn example() -> Self {
        let machines = ["kbs", "admin", "gateway1", "gateway2", "server1", "server2"].map(machine);
        let mut catalog = Self::new(Authority::random(), machines.into());
        for (tenant, server, id, volume) in
            [("alice", "server1", DISKS[0], ALICES), ("bob", "server2", DISKS[1], BOBS)]
        {
            catalog.must("admin", create_tenant(tenant, key(tenant)));
            catalog.must(server, Change::AddDevice { id, name: None });
            catalog.must(tenant, create(volume, "data", &[]));
            catalog.must(tenant, set_host(volume, 0, authenticated()));
        }
        catalog.must("bob", attach(BOBS, "gateway2", false, false));
        catalog
    }

    /// Like the broker, it throws the copy away after a refusal. Its disks label each new key at once.
    fn change(&mut self, who: &str, change: &Change) -> Result<(), Refusal> {
        let mut new = self.clone();
        new.apply(&self.admit(&PEERS[who])?, change)?;
        DISKS.into_iter().for_each(|disk| new.confirm_label(disk, &new.awaiting_label(disk)));
        *self = new;
        Ok(())
    }

    #[track_caller]
    fn must(&mut self, who: &str, change: Change) {
        assert_eq!(self.change(who, &change), Ok(()));
    }

    #[track_caller]
    fn must_not(&mut self, who: &str, change: Change, words: &str) {
        assert_refuses(self.change(who, &change), words);
    }

    fn seen_by(&self, who: &str) -> View {
        self.view(&self.admit(&PEERS[who]).unwrap())
    }

    fn released_to(&self, who: &str, volume: VolumeId) -> Result<VolumeKeys, Refusal> {
        Ok(self.keys_for(&self.admit(&PEERS[who])?, volume)?.1)
    }

    fn volume(&self, id: VolumeId) -> &Volume {
        self.volumes.iter().find(|volume| volume.id == id).unwrap()
    }

    fn attachment(&self, volume: VolumeId, gateway: &str) -> u64 {
        self.volume(volume).attachment_to(key(gateway)).unwrap().id
    }

    fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap()
    }

    fn stores(&self, secret: &impl Serialize) -> bool {
        str::from_utf8(&self.encode()).unwrap().contains(&serde_json::to_string(secret).unwrap())
    }
}
