//! Turns PDUs into bytes, without copying their data.

use std::ops::Range;

use crc_fast::{CrcAlgorithm, Digest, crc32_iscsi};
use hazel_buf::SharedBuf;
use hazel_rt::serve::Sink;
use zerocopy::IntoBytes;

use super::pdu::{CommonHeader, DIGEST_LEN, Digests, Handshake, Pdu, shape};
use crate::payload::{Layout, Payload, PayloadRange};
use crate::spec::wire_len;

#[derive(Clone, Copy)]
pub(crate) struct Encoder {
    digests: Digests,
    data_alignment: usize,
}

impl Encoder {
    /// For the PDUs that come before any agreement.
    pub(crate) const INITIAL: Self =
        Self { digests: Digests { header: false, data: false }, data_alignment: 4 };

    /// Encodes as the peer asked in a [supported](Handshake::is_supported) handshake.
    pub(crate) fn for_peer(handshake: &Handshake) -> Self {
        let data_alignment = (usize::from(handshake.alignment) + 1) * 4;
        Self { digests: Digests::from_bits(handshake.digests), data_alignment }
    }

    pub(crate) fn put(self, sink: &mut impl Sink, pdu: &Pdu) {
        self.put_header(sink, pdu, 0);
    }

    /// Encodes a PDU whose data is the range `wire` of a payload that `layout` describes.
    pub(crate) fn put_with_data(
        self,
        sink: &mut impl Sink,
        pdu: &Pdu,
        payload: &Payload<SharedBuf>,
        layout: Layout,
        wire: Range<usize>,
    ) {
        if self.put_header(sink, pdu, wire.len()).data {
            let mut crc = Digest::new(CrcAlgorithm::Crc32Iscsi);
            put_data(sink, payload, layout.pieces(wire), |bytes| crc.update(bytes));
            sink.copy(&crc.finalize().to_le_bytes()[..DIGEST_LEN]);
        } else {
            put_data(sink, payload, layout.pieces(wire), |_| ());
        }
    }

    fn put_header(self, sink: &mut impl Sink, pdu: &Pdu, data_len: usize) -> Digests {
        let (kind, flags, body) = pdu.parts();
        let header_len = shape(kind).map_or(0, |(len, _)| len);
        let digests = self.digests.of_pdu(kind, data_len > 0);
        let bare_len = usize::from(header_len) + usize::from(digests.header) * DIGEST_LEN;
        let prefix_len = if data_len > 0 { bare_len.next_multiple_of(self.data_alignment) } else { bare_len };
        let common = CommonHeader {
            kind,
            flags: flags | digests.bits(),
            header_len,
            data_offset: u8::try_from(prefix_len).ok().filter(|_| data_len > 0).unwrap_or(0),
            total_len: wire_len(prefix_len + data_len + usize::from(digests.data) * DIGEST_LEN).into(),
        };
        // The longest is a command's 76 bytes, padded to a multiple of 72.
        let mut prefix = [0; 144];
        let (header, after) = prefix.split_at_mut(header_len.into());
        header[..size_of_val(&common)].copy_from_slice(common.as_bytes());
        header[size_of_val(&common)..][..body.len()].copy_from_slice(body);
        if digests.header {
            after[..DIGEST_LEN].copy_from_slice(&crc32_iscsi(header).to_le_bytes());
        }
        sink.copy(&prefix[..prefix_len]);
        digests
    }
}

fn put_data(
    sink: &mut impl Sink,
    payload: &Payload<SharedBuf>,
    pieces: impl Iterator<Item = PayloadRange>,
    mut observe: impl FnMut(&[u8]),
) {
    for piece in pieces {
        match piece {
            PayloadRange::Data(range) => {
                observe(&payload.data[range.clone()]);
                sink.share(payload.data.slice(range));
            }
            PayloadRange::Metadata(range) => {
                observe(&payload.metadata[range.clone()]);
                sink.copy(&payload.metadata[range]);
            }
        }
    }
}
