//! The first promise: no nonce seals two plaintexts, and no plaintext leaves `hazel-local`.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use hazel_buf::Buf;
use hazel_core::{Cipher, Key, Nonce, OpenJob, SECTOR_SIZE, SoftwareCipher, SoftwareKey, Tag};
use memchr::memmem::Finder;
use rustc_hash::FxHashMap;

use super::plaintext::{SECRET, Stamp};
use crate::executor::Sim;
use crate::totals::Event;

/// The bytes by which a sector is known again on its way to the disk. The network leaves them alone.
const FINGERPRINT: Range<usize> = 8..16;

pub(crate) struct Secrecy {
    sim: Rc<Sim>,
    secret: Finder<'static>,
    sealed: RefCell<FxHashMap<([u8; 32], Nonce), Stamp>>,
    origins: RefCell<FxHashMap<u64, Stamp>>,
}

fn fingerprint(sector: &[u8]) -> u64 {
    u64::from_le_bytes(sector[FINGERPRINT].try_into().expect("eight bytes"))
}

impl Secrecy {
    pub(crate) fn new(sim: Rc<Sim>) -> Self {
        Self { sim, secret: Finder::new(&SECRET), sealed: RefCell::default(), origins: RefCell::default() }
    }

    pub(crate) fn inspect(&self, bytes: &[u8], place: &str) {
        if self.secret.find(bytes).is_some() {
            self.sim.fail(format!("plaintext reached {place}"));
        }
    }

    pub(super) fn remember(&self, stored: &[u8], stamp: Stamp) {
        self.origins.borrow_mut().insert(fingerprint(stored), stamp);
    }

    /// The volume and sector that a block is the data of, if any.
    pub(crate) fn origin(&self, block: &[u8]) -> Option<(usize, u64)> {
        self.origins.borrow().get(&fingerprint(block)).map(|stamp| stamp.address())
    }

    fn record(&self, key: [u8; 32], nonce: Nonce, stamp: Stamp) {
        self.sim.count(Event::Nonce);
        let earlier = self.sealed.borrow_mut().insert((key, nonce), stamp);
        if let Some(earlier) = earlier.filter(|&earlier| earlier != stamp) {
            let (first, second) = (earlier.serial, stamp.serial);
            self.sim.fail(format!("a repeated nonce: one key and nonce sealed writes {first} and {second}"));
        }
    }
}

/// The real cipher, watched.
#[derive(Clone)]
pub(crate) struct RecordingCipher(pub(crate) Rc<Secrecy>);

impl Cipher for RecordingCipher {
    type Key = (SoftwareKey, [u8; 32]);

    fn load_key(&self, key: &Key) -> Self::Key {
        (SoftwareCipher::default().load_key(key), *key.expose())
    }

    async fn seal(
        &self,
        (key, bytes): &Self::Key,
        nonce: impl Fn(usize) -> Nonce,
        plaintext: Buf,
        tags: &mut [Tag],
    ) -> Buf {
        let stamps: Vec<_> = plaintext.chunks(SECTOR_SIZE).map(Stamp::of).collect();
        let ciphertext = SoftwareCipher::default().seal(key, &nonce, plaintext, tags).await;
        for (index, (stamp, sector)) in stamps.into_iter().zip(ciphertext.chunks(SECTOR_SIZE)).enumerate() {
            self.0.record(*bytes, nonce(index), stamp);
            self.0.remember(sector, stamp);
        }
        // An engine may take its time.
        if self.0.sim.random.one_in(4) {
            futures_lite::future::yield_now().await;
        }
        ciphertext
    }

    async fn open(
        &self,
        job: impl Fn(usize) -> Option<OpenJob<Self::Key>>,
        ciphertext: Buf,
    ) -> Result<Buf, usize> {
        let job = |index| job(index).map(|OpenJob { key, nonce, tag }| OpenJob { key: key.0, nonce, tag });
        SoftwareCipher::default().open(job, ciphertext).await
    }
}
