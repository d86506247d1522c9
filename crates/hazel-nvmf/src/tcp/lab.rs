//! Whole PDUs to bytes and back, for the tests and fuzzers of both ends.

use hazel_buf::Buf;

use super::decode::{Decoder, Event};
use super::encode::Encoder;
use super::pdu::{Digests, Handshake, Pdu, ProtocolError};
use crate::payload::Layout;

pub(super) fn encode_with(encoder: Encoder, pdu: &Pdu, data: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    encoder.put_with_data(
        &mut bytes,
        pdu,
        &Buf::copy_from(data).into(),
        Layout::plain(data.len()),
        0..data.len(),
    );
    bytes
}

pub(crate) fn encode(digests: Digests, pdu: &Pdu, data: &[u8]) -> Vec<u8> {
    encode_with(Encoder::for_peer(&Handshake::new(digests, 0)), pdu, data)
}

/// Each PDU that has ended, with its data if that was intact.
pub(crate) type Decoded = Vec<(Pdu, Option<Vec<u8>>)>;

pub(crate) fn decode(digests: Digests, bytes: &[u8]) -> Result<Decoded, ProtocolError> {
    decode_split(digests, bytes, &[bytes.len()])
}

pub(super) fn decode_split(
    digests: Digests,
    mut bytes: &[u8],
    steps: &[usize],
) -> Result<Decoded, ProtocolError> {
    let mut decoder = Decoder::new();
    decoder.expect_digests(digests);
    let (mut pdus, mut current, mut data) = (Vec::new(), None, Vec::new());
    for &step in steps.iter().cycle() {
        let mut input;
        (input, bytes) = bytes.split_at(step.min(bytes.len()));
        while let Some(event) = decoder.next(&mut input)? {
            match event {
                Event::Pdu { pdu, data_len: 0 } => pdus.push((pdu, Some(Vec::new()))),
                Event::Pdu { pdu, .. } => current = Some(pdu),
                Event::Data(bytes) => data.extend_from_slice(bytes),
                Event::DataEnd { intact } => {
                    pdus.push((
                        current.take().expect("data follows a header"),
                        intact.then_some(std::mem::take(&mut data)),
                    ));
                }
            }
        }
        assert!(input.is_empty());
        if bytes.is_empty() {
            break;
        }
    }
    Ok(pdus)
}
