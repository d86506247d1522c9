//! The codec against itself.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::encode::Encoder;
use super::lab::{decode, decode_split, encode, encode_with};
use super::pdu::{Digests, Extent, Handshake, Pdu};
use crate::Command;

pub(crate) fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

fn any_pdu() -> impl Strategy<Value = (Pdu, Vec<u8>)> {
    (0..9usize, any::<[u8; 64]>(), vec(any::<u8>(), 1..300), any::<[bool; 2]>()).prop_map(
        |(choice, body, data, [last, success])| {
            let extent = Extent::new(body[0].into(), body[1].into(), body[2].into(), data.len());
            match choice {
                0 => (Pdu::HostData { extent, last }, data),
                1 => (Pdu::TargetData { extent, last, success }, data),
                2 => (Pdu::Command(zerocopy::transmute!(body)), data),
                other => (Pdu::from_parts([0, 1, 3, 4, 5, 9][other % 6], 0, &body).unwrap(), Vec::new()),
            }
        },
    )
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn pdus_survive_any_split_digests_and_alignment(
        pdus in vec(any_pdu(), 1..8),
        digests in 0..4u8,
        alignment in 0..32u8,
        steps in vec(1..200usize, 1..8),
    ) {
        let digests = Digests::from_bits(digests);
        let encoder = Encoder::for_peer(&Handshake { alignment, ..Handshake::new(digests, 0) });
        let bytes: Vec<_> = pdus.iter().flat_map(|(pdu, data)| encode_with(encoder, pdu, data)).collect();
        let expected: Vec<_> = pdus.into_iter().map(|(pdu, data)| (pdu, Some(data))).collect();
        prop_assert_eq!(decode_split(digests, &bytes, &steps), Ok(expected));
    }

    #[test]
    fn garbage_decodes_the_same_however_it_is_split(
        pdus in vec(any_pdu(), 0..4),
        garbage in vec(any::<u8>(), 1..200),
        damage in vec((0..100usize, any::<u8>()), 0..4),
        digests in 0..4u8,
        steps in vec(1..50usize, 1..8),
    ) {
        let digests = Digests::from_bits(digests);
        let mut bytes: Vec<_> = pdus.iter().flat_map(|(pdu, data)| encode(digests, pdu, data)).chain(garbage).collect();
        let len = bytes.len();
        damage.into_iter().for_each(|(at, byte)| bytes[at % len] = byte);
        prop_assert_eq!(decode_split(digests, &bytes, &steps), decode(digests, &bytes));
    }
}

#[test]
fn with_digests_no_flipped_bit_goes_unnoticed() {
    let bytes = encode(Digests::ALL, &Pdu::Command(Command::new(1, 1)), b"123456789");
    // The published check value of CRC32C.
    assert_eq!(bytes[bytes.len() - 4..], 0xe306_9283_u32.to_le_bytes());
    for bit in 0..bytes.len() * 8 {
        let mut damaged = bytes.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        let pdus = decode(Digests::ALL, &damaged).unwrap_or_default();
        assert!(pdus.iter().all(|(_, data)| data.is_none()), "bit {bit}");
    }
}
