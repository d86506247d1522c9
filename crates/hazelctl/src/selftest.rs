//! `hazelctl selftest`: the known answer and the speed of each cipher that this machine has.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hazel_buf::Buf;
use hazel_core::{
    Cipher, Key, KeyId, MAX_TRANSFER, Nonce, OpenJob, SECTOR_SIZE, SoftwareCipher, Tag, Version,
};
use hazel_doca::{Doca, HybridCipher};
use hazel_service::Failure;
use serde::Serialize;

use crate::output::{self, say};
use crate::report;

/// Requests of the largest size in flight at once, which is enough to fill an accelerator's queue.
const DEPTH: usize = 16;
const REQUEST_BYTES: usize = MAX_TRANSFER * SECTOR_SIZE;
const TIME_FOR_EACH: Duration = Duration::from_millis(500);

#[derive(Serialize)]
struct Selftest {
    passed: bool,
    ciphers: Vec<Entry>,
}

#[derive(Serialize)]
struct Entry {
    name: String,
    state: State,
    /// The device, or why the cipher is absent or has failed.
    detail: Option<String>,
    seal_bytes_per_second: Option<u64>,
    open_bytes_per_second: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Passed,
    Failed,
    Absent,
}

pub(crate) fn run(json: bool) -> Result<(), Failure> {
    // A device pins the memory that it registers, so the limit on that must be the one a service would have.
    hazel_service::harden()?;
    let ciphers = hazel_rt::block_on(async {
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
    })?;
    let failed: Vec<_> =
        ciphers.iter().filter(|it| it.state == State::Failed).map(|it| it.name.clone()).collect();
    if json {
        output::print_json(&Selftest { passed: failed.is_empty(), ciphers })?;
    } else {
        ciphers.iter().for_each(Entry::print);
    }
    if failed.is_empty() { Ok(()) } else { Err(Failure::new(format!("{} failed", failed.join(" and ")))) }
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

    fn print(&self) {
        let (name, detail) = (&self.name, self.detail.as_deref().unwrap_or("on the CPU"));
        let [seal, open] =
            [self.seal_bytes_per_second, self.open_bytes_per_second].map(|it| report::bytes(it.unwrap_or(0)));
        say(match self.state {
            State::Passed => {
                format!("{name}: passed; one thread seals {seal}/s and opens {open}/s ({detail})")
            }
            State::Failed => format!("{name}: FAILED: {detail}"),
            State::Absent => format!("{name}: absent: {detail}"),
        });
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
