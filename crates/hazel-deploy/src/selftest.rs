//! The known answer and the speed of each cipher that this machine has.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hazel_buf::Buf;
use hazel_core::{
    Cipher, Key, KeyId, MAX_TRANSFER, Nonce, OpenJob, SECTOR_SIZE, SoftwareCipher, Tag, Version,
};
use hazel_doca::{Doca, HybridCipher};
use hazel_service::Failure;
use serde::Serialize;

/// Requests of the largest size in flight at once, which is enough to fill an accelerator's queue.
const DEPTH: usize = 16;
const REQUEST_BYTES: usize = MAX_TRANSFER * SECTOR_SIZE;
const TIME_FOR_EACH: Duration = Duration::from_millis(500);

/// How one cipher has done.
#[derive(Serialize)]
pub struct Entry {
    /// The cipher's.
    pub name: String,
    /// The outcome.
    pub state: State,
    /// The device, or why the cipher is absent or has failed.
    pub detail: Option<String>,
    /// On one thread, if it has passed.
    pub seal_bytes_per_second: Option<u64>,
    /// The same.
    pub open_bytes_per_second: Option<u64>,
}

/// The outcome of a cipher's test.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Every answer was right.
    Passed,
    /// It gave a wrong answer, or its device has failed.
    Failed,
    /// This machine does not have it.
    Absent,
}

/// Checks and times each cipher.
pub fn test_ciphers() -> Result<Vec<Entry>, Failure> {
    // A device pins the memory that it registers, so the limit on that must be the one a service would have.
    hazel_service::harden()?;
    Ok(hazel_rt::block_on(async {
        let mut entries = Vec::new();
        for &cipher in SoftwareCipher::ALL {
            entries.push(Entry::tested(cipher.to_string(), None, HybridCipher::on_cpu(cipher)).await);
        }
        let doca = async {
            let accelerator = Doca::load()?.find_accelerator().await?;
            Ok(Entry::tested("doca".into(), Some(accelerator.to_string()), accelerator.open().await?).await)
        };
        entries.push(doca.await.unwrap_or_else(|cause: hazel_doca::Error| {
            let state = if cause.is_absence() { State::Absent } else { State::Failed };
            Entry::untimed("doca".into(), state, cause.to_string())
        }));
        entries
    })?)
}

impl Entry {
    fn untimed(name: String, state: State, why: String) -> Self {
        Self { name, state, detail: Some(why), seal_bytes_per_second: None, open_bytes_per_second: None }
    }

    async fn tested(name: String, detail: Option<String>, cipher: HybridCipher) -> Self {
        match test(&cipher).await {
            Ok(speeds) => {
                let [seal_bytes_per_second, open_bytes_per_second] = speeds.map(Some);
                Self { name, state: State::Passed, detail, seal_bytes_per_second, open_bytes_per_second }
            }
            Err(fault) => Self::untimed(name, State::Failed, fault),
        }
    }
}

/// The key is made up and nothing is kept, so nonces may repeat.
fn nonce(request: usize, index: usize) -> Nonce {
    Version { generation: 0, key_id: KeyId(0), counter: request as u64 }.nonce(index as u64)
}

type Sealed = (Buf, [Tag; MAX_TRANSFER]);

async fn seal_all<C: Cipher>(cipher: &C, key: &C::Key, plaintexts: Vec<Buf>) -> Vec<Sealed> {
    let seal = async |(request, plaintext)| {
        let mut tags = [Tag::default(); MAX_TRANSFER];
        (cipher.seal(key, |index| nonce(request, index), plaintext, &mut tags).await, tags)
    };
    join_all(plaintexts.into_iter().enumerate().map(seal)).await
}

async fn open_all<C: Cipher>(cipher: &C, key: &C::Key, sealed: Vec<Sealed>) -> Option<Vec<Buf>> {
    let open = async |(request, (ciphertext, tags)): (usize, Sealed)| {
        let job = |index| Some(OpenJob { key: key.clone(), nonce: nonce(request, index), tag: tags[index] });
        cipher.open(job, ciphertext).await.ok()
    };
    join_all(sealed.into_iter().enumerate().map(open)).await.into_iter().collect()
}

/// Bytes a second, sealing and opening. With the clock stopped, every result is compared with the CPU's.
async fn test(cipher: &HybridCipher) -> Result<[u64; 2], String> {
    cipher.check_known_answer().await?;
    let (cpu, secret) = (SoftwareCipher::default(), Key::random());
    let plaintext = hazel_core::random_bytes::<32>().repeat(REQUEST_BYTES / 32);
    let plaintexts = || (0..DEPTH).map(|_| Buf::copy_from(&plaintext)).collect();
    let expected = seal_all(&cpu, &cpu.load_key(&secret), plaintexts()).await;

    let (key, mut data) = (cipher.load_key(&secret), plaintexts());
    let (mut sealing, mut opening, mut bytes) = (Duration::ZERO, Duration::ZERO, 0);
    while sealing + opening < TIME_FOR_EACH {
        let sealed = timed(&mut sealing, seal_all(cipher, &key, data)).await;
        if !sealed.iter().zip(&expected).all(|(got, right)| *got.0 == *right.0 && got.1 == right.1) {
            return Err("under load, it seals to the wrong ciphertext or tag".into());
        }
        let opened = timed(&mut opening, open_all(cipher, &key, sealed)).await;
        let right = opened.filter(|opened| opened.iter().all(|got| **got == *plaintext));
        data = right.ok_or("under load, it does not open what it sealed")?;
        bytes += (DEPTH * REQUEST_BYTES) as u128;
    }
    cipher.check_device_did_all().map_err(|fault| format!("under load, {fault}"))?;
    let rate = |time: Duration| bytes * 1_000_000_000 / time.as_nanos().max(1);
    Ok([sealing, opening].map(|time| u64::try_from(rate(time)).unwrap_or(u64::MAX)))
}

async fn timed<T>(total: &mut Duration, work: impl Future<Output = T>) -> T {
    let start = Instant::now();
    let outcome = work.await;
    *total += start.elapsed();
    outcome
}
