//! The ciphers that run on the CPU.

use std::hint::black_box;
use std::rc::Rc;

use aes_gcm::aead::AeadInOut;
use aes_gcm::{Aes256Gcm, KeyInit};
use aws_lc_rs::aead::{self, Aad, LessSafeKey, UnboundKey};
use hazel_buf::Buf;
use serde::{Deserialize, Serialize};

use super::{Cipher, OpenJob};
use crate::{Key, Nonce, SECTOR_SIZE, Tag};

/// A software implementation. Each opens what the others sealed. The default is the fastest on this CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum SoftwareCipher {
    /// AWS-LC.
    AwsLc,
    /// ring.
    Ring,
    /// RustCrypto's `aes-gcm`.
    AesGcm,
}

impl SoftwareCipher {
    /// Every one of them.
    pub const ALL: &[Self] = &[Self::AwsLc, Self::Ring, Self::AesGcm];
}

impl Default for SoftwareCipher {
    /// AWS-LC uses the vector AES instructions only along with AVX-512. ring uses them with AVX2.
    fn default() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f") {
            return Self::Ring;
        }
        Self::AwsLc
    }
}

/// An expanded key, which is wiped when the last clone is dropped.
#[derive(Clone)]
pub struct SoftwareKey(Rc<Expanded>);

enum Expanded {
    AwsLc(LessSafeKey),
    Ring(Box<ring::aead::LessSafeKey>),
    AesGcm(Box<Aes256Gcm>),
}

fn ring_key(bytes: &[u8; 32]) -> ring::aead::LessSafeKey {
    let key = ring::aead::UnboundKey::new(&ring::aead::AES_256_GCM, bytes).expect("the key has 256 bits");
    ring::aead::LessSafeKey::new(key)
}

impl Drop for Expanded {
    /// The other two libraries wipe their own keys.
    fn drop(&mut self) {
        if let Self::Ring(key) = self {
            **key = ring_key(&[0; 32]);
            black_box(key);
        }
    }
}

impl SoftwareKey {
    /// The tag of `data`, which stays as it is. Each nonce may be used once.
    pub(crate) fn gmac(&self, nonce: Nonce, data: &[u8]) -> Tag {
        self.seal_in_place(nonce, data, &mut [])
    }

    fn seal_in_place(&self, nonce: Nonce, associated: &[u8], data: &mut [u8]) -> Tag {
        const SHORT: &str = "GCM refuses only messages of many gigabytes";
        match &*self.0 {
            Expanded::AwsLc(key) => {
                let nonce = aead::Nonce::assume_unique_for_key(nonce.0);
                let tag = key.seal_in_place_separate_tag(nonce, Aad::from(associated), data).expect(SHORT);
                tag.as_ref().try_into().expect("a GCM tag has 16 bytes")
            }
            Expanded::Ring(key) => {
                let nonce = ring::aead::Nonce::assume_unique_for_key(nonce.0);
                let tag = key
                    .seal_in_place_separate_tag(nonce, ring::aead::Aad::from(associated), data)
                    .expect(SHORT);
                tag.as_ref().try_into().expect("a GCM tag has 16 bytes")
            }
            Expanded::AesGcm(key) => {
                key.encrypt_inout_detached(&nonce.0.into(), associated, data.into()).expect(SHORT).into()
            }
        }
    }

    fn open_in_place(&self, nonce: Nonce, tag: &Tag, data: &mut [u8]) -> bool {
        match &*self.0 {
            Expanded::AwsLc(key) => {
                let nonce = aead::Nonce::assume_unique_for_key(nonce.0);
                key.open_in_place_separate_tag(nonce, Aad::empty(), tag, data).is_ok()
            }
            Expanded::Ring(key) => {
                let nonce = ring::aead::Nonce::assume_unique_for_key(nonce.0);
                key.open_in_place_separate_tag(nonce, ring::aead::Aad::empty(), (*tag).into(), data, 0..)
                    .is_ok()
            }
            Expanded::AesGcm(key) => {
                key.decrypt_inout_detached(&nonce.0.into(), &[], data.into(), tag.into()).is_ok()
            }
        }
    }
}

/// Both directions work in place: the buffer is ours alone, and is already in the CPU's cache.
impl Cipher for SoftwareCipher {
    type Key = SoftwareKey;

    fn load_key(&self, key: &Key) -> SoftwareKey {
        SoftwareKey(Rc::new(match self {
            Self::AwsLc => {
                let key = UnboundKey::new(&aead::AES_256_GCM, key.expose()).expect("the key has 256 bits");
                Expanded::AwsLc(LessSafeKey::new(key))
            }
            Self::Ring => Expanded::Ring(Box::new(ring_key(key.expose()))),
            Self::AesGcm => Expanded::AesGcm(Box::new(Aes256Gcm::new(key.expose().into()))),
        }))
    }

