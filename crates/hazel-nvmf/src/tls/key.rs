//! From the key that a host is given to the keys that TLS uses. All hashing is SHA-256.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::{hkdf, hmac};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hazel_hosts::key_text;
use zeroize::Zeroizing;

use crate::Nqn;

const PREFIX: &str = "NVMeTLSkey-1:01:";

type Bytes = Zeroizing<[u8; 32]>;

/// What the standard calls a configured PSK, and `nvme connect` takes as `--tls-key`.
pub struct TlsKey(Bytes);

/// The key for one host and one subsystem, with the identity under which TLS knows it.
#[derive(Clone)]
pub struct Psk {
    pub(super) identity: String,
    pub(super) secret: Bytes,
}

/// A text that is no [`Psk`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a TLS key looks like IDENTITY NVMeTLSkey-1:01:BASE64: and must pass its checksum")]
pub struct BadPsk;

/// How HKDF-Expand-Label encodes its arguments. Hosts differ in that.
#[derive(Clone, Copy)]
enum Encoding {
    /// As RFC 8446 says, and as libnvme does from 1.16 on.
    Standard,
    /// As earlier versions do: the length is little-endian, and label and context come without theirs.
    Unprefixed,
}

impl Encoding {
    /// Fails for a context that is too long for the standard.
    fn derive(self, key: &Bytes, label: &str, context: &str) -> Option<Bytes> {
        let (label, context) = (format!("tls13 {label}"), context.as_bytes());
        let len = |bytes: &[u8]| u8::try_from(bytes.len()).ok();
        let info = match self {
            Self::Standard => {
                [&[0, 32, len(label.as_bytes())?], label.as_bytes(), &[len(context)?], context].concat()
            }
            Self::Unprefixed => [&[32, 0], label.as_bytes(), context].concat(),
        };
        let (extracted, mut derived) =
            (hkdf::Salt::new(hkdf::HKDF_SHA256, &[]).extract(&**key), Bytes::default());
        extracted.expand(&[&info], hkdf::HKDF_SHA256).and_then(|output| output.fill(&mut *derived)).ok()?;
        Some(derived)
    }
}

impl TlsKey {
    /// The key of a host that has these secrets.
    pub fn of(credentials: &crate::Credentials) -> Self {
        Self(credentials.tls_secret())
    }

    fn new(bytes: &[u8]) -> Option<Self> {
        Some(Self(Zeroizing::new(bytes.try_into().ok()?)))
    }

    /// Its text form.
    pub fn expose(&self) -> Zeroizing<String> {
        key_text::encode(PREFIX, &*self.0)
    }

    /// The key to put into a host's keyring. Where the names allow it, its identity stays the same when the key changes,
    /// so that a new key replaces the old one there.
    pub fn psk(&self, host: &Nqn, subsystem: &Nqn) -> Psk {
        self.psks(host, subsystem).next().expect("any name fits an identity of version 1")
    }

    /// The key whose identity is of version 0: just the two names, unless they are too long together.
    fn named_psk(&self, host: &Nqn, subsystem: &Nqn) -> Option<Psk> {
        let retained = Encoding::Standard.derive(&self.0, "HostNQN", host.as_str())?;
        let identity = Psk::identity_for(host, subsystem);
        Some(Psk { secret: Encoding::Standard.derive(&retained, "nvme-tls-psk", &identity)?, identity })
    }

    /// The key that a host derives for itself. Its identity is of version 1, which ends in a digest of the key.
    fn derived_psk(&self, encoding: Encoding, host: &Nqn, subsystem: &Nqn) -> Option<Psk> {
        let retained = encoding.derive(&self.0, "HostNQN", host.as_str())?;
        let message = format!("{host} {subsystem} NVMe-over-Fabrics");
        let digest =
            STANDARD.encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &*retained), message.as_bytes()));
        let secret = encoding.derive(&retained, "nvme-tls-psk", &format!("01 {digest}"))?;
        Some(Psk { identity: format!("NVMe1R01 {host} {subsystem} {digest}"), secret })
    }

    /// Each key that a host may have got from this one.
    pub(super) fn psks(&self, host: &Nqn, subsystem: &Nqn) -> impl Iterator<Item = Psk> {
        let derived =
            [Encoding::Standard, Encoding::Unprefixed].map(|it| self.derived_psk(it, host, subsystem));
        [self.named_psk(host, subsystem)].into_iter().chain(derived).flatten()
    }
}

