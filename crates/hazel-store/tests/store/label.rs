//! The disk's label.

use hazel_core::Layout;
use hazel_store::StoredLabel;

use crate::UNLIMITED;
use crate::rig::Rig;

#[test]
fn a_label_is_the_last_one_written_and_outlives_damage_to_one_copy() {
    for layout in Layout::ALL {
        let mut rig = Rig::new(layout, UNLIMITED, &[]);
        assert_eq!(rig.run(rig.store.label()), Ok(StoredLabel::default()));
        let mut older = Default::default();
        for (fill, len) in [(1, 1), (2, 4080), (3, 700_000), (4, 4081), (5, 100)] {
            older = rig.media.blocks.borrow().clone();
            rig.run(rig.store.set_label(&vec![fill; len])).unwrap();
            rig.reopen();
            assert_eq!(
                rig.run(rig.store.label()),
                Ok(StoredLabel { bytes: vec![fill; len], is_degraded: false })
            );
        }
        assert_eq!(rig.store.volume_ids(), []);

        let holds_it = |(_, block): &(&u64, &Vec<u8>)| block[16..116] == [5; 100];
        let copies: Vec<_> = rig.media.blocks.borrow().iter().filter(holds_it).map(|(at, _)| *at).collect();
        for (at, bytes) in copies.into_iter().zip([vec![5; 100], vec![]]) {
            rig.media.blocks.borrow_mut().insert(at, older[&at].clone());
            assert_eq!(rig.run(rig.store.label()).unwrap().bytes, bytes, "{layout}");
        }
    }
}

#[test]
fn a_label_that_is_cut_short_leaves_the_one_before() {
    for layout in Layout::ALL {
        let mut rig = Rig::new(layout, UNLIMITED, &[]);
        rig.run(rig.store.set_label(&[1; 9000])).unwrap();
        for _ in 0..2 {
            rig.media.full.set(true);
            rig.run(rig.store.set_label(&[2; 9000])).unwrap_err();
            rig.media.full.set(false);
            rig.reopen();
            assert_eq!(
                rig.run(rig.store.label()),
                Ok(StoredLabel { bytes: vec![1; 9000], is_degraded: false })
            );
        }
    }
}
