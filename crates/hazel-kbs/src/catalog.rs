//! Tenants, their volumes and the secrets behind every key, and the stored form of these. No I/O.
//!
//! ```text
//! catalog    = count:u32 tenant*               in an envelope, whose version covers this grammar
//! tenant     = name secret[32] count:u32 volume*
//! volume     = id[16] device[16] size:u64 protection:u8 strict:u8 name current:u8 count:u32 generation*
//!              count:u32 host*
//! generation = number:u8 salt[32]
//! host       = name (0 | 1 | 2 name name)         denied, named, or with its own and the controller's secret
//! ```

use hazel_control::{Hosts, Volume};
use hazel_core::{DeviceId, Key, Protection, VolumeId, VolumeKeys};
use hazel_nvmf::target::HostRule;
use hazel_nvmf::{Credentials, Nqn};
use zeroize::Zeroizing;

use crate::codec::{Reader, Writer};

/// Over all volumes. That many fit in one of the broker's answers.
const MAX_HOSTS: usize = 8192;

/// Why a catalog cannot take a change.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CatalogError {
    /// A tenant or volume cannot have this name.
    #[error("the name {0:?} must have 1 to 255 bytes and no control characters")]
    BadName(String),
    /// A change names a volume that it does not have.
    #[error("there is no volume {0}")]
    UnknownVolume(VolumeId),
    /// It has no room for another host.
    #[error("it lists {MAX_HOSTS} hosts already, which is the limit")]
    TooManyHosts,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Catalog {
    tenants: Vec<Tenant>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Tenant {
    name: String,
    secret: Key,
    volumes: Vec<SaltedVolume>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct SaltedVolume {
    volume: Volume,
    /// The random part of each generation's key. Salts are numbered and guarded just like keys.
    salts: VolumeKeys,
    hosts: Hosts,
}

impl Catalog {
    /// One tenant with one volume, under new secrets.
    pub(crate) fn generate(tenant: &str, volume: &Volume) -> Result<Self, CatalogError> {
        for name in [tenant, &volume.name] {
            if !(1..=usize::from(u8::MAX)).contains(&name.len()) || name.contains(char::is_control) {
                return Err(CatalogError::BadName(name.into()));
            }
        }
        let salts = VolumeKeys::new(0, vec![(0, Key::random())]).expect("generation 0 is there");
        let volumes = vec![SaltedVolume { volume: volume.clone(), salts, hosts: Hosts::new() }];
        Ok(Self { tenants: vec![Tenant { name: tenant.into(), secret: Key::random(), volumes }] })
    }

    fn salted(&self) -> impl Iterator<Item = &SaltedVolume> {
        self.tenants.iter().flat_map(|tenant| &tenant.volumes)
    }

    pub(crate) fn volumes(&self) -> impl Iterator<Item = &Volume> {
        self.salted().map(|salted| &salted.volume)
    }

    pub(crate) fn hosts(&self) -> impl Iterator<Item = (VolumeId, &Hosts)> {
        self.salted().map(|salted| (salted.volume.id, &salted.hosts))
    }

    pub(crate) fn set_host(
        &mut self,
        id: VolumeId,
        host: Nqn,
        rule: Option<HostRule>,
    ) -> Result<(), CatalogError> {
        let is_full = self.hosts().map(|(_, hosts)| hosts.len()).sum::<usize>() >= MAX_HOSTS;
        let mut volumes = self.tenants.iter_mut().flat_map(|tenant| &mut tenant.volumes);
        let hosts = &mut volumes.find(|it| it.volume.id == id).ok_or(CatalogError::UnknownVolume(id))?.hosts;
        match rule {
            Some(_) if is_full && !hosts.contains_key(&host) => return Err(CatalogError::TooManyHosts),
            Some(rule) => hosts.insert(host, rule),
            None => hosts.remove(&host),
        };
        Ok(())
    }

    pub(crate) fn keys(&self, id: VolumeId) -> Option<VolumeKeys> {
        self.tenants.iter().find_map(|tenant| {
            let SaltedVolume { volume, salts, .. } =
                tenant.volumes.iter().find(|salted| salted.volume.id == id)?;
            let device_key = tenant.secret.for_device(volume.device);
            let keys =
                salts.generations().iter().map(|(number, salt)| (*number, device_key.for_volume(id, salt)));
            VolumeKeys::new(salts.current(), keys.collect())
        })
    }

    /// It comes from the first tenant on the device.
    pub(crate) fn anchor_secret(&self, device: DeviceId) -> Option<Key> {
        let owner = self
            .tenants
            .iter()
            .find(|tenant| tenant.volumes.iter().any(|salted| salted.volume.device == device))?;
        Some(owner.secret.for_device(device).derive(&[b"hazel anchor"]))
    }

    /// A name for each volume's each key, from which nothing follows about it.
    pub(crate) fn fingerprints(&self) -> impl Iterator<Item = (VolumeId, String)> {
        self.salted().flat_map(|SaltedVolume { volume, salts, .. }| {
            salts.generations().iter().map(|(_, salt)| {
                (
                    volume.id,
                    base16ct::lower::encode_string(&salt.derive(&[b"hazel fingerprint"]).expose()[..16]),
                )
            })
        })
    }

    pub(crate) fn encode(&self) -> Zeroizing<Vec<u8>> {
        let mut out = Writer::default();
        out.catalog(self);
        out.0
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut input = Reader(bytes);
        input.catalog().filter(|_| input.0.is_empty())
    }
}

impl Writer {
    pub(crate) fn catalog(&mut self, catalog: &Catalog) {
        self.list(catalog.tenants.iter(), Self::tenant);
    }

    fn tenant(&mut self, tenant: &Tenant) {
        self.name(&tenant.name);
        self.bytes(tenant.secret.expose());
        self.list(tenant.volumes.iter(), Self::volume);
    }

    fn volume(&mut self, SaltedVolume { volume, salts, hosts }: &SaltedVolume) {
        self.bytes(&volume.id.to_bytes());
        self.bytes(&volume.device.to_bytes());
        self.bytes(&volume.size.to_le_bytes());
        self.bytes(&[volume.protection.code(), volume.strict.into()]);
        self.name(&volume.name);
        self.bytes(&[salts.current()]);
        self.list(salts.generations().iter(), |out, (number, salt)| {
            out.bytes(&[*number]);
            out.bytes(salt.expose());
        });
        self.list(hosts.iter(), Self::host);
    }

    fn host(&mut self, (name, rule): (&Nqn, &HostRule)) {
        self.name(name.as_str());
        match rule {
            HostRule::Denied => self.bytes(&[0]),
            HostRule::Named => self.bytes(&[1]),
            HostRule::Authenticated(credentials) => {
                self.bytes(&[2]);
                self.name(&credentials.host().expose());
                self.name(&credentials.controller().expose());
            }
        }
    }
}

impl Reader<'_> {
    pub(crate) fn catalog(&mut self) -> Option<Catalog> {
        self.list(Self::tenant).map(|tenants| Catalog { tenants })
    }

    fn tenant(&mut self) -> Option<Tenant> {
        Some(Tenant {
            name: self.name()?.into(),
            secret: Key::from_bytes(self.array()?),
            volumes: self.list(Self::volume)?,
        })
    }

    fn volume(&mut self) -> Option<SaltedVolume> {
        let volume = Volume {
            id: VolumeId::from_bytes(*self.array()?),
            device: DeviceId::from_bytes(*self.array()?),
            size: u64::from_le_bytes(*self.array()?),
            protection: Protection::from_code(self.u8()?)?,
            strict: self.u8()? != 0,
            name: self.name()?.into(),
        };
        let current = self.u8()?;
        let salts = self.list(|input| Some((input.u8()?, Key::from_bytes(input.array()?))))?;
        let hosts = self.list(Self::host)?.into_iter().collect();
        Some(SaltedVolume { volume, salts: VolumeKeys::new(current, salts)?, hosts })
    }

    fn host(&mut self) -> Option<(Nqn, HostRule)> {
        let name = self.name()?.parse().ok()?;
        let rule = match self.u8()? {
            0 => HostRule::Denied,
            1 => HostRule::Named,
            2 => HostRule::Authenticated(
                Credentials::new(self.name()?.parse().ok()?, self.name()?.parse().ok()?).ok()?,
            ),
            _ => return None,
        };
        Some((name, rule))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn volume() -> Volume {
        Volume {
            id: VolumeId::from_bytes([3; 16]),
            name: "vol".into(),
            device: DeviceId::from_bytes([2; 16]),
            size: 1 << 30,
            protection: Protection::Integrity,
            strict: true,
        }
    }

    /// Spelt out from the grammar, since stored data depends on it.
    fn stored_body() -> Vec<u8> {
        let parts: [&[u8]; 10] = [
            b"\x01\0\0\0\x02me",
            &[1; 32],
            b"\x01\0\0\0",
            &[3; 16],
            &[2; 16],
            b"\0\0\0\x40\0\0\0\0\x02\x01\x03vol\x05\x01\0\0\0\x05",
            &[4; 32],
            b"\x03\0\0\0\x05nqn.a\x00\x05nqn.b\x01\x05nqn.c\x02",
            b"\x3bDHHC-1:00:ERERERERERERERERERERERERERERERERERERERERERHYIEm8:",
            b"\x3bDHHC-1:00:IiIiIiIiIiIiIiIiIiIiIiIiIiIiIiIiIiIiIiIiIiIGuf2I:",
        ];
        parts.concat()
    }

    #[test]
    fn the_stored_form_and_its_keys_are_fixed() {
        let stored = stored_body();
        let catalog = Catalog::decode(&stored).unwrap();
        assert_eq!(*catalog.encode(), stored);
        assert!(catalog.volumes().eq([&volume()]));
        let key = Key::from_bytes(&[1; 32]).derive(&[&[2; 16]]).derive(&[&[3; 16], &[4; 32]]);
        assert_eq!(catalog.keys(volume().id), VolumeKeys::new(5, vec![(5, key)]));
        assert_eq!(catalog.keys(VolumeId::random()), None);
        let rules =
            catalog.hosts().flat_map(|(_, hosts)| hosts).map(|(name, rule)| (name.as_str(), rule.name()));
        assert!(rules.eq([("nqn.a", "denied"), ("nqn.b", "named"), ("nqn.c", "authenticated")]));
    }

    #[test]
    fn a_full_list_takes_changes_but_no_new_host() {
        let mut catalog = Catalog::generate("me", &volume()).unwrap();
        let mut set =
            |number, rule| catalog.set_host(volume().id, format!("nqn.{number}").parse().unwrap(), rule);
        (0..MAX_HOSTS).for_each(|number| set(number, Some(HostRule::Named)).unwrap());
        assert_eq!(set(MAX_HOSTS, Some(HostRule::Named)), Err(CatalogError::TooManyHosts));
        assert_eq!(
            [set(0, Some(HostRule::Denied)), set(1, None), set(MAX_HOSTS, Some(HostRule::Named))],
            [const { Ok(()) }; 3]
        );
    }

    #[test]
    fn every_catalog_has_secrets_of_its_own() {
        let [first, second] = [(); 2].map(|()| Catalog::generate("me", &volume()).unwrap().tenants.remove(0));
        assert_ne!(first.secret, second.secret);
        assert_ne!(first.volumes[0].salts, second.volumes[0].salts);
    }

    #[test]
    fn a_wrong_length_or_count_is_refused() {
        let mut body = stored_body();
        (0..body.len()).for_each(|len| assert_eq!(Catalog::decode(&body[..len]), None));
        assert_eq!(Catalog::decode(&[&body[..], &[0]].concat()), None);
        body[..4].fill(0xff);
        assert_eq!(Catalog::decode(&body), None);
    }

    #[test]
    fn names_must_fit() {
        for name in [String::new(), "x".repeat(256), "a\nb".into()] {
            assert_eq!(Catalog::generate(&name, &volume()), Err(CatalogError::BadName(name.clone())));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn any_catalog_round_trips(names in ["\\PC{1,60}", "\\PC{1,60}"], id: [u8; 16], size: u64, strict: bool) {
            let [tenant, name] = names;
            let volume = Volume { id: VolumeId::from_bytes(id), name, size, strict, ..volume() };
            let catalog = Catalog::generate(&tenant, &volume).unwrap();
            prop_assert_eq!(Catalog::decode(&catalog.encode()), Some(catalog));
        }

        #[test]
        fn whatever_decodes_is_stored_again_with_the_same_meaning(
            changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        ) {
            let mut body = stored_body();
            changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut body) = byte);
            if let Some(catalog) = Catalog::decode(&body) {
                prop_assert_eq!(Catalog::decode(&catalog.encode()), Some(catalog));
            }
        }
    }
}
