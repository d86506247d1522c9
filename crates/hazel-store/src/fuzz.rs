//! Entry points for the fuzzers: a real store, on a disk in memory that does what the input says.

#[allow(dead_code, reason = "the fuzzers use only a part")]
#[path = "../tests/store/rig.rs"]
mod rig;

use std::collections::BTreeMap;
use std::ops::Range;

use arbitrary::{Result, Unstructured};
use hazel_core::Protection::Freshness;
use hazel_core::{
    DeviceId, Key, KeyId, Layout, Protection, SECTOR_SIZE, Seal, SealedDevice, Version, WriterId,
};

use self::rig::Read::{Refused, Value};
use self::rig::{Blocks, Rig, spans};
use crate::OpenError;
use crate::checkpoint::Occasion;
use crate::format::anchor::AnchorState;
use crate::format::geometry::Geometry;
use crate::format::journal::{AuthenticBlock, Record};
use crate::format::leaf_page::Run;
use crate::format::ring::RingEntry;
use crate::format::set_sector::Entry;
use crate::format::tree::VolumeEntry;
use crate::format::{Address, Keys, header, journal, leaf_page, stamp};

const CAPACITY: u64 = u64::MAX;

/// Appends journal blocks that are signed with the store's own key but say anything, and recovers. A volume that
/// they do not name must stay right or refused. Other inputs go straight to the parsers.
pub fn journal(input: &[u8]) {
    let run = match input.split_first() {
        Some((first @ 0..192, script)) => replay(layout_of(*first), &mut Unstructured::new(script)),
        Some((first, bytes)) => return parse(layout_of(*first), bytes),
        None => return,
    };
    run.expect("any input is a script");
}

/// Uses a store while its blocks are flipped, zeroed, swapped and replayed. Each read must be right or refused,
/// nothing is refused without cause, and a sector heals when it is rewritten.
pub fn sets(input: &[u8]) {
    let Some((first, input)) = input.split_first() else { return };
    let layout = layout_of(*first);
    let rig = Rig::new(layout, CAPACITY, &[(2 * spans(layout).1, Freshness)]);
    let lab = Lab { layout, rig, model: BTreeMap::new(), history: Vec::new(), tampered: false };
    lab.run(&mut Unstructured::new(input)).expect("any input is a script");
}

fn layout_of(byte: u8) -> Layout {
    Layout::ALL[usize::from(byte % 2)]
}

fn borders(layout: Layout) -> [u64; 3] {
    let (set, page) = spans(layout);
    [set, 2 * set, page]
}

/// Opens the disk again. If it is refused, it must be left as it was.
fn reopen(rig: &Rig) -> Option<Rig> {
    let snapshot = || (rig.media.blocks.borrow().clone(), rig.media.anchor.borrow().clone());
    let before = snapshot();
    match rig::open(&rig.media) {
        Ok(rig) => return Some(rig),
        Err(OpenError::Refused(_)) => assert!(snapshot() == before, "a refused disk was modified"),
        Err(other) => panic!("the disk was neither opened nor refused: {other}"),
    }
    None
}

/// A few sectors about the border of two sets, or of two leaf pages.
fn sectors(layout: Layout, script: &mut Unstructured<'_>) -> Result<Range<u64>> {
    let first = script.choose(&borders(layout))? - 3 + script.int_in_range(0..=5)?;
    Ok(first..first + script.int_in_range(1..=3)?)
}

struct Lab {
    layout: Layout,
    rig: Rig,
    model: BTreeMap<u64, u64>,
    /// Earlier states of the disk.
    history: Vec<Blocks>,
    tampered: bool,
}

impl Lab {
    fn run(mut self, script: &mut Unstructured<'_>) -> Result<()> {
        let (layout, (set, _)) = (self.layout, spans(self.layout));
        for value in 1..=64 {
            match script.int_in_range(0..=15)? {
                _ if script.is_empty() => break,
                0..5 => self.write(sectors(layout, script)?, value),
                5 => self.deallocate(sectors(layout, script)?),
                6 => self.deallocate(
                    sectors(layout, script)
                        .map(|near| near.start / set * set..near.end.next_multiple_of(set))?,
                ),
                7 => self.check(sectors(layout, script)?),
                8 | 9 => {
                    self.rig
                        .run(crate::checkpoint::run_alone(&self.rig.store, Occasion::Routine))
                        .expect("the disk works");
                    self.history.push(self.rig.media.blocks.borrow().clone());
                }
                10 | 11 => {
                    // An adversary may undo what was not flushed, as a power cut could.
                    self.rig.run(self.rig.volume(0).flush()).expect("the disk works");
                    self.history.push(self.rig.media.blocks.borrow().clone());
                    if script.arbitrary()? {
                        self.tamper(script)?;
                    }
                    match reopen(&self.rig) {
                        Some(rig) => self.rig = rig,
                        None if self.tampered => return Ok(()),
                        None => panic!("an honest disk was refused"),
                    }
                }
                _ => self.tamper(script)?,
            }
        }
        borders(layout).into_iter().for_each(|border| self.check(border - 4..border + 6));
        Ok(())
    }

