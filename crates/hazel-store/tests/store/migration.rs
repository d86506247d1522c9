//! Disks of format 1, which the store of release 0.1.0 wrote through this rig. They are never made again.
//!
//! Each file is gzipped, and its numbers are little-endian `u64`s: the disk's length, the anchor with its length
//! before it, a count of blocks, each block's number, length and bytes, and then a volume, a sector and its value for
//! each sector that was written. The three volumes have `freshness`, `integrity` and no protection.

#![allow(clippy::unwrap_used, reason = "its helpers are tests too")]

use std::process::Command;
use std::rc::Rc;

use hazel_core::Layout;

use crate::UNLIMITED;
use crate::rig::Read::Value;
use crate::rig::{self, Blocks, Media, Rig};

struct Stored {
    layout: Layout,
    length: u64,
    capacity: u64,
    anchor: Vec<u8>,
    blocks: Blocks,
    values: Vec<[u64; 3]>,
}

fn number(bytes: &mut &[u8]) -> u64 {
    u64::from_le_bytes(bytes.split_off(..8).unwrap().try_into().unwrap())
}

fn counted(bytes: &mut &[u8]) -> Vec<u8> {
    let len = usize::try_from(number(bytes)).unwrap();
    bytes.split_off(..len).unwrap().into()
}

impl Stored {
    fn load(layout: Layout, state: &str) -> Self {
        let path = format!("{}/tests/store/format-1/{layout}-{state}.gz", env!("CARGO_MANIFEST_DIR"));
        let unpacked = Command::new("gzip").args(["-dc", &path]).output().unwrap().stdout;
        let bytes = &mut &unpacked[..];
        let (length, anchor) = (number(bytes), counted(bytes));
        let blocks = (0..number(bytes)).map(|_| (number(bytes), counted(bytes))).collect();
        let values: Vec<_> = (0..bytes.len() / 24).map(|_| [(); 3].map(|()| number(bytes))).collect();
        assert!(!values.is_empty());
        Self {
            layout,
            length,
            capacity: if state == "full" { length } else { UNLIMITED },
            anchor,
            blocks,
            values,
        }
    }

    fn media(&self) -> Rc<Media> {
        Rc::new(Media {
            blocks: self.blocks.clone().into(),
            length: self.length.into(),
            capacity: self.capacity.into(),
            anchor: self.anchor.clone().into(),
            has_metadata: (self.layout == Layout::Inline).into(),
            ..Media::default()
        })
    }

    fn assert_whole(&self, rig: &Rig, context: &str) {
        for &[volume, sector, value] in &self.values {
            let read = rig.read(usize::try_from(volume).unwrap(), sector..sector + 1);
            assert_eq!(read, [Value(value)], "{context}: sector {sector} of volume {volume}");
        }
    }
}

fn all() -> impl Iterator<Item = (String, Stored)> {
    let of = |layout| {
        ["stopped", "killed", "full"].map(|state| (format!("{layout}, {state}"), Stored::load(layout, state)))
    };
    Layout::ALL.into_iter().flat_map(of)
}

#[test]
fn every_sector_is_kept_and_can_be_overwritten_and_every_block_comes_back() {
    for (name, mut stored) in all() {
        let mut rig = rig::open(&stored.media()).expect(&name);
        stored.assert_whole(&rig, &name);
        rig.audit();
        for [volume, sector, value] in stored.values.iter_mut().filter(|[.., value]| *value != 0).step_by(3) {
            *value += 1;
            rig.write(usize::try_from(*volume).unwrap(), *sector..*sector + 1, *value).expect(&name);
        }
        rig.reopen();
        stored.assert_whole(&rig, &name);
        rig.run(rig.store.remove(&[0, 1, 2].map(rig::volume_id))).unwrap();
        assert_eq!(rig.audit(), [], "{name}");
    }
}

#[test]
fn a_kill_or_a_power_cut_at_any_step_loses_nothing() {
    for (name, stored) in all() {
        let is_cut_short = |steps: u32, lost_one_in: usize| {
            let media = stored.media();
            media.changes_left.set(Some(steps));
            let is_cut_short = rig::open(&media).is_err();
            media.changes_left.set(None);
            let unflushed = media.unflushed.take().into_iter().rev().enumerate();
            for (_, (at, old)) in
                unflushed.filter(|(nth, _)| (nth + 1 + steps as usize).is_multiple_of(lost_one_in))
            {
                match old {
                    Some(old) => media.blocks.borrow_mut().insert(at, old),
                    None => media.blocks.borrow_mut().remove(&at),
                };
            }
            let context = format!("{name}, after {steps} steps");
            let rig = rig::open(&media).expect(&context);
            stored.assert_whole(&rig, &context);
            rig.audit();
            is_cut_short
        };
        let steps = (0..).take_while(|&steps| [usize::MAX, 1, 2].map(|odds| is_cut_short(steps, odds))[0]);
        assert!(steps.count() > 10, "{name}");
    }
}