/// The host and the subsystem that an identity names. A host's name may have spaces.
pub(super) fn names_in(identity: &str) -> Option<(Nqn, Nqn)> {
    let without_digest = || Some(identity.strip_prefix("NVMe1R01 ")?.rsplit_once(' ')?.0);
    let (host, subsystem) = identity.strip_prefix("NVMe0R01 ").or_else(without_digest)?.rsplit_once(' ')?;
    host.parse().ok().zip(subsystem.parse().ok())
}

impl Psk {
    /// The identity of [the key](TlsKey::psk) for these two, if their names are not very long.
    pub fn identity_for(host: &Nqn, subsystem: &Nqn) -> String {
        format!("NVMe0R01 {host} {subsystem}")
    }

    /// Its name in TLS, and in a host's keyring.
    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// What a host's keyring holds under that name.
    pub fn secret(&self) -> &[u8] {
        &*self.secret
    }

    /// A line for `nvme tls-key --import`, without its end.
    pub fn expose(&self) -> Zeroizing<String> {
        Zeroizing::new([&self.identity, " ", &key_text::encode(PREFIX, &*self.secret)].concat())
    }
}

impl FromStr for Psk {
    type Err = BadPsk;

    fn from_str(line: &str) -> Result<Self, BadPsk> {
        let (identity, key) = line.trim_end().rsplit_once(' ').ok_or(BadPsk)?;
        let encoded = key.strip_prefix(PREFIX).and_then(|rest| rest.strip_suffix(':')).ok_or(BadPsk)?;
        let key = key_text::decode(encoded).ok().and_then(|bytes| TlsKey::new(&bytes)).ok_or(BadPsk)?;
        Ok(Self { identity: identity.into(), secret: key.0 })
    }
}

impl fmt::Debug for Psk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Psk").field("identity", &self.identity).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "6HDCvjRlHGFaAIDoXBdExWblZugozeyIXDbe2X0K2jfGHgHc";

    fn names() -> (Nqn, Nqn) {
        let host = "nqn.2014-08.org.nvmexpress:uuid:11111111-2222-3333-4444-555555555555";
        (host.parse().unwrap(), "nqn.2026-01.test:tls".parse().unwrap())
    }

    fn key() -> TlsKey {
        TlsKey::new(&key_text::decode(KEY).unwrap()).unwrap()
    }

    #[test]
    fn both_encodings_give_their_known_answers() {
        let (host, subsystem) = names();
        for (encoding, digest, secret) in [
            (
                Encoding::Unprefixed,
                "9b9B6RTNAhxkAcCzEPwFN0YYwS63PLktENtwqXEK8SQ=",
                "ea9ca9db8b00bbd56671a1f55965a4ca745626ff3c86ab47150fa7756eee788c",
            ),
            (
                Encoding::Standard,
                "xiMj7tf8uHW1I+S5uZHTmhAWDeUT2hPJ1TKQdSCG408=",
                "d889f64959e0a71e499b3b732aafabe4406b506c7148fb8022436fd209331d5d",
            ),
        ] {
            let psk = key().derived_psk(encoding, &host, &subsystem).unwrap();
            assert_eq!(psk.identity, format!("NVMe1R01 {host} {subsystem} {digest}"));
            assert_eq!(psk.secret.map(|byte| format!("{byte:02x}")).concat(), secret);
        }
        assert_eq!(*key().expose(), format!("{PREFIX}{KEY}:"));
    }

    #[test]
    fn each_identity_gives_back_its_names_and_each_line_its_key() {
        let (host, subsystem) = ("nqn.2026-01.test:a host".parse().unwrap(), names().1);
        assert_eq!(key().psks(&host, &subsystem).count(), 3);
        for psk in key().psks(&host, &subsystem) {
            assert_eq!(names_in(&psk.identity), Some((host.clone(), subsystem.clone())));
            let read: Psk = format!("{}\r\n", *psk.expose()).parse().unwrap();
            assert_eq!((&read.identity, &read.secret), (&psk.identity, &psk.secret));
        }
    }
}
