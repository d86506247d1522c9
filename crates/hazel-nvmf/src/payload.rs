//! The data of a command, and its order on the wire.

use std::ops::Range;

use hazel_buf::{Buf, SharedBuf};
use hazel_rt::serve::Source;

/// The data of a command or a reply.
///
/// On the wire each block of a Read or Write is followed by its metadata. Here the two are apart, so that
/// the blocks stay page-aligned. Every other command has only `data`.
#[derive(Clone, Debug, Default)]
pub struct Payload<B = Buf> {
    /// The blocks, or the whole data of a command that is not a Read or Write.
    pub data: B,
    /// The metadata of each block in turn.
    pub metadata: B,
}

impl Payload {
    /// Makes both buffers shareable, as sending needs.
    #[inline]
    pub fn freeze(self) -> Payload<SharedBuf> {
        let freeze = |buf: Buf| if buf.is_empty() { SharedBuf::default() } else { buf.freeze() };
        Payload { data: freeze(self.data), metadata: freeze(self.metadata) }
    }
}

impl From<Payload> for Payload<SharedBuf> {
    fn from(payload: Payload) -> Self {
        payload.freeze()
    }
}

impl From<SharedBuf> for Payload<SharedBuf> {
    fn from(data: SharedBuf) -> Self {
        Self { data, metadata: SharedBuf::default() }
    }
}

impl From<Buf> for Payload<SharedBuf> {
    fn from(data: Buf) -> Self {
        data.freeze().into()
    }
}

/// How the bytes of one transfer divide into data and metadata.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Layout {
    blocks: usize,
    block_len: usize,
    metadata_len: usize,
}

/// A run of bytes in one of a payload's buffers.
pub(crate) enum PayloadRange {
    Data(Range<usize>),
    Metadata(Range<usize>),
}

impl Layout {
    pub(crate) fn plain(len: usize) -> Self {
        Self { blocks: 1, block_len: len, metadata_len: 0 }
    }

    pub(crate) fn blocks(blocks: usize, block_len: usize, metadata_len: usize) -> Self {
        if metadata_len == 0 {
            Self::plain(blocks * block_len)
        } else {
            Self { blocks, block_len, metadata_len }
        }
    }

    pub(crate) fn data_len(self) -> usize {
        self.blocks * self.block_len
    }

    pub(crate) fn metadata_len(self) -> usize {
        self.blocks * self.metadata_len
    }

    pub(crate) fn wire_len(self) -> usize {
        self.data_len() + self.metadata_len()
    }

    pub(crate) fn describes(self, payload: &Payload<SharedBuf>) -> bool {
        (payload.data.len(), payload.metadata.len()) == (self.data_len(), self.metadata_len())
    }

    /// Where the bytes in a range of the wire belong, in order.
    pub(crate) fn pieces(self, mut wire: Range<usize>) -> impl Iterator<Item = PayloadRange> {
        let stride = self.block_len + self.metadata_len;
        std::iter::from_fn(move || {
            if wire.is_empty() {
                return None;
            }
            let (block, offset) = (wire.start / stride, wire.start % stride);
            let is_data = offset < self.block_len;
            let len = wire.len().min(if is_data { self.block_len } else { stride } - offset);
            wire.start += len;
            Some(if is_data {
                let start = block * self.block_len + offset;
                PayloadRange::Data(start..start + len)
            } else {
                let start = block * self.metadata_len + offset - self.block_len;
                PayloadRange::Metadata(start..start + len)
            })
        })
    }
}

#[cfg(feature = "rdma")]
impl Layout {
    /// Takes a whole transfer apart. Returns `None` if it has another length.
    pub(crate) fn split(self, wire: &[u8]) -> Option<Payload> {
        let mut assembler = (wire.len() == self.wire_len()).then(|| Assembler::new(self))?;
        assembler.append(wire);
        assembler.finish()
    }

    /// Puts a payload that this describes in the order of the wire.
    pub(crate) fn weave(self, payload: &Payload<SharedBuf>, mut wire: &mut [u8]) {
        for piece in self.pieces(0..wire.len()) {
            let bytes = match piece {
                PayloadRange::Data(range) => &payload.data[range],
                PayloadRange::Metadata(range) => &payload.metadata[range],
            };
            let room;
            (room, wire) = wire.split_at_mut(bytes.len());
            room.copy_from_slice(bytes);
        }
    }
}

/// A payload that is arriving. Its buffers are recycled, so it gives them up only once they are full.
#[derive(Default)]
pub(crate) struct Assembler {
    layout: Layout,
    payload: Payload,
    received: usize,
}

impl Assembler {
    pub(crate) fn new(layout: Layout) -> Self {
        let (data, metadata) = (Buf::recycled(layout.data_len()), Buf::recycled(layout.metadata_len()));
        Self { layout, payload: Payload { data, metadata }, received: 0 }
    }

    pub(crate) fn received(&self) -> usize {
        self.received
    }

    pub(crate) fn missing(&self) -> usize {
        self.layout.wire_len() - self.received
    }

    /// Takes the next bytes of the wire, which must be no more than are [missing](Self::missing).
    pub(crate) fn append(&mut self, mut bytes: &[u8]) {
        self.fill(bytes.len(), &mut bytes);
    }

    /// Takes up to `len` of the [missing](Self::missing) bytes from `source`, and returns how many.
    pub(crate) fn fill(&mut self, len: usize, source: &mut impl Source) -> usize {
        let Self { layout, payload, received } = self;
        // What is left of each buffer, and where that begins.
        let (mut data, mut metadata) = ((&mut payload.data[..], 0), (&mut payload.metadata[..], 0));
        let buffers = layout.pieces(*received..*received + len).map(move |piece| {
            let ((rest, start), range) = match piece {
                PayloadRange::Data(range) => (&mut data, range),
                PayloadRange::Metadata(range) => (&mut metadata, range),
            };
            let buffer;
            (buffer, *rest) = std::mem::take(rest)[range.start - *start..].split_at_mut(range.len());
            *start = range.end;
            buffer
        });
        let filled = source.fill(buffers);
        *received += filled;
        filled
    }

    pub(crate) fn finish(self) -> Option<Payload> {
        (self.missing() == 0).then_some(self.payload)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_is_taken_out_however_the_bytes_are_split() {
        let wire = b"AAAAaaBBBBbbCCCCcc";
        for step in 1..=wire.len() {
            let mut assembler = Assembler::new(Layout::blocks(3, 4, 2));
            wire.chunks(step).for_each(|bytes| assembler.append(bytes));
            let payload = assembler.finish().unwrap();
            assert_eq!((&*payload.data, &*payload.metadata), (&b"AAAABBBBCCCC"[..], &b"aabbcc"[..]));
        }
    }

    #[test]
    fn a_source_that_runs_dry_is_continued_where_it_stopped() {
        let wire = b"AAAAaaBBBBbbCCCCcc";
        for step in 1..=wire.len() {
            let mut assembler = Assembler::new(Layout::blocks(3, 4, 2));
            for mut bytes in wire.chunks(step) {
                assert_eq!(bytes.len(), assembler.fill(assembler.missing(), &mut bytes));
            }
            let payload = assembler.finish().unwrap();
            assert_eq!((&*payload.data, &*payload.metadata), (&b"AAAABBBBCCCC"[..], &b"aabbcc"[..]));
        }
    }

    #[test]
    fn a_partly_filled_buffer_is_never_handed_out() {
        let mut assembler = Assembler::new(Layout::plain(8));
        assembler.append(b"1234567");
        assert!(assembler.finish().is_none());
    }
}