    fn write(&mut self, sectors: Range<u64>, value: u64) {
        self.rig.write(0, sectors.clone(), value).expect("the disk works");
        self.model.extend(sectors.clone().map(|sector| (sector, value)));
        assert!(self.rig.read(0, sectors).iter().all(|&read| read == Value(value)), "a write did not heal");
    }

    fn deallocate(&mut self, sectors: Range<u64>) {
        self.rig.run(self.rig.volume(0).deallocate(sectors.clone())).expect("the disk works");
        self.model.retain(|sector, _| !sectors.contains(sector));
        assert_eq!(
            self.rig.read(0, sectors.start..sectors.start + 1),
            [Value(0)],
            "a deallocation did not heal"
        );
    }

    fn check(&self, sectors: Range<u64>) {
        for (sector, read) in sectors.clone().zip(self.rig.read(0, sectors)) {
            let right = Value(self.model.get(&sector).copied().unwrap_or(0));
            assert!(
                read == right || read == Refused && self.tampered,
                "sector {sector} is {read:?}, not {right:?}"
            );
        }
    }

    /// Changes one block, or all the blocks, of a kind.
    fn tamper(&mut self, script: &mut Unstructured<'_>) -> Result<()> {
        let kind = self.rig.blocks_starting_with(script.choose(&[&b"HazelSet"[..], b"HazelLef", b""])?);
        if kind.is_empty() {
            return Ok(());
        }
        self.tampered = true;
        let victims = if script.arbitrary()? { kind.clone() } else { vec![*script.choose(&kind)?] };
        let (how, at, flip) =
            (script.int_in_range(0..=3)?, usize::from(script.arbitrary::<u16>()?), script.arbitrary::<u8>()?);
        let blocks = &mut *self.rig.media.blocks.borrow_mut();
        let other = blocks[script.choose(&kind)?].clone();
        let old = self.history.get(script.int_in_range(0..=self.history.len())?);
        for victim in victims {
            let block = blocks.entry(victim).or_default();
            match (how, old.and_then(|old| old.get(&victim))) {
                // Counted from the end, where any metadata is.
                (0, _) => block
                    .iter_mut()
                    .rev()
                    .skip(at % (SECTOR_SIZE + 64))
                    .take(1)
                    .for_each(|byte| *byte ^= flip),
                (1, _) => block.clone_from(&other),
                (2, Some(old)) => block.clone_from(old),
                _ => block.fill(0),
            }
        }
        Ok(())
    }
}

fn replay(layout: Layout, script: &mut Unstructured<'_>) -> Result<()> {
    let (set, page) = spans(layout);
    let levels = [Freshness, Protection::None, Freshness];
    let mut rig = Rig::new(layout, CAPACITY, &levels.map(|level| (2 * page, level)));
    const BYSTANDER: usize = 2;

    rig.write(BYSTANDER, 0..1, 1).expect("the disk works");
    rig.write(0, set - 1..set + 1, 2).expect("the disk works");
    if script.arbitrary()? {
        rig.restart();
    }
    rig.run(rig.volume(0).flush()).expect("the disk works");

    let (mut anchored, keys, geometry) = secrets(&rig);
    let mut end = anchored.flushed;
    for _ in 0..script.int_in_range(1..=4)? {
        let (mut block, at) = ([0; SECTOR_SIZE], geometry.journal_run(end.position).start);
        end = journal::seal(&keys, anchored.epoch, end, &any_records(layout, script)?, &mut block);
        let read = AuthenticBlock::check(&keys.journal, &block).expect("it was just sealed");
        if read.records(layout).any(|record| record.volume() == Some(2)) {
            return Ok(());
        }
        rig.media.blocks.borrow_mut().insert(at, block.to_vec());
        if script.arbitrary()? {
            anchored.flushed = end;
        }
    }
    rig.media.anchor.replace(anchored.encode().to_vec());

    for _ in 0..2 {
        let Some(reopened) = reopen(&rig) else { break };
        rig = reopened;
        assert!(matches!(rig.read(BYSTANDER, 0..2)[..], [Value(1) | Refused, Value(0) | Refused]));
        rig.read(0, sectors(layout, script)?);
    }
    Ok(())
}

