//! Secrets, in the text form that `nvme gen-dhchap-key` prints.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use zeroize::Zeroizing;

use crate::secret_error::SecretError;
use crate::{Hash, Nqn, key_text};

const PREFIX: &str = "DHHC-1:0";

/// A secret for DH-HMAC-CHAP. It is parsed from text such as `DHHC-1:00:…:`, and never printed by accident.
#[derive(Clone)]
pub struct Secret {
    /// If there is one, the key that is used depends on its owner's name.
    transform: Option<Hash>,
    bytes: Arc<Zeroizing<Vec<u8>>>,
}

impl Secret {
    /// A new secret of 32 random bytes.
    pub fn random() -> Self {
        let mut bytes = Zeroizing::new(vec![0; 32]);
        aws_lc_rs::rand::fill(&mut bytes).expect("the kernel has random numbers");
        Self { transform: None, bytes: Arc::new(bytes) }
    }

    /// Its text form, which has at most 103 bytes.
    pub fn expose(&self) -> Zeroizing<String> {
        let transform = self.transform.map_or(0, |hash| hash as u8);
        key_text::encode(&format!("{PREFIX}{transform}:"), &self.bytes)
    }

    /// The key that its owner proves itself with.
    pub fn key_of(&self, owner: &Nqn) -> Zeroizing<Vec<u8>> {
        Zeroizing::new(match self.transform {
            Some(hash) => {
                hash.mac(&self.bytes, &[owner.as_str().as_bytes(), b"NVMe-over-Fabrics"]).as_ref().into()
            }
            None => self.bytes.to_vec(),
        })
    }

    fn has_bytes_of(&self, other: &Self) -> bool {
        verify_slices_are_equal(&self.bytes, &other.bytes).is_ok()
    }
}

impl FromStr for Secret {
    type Err = SecretError;

    fn from_str(text: &str) -> Result<Self, SecretError> {
        let fields = text.strip_prefix(PREFIX).and_then(|rest| rest.strip_suffix(':')?.split_once(':'));
        let (transform, encoded) = match fields {
            Some(("0", encoded)) => (None, encoded),
            Some((id @ ("1" | "2" | "3"), encoded)) => (id.parse().ok().and_then(Hash::from_id), encoded),
            _ => return Err(SecretError::Form),
        };
        Ok(Self { transform, bytes: Arc::new(key_text::decode(encoded)?) })
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.transform == other.transform && self.has_bytes_of(other)
    }
}

impl Eq for Secret {}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// What a host and a controller prove to each other. The controller's turn comes only if the host asks for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    host: Secret,
    controller: Secret,
}

impl Credentials {
    /// Pairs two different secrets.
    pub fn new(host: Secret, controller: Secret) -> Result<Self, SecretError> {
        if host.has_bytes_of(&controller) { Err(SecretError::Shared) } else { Ok(Self { host, controller }) }
    }

    /// The key with which the two prove the same by TLS. It follows from both secrets, and reveals neither.
    pub fn tls_secret(&self) -> Zeroizing<[u8; 32]> {
        let key = Hash::Sha256.mac(&self.host.bytes, &[b"hazel tls key", &self.controller.bytes]);
        Zeroizing::new(key.as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }

    /// What `nvme connect` takes as `--dhchap-secret`.
    pub fn host(&self) -> &Secret {
        &self.host
    }

    /// What it takes as `--dhchap-ctrl-secret`.
    pub fn controller(&self) -> &Secret {
        &self.controller
    }
}
