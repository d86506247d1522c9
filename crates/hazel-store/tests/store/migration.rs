//! Migrating the disks of format 1.

#![allow(clippy::unwrap_used, reason = "its helpers are tests too")]

use std::rc::Rc;

use hazel_core::Layout;

use crate::UNLIMITED;
use crate::format_1::{Ending, OldDisk};
use crate::rig::Read::Value;
use crate::rig::{self, Media, Rig};

impl OldDisk {
    fn media(&self) -> Rc<Media> {
        Rc::new(Media {
            blocks: self.blocks.clone().into(),
            length: self.length.into(),
            capacity: if self.is_full { self.length } else { UNLIMITED }.into(),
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

fn all() -> impl Iterator<Item = (String, OldDisk)> {
    let of =
        |layout| Ending::ALL.map(|ending| (format!("{layout}, {ending:?}"), OldDisk::load(layout, ending)));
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
