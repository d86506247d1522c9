//! AES-256-GCM over batches of sectors.

mod known_answer;
mod software;

use std::fmt;

use hazel_buf::Buf;
pub use software::{SoftwareCipher, SoftwareKey};

use crate::{Key, Nonce, Tag};

/// An AES-256-GCM engine, owned by one thread.
///
/// A call submits a batch and its future is the completion. Buffers move in and out, so that an engine can
/// work on them while the thread does something else.
pub trait Cipher {
    /// A key as the engine holds it. Cloning one is cheap.
    type Key: Clone;

    /// Prepares a key for use.
    fn load_key(&self, key: &Key) -> Self::Key;

    /// Seals each sector of `plaintext` under its nonce, and fills in one tag for each.
    async fn seal(
        &self,
        key: &Self::Key,
        nonce: impl Fn(usize) -> Nonce,
        plaintext: Buf,
        tags: &mut [Tag],
    ) -> Buf;

    /// Opens each sector of `ciphertext` that has a job, and zeroes the others.
    ///
    /// # Errors
    /// The index of the first sector whose tag fails. No plaintext of that batch is returned.
    async fn open(
        &self,
        job: impl Fn(usize) -> Option<OpenJob<Self::Key>>,
        ciphertext: Buf,
    ) -> Result<Buf, usize>;

    /// Checks the engine against a known answer, and that it refuses forgeries and still works afterwards.
    ///
    /// # Errors
    /// What it got wrong.
    async fn check_known_answer(&self) -> Result<(), &'static str> {
        known_answer::check(self).await
    }
}

/// Its name in a configuration file.
impl fmt::Display for SoftwareCipher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}

impl Nonce {
    /// The IV, for an engine outside this crate.
    pub fn to_bytes(self) -> [u8; 12] {
        self.0
    }
}

/// What it takes to open one sector.
#[derive(Debug)]
pub struct OpenJob<K> {
    /// The key that sealed it.
    pub key: K,
    /// The nonce that sealed it.
    pub nonce: Nonce,
    /// The tag that it must match.
    pub tag: Tag,
}
