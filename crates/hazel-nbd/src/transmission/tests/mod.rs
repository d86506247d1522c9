mod rig;

use proptest::collection::vec;
use proptest::prelude::*;

use self::rig::*;
use super::*;

const MIB: u32 = 1 << 20;
const SIZE: u64 = 8 << 30;
const LIMIT: usize = 1 << 20;

fn pattern(len: u32, salt: u8) -> Vec<u8> {
    let period: Vec<_> = (0..251u8).map(|index| index ^ salt | 1).collect();
    let mut bytes = period.repeat(len as usize / 251 + 1);
    bytes.truncate(len as usize);
    bytes
}

#[test]
fn a_bad_request_gets_an_error_and_the_connection_goes_on() {
    for structured in [false, true] {
        let mut rig = Rig::new(SIZE, structured, LIMIT);
        assert_eq!(rig.ask(WRITE, 0, SIZE - 1, 2, b"ab").error, 28);
        assert_eq!(rig.ask(ZERO, 0, u64::MAX, 2, b"").error, 28);
        assert_eq!(rig.ask(WRITE, NO_HOLE, 0, 2, b"ab").error, 22);
        let invalid = [
            (READ, 0, SIZE, 1),
            (READ, 0, 0, 0),
            (READ, 0, 0, 32 * MIB + 1),
            (READ, 4, 0, 1),
            (TRIM, 0, u64::MAX, 4096),
            (ZERO, 16, 0, 4096),
            (STATUS, 0, SIZE, 1),
            (5, 0, 0, 4096),
        ];
        for (command, flags, offset, len) in invalid {
            assert_eq!(rig.ask(command, flags, offset, len, b"").error, 22);
        }
        assert_eq!(rig.ask(STATUS, 0, 0, 1, b"").error, if structured { 0 } else { 22 });
        assert_eq!(rig.ask(READ, FUA, SIZE - 1, 1, b"").data(SIZE - 1), [0]);
        assert!(rig.memory.blocks.borrow().is_empty());
    }
}

#[test]
fn a_wrong_magic_or_an_oversized_write_ends_the_connection() {
    let mut rig = Rig::new(SIZE, true, LIMIT);
    rig.queue(WRITE, 0, 0, 32 * MIB + 1, b"");
    assert_eq!(rig.feed(28), Err(Violation::WriteTooLong(32 * MIB + 1)));
    let mut rig = Rig::new(SIZE, true, LIMIT);
    rig.input = vec![0; 28];
    assert_eq!(rig.feed(28), Err(Violation::Magic));
}

#[test]
fn a_damaged_block_late_in_a_read_gives_an_error_and_none_of_its_bytes() {
    for structured in [false, true] {
        let mut rig = Rig::new(SIZE, structured, LIMIT);
        rig.memory.broken.set(Some((8000, Error::Io)));
        let answer = rig.ask(READ, 0, 0, 32 * MIB, b"");
        assert_eq!(answer.error, 5);
        let damaged = 8000 * 4096;
        assert!(answer.chunks.iter().all(|(&at, data)| !(at..at + data.len() as u64).contains(&damaged)));
        assert_eq!(rig.ask(READ, 0, 1, 2 * MIB, b"").data(1), vec![0; 2 << 20]);
    }
}

#[test]
fn a_write_that_fails_half_way_still_has_its_payload_taken() {
    let mut rig = Rig::new(SIZE, true, 0);
    rig.memory.broken.set(Some((40, Error::NoSpace)));
    assert_eq!(rig.ask(WRITE, FUA, 0, MIB, &pattern(MIB, 0)).error, 28);
    assert_eq!(rig.memory.blocks.borrow().len(), 32);
    assert_eq!(rig.ask(FLUSH, 0, 0, 0, b"").error, 0);
    assert!(!rig.memory.is_dirty.get());
}

#[test]
fn a_client_that_does_not_read_holds_no_more_than_its_limit() {
    for (command, len) in [(READ, 32 * MIB), (READ, 1), (99, 0)] {
        let mut rig = Rig::new(SIZE, true, LIMIT);
        (0..10_000).for_each(|_| _ = rig.queue(command, 0, 0, len, b""));
        while rig.feed(usize::MAX).is_ok() && !rig.jobs.is_empty() {
            rig.finish_a_job();
        }
        assert!(!rig.input.is_empty());
        assert!((1..=LIMIT).contains(&rig.transmission.take_output().len()));
    }
}

#[test]
fn zeroes_take_space_only_if_asked_to() {
    let mut rig = Rig::new(SIZE, true, LIMIT);
    rig.ask(ZERO, NO_HOLE, 4096, 8192, b"");
    assert_eq!(rig.ask(STATUS, 0, 96, MIB, b"").extents, [(4000, 3), (8192, 0), (MIB - 12_192, 3)]);
    assert_eq!(rig.ask(STATUS, REQ_ONE, 96, MIB, b"").extents, [(4000, 3)]);
    assert_eq!(rig.ask(ZERO, 0, 0, u32::MAX - 4095, b"").error, 0);
    assert!(rig.memory.blocks.borrow().is_empty());
}

