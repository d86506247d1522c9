//! The DOCA back end against the stand-in, in this process. Every result is compared with the CPU's.

mod choice;
mod faults;
mod traffic;

use doca_stand_in::{Behaviour, Installation, Release, Report};
use futures_util::future::join_all;
use hazel_buf::Buf;
use hazel_core::{Cipher, Key, KeyId, Nonce, OpenJob, SECTOR_SIZE, SoftwareCipher, Tag, Version};
use hazel_doca::{Accelerator, Doca, Error, HybridCipher, HybridKey};

/// More tasks than the known-answer test runs.
const AFTER_THE_TEST: u64 = 20;

fn on_worker<T>(work: impl Future<Output = T>) -> T {
    hazel_rt::block_on(work).expect("io_uring works")
}

async fn find(installation: &Installation) -> Result<Accelerator, Error> {
    Doca::load_from(installation.path())?.find_accelerator().await
}

/// Runs `work` on a device, and returns its report, unless it was never closed.
fn on_installed(installation: &Installation, work: impl AsyncFnOnce(&HybridCipher)) -> Option<Report> {
    let earlier = on_worker(async {
        let accelerator = find(installation).await.expect("a device that passes");
        let earlier = installation.reports().len();
        work(&accelerator.open().await.expect("it passes again")).await;
        earlier
    });
    installation.reports().get(earlier).copied()
}

fn on_device(behaviour: &Behaviour, work: impl AsyncFnOnce(&HybridCipher)) -> Option<Report> {
    on_installed(&Installation::new(Release::Newest, behaviour), work)
}

/// A request with a key of its own, and what the CPU seals it to.
struct Sample<'a> {
    cipher: &'a HybridCipher,
    key: HybridKey,
    seed: u64,
    plaintext: Vec<u8>,
    ciphertext: Vec<u8>,
    tags: Vec<Tag>,
}

fn nonce(seed: u64, index: usize) -> Nonce {
    Version { generation: 0, key_id: KeyId(0), counter: seed }.nonce(index as u64)
}

impl<'a> Sample<'a> {
    async fn new(cipher: &'a HybridCipher, seed: u64, sectors: usize) -> Self {
        let (mut key, mut pattern) = ([0; 32], [0; 61]);
        let mut random = fastrand::Rng::with_seed(seed);
        random.fill(&mut key);
        random.fill(&mut pattern);
        let mut plaintext = pattern.repeat(sectors * SECTOR_SIZE / pattern.len() + 1);
        plaintext.truncate(sectors * SECTOR_SIZE);
        let (cpu, key, mut tags) = (SoftwareCipher::default(), Key::from_bytes(&key), vec![[0; 16]; sectors]);
        let nonce = |index| nonce(seed, index);
        let ciphertext = cpu.seal(&cpu.load_key(&key), nonce, Buf::copy_from(&plaintext), &mut tags).await;
        Self { cipher, key: cipher.load_key(&key), seed, plaintext, ciphertext: ciphertext.to_vec(), tags }
    }

    fn job(&self, index: usize) -> Option<OpenJob<HybridKey>> {
        Some(OpenJob { key: self.key.clone(), nonce: nonce(self.seed, index), tag: self.tags[index] })
    }

    async fn seals(&self) -> Buf {
        let (mut tags, plaintext) = (vec![[0; 16]; self.tags.len()], Buf::copy_from(&self.plaintext));
        let sealed = self.cipher.seal(&self.key, |index| nonce(self.seed, index), plaintext, &mut tags).await;
        assert!(*sealed == *self.ciphertext && tags == self.tags, "sample {} seals wrongly", self.seed);
        sealed
    }

    async fn opens(&self) {
        let opened = self.cipher.open(|index| self.job(index), Buf::copy_from(&self.ciphertext)).await;
        assert!(*opened.expect("it is genuine") == *self.plaintext, "sample {} opens wrongly", self.seed);
    }

    async fn is_refused_with_a_forgery_at(&self, sector: usize) {
        let mut forged = Buf::copy_from(&self.ciphertext);
        forged[sector * SECTOR_SIZE + 7] ^= 4;
        assert_eq!(self.cipher.open(|index| self.job(index), forged).await.err(), Some(sector));
    }
}

/// Seals and opens `count` requests of mixed sizes at once. If asked, every third also meets a forgery.
async fn mixed_traffic(cipher: &HybridCipher, count: u64, forgeries: bool) {
    join_all((0..count).map(async |seed| {
        let sectors = [1, 2, 7, 32][usize::try_from(seed % 4).expect("it is small")];
        let sample = Sample::new(cipher, seed, sectors).await;
        sample.seals().await;
        if forgeries && seed % 3 == 0 {
            sample.is_refused_with_a_forgery_at(sectors / 2).await;
        }
        sample.opens().await;
    }))
    .await;
}
