//! An anchor in a file: two preallocated, checksummed slots, written in turn with one `fdatasync` each.
//!
//! A slot holds the mark that the broker is shown, as three little-endian `u64`, and then the store's state. On a
//! machine that trusts none of its disks, both are in an envelope under the machine key.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use hazel_control::{AnchorMark, Envelope, Identity};
use hazel_core::Key;
use hazel_rt::fs::File;
use hazel_service::{Failure, files};
use hazel_store::{Anchor, AnchorSummary};
use parking_lot::Mutex;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};
use zeroize::{Zeroize, Zeroizing};

use crate::disk_file::mode_for;

/// Each slot has a block to itself, so that writing one cannot tear the other.
const SLOT_SPACING: u64 = 4096;
const FILE_LEN: usize = 8192;
const VERSION: u32 = 1;

/// As small as the smallest hardware sector, so that it is written whole.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Slot {
    checksum: [u8; 32],
    version: U32,
    len: U32,
    /// The slot with the higher one counts. Its lowest bit picks the slot.
    sequence: U64,
    bytes: [u8; 464],
}

impl Slot {
    fn expected_checksum(&self) -> [u8; 32] {
        blake3::hash(&self.as_bytes()[32..]).into()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.bytes.zeroize();
    }
}

type State = Zeroizing<Vec<u8>>;

#[derive(Clone)]
pub(crate) struct AnchorFile {
    file: File,
    key: Option<Arc<Key>>,
    /// The sequence number and state of the newest slot that is known to be durable. It is held during a write.
    durable: Arc<tokio::sync::Mutex<(u64, State)>>,
    standing: Arc<Mutex<Standing>>,
}

#[derive(Default)]
struct Standing {
    mark: AnchorMark,
    /// Without a run from the broker the mark stays as it is, so that an old copy cannot catch up by running.
    run: Option<u64>,
    /// The state of the last write, which may have landed even if it failed.
    attempted: State,
}

pub(crate) fn open(path: &Path) -> io::Result<std::fs::File> {
    std::fs::File::options().read(true).write(true).open(path)
}

impl AnchorFile {
    /// Makes a new file, with both slots empty.
    pub(crate) fn create(path: &Path, identity: &Identity) -> Result<Self, Failure> {
        files::create(path, &[0; FILE_LEN], 0o600)?;
        Ok(Self::new(open(path)?, identity)?)
    }

    pub(crate) fn new(file: std::fs::File, identity: &Identity) -> io::Result<Self> {
        Self::under(file, identity.machine_key())
    }

    fn under(file: std::fs::File, key: Option<&Key>) -> io::Result<Self> {
        let (mode, key) = (mode_for(&file)?, key.cloned().map(Arc::new));
        Ok(Self { file: File::from_std(file, mode), key, durable: Arc::default(), standing: Arc::default() })
    }

    fn envelope(&self) -> Option<Envelope<'_>> {
        self.key.as_ref().map(|key| Envelope::new(b"HAZELANC", "machine key", key))
    }

    /// The durable mark.
    pub(crate) fn mark(&self) -> AnchorMark {
        self.standing.lock().mark
    }

    pub(crate) fn run(&self) -> Option<u64> {
        self.standing.lock().run
    }

    /// It counts from the next write on.
    pub(crate) fn set_run(&self, run: Option<u64>) {
        self.standing.lock().run = run;
    }

    /// Writes the last state again.
    pub(crate) async fn rewrite(&self) -> io::Result<()> {
        let mut durable = self.durable.lock().await;
        let state = durable.1.clone();
        self.write(&mut durable, &state).await
    }

    async fn write(&self, durable: &mut (u64, State), state: &[u8]) -> io::Result<()> {
        let mut mark = self.mark();
        if let Some(run) = self.run() {
            let AnchorSummary { epoch, position, .. } = AnchorSummary::of(state).map_err(io::Error::other)?;
            mark = AnchorMark { run, epoch, position };
        }
        let mut bytes = Zeroizing::new(
            [[mark.run, mark.epoch, mark.position].map(u64::to_le_bytes).as_flattened(), state].concat(),
        );
        if let Some(envelope) = self.envelope() {
            bytes = envelope.seal(&bytes).into();
        }
        let (sequence, mut slot) = (durable.0.wrapping_add(1), Slot::new_zeroed());
        slot.bytes
            .get_mut(..bytes.len())
            .ok_or_else(|| invalid("the state does not fit"))?
            .copy_from_slice(&bytes);
        slot.version.set(VERSION);
        slot.len.set(u32::try_from(bytes.len()).map_err(io::Error::other)?);
        slot.sequence.set(sequence);
        slot.checksum = slot.expected_checksum();
        self.standing.lock().attempted = state.to_vec().into();
        // Straight into the page cache, which keeps the secret out of the pool of I/O buffers.
        self.file.as_std().write_all_at(slot.as_bytes(), sequence % 2 * SLOT_SPACING)?;
        self.file.sync_data().await?;
        (*durable, self.standing.lock().mark) = ((sequence, state.to_vec().into()), mark);
        Ok(())
    }

    /// The newest sequence number, mark and state. An error of kind `InvalidData` means that there is none.
    pub(crate) fn read(&self) -> io::Result<((u64, AnchorMark), State)> {
        let slots = [self.read_slot(0)?, self.read_slot(1)?];
        let newest = slots.iter().flatten().max_by_key(|slot| slot.sequence.get());
        let newest =
            newest.ok_or_else(|| invalid("it is empty or damaged: neither slot passes its checksum"))?;
        if newest.version != VERSION {
            return Err(io::Error::new(
                io::ErrorKind::Unsupported,
                format!("it has format version {}, which needs a newer release", newest.version),
            ));
        }
        let split = |bytes: &[u8]| {
            let ([run, epoch, position], state) = <[U64; 3]>::read_from_prefix(bytes).ok()?;
            let mark = AnchorMark { run: run.get(), epoch: epoch.get(), position: position.get() };
            Some(((newest.sequence.get(), mark), state.to_vec().into()))
        };
        let wrong_length = || invalid("its length is wrong");
        let bytes = newest.bytes.get(..newest.len.get() as usize).ok_or_else(wrong_length)?;
        match self.envelope() {
            Some(envelope) => envelope.open(bytes, split).map_err(io::Error::other),
            None => split(bytes).ok_or_else(wrong_length),
        }
    }

    fn read_slot(&self, index: u64) -> io::Result<Option<Slot>> {
        let mut slot = Slot::new_zeroed();
        match self.file.as_std().read_exact_at(slot.as_mut_bytes(), index * SLOT_SPACING) {
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
            _ => Ok((slot.checksum == slot.expected_checksum()).then_some(slot)),
        }
    }
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

