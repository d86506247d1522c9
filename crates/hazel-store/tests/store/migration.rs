//! Migrating the disks of format 1.

#![allow(clippy::unwrap_used, reason = "its helpers are tests too")]

use std::rc::Rc;

use futures_lite::future::block_on;
use hazel_core::Layout;
use hazel_store::Holdings;

use crate::format_1::{Ending, OldDisk};
use crate::rig::Read::Value;
use crate::rig::{Media, REGIONS_START, Ram, Rig};
use crate::{UNLIMITED, rig};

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
fn a_power_cut_may_tear_each_unflushed_block_and_spoil_each_free_one() {
    for ending in Ending::ALL {
        let stored = OldDisk::load(Layout::Plain, ending);
        let is_cut_short = |&steps: &u32| {
            let media = stored.media();
            // Each pair of sets gets a checkpoint of its own.
            media.budgets.set(Some(hazel_store::Budgets { pending: 1, ..rig::BUDGETS }));
            media.changes_left.set(Some(steps));
            let is_cut_short = rig::open(&media).is_err();
            media.changes_left.set(None);
            for (at, _) in media.unflushed.take() {
                media.blocks.borrow_mut().get_mut(&at).into_iter().for_each(|torn| torn[512..].fill(0xEE));
            }
            // This fails while the anchor is still of format 1, when nothing is free yet.
            let holdings = block_on(Holdings::of(Ram(media.clone()), &media.anchor.borrow()));
            if let Ok(Holdings { listed, unlisted, .. }) = holdings {
                let used: std::collections::BTreeSet<_> = listed.into_iter().chain(unlisted).collect();
                media.blocks.borrow_mut().retain(|at, _| *at < REGIONS_START || used.contains(at));
            }
            let context = format!("{ending:?}, after {steps} steps");
            stored.assert_whole(&rig::open(&media).expect(&context), &context);
            is_cut_short
        };
        assert!((0..).take_while(is_cut_short).count() > 10);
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