    async fn seal(
        &self,
        key: &SoftwareKey,
        nonce: impl Fn(usize) -> Nonce,
        mut data: Buf,
        tags: &mut [Tag],
    ) -> Buf {
        assert_eq!(data.len(), tags.len() * SECTOR_SIZE, "a sector would be left as plaintext");
        for (index, (sector, tag)) in data.chunks_mut(SECTOR_SIZE).zip(tags).enumerate() {
            *tag = key.seal_in_place(nonce(index), &[], sector);
        }
        data
    }

    async fn open(
        &self,
        job: impl Fn(usize) -> Option<OpenJob<SoftwareKey>>,
        mut data: Buf,
    ) -> Result<Buf, usize> {
        for (index, sector) in data.chunks_mut(SECTOR_SIZE).enumerate() {
            match job(index) {
                Some(job) if job.key.open_in_place(job.nonce, &job.tag, sector) => {}
                Some(_) => return Err(index),
                None => sector.fill(0),
            }
        }
        Ok(data)
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;
    use proptest::prelude::*;

    use super::*;

    fn hex(text: &str) -> Vec<u8> {
        (0..text.len()).step_by(2).map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap()).collect()
    }

    /// Test cases 13 to 15 of McGrew and Viega's GCM specification: AES-256 with no associated data.
    #[test]
    fn all_match_the_published_vectors() {
        let zeroes = |bytes| "00".repeat(bytes);
        let cases = [
            [&zeroes(32), &zeroes(12), "", "", "530f8afbc74536b9a963b4f1c4cb738b"],
            [
                &zeroes(32),
                &zeroes(12),
                &zeroes(16),
                "cea7403d4d606b6e074ec5d3baf39d18",
                "d0d1c8a799996bf0265b98b5d48ab919",
            ],
            [
                "feffe9928665731c6d6a8f9467308308feffe9928665731c6d6a8f9467308308",
                "cafebabefacedbaddecaf888",
                "d9313225f88406e5a55909c5aff5269a86a7a9531534f7da2e4c303d8a318a72\
                 1c3c0c95956809532fcf0e2449a6b525b16aedf5aa0de657ba637b391aafd255",
                "522dc1f099567d07f47f37a32a84427d643a8cdcbfe5c0c97598a2bd2555d1aa\
                 8cb08e48590dbb3da7b08b1056828838c5f61e6393ba7a0abcc9f662898015ad",
                "b094dac5d93471bdec1a502270e3cc6c",
            ],
        ];
        for (cipher, case) in SoftwareCipher::ALL.iter().flat_map(|cipher| cases.map(|case| (cipher, case))) {
            let [key, nonce, plaintext, ciphertext, tag] = case.map(hex);
            let key = cipher.load_key(&Key::from_bytes(&key.try_into().unwrap()));
            let nonce = Nonce(nonce.try_into().unwrap());
            let mut data = plaintext.clone();
            let sealed_tag = key.seal_in_place(nonce, &[], &mut data);
            assert_eq!((&data, &sealed_tag[..]), (&ciphertext, &tag[..]), "{cipher:?}");
            assert!(key.open_in_place(nonce, &sealed_tag, &mut data));
            assert_eq!(data, plaintext);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, ..crate::seeded() })]

        #[test]
        fn each_opens_what_the_others_sealed_and_nothing_altered(
            key: [u8; 32],
            fill: [u8; 3],
            flipped in 0..2 * SECTOR_SIZE * 8,
        ) {
            let key = Key::from_bytes(&key);
            let plaintext: Vec<u8> = fill.into_iter().cycle().take(3 * SECTOR_SIZE).collect();
            let nonce = |index: usize| Nonce([u8::try_from(index).unwrap(); 12]);
            let all = SoftwareCipher::ALL;
            for (sealer, opener) in all.iter().flat_map(|sealer| all.iter().map(move |opener| (sealer, opener))) {
                let mut tags = [Tag::default(); 3];
                let mut sealed =
                    block_on(sealer.seal(&sealer.load_key(&key), nonce, Buf::copy_from(&plaintext), &mut tags));
                let key = opener.load_key(&key);
                let job = |index| (index < 2).then(|| OpenJob { key: key.clone(), nonce: nonce(index), tag: tags[index] });

                let opened = block_on(opener.open(job, Buf::copy_from(&sealed))).unwrap();
                prop_assert_eq!(&opened[..2 * SECTOR_SIZE], &plaintext[..2 * SECTOR_SIZE]);
                prop_assert_eq!(&opened[2 * SECTOR_SIZE..], &[0; SECTOR_SIZE]);

                sealed[flipped / 8] ^= 1 << (flipped % 8);
                prop_assert_eq!(block_on(opener.open(job, sealed)).err(), Some(flipped / 8 / SECTOR_SIZE));
            }
        }
    }
}