impl Anchor for AnchorFile {
    async fn load(&self) -> io::Result<State> {
        let mut durable = self.durable.lock().await;
        // A killed predecessor may have left its last update in the page cache alone.
        self.file.sync_data().await?;
        let ((sequence, mark), state) = self.read()?;
        let mut standing = self.standing.lock();
        // The broker has witnessed what was read first, so no other copy may take its place.
        if !durable.1.is_empty()
            && (mark < standing.mark || state != durable.1 && state != standing.attempted)
        {
            return Err(io::Error::other("it was replaced while it was in use"));
        }
        (*durable, standing.mark) = ((sequence, state.clone()), mark);
        Ok(state)
    }

    async fn store(&self, state: &[u8]) -> io::Result<()> {
        self.write(&mut *self.durable.lock().await, state).await
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_torn_update_leaves_the_one_before_and_two_bad_slots_are_an_error() {
        let file = tempfile::tempfile().unwrap();
        let open = || AnchorFile::under(file.try_clone().unwrap(), None).unwrap();
        let run = async {
            assert!(open().load().await.is_err());
            let anchor = open();
            for state in [b"one", b"two", b"new"] {
                anchor.store(state).await.unwrap();
                assert_eq!(*open().load().await.unwrap(), state);
            }
            file.write_all_at(b"torn", SLOT_SPACING + 100).unwrap();
            assert_eq!(*open().load().await.unwrap(), b"two");
            file.write_all_at(b"torn", 100).unwrap();
            assert!(open().load().await.unwrap_err().to_string().contains("damaged"));
        };
        hazel_rt::block_on(run).unwrap();
    }

    #[test]
    fn an_older_copy_cannot_take_the_place_of_the_one_that_was_read() {
        let file = tempfile::tempfile().unwrap();
        let open = || AnchorFile::under(file.try_clone().unwrap(), None).unwrap();
        let run = async {
            let (writer, reader, mut old) = (open(), open(), [0; 512]);
            writer.store(b"old").await.unwrap();
            file.read_exact_at(&mut old, 0).unwrap();
            writer.store(b"new").await.unwrap();
            assert_eq!(
                [reader.load().await.unwrap(), reader.load().await.unwrap()].map(|it| it.to_vec()),
                [b"new"; 2]
            );
            file.write_all_at(&old, 0).unwrap();
            assert_eq!(*open().load().await.unwrap(), b"old");
            assert!(reader.load().await.unwrap_err().to_string().contains("replaced"));
        };
        hazel_rt::block_on(run).unwrap();
    }

    #[test]
    fn under_a_machine_key_it_is_secret_and_no_other_anchor_passes() {
        let (file, key) = (tempfile::tempfile().unwrap(), Key::random());
        let open = |key| AnchorFile::under(file.try_clone().unwrap(), key).unwrap();
        let run = async {
            open(None).store(b"forged").await.unwrap();
            open(Some(&key)).load().await.unwrap_err();
            open(Some(&key)).store(b"secret").await.unwrap();
            assert_eq!(*open(Some(&key)).load().await.unwrap(), b"secret");
            assert!(!open(None).load().await.unwrap().windows(6).any(|bytes| bytes == b"secret"));
        };
        hazel_rt::block_on(run).unwrap();
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn one_changed_byte_leaves_one_of_the_last_two_states(
            states in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..=440), 2..5),
            slot in 0..2u64, at in 0..size_of::<Slot>() as u64, flip in 1..=255u8,
        ) {
            let file = tempfile::tempfile().unwrap();
            let open = || AnchorFile::under(file.try_clone().unwrap(), None).unwrap();
            let run = async {
                let anchor = open();
                for state in &states {
                    anchor.store(state).await.unwrap();
                }
                let (mut byte, at) = ([0], slot * SLOT_SPACING + at);
                file.read_exact_at(&mut byte, at).unwrap();
                file.write_all_at(&[byte[0] ^ flip], at).unwrap();
                open().load().await.unwrap()
            };
            let hit_newest = states.len() as u64 % 2 == slot;
            prop_assert_eq!(&*hazel_rt::block_on(run).unwrap(), &states[states.len() - 1 - usize::from(hit_newest)]);
        }
    }
}