/// What it takes to forge a journal block.
fn secrets(rig: &Rig) -> (AnchorState, Keys, Geometry) {
    let anchored = AnchorState::decode(&rig.media.anchor.borrow()).expect("the anchor is whole");
    let keys = Keys::derive(&anchored.secret);
    let header = header::decode(&keys, anchored.device, &whole(&rig.media.blocks.borrow()[&0]));
    (anchored, keys, header.expect("the header is whole").geometry)
}

/// Plausible records, with a few of their bytes changed.
fn any_records(layout: Layout, script: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    let (mut records, (set, _)) = (Vec::new(), spans(layout));
    for _ in 0..script.int_in_range(1..=6)? {
        let (volume, sectors) = (*script.choose(&[0, 0, 1, 3])?, sectors(layout, script)?);
        let (counter, block) = (script.int_in_range(0..=3u64)?, script.int_in_range(500..=1400)?);
        let seal = Seal::new(Version { generation: 0, key_id: KeyId(0), counter }, [0; 16]);
        let entries = [0, 1, 2].map(|nth| Entry::unchecked(seal, Address::new(block + nth)));
        let (first, flag) = (sectors.start, script.arbitrary()?);
        let record = match script.int_in_range(0..=7)? {
            0..3 => {
                Record::Write { volume, first, entries: &entries[..=script.choose_index(3)?], is_move: flag }
            }
            3 => Record::Deallocate {
                volume,
                sectors: *script.choose(&[0, set, first - 1])?..sectors.end + set,
            },
            4 => Record::Place { volume, first: first / set * set, start: block },
            5 => Record::Backed { blocks: block..block + counter * 100 },
            6 => Record::Activity { volume, is_active: flag },
            _ => Record::Writer { volume, writer: WriterId::from_bytes([1; 16]), keeps_loss: flag },
        };
        record.push_to(&mut records);
    }
    while script.arbitrary::<u8>()? >= 192 {
        let at = script.choose_index(records.len())?;
        records[at] ^= script.arbitrary::<u8>()?;
    }
    Ok(records)
}

fn whole(bytes: &[u8]) -> [u8; SECTOR_SIZE] {
    let mut block = [0; SECTOR_SIZE];
    let len = bytes.len().min(SECTOR_SIZE);
    block[..len].copy_from_slice(&bytes[..len]);
    block
}

/// Nothing is authentic until it is signed. Whatever parses after that means the same when it is written again.
fn parse(layout: Layout, bytes: &[u8]) {
    let (keys, device) = (Keys::derive(&Key::from_bytes(&[7; 32])), DeviceId::from_bytes([0; 16]));
    let mut block = whole(bytes);
    assert!(
        AuthenticBlock::check(&keys.journal, &block).is_none() && RingEntry::check(&keys, &block).is_none()
    );
    assert!(header::decode(&keys, device, &block).is_err());

    let (run, metadata) =
        (Run { id: 0.into(), start: Address::new(1) }, std::array::from_fn(|index| block[index]));
    assert!(stamp::stamped_seal(&keys, run, 0, &metadata).is_none());
    assert!(stamp::unproved_seal(&metadata, &block) != Seal::UNWRITTEN || block == [0; _]);

    keys.header.sign(&mut block);
    if let Ok(header::Header { geometry, .. }) = header::decode(&keys, device, &block) {
        let again = header::decode(&keys, device, &header::encode(&keys, device, geometry));
        assert_eq!(again.map(|header| header.geometry), Ok(geometry));
    }
    assert!(leaf_page::decode(layout, &block).all(|(_, leaf, _)| leaf.sectors(layout) > 0));
    if let Some(volumes) = VolumeEntry::decode_all(&block) {
        assert_eq!(VolumeEntry::decode_all(&VolumeEntry::encode_all(&volumes)), Some(volumes));
    }
    let covered = SECTOR_SIZE.min(56 + usize::from(u16::from_le_bytes([block[52], block[53]])));
    keys.journal.sign(&mut block[..covered]);
    if let Some(read) = AuthenticBlock::check(&keys.journal, &block) {
        let mut bytes = Vec::new();
        assert!(read.records(layout).all(|record| record.push_to(&mut bytes)));
        assert!(AuthenticBlock { bytes, ..read.clone() }.records(layout).eq(read.records(layout)));
    }
    if let Ok(anchored) = AnchorState::decode(bytes) {
        assert_eq!(AnchorState::decode(&anchored.encode()).ok(), Some(anchored));
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, max_shrink_iters: 200, ..crate::seeded() })]

        #[test]
        fn journal(input in vec(any::<u8>(), 0..200)) {
            super::journal(&input);
        }

        #[test]
        fn sets(input in vec(any::<u8>(), 0..200)) {
            super::sets(&input);
        }
    }
}
