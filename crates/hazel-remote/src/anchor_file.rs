//! An anchor in a file: two preallocated, checksummed slots, written in turn with one `fdatasync` each.
//!
//! A slot holds the mark that the broker is shown, as three little-endian `u64`, then from version 2 on the
//! disk's [`Condition`], and then the store's state. On a machine with a key of its own, all that is in an
//! envelope under that key, and from version 2 on under the slot's sequence number too.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use hazel_control::{AnchorMark, Envelope, Identity, IdentityConfig, KeyDirectory, Progress};
use hazel_core::Key;
use hazel_rt::fs::{File, Mode};
use hazel_service::{BootId, Failure, files};
use hazel_store::{Anchor, AnchorSummary};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};
use zeroize::{Zeroize, Zeroizing};

use crate::disk_file::mode_for;
use crate::progress::AnchorRecord;

/// Each slot has a block to itself, so that writing one cannot tear the other.
const SLOT_SPACING: u64 = 4096;
const FILE_LEN: usize = 8192;
const VERSION: u32 = 2;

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
    fn new(
        sequence: u64,
        key: Option<&Key>,
        mark: AnchorMark,
        condition: Condition,
        state: &[u8],
    ) -> io::Result<Box<Self>> {
        let numbers = [mark.run, mark.epoch, mark.position].map(u64::to_le_bytes);
        let mut bytes = Zeroizing::new([numbers.as_flattened(), &condition.encode(), state].concat());
        let mut slot = Box::new(Self::new_zeroed());
        (slot.version, slot.sequence) = (VERSION.into(), sequence.into());
        if let Some(key) = key {
            bytes = slot.envelope(key).seal(&bytes).into();
        }
        slot.bytes
            .get_mut(..bytes.len())
            .ok_or_else(|| invalid("the state does not fit"))?
            .copy_from_slice(&bytes);
        slot.len.set(u32::try_from(bytes.len()).map_err(io::Error::other)?);
        slot.checksum = slot.expected_checksum();
        Ok(slot)
    }

    fn envelope<'a>(&self, key: &'a Key) -> Envelope<'a> {
        let sequence = if self.version > 1 { self.sequence.as_bytes().to_vec() } else { Vec::new() };
        Envelope::derived(b"HAZELANC", "machine key", move |salt| key.derive(&[salt, &sequence]))
    }

    fn offset(&self) -> u64 {
        self.sequence.get() % 2 * SLOT_SPACING
    }

    fn progress(&self) -> Progress {
        Progress { number: self.sequence.get(), digest: self.checksum }
    }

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

/// What a server must know of a disk at its next start, beside the store's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Condition {
    pub(crate) cache: Cache,
    /// A gateway has shown that the disk and this anchor were rolled back together.
    pub(crate) went_back: bool,
    /// Of the file of [permits](crate::permits).
    pub(crate) permits: Digest,
}

/// What became of the writes that the disk had taken and not flushed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Cache {
    /// There are none.
    #[default]
    Flushed,
    /// They are safe while the machine stays in this boot, whatever happens to the process.
    HeldDuring(BootId),
    /// The disk has failed or gone away.
    MayBeLost,
}

impl Condition {
    fn encode(self) -> [u8; 34] {
        let (code, boot) = match self.cache {
            Cache::Flushed => (0, [0; 16]),
            Cache::HeldDuring(boot) => (1, boot.0),
            Cache::MayBeLost => (2, [0; 16]),
        };
        let mut bytes = [code; 34];
        bytes[1] = self.went_back.into();
        bytes[2..].copy_from_slice([boot, self.permits].as_flattened());
        bytes
    }

    fn decode([code, went_back, rest @ ..]: [u8; 34]) -> Option<Self> {
        let [boot, permits]: [[u8; 16]; 2] = zerocopy::transmute!(rest);
        let cache =
            *[Cache::Flushed, Cache::HeldDuring(BootId(boot)), Cache::MayBeLost].get(usize::from(code))?;
        Some(Self { cache, went_back: went_back != 0, permits })
    }
}