#[test]
fn what_was_begun_is_answered_after_a_goodbye_or_a_stop() {
    for is_stop in [false, true] {
        let mut rig = Rig::new(SIZE, false, LIMIT);
        let begun = rig.queue(WRITE, 0, 0, MIB, &pattern(MIB, 0));
        rig.feed(100).unwrap();
        if is_stop {
            rig.transmission.stop();
        } else {
            rig.queue(DISC, 0, 0, 0, b"");
        }
        let late = rig.queue(TRIM, 0, 0, MIB, b"");
        rig.settle();
        assert!(rig.transmission.has_ended() && rig.answers[begun].is_done && !rig.answers[late].is_done);
        assert_eq!(rig.memory.blocks.borrow().len(), 256);
    }
}

#[test]
fn only_time_that_the_client_owes_counts_against_it() {
    let (limits, minute) = (Limits::default(), Duration::from_secs(60));
    let after = |command, fed| {
        let mut rig = Rig::new(SIZE, true, 0);
        rig.queue(command, 0, 0, MIB, &pattern(MIB, 0));
        rig.feed(fed).unwrap();
        rig.transmission.pass_time(minute, &limits)
    };
    assert_eq!(after(WRITE, 0), Ok(()));
    assert_eq!(after(WRITE, 27), Err(Violation::SlowRequest));
    assert_eq!(after(WRITE, 28), Err(Violation::SlowRequest));
    assert_eq!(after(WRITE, usize::MAX), Ok(()), "it is the server that waits, for memory");
    assert_eq!(after(READ, 28), Ok(()));
}

/// Mostly at or beside the edge of a block.
fn position() -> impl Strategy<Value = u32> {
    (0..80u32, prop_oneof![3 => Just(0), 1 => Just(1), 1 => Just(4095), 2 => 0..4096u32])
        .prop_map(|(block, byte)| block * 4096 + byte)
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_changes_read_back_as_from_an_array_of_bytes(
        changes in vec((0..4u8, position(), prop_oneof![position(), 0..5000u32], any::<u8>(), any::<bool>()), 1..6),
        reads in vec((position(), position()), 1..6),
        structured: bool,
        limit in prop_oneof![Just(0), Just(300 << 10), Just(8 << 20)],
        seed: u32,
    ) {
        let mut model = pattern(MIB, 0);
        let mut rig = Rig::new(MIB.into(), structured, limit);
        rig.seed = seed;
        rig.ask(WRITE, 0, 0, MIB, &model);
        for (kind, offset, len, salt, fua) in changes {
            let (len, start) = (len.max(1), offset as usize);
            let (end, payload) = (start + len as usize, pattern(len, salt));
            let (command, flags) = [(WRITE, 0), (ZERO, 0), (ZERO, NO_HOLE), (TRIM, 0)][usize::from(kind)];
            rig.memory.is_dirty.set(false);
            let sent = if command == WRITE { &payload[..] } else { &[] };
            prop_assert_eq!(rig.ask(command, flags | u16::from(fua), offset.into(), len, sent).error, 0);
            prop_assert!(!(fua && rig.memory.is_dirty.get()));
            match command {
                WRITE => model[start..end].copy_from_slice(&payload),
                ZERO => model[start..end].fill(0),
                _ => model.get_mut(start.next_multiple_of(4096)..end / 4096 * 4096).unwrap_or_default().fill(0),
            }
        }
        let reads = reads.into_iter().chain([(0, MIB)]).map(|(offset, len)| (offset, len.max(1)));
        let reads: Vec<_> = reads.map(|(at, len)| (rig.queue(READ, 0, at.into(), len, b""), at, len)).collect();
        rig.settle();
        for (cookie, offset, len) in reads {
            prop_assert!(rig.answers[cookie].data(offset.into()) == model[offset as usize..][..len as usize]);
        }
        if structured {
            let mut rest = &model[1..];
            for &(len, state) in &rig.ask(STATUS, 0, 1, MIB - 1, b"").extents {
                let extent = rest.split_off(..len as usize).unwrap();
                prop_assert!(len > 0 && (state == 0 || state == 3 && extent == vec![0; extent.len()]));
            }
            prop_assert!(rest.is_empty());
        }
    }

    #[test]
    fn any_header_gets_exactly_one_answer(
        headers in vec((prop_oneof![Just(READ), 3..9u16], 0..20u16, prop_oneof![0..1u64 << 20, any::<u64>()], 0..MIB), 1..20),
        structured: bool,
        seed: u32,
    ) {
        let mut rig = Rig::new(MIB.into(), structured, LIMIT);
        rig.seed = seed;
        headers.into_iter().for_each(|(command, flags, offset, len)| _ = rig.queue(command, flags, offset, len, b""));
        rig.settle();
        prop_assert!(rig.answers.iter().all(|answer| answer.is_done));
    }
}
