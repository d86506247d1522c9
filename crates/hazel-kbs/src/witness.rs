//! What the broker remembers of each device's anchor. No I/O.
//!
//! ```text
//! record = version:u32 issued:u64 run:u64 epoch:u64 position:u64 checksum[32]      little-endian; BLAKE3
//! ```

use std::io;

use hazel_control::{AnchorMark, Occasion, Witnessed};

const VERSION: u32 = 1;

/// What is known after a device has shown a mark.
pub(crate) fn observe(known: Witnessed, occasion: Occasion, mark: AnchorMark) -> Witnessed {
    let run = known.run.max(mark.run).saturating_add(1);
    match occasion {
        Occasion::Start if mark >= known.newest => Witnessed { newest: mark, run },
        Occasion::Progress if mark.run == known.run => Witnessed { newest: mark.max(known.newest), ..known },
        Occasion::Salvage => Witnessed { newest: AnchorMark { run, ..AnchorMark::default() }, run },
        Occasion::Start | Occasion::Progress => known,
    }
}

pub(crate) fn encode(Witnessed { newest, run }: Witnessed) -> Vec<u8> {
    let numbers = [run, newest.run, newest.epoch, newest.position].map(u64::to_le_bytes);
    let fields = [&VERSION.to_le_bytes(), numbers.as_flattened()].concat();
    [&fields[..], blake3::hash(&fields).as_bytes()].concat()
}

/// An empty record is that of a device which was never seen.
pub(crate) fn decode(record: &[u8]) -> io::Result<Witnessed> {
    if record.is_empty() {
        return Ok(Witnessed::default());
    }
    let fields = record
        .split_last_chunk::<{ blake3::OUT_LEN }>()
        .filter(|(fields, sum)| blake3::hash(fields) == **sum);
    let fields = fields.and_then(|(fields, _)| fields.split_first_chunk());
    match fields.map(|(version, numbers)| (u32::from_le_bytes(*version), numbers.as_chunks().0)) {
        Some((VERSION, &[issued, run, epoch, position])) => {
            let [issued, run, epoch, position] = [issued, run, epoch, position].map(u64::from_le_bytes);
            Ok(Witnessed { newest: AnchorMark { run, epoch, position }, run: issued })
        }
        Some((version, _)) if version > VERSION => {
            Err(io::Error::other(format!("its witness record has version {version}; upgrade Hazel")))
        }
        _ => Err(io::Error::other("its witness record is damaged; delete that to believe the server once")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mark(run: u64, position: u64) -> AnchorMark {
        AnchorMark { run, epoch: 1, position }
    }

    #[test]
    fn of_two_copies_only_the_last_to_start_counts() {
        let first = observe(Witnessed::default(), Occasion::Start, mark(4, 10));
        let second = observe(first, Occasion::Start, mark(4, 10));
        assert_eq!((first.run, second.run), (5, 6));
        assert_eq!(observe(second, Occasion::Progress, mark(5, 999)), second);
        let moved = observe(second, Occasion::Progress, mark(6, 11));
        assert_eq!(moved.newest, mark(6, 11));
        for behind in [mark(5, 999), mark(6, 10)] {
            assert_eq!(observe(moved, Occasion::Start, behind), moved);
            assert_eq!(observe(moved, Occasion::Progress, behind), moved);
        }
        assert!(observe(moved, Occasion::Salvage, AnchorMark::default()).newest > mark(6, u64::MAX));
    }

    #[test]
    fn a_record_comes_back_or_is_refused() {
        let known = Witnessed { newest: mark(2, 3), run: 4 };
        let record = encode(known);
        assert_eq!(
            record[..36],
            *b"\x01\0\0\0\x04\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0"
        );
        assert_eq!(decode(&record).unwrap(), known);
        assert!((1..record.len()).all(|len| decode(&record[..len]).is_err()));
        let newer = [&[2, 0, 0, 0][..], blake3::hash(&[2, 0, 0, 0]).as_bytes()].concat();
        assert!(decode(&newer).unwrap_err().to_string().contains("version 2"));
    }
}