/// What the newest slot holds.
pub(crate) struct Contents {
    progress: Progress,
    mark: AnchorMark,
    condition: Condition,
    pub(crate) state: State,
}

#[derive(Clone)]
pub(crate) struct AnchorFile {
    file: File,
    key: Option<Arc<Key>>,
    /// Where the record of its progress is.
    keys: Option<KeyDirectory>,
    /// The sequence number and state of the newest slot that is known to be durable. It is held during a write.
    durable: Arc<tokio::sync::Mutex<(u64, State)>>,
    standing: Arc<Mutex<Standing>>,
}

#[derive(Default)]
struct Standing {
    mark: AnchorMark,
    /// Without a run from the broker the mark stays as it is, so that an old copy cannot catch up by running.
    run: Option<u64>,
    /// As the next write is to have it.
    condition: Condition,
    /// The state of the last write, which may have landed even if it failed.
    attempted: State,
    /// It is opened once a state has named the device.
    record: Option<Arc<AnchorRecord>>,
    /// Whether the record may wait for [`AnchorFile::sync_record`].
    may_record_lag: bool,
    /// Whether the record has shown that another copy came further.
    is_old_copy: bool,
    /// Whether the next write is to outdate all other copies.
    supersedes: bool,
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
        Self::under(file, identity.machine_key(), identity.key_directory())
    }

    fn under(file: std::fs::File, key: Option<&Key>, keys: Option<KeyDirectory>) -> io::Result<Self> {
        // Its record is written along with it, and may be on a disk when it is not.
        let beside_record =
            keys.as_ref().and_then(|keys| std::fs::File::open(keys.machine_key().file()?).ok());
        let is_record_in_memory = beside_record.as_ref().map(mode_for).transpose()? != Some(Mode::Ring);
        let (mode, key) =
            (if is_record_in_memory { mode_for(&file)? } else { Mode::Ring }, key.cloned().map(Arc::new));
        Ok(Self {
            file: File::from_std(file, mode),
            key,
            keys,
            durable: Arc::default(),
            standing: Arc::default(),
        })
    }

    /// The record of the device that `state` names, if this machine keeps records.
    fn record(&self, state: &[u8]) -> io::Result<Option<Arc<AnchorRecord>>> {
        let known = self.standing.lock().record.clone();
        let (None, Some(keys), Ok(summary)) = (&known, &self.keys, AnchorSummary::of(state)) else {
            return Ok(known);
        };
        let record = Arc::new(AnchorRecord::open(keys, summary.device)?);
        self.standing.lock().record = Some(record.clone());
        Ok(Some(record))
    }

    /// Whether the record showed, when this was loaded, that another copy of it had come further.
    pub(crate) fn is_old_copy(&self) -> bool {
        self.standing.lock().is_old_copy
    }

    /// Has the next write make this the latest copy, whatever the record says.
    pub(crate) fn supersede_copies(&self) {
        self.standing.lock().supersedes = true;
    }

    /// Says whether a write may be done before its record is synced.
    pub(crate) fn let_record_lag(&self, may_lag: bool) {
        self.standing.lock().may_record_lag = may_lag;
    }

    pub(crate) async fn sync_record(&self) -> io::Result<()> {
        let record = self.standing.lock().record.clone().filter(|record| record.is_unsynced());
        match record {
            Some(record) => self.file.blocking(move |_| record.sync()).await,
            None => Ok(()),
        }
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

    pub(crate) fn condition(&self) -> Condition {
        self.standing.lock().condition
    }

    /// It counts from the next write on.
    pub(crate) fn set_condition(&self, change: impl FnOnce(&mut Condition)) {
        change(&mut self.standing.lock().condition);
    }

    /// Changes the condition durably.
    pub(crate) async fn note(&self, change: impl FnOnce(&mut Condition)) -> io::Result<()> {
        self.set_condition(change);
        self.rewrite().await
    }

    /// Writes the last state again.
    pub(crate) async fn rewrite(&self) -> io::Result<()> {
        let durable = self.durable.clone().lock_owned().await;
        // A write that failed may have landed, and must not be undone.
        let state = self.standing.lock().attempted.clone();

        self.write(durable, state).await
    }

    async fn write(&self, mut durable: OwnedMutexGuard<(u64, State)>, state: State) -> io::Result<()> {
        let mut mark = self.mark();
        if let Some(run) = self.run() {
            let AnchorSummary { epoch, position, .. } =
                AnchorSummary::of(&state).map_err(io::Error::other)?;
            mark = AnchorMark { run, epoch, position };
        }
        let record = self.record(&state)?;
        let superseded = record.as_ref().filter(|_| std::mem::take(&mut self.standing.lock().supersedes));
        let sequence = superseded.map_or(durable.0, |record| record.number_beyond(durable.0)).wrapping_add(1);
        let slot = Slot::new(sequence, self.key.as_deref(), mark, self.condition(), &state)?;
        self.standing.lock().attempted = state.clone();
        // Straight into the page cache, which keeps the secret out of the pool of I/O buffers. The lock goes along, so
        // that no later write can overtake this one.
        let standing = self.standing.clone();
        let write = move |file: &std::fs::File| {
            file.write_all_at(slot.as_bytes(), slot.offset())?;
            file.sync_data()?;
            (*durable, standing.lock().mark) = ((sequence, state), mark);
            let Some(record) = record else { return Ok(()) };
            record.write(slot.progress())?;
            let may_lag = standing.lock().may_record_lag;
            if may_lag { Ok(()) } else { record.sync() }
        };
        self.file.blocking(write).await
    }

    /// An error of kind `InvalidData` means that there is none.
    pub(crate) fn read(&self) -> io::Result<Contents> {
        let slots = [self.read_slot(0)?, self.read_slot(1)?];
        let newest = slots.iter().flatten().max_by_key(|slot| slot.sequence.get());
        let newest =
            newest.ok_or_else(|| invalid("it is empty or damaged: neither slot passes its checksum"))?;
        if !(1..=VERSION).contains(&newest.version.get()) {
            return Err(io::Error::new(
                io::ErrorKind::Unsupported,
                format!("it has format version {}, which needs a newer release", newest.version),
            ));
        }
        let split = |bytes: &[u8]| {
            let ([run, epoch, position], state) = <[U64; 3]>::read_from_prefix(bytes).ok()?;
            let mark = AnchorMark { run: run.get(), epoch: epoch.get(), position: position.get() };
            let (condition, state) = match newest.version.get() {
                1 => (Condition::default(), state),
                _ => state
                    .split_first_chunk()
                    .and_then(|(bytes, rest)| Some((Condition::decode(*bytes)?, rest)))?,
            };
            Some(Contents { progress: newest.progress(), mark, condition, state: state.to_vec().into() })
        };
        let wrong_length = || invalid("its length is wrong");
        let bytes = newest.bytes.get(..newest.len.get() as usize).ok_or_else(wrong_length)?;
        match &self.key {
            Some(key) => newest.envelope(key).open(bytes, split).map_err(io::Error::other),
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

/// Rewrites an anchor for another machine key. It can be repeated. One that is damaged is left to a salvage, and an old
/// copy is refused, since it would pass for the latest afterwards.
pub fn reseal_anchor(path: &Path, from: &IdentityConfig, to: &IdentityConfig) -> Result<(), Failure> {
    let open = |identity: &IdentityConfig| {
        let key = identity.bound_machine_key()?;
        Ok::<_, Failure>(AnchorFile::under(
            std::fs::File::open(path)?,
            key.as_ref(),
            identity.key_directory(),
        )?)
    };
    let reseal = || {
        let (old, new) = (open(from)?, open(to)?);
        let Contents { progress, mark, condition, state } = match old.read() {
            _ if new.key.is_some() && new.read().is_ok() => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => return Ok(()),
            read => read?,
        };
        if old.record(&state)?.is_some_and(|record| record.outdates(progress)) {
            return Err(Failure::tampering("it is an older copy"));
        }
        let (slot, mut bytes) = (
            Slot::new(progress.number, new.key.as_deref(), mark, condition, &state)?,
            Zeroizing::new([0; FILE_LEN]),
        );
        bytes[usize::try_from(slot.offset())?..][..size_of::<Slot>()].copy_from_slice(slot.as_bytes());
        files::replace(path, &*bytes)?;
        new.record(&state)?
            .map(|record| record.write(slot.progress()).and_then(|()| record.sync()))
            .transpose()?;
        Ok(())
    };
    reseal().map_err(|failure| failure.context(format!("cannot rewrite the anchor {path:?}")))
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

impl Anchor for AnchorFile {
    async fn load(&self) -> io::Result<State> {
        let mut durable = self.durable.lock().await;
        // A killed predecessor may have left its last update in the page cache alone.
        self.file.sync_data().await?;
        let Contents { progress, mark, condition, state } = self.read()?;
        let record = self.record(&state)?;
        let mut standing = self.standing.lock();
        // The broker has witnessed what was read first, so no other copy may take its place.
        if !durable.1.is_empty()
            && (mark < standing.mark || state != durable.1 && state != standing.attempted)
        {
            return Err(io::Error::other("it was replaced while it was in use"));
        }
        if durable.1.is_empty() {
            standing.condition = condition;
            standing.is_old_copy = record.is_some_and(|record| record.outdates(progress));
        }
        (*durable, standing.mark, standing.attempted) =
            ((progress.number, state.clone()), mark, state.clone());
        Ok(state)
    }

    async fn store(&self, state: &[u8]) -> io::Result<()> {
        self.write(self.durable.clone().lock_owned().await, state.to_vec().into()).await
    }
}

impl AnchorFile {
    /// Whether the broker has taken note of it since it was opened.
    pub(crate) fn is_witnessed(&self) -> bool {
        self.run().is_some()
    }
}

/// Zeroes match no file.
pub(crate) type Digest = [u8; 16];

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_torn_update_leaves_the_one_before_and_two_bad_slots_are_an_error() {
        let file = tempfile::tempfile().unwrap();
        let open = || AnchorFile::under(file.try_clone().unwrap(), None, None).unwrap();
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
        let open = || AnchorFile::under(file.try_clone().unwrap(), None, None).unwrap();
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
        let open = |key| AnchorFile::under(file.try_clone().unwrap(), key, None).unwrap();
        let run = async {
            open(None).store(b"forged").await.unwrap();
            open(Some(&key)).load().await.unwrap_err();
            open(Some(&key)).store(b"secret").await.unwrap();
            assert_eq!(*open(Some(&key)).load().await.unwrap(), b"secret");
            let mut stored = [0; 512];
            file.read_exact_at(&mut stored, SLOT_SPACING).unwrap();
            assert!(stored != [0; 512] && !stored.windows(6).any(|bytes| bytes == b"secret"));
            // An old slot cannot be given a later number.
            let mut renumbered = Slot::read_from_bytes(&stored).unwrap();
            renumbered.sequence += 2;
            renumbered.checksum = renumbered.expected_checksum();
            file.write_all_at(renumbered.as_bytes(), SLOT_SPACING).unwrap();
            open(Some(&key)).load().await.unwrap_err();
        };
        hazel_rt::block_on(run).unwrap();
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn one_changed_byte_leaves_one_of_the_last_two_states(
            states in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..=406), 2..5),
            slot in 0..2u64, at in 0..size_of::<Slot>() as u64, flip in 1..=255u8,
        ) {
            let file = tempfile::tempfile().unwrap();
            let open = || AnchorFile::under(file.try_clone().unwrap(), None, None).unwrap();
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
